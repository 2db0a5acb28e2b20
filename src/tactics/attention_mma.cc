#include <algorithm>
#include <optional>

#include "tactics/common/kernel_tactic.h"
#include "tactics/common/score_biases.h"

namespace ci8 {
namespace {

constexpr int kDeepest = 256;  // a warp keeps its queries and its results in registers

// The sizes that attention_tiles.cuh works with.
struct Sizes {
  int64_t groups, queries, keys, depth, width;
  bool integers;
  int64_t depth_bytes, padded_width, loaded_per_key;

  explicit Sizes(const Task& task) {
    const std::vector<View>& views = task.layer().views;
    auto size_of = [&](int i) { return SizeOf(task.region->tensors[views[i].tensor].dtype); };
    groups = task.batch * views[0].size(0);
    queries = views[0].size(1), keys = views[1].size(1);
    depth = views[0].size(2), width = views[2].size(2);
    integers = size_of(0) == 1 && size_of(1) == 1;
    depth_bytes = RoundUp(depth * (integers ? 1 : 2), 32), padded_width = RoundUp(width, 16);
    loaded_per_key = depth_bytes / (integers ? 1 : 2) * size_of(1) + padded_width * size_of(2);
  }

  int64_t shared_per_key() const { return depth_bytes + 2 * (padded_width + 8) + 8; }

  // All the keys if the registers can carry them in at once. Otherwise the next ones share the
  // registers with the sums.
  int64_t HeldKeys(int warps, int step, const cuda::Gpu& gpu) const {
    const int64_t all = RoundUp(keys, 16),
                  fitting = (gpu.shared_per_block - 2048) / shared_per_key();
    if (all <= fitting && all * loaded_per_key <= 448 * 32 * warps) return all;
    const int64_t held = std::min(fitting, 128 * 32 * warps / loaded_per_key);
    return std::min(std::max<int64_t>(held / step, 1) * step, all);
  }
};

// Whether the integer sums are below 2^22, and scaled down so far that an offset of 2^23 is benign.
bool SumsFitMantissa(const Layer& layer, const Sizes& sizes) {
  return sizes.depth * 255 * 128 < 1 << 22 &&
         layer.scale * layer.views[0].scale * layer.views[1].scale < 0.25;
}

// In which the warps of all splits but the first hand their sums over.
int64_t ExchangeBytes(const Sizes& sizes, int warps, int splits) {
  return (warps - warps / splits) * 32 * (sizes.padded_width / 8 + 1) * 16;
}

// With too few queries to fill the card, warps share the keys out instead.
std::optional<Knobs> SplittingKeys(const Sizes& sizes, int row_warps, int most,
                                   const cuda::Gpu& gpu) {
  const int step = RoundUp(CeilDiv(sizes.keys, most), 16), splits = CeilDiv(sizes.keys, step);
  const int warps = row_warps * splits;
  if (splits == 1 || step > 128 || warps > 16) return std::nullopt;
  const int64_t held = sizes.HeldKeys(warps, step, gpu);
  if (held < sizes.keys ||
      sizes.groups * CeilDiv(sizes.queries, 16 * row_warps) > gpu.multiprocessors ||
      held * sizes.shared_per_key() + ExchangeBytes(sizes, warps, splits) >
          gpu.shared_per_block - 2048) {
    return std::nullopt;
  }
  return Knobs{
      {"warps", warps}, {"rows", 16}, {"passes", 1},      {"keys", RoundUp(sizes.keys, 16)},
      {"step", step},   {"wgmma", 0}, {"splits", splits}, {"resident", 1}};
}

class AttentionMma final : public KernelTactic {
 public:
  const char* name() const override { return "attention_mma"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const Layer& layer = region.layers[first];
    return gpu.has_mma() && layer.op == Layer::Op::kAttention &&
           std::all_of(layer.views.begin(), layer.views.begin() + 3, [&](const View& view) {
             return SizeOf(region.tensors[view.tensor].dtype) <= 2 && view.size(2) <= kDeepest;
           });
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    Sizes sizes(task);
    const bool open = task.layer().views[0].is_open(1) || task.layer().views[1].is_open(1);
    if (task.layer().views[1].is_open(1)) sizes.keys = INT32_MAX;
    const int tiles = CeilDiv(sizes.queries, 16);
    const bool is_wide = sizes.padded_width > 64 || sizes.depth_bytes > 128;
    const bool is_narrow = sizes.padded_width <= 32 && sizes.depth_bytes <= 64;
    std::vector<Knobs> candidates;
    // `resident` blocks should fit on a multiprocessor, which bounds their registers.
    auto offer = [&](int warps, int rows, int passes, int step, int resident, bool wgmma = false) {
      const int64_t held = sizes.HeldKeys(warps, step, gpu);
      candidates.push_back({{"warps", warps},
                            {"rows", rows},
                            {"passes", held < sizes.keys ? 1 : passes},
                            {"keys", held},
                            {"step", step},
                            {"wgmma", wgmma},
                            {"splits", 1},
                            {"resident", is_wide ? 1 : resident}});
    };
    // Small blocks end soonest, while each has a multiprocessor to itself.
    offer(open ? 4 : std::min(tiles, 4), 16, 1, 64, is_narrow && sizes.keys <= 64 ? 8 : 3);
    const bool wgmma = gpu.has_wgmma() && !sizes.integers;
    if (open) return candidates;
    for (const auto& [row_warps, most] : {std::pair{2, 2}, {4, 4}, {2, 8}}) {
      const auto knobs = is_wide ? std::nullopt : SplittingKeys(sizes, row_warps, most, gpu);
      if (knobs && !std::count(candidates.begin(), candidates.end(), *knobs))
        candidates.push_back(*knobs);
    }
    if (tiles <= 4) return candidates;
    if (sizes.groups * CeilDiv(tiles, 4) <= gpu.multiprocessors) {
      // A warp then has nothing but its own instructions to hide their latency with.
      if (!is_wide && sizes.HeldKeys(4, 128, gpu) >= sizes.keys) offer(4, 16, 1, 128, 1);
      if (wgmma) offer(4, 16, 1, 64, 1, true);
      return candidates;
    }

    // Beyond that, a block's copy of the keys should serve more queries.
    auto passes_of = [&](int tiles_a_pass) {
      const int64_t rounds = CeilDiv(tiles, tiles_a_pass);
      const int64_t most =
          std::clamp<int64_t>(sizes.groups * rounds / (2 * gpu.multiprocessors), 1, 4);
      return CeilDiv(rounds, CeilDiv(rounds, most));
    };
    const int warps = wgmma ? 8 : CeilDiv(tiles, CeilDiv(tiles, 8));
    offer(warps, 16, passes_of(warps), 64, is_narrow ? 3 : 2, wgmma);
    if (sizes.integers && !is_wide) offer(4, 32, passes_of(8), 32, 3);
    return candidates;
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const Region& region = *task.region;
    const Layer& layer = task.layer();
    const Sizes sizes(task);
    const ScoreBiases biases(region, layer);
    const View& query = layer.views[0];
    const int signed_zero = region.tensors[query.tensor].dtype == DType::kUInt8 ? 128 : 0;
    const bool is_plain = layer.views.size() == 3 &&
                          layer.scale * query.scale * layer.views[1].scale > 1e-30f &&
                          (!sizes.integers || SumsFitMantissa(layer, sizes));
    KernelSpec spec;
    spec.file = "attention_mma";
    spec.definitions.Define("Output", task.output())
        .Define("Epilogue", {region, layer.epilogue, DType::kFloat32, task.output()})
        .DefineViews(region, layer)
        .Define(knobs)
        .Define("kKeyBiases", biases.by_key)
        .Define("kScoreBiases", biases.by_score)
        .Define("kHasBiasTable", biases.tabled != 0)
        .Define("kBiased", !is_plain)
        .Define("kHasQueryZeroPoint", sizes.integers && query.zero_point != signed_zero);
    if (biases.tabled) spec.make_corrections = [&] { return BiasTable(region, layer); };
    spec.threads = 32 * knobs.at("warps");
    const int row_warps = knobs.at("warps") / knobs.at("splits");
    spec.blocks =
        sizes.groups * CeilDiv(sizes.queries, row_warps * knobs.at("rows") * knobs.at("passes"));
    spec.shared_bytes = (knobs.at("keys") + knobs.at("wgmma")) * sizes.shared_per_key() +
                        ExchangeBytes(sizes, knobs.at("warps"), knobs.at("splits"));
    return spec;
  }
};

}  // namespace

const Tactic& AttentionMmaTactic() {
  static const AttentionMma tactic;
  return tactic;
}

}  // namespace ci8
