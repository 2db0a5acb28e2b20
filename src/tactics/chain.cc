#include <algorithm>
#include <cstring>

#include "program/weights.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kSlabBytes = 64 * 64;
// Of the tensors that a thread holds whole in registers.
constexpr int kMostSlabs = 2;

struct Shape {
  int warpgroups, stages;
};

// Streaming from DRAM is fastest with about 32 KiB in flight on a multiprocessor.
constexpr Shape kShapes[] = {{3, 2}, {3, 3}, {4, 2}, {2, 4}};
// mma.sync needs registers for weights too. On Turing they also hold the stages.
constexpr Shape kAmpereShapes[] = {{2, 4}, {2, 2}, {3, 2}, {3, 3}};
constexpr Shape kTuringShapes[] = {{2, 2}, {3, 1}, {3, 2}, {4, 1}};

const auto& ShapesFor(const cuda::Gpu& gpu) {
  return gpu.has_wgmma() ? kShapes : gpu.card().copies_ahead ? kAmpereShapes : kTuringShapes;
}

int Slabs(const Region& region, int tensor) {
  return CeilDiv(region.tensors[tensor].padded_channels(), 64);
}

// The layers of a task, by their part in conv_chain.cu.
struct Parts {
  const Layer *projection, *expansion, *reduction;
  int skip_step;  // of the expansion, or -1

  explicit Parts(const Task& task)
      : projection(task.span.count == 3 ? &task.layer() : nullptr),
        expansion(&task.layer(task.span.count - 2)),
        reduction(&task.last()),
        skip_step(WholeOperandStep(*task.region, *expansion, 1)) {}

  // The tensor that the expansion's epilogue reads, and the one that the kernel reads for it.
  // Without a skip, any tensor will do.
  int Added() const {
    return skip_step < 0 ? expansion->output : expansion->epilogue[skip_step].tensor;
  }
  int Skip() const { return projection ? projection->input : Added(); }
};

bool IsPlainProduct(const Region& region, const Layer& layer) {
  const Window& window = layer.window;
  return SuitsTensorCores(region, layer) && layer.groups == 1 && layer.given_weights < 0 &&
         window.taps() == 1 && !window.padded() && window.y.stride * window.x.stride == 1;
}

// Whether a layer's output is a whole tensor, which the rest of the task reads just once.
bool IsHandedOn(const Task& task, int index) {
  const int tensor = task.layer(index).output;
  int uses = 0;
  for (int later = index + 1; later < task.span.count; ++later) {
    for (int read : ReadsOf(task.layer(later))) uses += task.region->HostOf(read) == tensor;
  }
  return uses == 1 && task.region->tensors[tensor].in_arena();
}

bool IsChain(const Task& task) {
  const Region& region = *task.region;
  size_t steps = 0;
  for (int i = 0; i < task.span.count; ++i) {
    if (!IsPlainProduct(region, task.layer(i))) return false;
    if (i + 1 < task.span.count && !IsHandedOn(task, i)) return false;
    steps += task.layer(i).epilogue.size();
  }
  const Parts parts(task);
  if (const Layer* projection = parts.projection) {
    if (parts.Added() != projection->output || Slabs(region, projection->input) > kMostSlabs ||
        WritesOf(region, task.span).front() == projection->output) {
      return false;
    }
  }
  return steps <= kMaxKernelSteps && parts.reduction->input == parts.expansion->output &&
         Slabs(region, parts.expansion->input) <= kMostSlabs &&
         Slabs(region, parts.reduction->output) <= kMostSlabs;
}

int64_t SharedBytes(const Task& task, const Shape& shape, const cuda::Gpu& gpu) {
  int64_t bytes = kChainBarrierBytes;
  if (gpu.card().copies_ahead) bytes += shape.warpgroups * shape.stages * kSlabBytes;
  for (int i = 0; i < task.span.count; ++i) {
    const Layer& layer = task.layer(i);
    bytes += Slabs(*task.region, layer.output) *
             (int64_t{kSlabBytes} * Slabs(*task.region, layer.input) +
              64 * 4 * ConstantsPerChannel(layer));
  }
  return bytes;
}

// Appends a layer's weights as the kernel keeps them in shared memory.
void AppendWeights(std::vector<char>& image, const Region& region, const Layer& layer) {
  const int depth = region.tensors[layer.input].padded_channels();
  const int filters = region.tensors[layer.output].padded_channels();
  const int columns = 64 * Slabs(region, layer.output),
            words = Slabs(region, layer.input) * columns * 16;
  const size_t start = image.size();
  image.resize(start + 4 * words);
  for (int word = 0; word < words; ++word) {
    // A thread holds 16 channels in a row. wgmma takes 4 of every 16 inputs from it, and gives it 2
    // of every 8 columns.
    const int channel = word / 16 / columns * 64 + word % 4 * 16 + word / 4 % 4 * 4;
    const int column = word / 16 % columns;
    const int filter = column / 64 * 64 + column % 8 / 2 * 16 + column % 64 / 8 * 2 + column % 2;
    if (filter >= filters || channel >= depth) continue;
    const int swizzled = word ^ (word / 32 % 4 * 4);
    std::memcpy(&image[start + 4 * swizzled],
                region.Data<char>(layer.weights) + filter * depth + channel, 4);
  }
}

SourceBuilder DefineChain(const Task& task) {
  const Region& region = *task.region;
  const Parts parts(task);
  const auto& [projection, expansion, reduction, skip_step] = parts;
  const Tensor &source = region.tensors[expansion->input], &skip = region.tensors[parts.Skip()];
  const Tensor &projected = region.tensors[parts.Added()],
               &input = region.tensors[reduction->input];
  const std::vector<Step> first_steps = projection ? projection->epilogue : std::vector<Step>{};
  const int second_step = first_steps.size(), third_step = second_step + expansion->epilogue.size();
  SourceBuilder definitions;
  return definitions.Define("Source", source)
      .Define("Skip", skip)
      .Define("Projected", projected)
      .Define("Input", input)
      .Define("Output", task.output())
      .Define(reduction->window)
      .Define(SavedLayout(region, *reduction))
      .Define("kHasSkip", skip_step >= 0)
      .Define("kProjects", projection != nullptr)
      .Define("kStoresInput", WritesOf(region, task.span).size() > 1)
      .Define("kProjectionHasZeroPoint", projection && projection->zero_point != 0)
      .Define("kExpansionHasZeroPoint", expansion->zero_point != 0)
      .Define("kHasZeroPoint", reduction->zero_point != 0)
      .Define("ProjectionEpilogue", {region, first_steps, skip.dtype, projected})
      .Define("ExpansionEpilogue",
              {region, expansion->epilogue, source.dtype, input, second_step, skip_step})
      .Define("Epilogue", {region, reduction->epilogue, input.dtype, task.output(), third_step});
}

void SetTensors(const Parts& parts, const Memory& memory, KernelParams& params) {
  auto corrections = [&](const Layer* layer) {
    return layer ? memory.Data<int>(layer->corrections) : nullptr;
  };
  params.input = cuda::Pointer(memory.tensors[parts.expansion->input]);
  params.chain = {
      cuda::Pointer(memory.tensors[parts.Skip()]),
      cuda::Pointer(memory.tensors[parts.expansion->output]),
      {corrections(parts.projection), corrections(parts.expansion), corrections(parts.reduction)}};
}

class Chain final : public KernelTactic {
 public:
  const char* name() const override { return "chain"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    for (int count : {3, 2}) {
      const Task task{&region, {first, count}, 1};
      if (gpu.has_mma() && task.span.end() <= static_cast<int>(region.layers.size()) &&
          IsChain(task) && !Propose(task, gpu).empty()) {
        return count;
      }
    }
    return 0;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    int budget = gpu.shared_per_block;
    for (int i = 0; i < task.span.count; ++i) budget -= TableBytes(task.layer(i));
    std::vector<Knobs> candidates;
    for (const Shape& shape : ShapesFor(gpu)) {
      // Four warpgroups have 128 registers, which is too few for the sums of two slabs.
      if (shape.warpgroups == 4 && Slabs(*task.region, task.last().output) > 1) continue;
      if (SharedBytes(task, shape, gpu) > budget) continue;
      candidates.push_back({{"warpgroups", shape.warpgroups}, {"stages", shape.stages}});
    }
    return candidates;
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const override {
    const Shape shape{static_cast<int>(knobs.at("warpgroups")),
                      static_cast<int>(knobs.at("stages"))};
    KernelSpec spec;
    spec.file = "conv_chain";
    spec.definitions = DefineChain(task).Define(knobs).Append(
        gpu.has_wgmma() ? "#define USE_WGMMA 1" : "#define USE_WGMMA 0");
    spec.blocks = CeilDiv(task.output_rows(), 64);
    spec.threads = 128 * shape.warpgroups;
    spec.shared_bytes = SharedBytes(task, shape, gpu);
    spec.most_resident = 1;
    spec.make_weights = [task] {
      std::vector<char> image;
      for (int i = 0; i < task.span.count; ++i) AppendWeights(image, *task.region, task.layer(i));
      return image;
    };
    spec.encode_maps = [parts = Parts(task)](const Memory& memory, KernelCall& call) {
      SetTensors(parts, memory, call.params);
    };
    return spec;
  }
};

}  // namespace

const Tactic& ChainTactic() {
  static const Chain tactic;
  return tactic;
}

}  // namespace ci8
