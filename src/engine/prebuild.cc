#include "engine/prebuild.h"

#include <set>

#include "engine/any_size_kernels.h"
#include "jit/revision.h"
#include "jit/sources.h"
#include "support/error.h"
#include "support/parallel.h"
#include "tactics/common/device_weights.h"
#include "tactics/common/kernel_tactic.h"
#include "tuner/estimate.h"
#include "tuner/saved_picks.h"
#include "tuner/trial.h"

namespace ci8 {
namespace {

class Sources {
 public:
  Sources(const cuda::Gpu& gpu, const Prebuilt& prebuilt) : gpu_(gpu), prebuilt_(prebuilt) {}

  void Add(const std::string& source) {
    if (seen_.insert(source).second && !prebuilt_.Cubin(CubinKey(source, gpu_.architecture)))
      missing.push_back(source);
  }

  void Add(const Pick& pick) {
    Add(FindTactic(pick.choice.best().tactic), pick.task, pick.choice.best().knobs);
    for (int i = 0; i < pick.task.span.count; ++i) {
      const Task single{pick.task.region, {pick.task.span.first + i, 1}, pick.task.batch};
      const auto& plain = dynamic_cast<const KernelTactic&>(BaselineTactic(single.layer()));
      Add(plain, single, plain.Propose(single, gpu_)[0]);
    }
  }

  std::vector<std::string> missing;

 private:
  void Add(const KernelSpec& spec) { Add(spec.definitions.Build(spec.file, gpu_.feature_level)); }

  void Add(const Tactic& any, const Task& task, const Knobs& knobs) {
    const auto* tactic = dynamic_cast<const KernelTactic*>(&any);
    if (!tactic) return;  // cuDNN needs the GPU
    const KernelSpec spec = tactic->SpecOf(task, knobs, gpu_);
    Add(spec);
    for (const KernelSpec& earlier : spec.earlier) Add(earlier);
    if (task.main().given_weights >= 0 && spec.layout)
      Add(SpecifyPacking(*task.region, task.main(), *spec.layout, gpu_));
  }

  const cuda::Gpu& gpu_;
  const Prebuilt& prebuilt_;
  std::set<std::string> seen_;
};

void AddForAnySize(const OpenRegion& open, const cuda::Gpu& gpu, Sources& sources,
                   Prebuilt& prebuilt) {
  const auto [sample, sets] = AnySizeKernels::Estimate(open, gpu, {});
  for (size_t set = 0; set < sets.size(); ++set) {
    for (const Pick& pick : ReadPicks(sets[set].picks, sample, 1, gpu)) sources.Add(pick);
    prebuilt.Put(AnySizeKernels::KeyOf(sample, set, gpu), sets[set].picks);
  }
}

}  // namespace

std::vector<int> PrebuiltBatches(const Region& region) {
  if (region.batch) return {region.batch};
  return {1, 16, 128};
}

std::string PrebuiltPicksKey(const std::string& fingerprint, int batch, const cuda::Gpu& gpu) {
  return Concat("picks ", fingerprint, " sm_", gpu.feature_level, " batch ", batch);
}

int Prebuild(const Program& program, const cuda::Gpu& gpu, Prebuilt& prebuilt) {
  Sources sources(gpu, prebuilt);
  for (size_t index = 0; index < program.regions().size(); ++index) {
    if (const OpenRegion* open = program.open_region(index)) {
      AddForAnySize(*open, gpu, sources, prebuilt);
      continue;
    }
    const Region& region = program.regions()[index];
    int64_t most_pixels = 1;
    for (const Tensor& tensor : region.tensors)
      most_pixels = std::max(most_pixels, tensor.batched ? tensor.pixels() : 1);
    for (const int batch : PrebuiltBatches(region)) {
      if (batch > kMaxPixels / most_pixels) continue;
      const std::vector<Pick> picks = CheapestCover(
          region, Estimate(region, batch, gpu, {}, [](auto&, auto&) { return true; }));
      for (const Pick& pick : picks) sources.Add(pick);
      prebuilt.Put(PrebuiltPicksKey(Fingerprint(region), batch, gpu), WritePicks(picks));
    }
  }
  if (!sources.missing.empty()) sources.Add(TestData::Source(gpu));
  ParallelFor(sources.missing.size(), [&](int64_t index) {
    const std::string& source = sources.missing[index];
    prebuilt.PutCubin(CubinKey(source, gpu.architecture),
                      cuda::CompileCubin(source, KernelSources(), gpu.architecture));
  });
  return sources.missing.size();
}

}  // namespace ci8
