#include "engine/any_size_kernels.h"

#include <algorithm>
#include <set>

#include "support/error.h"
#include "tactics/common/any_size.h"
#include "tuner/draft.h"
#include "tuner/estimate.h"
#include "tuner/saved_picks.h"

namespace ci8 {
namespace {

constexpr int64_t kSampleSize = 128, kUsualSize = 512;
constexpr int kLargeBatch = 8;
// A set serves up to this many times the work that it was made for. Kernels for too little work
// lose more than those for too much.
constexpr double kReach = 2.5;
// Kernels read tables in whole words.
constexpr int64_t kOverread = 3;

double BytesOf(const Region& region, int batch) {
  double bytes = 0;
  for (const Layer& layer : region.layers) bytes += region.tensors[layer.output].bytes(batch);
  return bytes;
}

std::string WriteThoseForAnySize(std::vector<Pick> picks) {
  const auto is_for_one = [](const Pick& pick) {
    return !pick.choice.best().knobs.count(kAnySize);
  };
  picks.erase(std::remove_if(picks.begin(), picks.end(), is_for_one), picks.end());
  return WritePicks(picks);
}

}  // namespace

struct AnySizeKernels::Made : Estimates {
  cuda::Buffer tables = {};
  std::vector<Stages> loaded = {};
};

AnySizeKernels::Estimates AnySizeKernels::Estimate(const OpenRegion& open, const cuda::Gpu& gpu,
                                                   const Settings& settings) {
  Estimates estimates{open.BindUpTo(kSampleSize), {}};
  const Region usual = open.BindUpTo(kUsualSize);
  auto add = [&](const Region& region, int batch) {
    const auto options = EstimateForAnySize(region, batch, gpu, settings,
                                            [](auto&, auto& tactic) { return tactic != "cudnn"; });
    estimates.sets.push_back(
        {BytesOf(region, batch), WriteThoseForAnySize(CheapestCover(region, options))});
  };
  add(estimates.sample, 1), add(usual, 1), add(usual, kLargeBatch);
  return estimates;
}

std::string AnySizeKernels::KeyOf(const Region& sample, size_t set, const cuda::Gpu& gpu) {
  return Concat("picks ", Fingerprint(sample), " sm_", gpu.feature_level, " any size ", set);
}

std::shared_ptr<const AnySizeKernels::Made> AnySizeKernels::Make(const Assignment& given) const {
  const cuda::Gpu& gpu = given.toolchain.gpu();
  const auto made = std::make_shared<Made>(Made{Estimate(open_, gpu, given.settings)});
  made->tables = UploadTables(made->sample);
  const Assignment assignment{made->sample, 1, given.toolchain, given.constants, given.settings};
  std::vector<std::vector<Pick>> estimated;
  for (size_t set = 0; set < made->sets.size(); ++set) {
    const auto saved = workshop_.prebuilt().Get(KeyOf(made->sample, set, gpu));
    const bool is_built = saved && given.settings.tactics.empty();
    estimated.push_back(ReadPicks(is_built ? *saved : made->sets[set].picks, made->sample, 1, gpu));
  }
  made->loaded = DraftEach(assignment, estimated);
  for (size_t set = 0; set < made->sets.size(); ++set)
    made->sets[set].picks = WriteThoseForAnySize(made->loaded[set].picks());
  return made;
}

bool AnySizeKernels::ready() const {
  std::lock_guard lock(mutex_);
  return made_ != nullptr;
}

std::vector<Pick> AnySizeKernels::PicksFor(const Assignment& assignment) {
  if (!ready()) {
    const auto made = Make(assignment);
    std::lock_guard lock(mutex_);
    if (!made_) made_ = made;
  }
  const double bytes = BytesOf(assignment.region, assignment.batch);
  const auto set = std::find_if(made_->sets.begin(), made_->sets.end() - 1,
                                [&](const auto& set) { return bytes <= kReach * set.bytes; });
  std::vector<Pick> picks =
      ReadPicks(set->picks, assignment.region, assignment.batch, assignment.toolchain.gpu());
  for (Pick& pick : picks) pick.checked = true;
  picks.erase(std::remove_if(picks.begin(), picks.end(),
                             [&](const Pick& pick) {
                               return NeedsCudnn(pick, assignment.toolchain.gpu(),
                                                 assignment.settings);
                             }),
              picks.end());
  return picks;
}

cuda::Buffer UploadTables(Region& region) {
  if (region.made->empty()) return {};
  cuda::Buffer tables = cuda::Upload(region.made->data(), region.made->size(), kOverread);
  region.made_on_device = tables.get();
  return tables;
}

}  // namespace ci8
