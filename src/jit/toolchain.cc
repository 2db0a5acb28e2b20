#include "jit/toolchain.h"

#include "jit/revision.h"
#include "jit/sources.h"
#include "support/checksum.h"
#include "support/error.h"

namespace ci8 {
namespace {

// The tuner trims the cache too, but it may be off.
constexpr int kKernelsBetweenTrims = 256;

// Our own tactics need no cuDNN.
std::string CudnnName() {
  try {
    return Concat(cudnn::Version());
  } catch (const std::runtime_error&) {
    return "none";
  }
}

}  // namespace

Toolchain::Toolchain(const cuda::Device& device, const Settings& settings, const Prebuilt& prebuilt)
    : device_(device),
      gpu_(device.gpu()),
      allows_tf32_(settings.tf32),
      cache_(settings.cache_folder),
      prebuilt_(prebuilt) {
  if (settings.feature_level) gpu_ = cuda::StandIn(gpu_, settings.feature_level);
}

std::string Toolchain::GpuName() const {
  return Concat(gpu_.name, " x", gpu_.multiprocessors, " sm_", gpu_.feature_level);
}

std::string Toolchain::Environment() const { return GpuName() + " cuDNN " + CudnnName(); }

template <class T, class Make>
std::shared_ptr<const T> Toolchain::Share(const std::string& key, Make make) {
  std::unique_lock lock(mutex_);
  if (slots_.size() > next_sweep_) {
    for (auto slot = slots_.begin(); slot != slots_.end();) {
      std::unique_lock unused(slot->second->making, std::try_to_lock);
      const bool spare = unused && slot->second.use_count() == 1 && slot->second->code.expired();
      unused = {};
      slot = spare ? slots_.erase(slot) : std::next(slot);
    }
    next_sweep_ = 2 * slots_.size() + 100;
  }
  const auto held = slots_.try_emplace(Digest(key), std::make_shared<Slot>()).first->second;
  lock.unlock();
  Slot& slot = *held;
  std::lock_guard making(slot.making);
  if (auto alive = slot.code.lock()) return std::static_pointer_cast<const T>(alive);
  auto made = std::make_shared<const T>(make());
  slot.code = made;
  return made;
}

std::shared_ptr<const cuda::Module> Toolchain::Kernels(const std::string& source) {
  const std::string key = CubinKey(source, cuda::TargetOf(gpu_));
  return Share<cuda::Module>(key, [&] {
    auto cubin = prebuilt_.Cubin(key);
    if (!cubin) cubin = cache_.Get(key);
    if (!cubin) {
      cubin = cuda::CompileCubin(source, KernelSources(), cuda::TargetOf(gpu_));
      cache_.Put(key, *cubin);
      if (++compiled_ % kKernelsBetweenTrims == 0) cache_.Trim();
    }
    CUmodule module;
    CI8_CUDA(cuModuleLoadData, &module, cubin->data());
    return cuda::Module(module);
  });
}

std::shared_ptr<const cudnn::Plan> Toolchain::CudnnPlan(const cudnn::ConvGraph& graph,
                                                        const cudnn::EngineChoice& choice) {
  std::string key = Concat("plan ", Environment(), "\n", graph.Describe(), "\n", choice.engine);
  for (const auto& [type, value] : choice.knobs) key += Concat(" ", type, "=", value);
  return Share<cudnn::Plan>(key, [&] {
    try {
      if (const auto saved = cache_.Get(key)) return cudnn::Plan(device_, *saved);
    } catch (const OutOfMemory&) {
      throw;
    } catch (const std::runtime_error&) {
      // Built again below.
    }
    cudnn::Plan plan(device_, graph, choice);
    try {
      cache_.Put(key, plan.Serialize());
    } catch (const std::runtime_error&) {
      // Some engines cannot be saved.
    }
    return plan;
  });
}

}  // namespace ci8
