#include "tuner/trial.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"
#include "tactics/common/graph_queue.h"

namespace ci8 {
namespace {

constexpr double kTimedMicroseconds = 300, kLongestStall = 10'000;
constexpr int kCudnnHostMicroseconds = 60;  // for one launch, at most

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

void NamingLayer(const Task& task, const std::function<void()>& work) {
  auto named = [&](const std::exception& error) {
    return Concat("while tuning layer '", task.layer().name, "': ", error.what());
  };
  try {
    work();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(named(error));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(named(error));
  }
}

std::vector<std::unique_ptr<Runner>> BuildBaseline(const Task& task, Toolchain& toolchain) {
  std::vector<std::unique_ptr<Runner>> baseline;
  NamingLayer(task, [&] {
    for (int i = 0; i < task.span.count; ++i) {
      const Task single{task.region, {task.span.first + i, 1}, task.batch};
      const Tactic& tactic = BaselineTactic(single.layer());
      baseline.push_back(tactic.Build(single, tactic.Candidates(single, toolchain)[0], toolchain));
    }
  });
  return baseline;
}

std::string TestData::Source(const cuda::Gpu& gpu) {
  return SourceBuilder().Build("trial", gpu.feature_level);
}

TestData::TestData(Toolchain& toolchain)
    : module_(toolchain.Kernels(Source(toolchain.gpu()))),
      counts_(cuda::Allocate(sizeof(Mismatch))),
      gpu_(QuietGpu::Of(toolchain.device())) {}

void TestData::Launch(const char* kernel, std::vector<void*> arguments, CUstream stream) const {
  CUfunction function;
  CI8_CUDA(cuModuleGetFunction, &function, module_->get(), kernel);
  const CUlaunchConfig config{1024, 1, 1, 256, 1, 1, 0, stream, nullptr, 0};
  CI8_CUDA(cuLaunchKernelEx, &config, function, arguments.data(), nullptr);
}

void TestData::Pause(int microseconds, CUstream stream) const {
  int64_t clocks = microseconds * int64_t{2000};
  Launch("Pause", {&clocks}, stream);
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

bool Trial::CheckOutput() const {
  bool same_bits = true;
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
    same_bits &= different == 0;
    if (same_bits && IsFloat(output.dtype)) {
      Tensor bytes = output;
      bytes.dtype = DType::kUInt8, bytes.height *= SizeOf(output.dtype);
      same_bits = !data_
                       .Compare(bytes, task_.batch, result.actual.get(), result.expected.get(), 0,
                                0, stream_.get())
                       .different;
    }
  }
  return same_bits;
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

bool Trial::Check(const Runner& runner) {
  try {
    ReserveWorkspace(runner);
  } catch (const OutOfMemory&) {
    throw NoRoomForWorkspace();
  }
  for (const Result& result : results_) PlaceOutput(result.tensor, result.actual);
  StreamQueue queue(stream_.get());
  runner.Launch(memory_, queue);
  return CheckOutput();
}

double Trial::Measure(const Runner& runner, bool uses_cudnn, double best) {
  const CUstream stream = stream_.get();
  auto launch = [&](int runs, auto&& queue) {
    for (int i = 0; i < runs; ++i) runner.Launch(memory_, queue);
  };
  auto time_of = [&](const std::function<void()>& warm_up, const std::function<void()>& timed) {
    const double time = data_.gpu().Time(stream, warm_up, timed);
    if (!(time > 0) || std::isinf(time))
      throw std::runtime_error(Concat("an impossible time of ", time, " us"));
    return time;
  };
  auto time_once = [&] { return time_of([] {}, [&] { launch(1, StreamQueue(stream)); }); };

  // A launch from the host adds tens of microseconds at most. Another process on the GPU can add
  // far more, so a candidate is not dropped for one slow run.
  double time = time_once();
  if (time >= 3 * best + 100 && time < kLongestStall) time = std::min(time, time_once());
  if (time >= 3 * best + 100) return time;

  // Back to back in a graph, as in a network. Directions alternate there too, but each layer reads
  // another's output; here that would find too much of its own input in L2. A graph of cuDNN's work
  // would need a capture, so its launches queue up behind a pause instead.
  const int runs = std::clamp(kTimedMicroseconds / std::min(time, best), 4.0, 24.0);
  CapturedGraph graph;
  if (!uses_cudnn) {
    GraphQueue queue;
    launch(runs, queue);
    graph = queue.Finish();
  }
  auto run_all = [&] { uses_cudnn ? launch(runs, StreamQueue(stream)) : graph.Launch(stream); };
  auto warm_up = [&] {
    if (!uses_cudnn) return run_all();
    data_.Pause((runs + 2) * kCudnnHostMicroseconds, stream);
    launch(2, StreamQueue(stream));
  };
  for (int repeat = 0; repeat < 3; ++repeat)
    time = std::min(time, time_of(warm_up, run_all) / runs);
  CheckOutput();
  return time;
}

}  // namespace ci8
