// What both bindings wrap. This code is linked into every exported library, so copies from several
// releases may meet in one process.
#pragma once

#include <dlpack/dlpack.h>

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/sized_executors.h"

namespace ci8 {

// A module's kind names its program's format version. Whichever copy registers a kind first loads
// all programs of that version.
std::string KindOf(uint32_t version);

// For a copy that TVM's registry points into.
void KeepThisLibraryLoaded();

// With NVIDIA's wheels beside TVM's, a library runs even where our package is not installed.
// `symbol` is in a library that lies `depth` folders below site-packages.
void AddWheelFoldersNear(const void* symbol, int depth);

// The global function that gives the Python package's options as JSON, if that is imported.
constexpr char kSettingsFunction[] = "tvm_cudnn_int8.settings";

class LoadedProgram {
 public:
  // Answers in JSON.
  struct Query {
    size_t arity;
    std::function<std::string(const std::vector<int>&)> answer;
  };

  LoadedProgram(std::string bytes, Settings settings);

  const std::string& kind() const { return kind_; }
  std::string bytes() const { return program_.bytes() + prebuilt_.Serialize(); }

  std::optional<size_t> FindRegion(const std::string& name) const;
  // `stream_of` a device is asked on every call, since the answer changes under capture.
  void Run(size_t region, const std::vector<const DLTensor*>& tensors, CUstream (*stream_of)(int));

  // A region that has open sizes takes their values too.
  bool TakesSizes(size_t region) const { return sized_.count(region); }
  void RunAtSizes(size_t region, const Sizes& sizes, const std::vector<const DLTensor*>& tensors,
                  CUstream (*stream_of)(int));
  // Null unless this names the function that checks the open sizes.
  const OpenSizes* FindSizeCheck(const std::string& name) const;

  std::optional<Query> FindQuery(const std::string& name);
  static std::string Ask(const Query& query, const std::vector<int>& arguments);

 private:
  std::string Profile();
  std::string WaitForTuning();

  Prebuilt prebuilt_;
  Program program_;
  Workshop workshop_;
  std::string kind_;
  std::deque<Executor> executors_;
  std::map<size_t, SizedExecutors> sized_;  // by region, in place of its executor
};

}  // namespace ci8
