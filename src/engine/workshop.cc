#include "engine/workshop.h"

#include <algorithm>

#include "tactics/common/tensor_maps.h"

namespace ci8 {
namespace {

constexpr size_t kMostKept = 1024;  // each takes about 200 bytes a layer

// Kernels read weights in whole tiles, and tables in whole words.
int64_t Overread(const Region& region) {
  int64_t longest = 0;
  for (const Layer& layer : region.layers) {
    longest =
        std::max(longest, layer.weights.size / region.tensors[layer.output].padded_channels());
  }
  return kWeightOverreadRows * longest + 3;
}

}  // namespace

Toolchain& Workshop::ToolchainOf(const cuda::Device& device) {
  std::lock_guard lock(mutex_);
  return toolchains_.try_emplace(device.ordinal(), device, settings_, prebuilt_).first->second;
}

std::shared_ptr<const cuda::Buffer> Workshop::ConstantsOf(const Region& region,
                                                          const cuda::Device& device) {
  const int64_t spare = Overread(region);
  std::lock_guard lock(mutex_);
  auto& known = constants_[{device.ordinal(), region.constants, region.constants_size, spare}];
  auto constants = known.lock();
  if (!constants) {
    known = constants = std::make_shared<const cuda::Buffer>(
        cuda::Upload(region.constants, region.constants_size, spare));
  }
  return constants;
}

void Workshop::Keep(const std::string& size, std::string picks) {
  std::lock_guard lock(mutex_);
  if (kept_.insert_or_assign(size, std::move(picks)).second) kept_order_.push_back(size);
  if (kept_.size() <= kMostKept) return;
  kept_.erase(kept_order_.front());
  kept_order_.pop_front();
}

std::optional<std::string> Workshop::Kept(const std::string& size) const {
  std::lock_guard lock(mutex_);
  const auto found = kept_.find(size);
  return found == kept_.end() ? std::nullopt : std::optional(found->second);
}

void Workshop::ForgetKept() {
  std::lock_guard lock(mutex_);
  kept_.clear();
  kept_order_.clear();
}

DiskCache::LockedFolder Workshop::AnnounceTuning() {
  std::lock_guard lock(mutex_);
  DiskCache::LockedFolder held = announcement_.lock();
  if (!held) announcement_ = held = DiskCache(settings_.cache_folder).AnnounceTuning();
  return held;
}

}  // namespace ci8
