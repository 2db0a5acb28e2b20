// A tactic is one way to run layers. To add one, write a file in tactics/ and list it in
// tactic.cc.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "jit/source_builder.h"
#include "jit/toolchain.h"
#include "tactics/common/queue.h"
#include "tactics/common/task.h"

namespace ci8 {

// Where a task finds its data on the device.
struct Memory {
  std::vector<CUdeviceptr> tensors;  // by the region's index
  CUdeviceptr constants, made, workspace = 0;
  // See KernelParams for these.
  bool backwards = false;
  std::array<Upcoming, 2> upcoming{};

  // Knows where the region's constants are, and none of the other tensors.
  Memory(const Region& region, CUdeviceptr constants)
      : constants(constants), made(region.made_on_device) {
    for (const Tensor& tensor : region.tensors) tensors.push_back(AddressOf(tensor.data));
  }

  CUdeviceptr AddressOf(Constant constant) const {
    return (constant.made ? made : constants) + constant.offset;
  }

  template <class T>
  const T* Data(Constant constant) const {
    return reinterpret_cast<const T*>(AddressOf(constant));
  }
};

// A task made ready to launch.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual int64_t workspace_size() const { return 0; }
  // Its weights and its other constants, for the kernel before it to prefetch.
  virtual std::array<Upcoming, 2> Constants(const Memory&) const { return {}; }
  virtual void Launch(const Memory& memory, Queue& queue) const = 0;
};

class Tactic {
 public:
  virtual ~Tactic() = default;
  virtual const char* name() const = 0;

  // How many layers it would run as one from `first` on; 0 if it cannot run that layer.
  virtual int Takes(const Region& region, int first, const cuda::Gpu& gpu) const = 0;

  // The settings worth timing, the most promising first.
  virtual std::vector<Knobs> Candidates(const Task& task, Toolchain& toolchain) const = 0;

  // If it rarely wins, only its first candidate meets other tactics. NVRTC, which cuDNN uses too,
  // sets the cold start and gains little from more threads.
  virtual bool RarelyWins(const Task&, const cuda::Gpu&) const { return false; }

  // Changes whenever the code that a candidate runs does, so that the tuner times it again.
  virtual std::string Revision(const Task& task, const Knobs& knobs,
                               const cuda::Gpu& gpu) const = 0;

  // Compiles, or throws. Called from several threads at once.
  virtual std::unique_ptr<Runner> Build(const Task& task, const Knobs& knobs,
                                        Toolchain& toolchain) const = 0;
};

const std::vector<const Tactic*>& AllTactics();

// Throws UsageError, with the known names, if there is none.
const Tactic& FindTactic(const std::string& name);

// The plainest tactic for a layer, whose output the others must match.
const Tactic& BaselineTactic(const Layer& layer);

}  // namespace ci8
