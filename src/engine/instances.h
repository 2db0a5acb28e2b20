#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/any_size_kernels.h"
#include "engine/background.h"
#include "engine/instance.h"
#include "engine/workshop.h"

namespace ci8 {

// A region on one device: its weights, an instance for each recent batch size, and the jobs that
// improve those. Any thread may use it, with the device current.
class Instances {
 public:
  // `any_size` is null unless the region has open sizes.
  Instances(const Region& region, const cuda::Device& device, Workshop& workshop,
            AnySizeKernels* any_size);
  ~Instances();

  const cuda::Device& device() const { return toolchain_.device(); }

  // `arguments` are the inputs, then the outputs.
  void Run(int batch, const std::vector<CUdeviceptr>& arguments, CUstream stream);

  // Gives each instance the fastest kernels, even those that give other bits, and narrow ones if
  // its calls have overlapped.
  void WaitForTuning();

  // Schedule::Profile for the last call as text, with that of its narrow kernels, or "null".
  std::string Profile();

 private:
  using Job = std::shared_ptr<BackgroundJob>;

  // How far the search for narrow kernels has come.
  enum class Search { kNeedless, kWanted, kBegun, kEnded };

  struct Entry {
    int batch;
    std::shared_ptr<Instance> instance;
    bool captured = false;  // a graph of the caller's holds its kernels
    Job job = nullptr;
    std::shared_ptr<Instance> narrow = nullptr;  // the same bits, for calls that overlap
    Search search = Search::kNeedless;
  };

  struct InUse {
    std::shared_ptr<Instance> instance, narrow;
  };

  struct Borrowed {
    std::vector<Pick> picks;
    double ratio;  // of the two batch sizes, at least 1
  };

  std::list<Entry>::iterator Find(int batch);
  InUse Use(int batch, bool capturing);
  void RunCaptured(const Instance& instance, const std::vector<CUdeviceptr>& arguments,
                   CUstream stream);
  void MakeAndRun(int batch, const std::vector<CUdeviceptr>& arguments, CUstream stream);
  Borrowed Borrow(int batch);
  std::vector<Pick> BorrowAtOpenSize(const Assignment& assignment);
  std::vector<Pick> DraftWithSpares(const Assignment& assignment);
  bool EvictBeyond(size_t kept);
  Assignment AssignmentFor(int batch, const Settings& settings) const;
  std::string NameOf(int batch) const;

  // In improving.cc.
  void StartJob(Entry& entry, std::function<void(BackgroundJob&)> work);
  void StartImproving(Entry& entry, bool redraft);
  void PrepareForAnySize(BackgroundJob& job, int batch);
  void Improve(BackgroundJob& job, int batch, std::vector<Pick> running, bool redraft);
  void Replace(const Assignment& assignment, Stages stages, const BackgroundJob* job);
  void NoteOverlap(int batch);
  void SeekNarrow(const Assignment& assignment, const std::weak_ptr<Instance>& instance,
                  const std::vector<Pick>& running);
  void WaitForFastest();
  void WaitForNarrow();

  const Region& region_;
  const std::string fingerprint_;
  Workshop& workshop_;
  AnySizeKernels* const any_size_;
  Toolchain& toolchain_;
  const std::shared_ptr<const cuda::Buffer> constants_;
  // The caller may replay its graphs at any time, so each has an arena of its own.
  cuda::StreamMemory captured_arenas_;
  std::atomic<bool> ever_captured_{false};
  // Kernels for batch sizes far from the first, which stay loaded. Guarded by making_mutex_.
  std::map<int, Stages> spares_;
  std::mutex waiting_mutex_, making_mutex_;  // either is taken before mutex_, and never both
  std::mutex mutex_;                         // guards all below; never held for long
  std::list<Entry> entries_;                 // the most recently used first
  std::vector<std::shared_ptr<Instance>> in_callers_graphs_;
  std::list<Job> jobs_;  // each stays here until it has ended, so dropping one never waits
};

}  // namespace ci8
