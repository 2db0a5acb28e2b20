#include "bindings/loaded_program.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "bindings/arguments.h"
#include "engine/dry_run.h"
#include "engine/prebuild.h"
#include "support/error.h"
#include "support/shared_library.h"

namespace ci8 {
namespace {

Settings ForProgram(Settings settings, const Program& program) {
  for (const std::string& name : settings.tactics) FindTactic(name);
  if (settings.executor.empty()) settings.executor = program.executor();
  return settings;
}

}  // namespace

std::string KindOf(uint32_t version) { return Concat("cudnn_int8_v", version); }

void KeepThisLibraryLoaded() {
  static const char inside = 0;
  Dl_info info;
  if (dladdr(&inside, &info)) dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  BackgroundJob::StopAllAtExit();
}

void AddWheelFoldersNear(const void* symbol, int depth) {
  Dl_info info;
  if (!dladdr(symbol, &info)) return;
  auto site = std::filesystem::path(info.dli_fname).parent_path();
  while (depth-- > 0) site /= "..";
  AddLibraryFolders({site / "nvidia/cudnn/lib", site / "nvidia/cu13/lib",
                     site / "nvidia/cuda_nvrtc/lib", site / "nvidia/cublas/lib"});
}

LoadedProgram::LoadedProgram(std::string bytes, Settings settings)
    : prebuilt_(bytes),
      program_(std::move(bytes)),
      workshop_(ForProgram(std::move(settings), program_), prebuilt_) {
  uint32_t version;
  std::memcpy(&version, program_.bytes().data() + 4, sizeof version);
  kind_ = KindOf(version);
  for (const Region& region : program_.regions()) executors_.emplace_back(region, workshop_);
  for (size_t index = 0; index < executors_.size(); ++index) {
    if (const OpenRegion* open = program_.open_region(index))
      sized_.try_emplace(index, *open, workshop_);
  }
}

std::optional<size_t> LoadedProgram::FindRegion(const std::string& name) const {
  for (size_t index = 0; index < executors_.size(); ++index) {
    if (program_.regions()[index].name == name) return index;
  }
  return std::nullopt;
}

void LoadedProgram::Run(size_t region, const std::vector<const DLTensor*>& tensors,
                        CUstream (*stream_of)(int)) {
  if (TakesSizes(region)) throw UsageError("a region with open sizes needs their values");
  Call call = CheckArguments(program_.regions()[region], tensors);
  if (call.device != Call::kHost) call.stream = stream_of(call.device);
  executors_[region].Run(call);
}

void LoadedProgram::RunAtSizes(size_t region, const Sizes& sizes,
                               const std::vector<const DLTensor*>& tensors,
                               CUstream (*stream_of)(int)) {
  const Region& example = program_.regions()[region];
  CheckCount(example, tensors);
  if (std::all_of(tensors.begin() + example.inputs.size(), tensors.end(), IsEmpty)) return;
  std::vector<const DLTensor*> filled;
  std::remove_copy_if(tensors.begin(), tensors.end(), std::back_inserter(filled), IsEmpty);
  const int device = DeviceOf(*filled[0]);
  sized_.at(region).Run(sizes, device, device == Call::kHost ? nullptr : stream_of(device),
                        [&](const Region& bound) { return CheckArguments(bound, filled); });
}

const OpenSizes* LoadedProgram::FindSizeCheck(const std::string& name) const {
  const OpenSizes* sizes = program_.open_sizes();
  return sizes && sizes->name() == name ? sizes : nullptr;
}

std::optional<LoadedProgram::Query> LoadedProgram::FindQuery(const std::string& name) {
  using Numbers = const std::vector<int>&;
  if (name == "cudnn_int8.metadata") {
    return Query{0, [this](Numbers) { return program_.metadata(); }};
  }
  if (name == "cudnn_int8.executor") {
    return Query{0, [this](Numbers) { return '"' + workshop_.settings().executor + '"'; }};
  }
  if (name == "cudnn_int8.profile") return Query{0, [this](Numbers) { return Profile(); }};
  if (name == "cudnn_int8.wait_for_tuning") {
    return Query{0, [this](Numbers) { return WaitForTuning(); }};
  }
  if (name == "cudnn_int8.build_kernels") {
    return Query{1, [this](Numbers n) {
                   return Concat(Prebuild(program_, cuda::TypicalGpu(n[0]), prebuilt_));
                 }};
  }
  if (name == "cudnn_int8.describe") {
    return Query{1, [this](Numbers n) { return DescribeProgram(program_, n[0]); }};
  }
  if (name == "cudnn_int8.compile_kernels") {
    return Query{3, [this](Numbers n) {
                   return CompileKernels(program_, n[0], n[1], n[2], workshop_.settings().tactics);
                 }};
  }
  return std::nullopt;
}

std::string LoadedProgram::Ask(const Query& query, const std::vector<int>& arguments) {
  if (arguments.size() != query.arity) {
    throw UsageError(Concat("expected ", query.arity, " numbers, and got ", arguments.size()));
  }
  return query.answer(arguments);
}

std::string LoadedProgram::WaitForTuning() {
  workshop_.ForgetKept();
  for (Executor& executor : executors_) executor.WaitForTuning();
  for (auto& [index, sized] : sized_) {
    for (const auto& executor : sized.executors()) executor->WaitForTuning();
  }
  return "null";
}

std::string LoadedProgram::Profile() {
  std::string list;
  for (size_t index = 0; index < executors_.size(); ++index) {
    std::vector<std::shared_ptr<Executor>> recent;
    if (TakesSizes(index)) recent = sized_.at(index).executors();
    list += (list.empty() ? "" : ",") + (recent.empty() ? executors_[index] : *recent[0]).Profile();
  }
  return "[" + list + "]";
}

}  // namespace ci8
