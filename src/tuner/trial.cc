#include "tuner/trial.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace ci8 {
namespace {

constexpr double kTimedMicroseconds = 300, kLongestStall = 10'000;

int64_t Elements(const Tensor& tensor, int batch) {
  return tensor.bytes(batch) / SizeOf(tensor.dtype);
}

// The float that is one step of the quantization that a layer begins with, if it does.
float QuantizationStep(const Layer& layer) {
  const bool scales = !layer.epilogue.empty() && layer.epilogue[0].kind == Step::Kind::kAffine &&
                      std::isnormal(layer.epilogue[0].scale);
  return layer.op == Layer::Op::kPointwise && scales ? 1 / layer.epilogue[0].scale : 1.f / 32;
}

double LargestScale(const Region& region, const Step& step) {
  if (!step.scales) return std::abs(step.scale);
  const float* scales = region.Data<float>(step.scales);
  const auto [low, high] = std::minmax_element(scales, scales + step.scales.size / sizeof(float));
  return std::max(-*low, *high);
}

// What the arithmetic contract allows: each rounding may land one step off, on a thousandth of the
// elements, and later steps scale that error.
struct Allowance {
  float distance = 0;
  int roundings = 0;
  int one_in = 1000;

  explicit Allowance(const Task& task) {
    if (task.main().op == Layer::Op::kAttention) StartFromAttention(*task.region, task.main());
    for (int i = 0; i < task.span.count; ++i) {
      for (const Step& step : task.layer(i).epilogue) Follow(*task.region, step);
    }
    if (IsFloat(task.output().dtype)) distance = INFINITY, ++roundings;
  }

  // Its weights may be rounded to float16. That error is small beside the range of the values, but
  // far larger than float32's, so it carries more results over a step of a quantization.
  void StartFromAttention(const Region& region, const Layer& layer) {
    const View& values = layer.views[2];
    const float unit = IsFloat(region.tensors[values.tensor].dtype) ? QuantizationStep(layer) : 1;
    distance = 1e-3f * 256 * unit * std::abs(values.scale);
    for (const Step& step : layer.epilogue) {
      if (step.kind == Step::Kind::kRound || step.is_integer()) one_in = 16;
    }
  }

  void Follow(const Region& region, const Step& step) {
    const bool bounded = distance > 0 && !std::isinf(distance);
    switch (step.traits().error) {
      case StepTraits::kKeepsError:
        break;
      case StepTraits::kScalesError:
        if (bounded) distance *= LargestScale(region, step);
        break;
      case StepTraits::kRounds:
        distance = std::floor(distance) + 1, ++roundings;
        break;
      case StepTraits::kLooksUp:
        distance = INFINITY, ++roundings;
        break;
      case StepTraits::kUnboundedError:
        if (bounded) distance = INFINITY;  // only the count of errors is bounded
        break;
    }
  }
};

// Float sums depend on their order, so their error goes with their terms and not with the result.
float NoiseOf(const Task& task, bool tf32) {
  if (task.main().op == Layer::Op::kReduce || task.main().op == Layer::Op::kNormalize) return 1e-5f;
  const DType dtype = task.region->tensors[task.main().input].dtype;
  if (task.main().op == Layer::Op::kAttention) return 1e-3f;
  if (task.main().op == Layer::Op::kProduct) return IsFloat(dtype) ? 1e-4f : 0;
  if (task.main().op != Layer::Op::kConv || !IsFloat(dtype)) return 0;
  return dtype == DType::kFloat16 || tf32 ? 1e-3f : 1e-5f;
}

}  // namespace

TestData::TestData(Toolchain& toolchain)
    : module_(toolchain.Kernels(SourceBuilder().Build("trial", toolchain.gpu().feature_level))),
      counts_(cuda::Allocate(sizeof(Mismatch))) {}

void TestData::Launch(const char* kernel, std::vector<void*> arguments, CUstream stream) const {
  CUfunction function;
  CI8_CUDA(cuModuleGetFunction, &function, module_->get(), kernel);
  const CUlaunchConfig config{1024, 1, 1, 256, 1, 1, 0, stream, nullptr, 0};
  CI8_CUDA(cuLaunchKernelEx, &config, function, arguments.data(), nullptr);
}

cuda::Buffer TestData::Random(const Task& reader, int tensor, CUstream stream) const {
  const Tensor& shape = reader.region->tensors[tensor];
  cuda::Buffer buffer = cuda::Allocate(shape.bytes(reader.batch));
  CUdeviceptr data = buffer.get();
  int64_t count = Elements(shape, reader.batch);
  int type = static_cast<int>(shape.dtype);
  float unit = QuantizationStep(reader.layer());
  Launch("Fill", {&data, &count, &type, &unit, &tensor}, stream);
  return buffer;
}

TestData::Mismatch TestData::Compare(const Tensor& tensor, int batch, CUdeviceptr actual,
                                     CUdeviceptr expected, float limit, float noise,
                                     CUstream stream) const {
  CUdeviceptr counts = counts_.get();
  int64_t count = Elements(tensor, batch);
  int type = static_cast<int>(tensor.dtype);
  Mismatch mismatch;
  CI8_CUDA(cuMemsetD8Async, counts, 0, sizeof mismatch, stream);
  if (noise) Launch("FindLargest", {&expected, &count, &type, &counts}, stream);
  Launch("Compare", {&actual, &expected, &count, &type, &limit, &noise, &counts}, stream);
  CI8_CUDA(cuMemcpyDtoHAsync, &mismatch, counts, sizeof mismatch, stream);
  CI8_CUDA(cuStreamSynchronize, stream);
  return mismatch;
}

Trial::Trial(const Task& task, const std::vector<std::unique_ptr<Runner>>& baseline,
             const TestData& data, CUdeviceptr constants, bool tf32)
    : task_(task), data_(data), noise_(NoiseOf(task, tf32)), memory_(*task.region, constants) {
  const Region& region = *task.region;
  for (int tensor : task.Reads()) {
    if (region.tensors[tensor].storage == Storage::kConstant) continue;
    buffers_.push_back(data.Random(task, tensor, stream_.get()));
    memory_.tensors[tensor] = buffers_.back().get() + region.tensors[tensor].offset_in_host();
  }
  for (const auto& runner : baseline) ReserveWorkspace(*runner);
  std::vector<cuda::Buffer> outputs;
  const Drain drain(stream_.get());
  StreamQueue queue(stream_.get());
  for (int i = 0; i < task.span.count; ++i) {
    const int tensor = task.layer(i).output;
    PlaceOutput(tensor,
                outputs.emplace_back(cuda::Allocate(region.tensors[tensor].bytes(task.batch))));
    baseline[i]->Launch(memory_, queue);
  }
  CI8_CUDA(cuStreamSynchronize, stream_.get());
  const std::vector<int> writes = WritesOf(region, task.span);
  for (int i = 0; i < task.span.count; ++i) {
    const int tensor = task.layer(i).output;
    if (std::count(writes.begin(), writes.end(), tensor))
      results_.push_back({tensor, i + 1, std::move(outputs[i]), {}});
  }
  outputs.clear();
  for (Result& result : results_)
    result.actual = cuda::Allocate(region.tensors[result.tensor].bytes(task.batch));
}

// The poison shows what a kernel left out, and that it kept off the rest of a slice's host.
void Trial::PlaceOutput(int tensor, const cuda::Buffer& buffer) {
  const Tensor& output = task_.region->tensors[tensor];
  const unsigned char poison = IsFloat(output.dtype) ? 0xFF : 0x5A;
  CI8_CUDA(cuMemsetD8Async, buffer.get(), poison, output.bytes(task_.batch), stream_.get());
  memory_.tensors[tensor] = buffer.get() + output.offset_in_host();
}

void Trial::CheckOutput() const {
  for (const Result& result : results_) {
    const Task maker{task_.region, {task_.span.first, result.layers}, task_.batch};
    const Tensor& output = maker.output();
    const Allowance allowed(maker);
    const auto [different, far, largest] =
        data_.Compare(output, task_.batch, result.actual.get(), result.expected.get(),
                      allowed.distance, noise_, stream_.get());
    const int64_t count = maker.output_rows() * std::min(output.padded_channels(), output.pitch());
    if (far > 0 ||
        static_cast<int64_t>(different) > allowed.roundings * CeilDiv(count, allowed.one_in)) {
      throw WrongOutput(Concat(different, " of ", count, " elements differ"));
    }
  }
}

void Trial::CheckDeviceAlive(const std::string& tactic) const {
  try {
    CI8_CUDA(cuStreamSynchronize, stream_.get());
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(
        Concat("tactic '", tactic, "' crashed the GPU context (", error.what(),
               "). Start again with the other tactics in TVM_CUDNN_INT8_TACTICS"));
  }
}

void Trial::ReserveWorkspace(const Runner& runner) {
  if (runner.workspace_size() <= workspace_size_) return;
  workspace_ = cuda::Allocate(runner.workspace_size());
  workspace_size_ = runner.workspace_size();
  memory_.workspace = workspace_.get();
}

double Trial::Measure(const Runner& runner, double best) {
  try {
    ReserveWorkspace(runner);
  } catch (const OutOfMemory&) {
    throw NoRoomForWorkspace();
  }
  const CUstream stream = stream_.get();
  for (const Result& result : results_) PlaceOutput(result.tensor, result.actual);
  auto run_once = [&] {
    StreamQueue queue(stream);
    runner.Launch(memory_, queue);
  };
  run_once();
  CheckOutput();

  // A launch from the host adds tens of microseconds at most. Another process on the GPU can add
  // far more, so a candidate is not dropped for one slow run.
  auto time_of = [&](const std::function<void()>& enqueue) {
    const double time = TimeOnStream(stream, enqueue);
    if (!(time > 0) || std::isinf(time))
      throw std::runtime_error(Concat("an impossible time of ", time, " us"));
    return time;
  };
  double time = time_of(run_once);
  if (time >= 3 * best + 100 && time < kLongestStall) time = std::min(time, time_of(run_once));
  if (time < 3 * best + 100) {
    // Back to back in a graph, as in a network. Directions alternate there too, but each layer
    // reads another's output; here that would find too much of its own input in L2.
    const int runs = std::clamp(kTimedMicroseconds / std::min(time, best), 4.0, 24.0);
    const CapturedGraph graph([&](StreamQueue& queue) {
      for (int i = 0; i < runs; ++i) runner.Launch(memory_, queue);
    });
    for (int repeat = 0; repeat < 3; ++repeat) {
      graph.Launch(stream);
      time = std::min(time, time_of([&] { graph.Launch(stream); }) / runs);
    }
    CheckOutput();
  }
  return time;
}

}  // namespace ci8
