#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include "cuda/host_copies.h"
#include "cuda/stream_memory.h"
#include "jit/toolchain.h"

namespace ci8 {

// What the regions of one loaded program share. Any thread may use it.
class Workshop {
 public:
  Workshop(Settings settings, const Prebuilt& prebuilt)
      : settings_(std::move(settings)), prebuilt_(prebuilt) {}

  const Settings& settings() const { return settings_; }
  const Prebuilt& prebuilt() const { return prebuilt_; }
  Toolchain& ToolchainOf(const cuda::Device& device);
  // One copy serves a region at all its sizes. The device must be current.
  std::shared_ptr<const cuda::Buffer> ConstantsOf(const Region& region, const cuda::Device& device);
  cuda::HostCopies& copies() { return *copies_; }
  // For calls whose tensors are on the host.
  cuda::StreamMemory& memory() { return memory_; }

  // The picks that each size last ran with. A size that comes back after its instance has gone must
  // give the same bits, whatever the tuner has found since.
  void Keep(const std::string& size, std::string picks);
  std::optional<std::string> Kept(const std::string& size) const;
  void ForgetKept();

  // DiskCache::AnnounceTuning, with one open file for all.
  DiskCache::LockedFolder AnnounceTuning();

 private:
  const Settings settings_;
  const Prebuilt& prebuilt_;
  const std::shared_ptr<cuda::HostCopies> copies_ = cuda::HostCopies::Shared();
  cuda::StreamMemory memory_;
  mutable std::mutex mutex_;  // guards all below; no other lock is taken under it
  std::map<int, Toolchain> toolchains_;
  // By the device, the bytes on the host, and the spare ones after them.
  std::map<std::tuple<int, const char*, int64_t, int64_t>, std::weak_ptr<const cuda::Buffer>>
      constants_;
  std::map<std::string, std::string> kept_;
  std::deque<std::string> kept_order_;
  DiskCache::LockedFolder::weak_type announcement_;
};

}  // namespace ci8
