// Calls one program from many threads while it tunes, for ThreadSanitizer. It runs on the fake
// driver, and returns from main with tuning under way.
// Usage: stress_threads PROGRAM CACHE PROGRAM_WITH_OPEN_SIZES
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>

#include "bindings/loaded_program.h"
#include "fake_gpu/machine.h"

extern "C" void FakeSetHook(void (*)(fake::Call*));
extern "C" const char* FakeTakeBreaches();

namespace {

using namespace ci8;

thread_local CUstream own_stream = nullptr;
std::atomic<int> wrong{0};
std::atomic<const char*> fastest{"conv_mma"};

class Caller {
 public:
  explicit Caller(LoadedProgram& program, const Region& region)
      : program_(program), region_(region) {
    own_stream = stream_.get();
  }
  ~Caller() { cuda::Driver().cuStreamSynchronize(own_stream); }

  void OnGpu(int batch, uint64_t tag) {
    uint64_t result;
    CI8_CUDA(cuMemcpyHtoDAsync, input_.get(), &tag, sizeof tag, own_stream);
    Run(batch, cuda::Pointer(input_.get()), cuda::Pointer(output_.get()), kDLCUDA);
    CI8_CUDA(cuMemcpyDtoHAsync, &result, output_.get(), sizeof result, own_stream);
    if (tag % 3 == 0) CI8_CUDA(cuStreamSynchronize, own_stream);
    wrong += result != tag;
  }

  void OnHost(int batch, uint64_t tag) {
    std::vector<uint64_t> input(1 << 16, tag), output(1 << 16);
    Run(batch, input.data(), output.data(), kDLCPU);
    wrong += output[0] != tag;
  }

  // For the fixture that joins an image's pixels to those of a map of half its size.
  void AtHeight(int64_t height) {
    int64_t from[] = {1, 3, height, 4}, to[] = {1, 8, height * 4 + (height + 1) / 2 * 2};
    const DLDataType floats{kDLFloat, 32, 1};
    const DLTensor input{cuda::Pointer(input_.get()), {kDLCUDA, 0}, 4, floats, from, nullptr, 0};
    const DLTensor output{cuda::Pointer(output_.get()), {kDLCUDA, 0}, 3, floats, to, nullptr, 0};
    program_.RunAtSizes(0, {height, 4}, {&input, &output}, [](int) { return own_stream; });
  }

  void Captured(int batch) {
    CUgraph graph;
    CI8_CUDA(cuStreamBeginCapture, own_stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    try {
      Run(batch, cuda::Pointer(input_.get()), cuda::Pointer(output_.get()), kDLCUDA);
    } catch (const std::runtime_error& error) {
      // Other threads may have pushed this size out.
      wrong += !std::strstr(error.what(), "before capturing");
    }
    CI8_CUDA(cuStreamEndCapture, own_stream, &graph);
    const cuda::Graph owned(graph);
  }

 private:
  void Run(int64_t batch, void* input, void* output, DLDeviceType place) {
    auto shape_of = [&](const Port& port) {
      std::vector<int64_t> shape = port.shape;
      shape.insert(shape.begin(), batch);
      return shape;
    };
    auto from = shape_of(region_.inputs[0]), to = shape_of(region_.outputs[0]);
    const DLDataType floats{kDLFloat, 32, 1};
    const DLTensor tensors[] = {
        {input, {place, 0}, static_cast<int>(from.size()), floats, from.data(), nullptr, 0},
        {output, {place, 0}, static_cast<int>(to.size()), floats, to.data(), nullptr, 0}};
    program_.Run(0, {&tensors[0], &tensors[1]}, [](int) { return own_stream; });
  }

  LoadedProgram& program_;
  const Region& region_;
  const cuda::Device::Scope scope_{cuda::Device::Get(0)};
  const cuda::Stream stream_ = cuda::CreateStream();
  const cuda::Buffer input_ = cuda::Allocate(1 << 20), output_ = cuda::Allocate(1 << 20);
};

std::string Ask(LoadedProgram& program, const std::string& name) {
  return LoadedProgram::Ask(*program.FindQuery("cudnn_int8." + name), {});
}

bool ProfileHas(LoadedProgram& program, const char* text) {
  return Ask(program, "profile").find(text) != std::string::npos;
}

bool IsTuned(LoadedProgram& program) { return ProfileHas(program, "\"tuned\":true"); }

std::string Contents(const char* path) {
  std::ostringstream file;
  file << std::ifstream(path, std::ios::binary).rdbuf();
  return file.str();
}

template <class Work>
void OnThreads(int count, Work work) {
  std::vector<std::thread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(work, index);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main(int, char** arguments) {
  const std::string bytes = Contents(arguments[1]);
  const auto* parsed = new Program(bytes);
  const Region& region = parsed->regions()[0];
  Settings settings;
  settings.executor = "cuda";
  settings.cache_folder = arguments[2];
  FakeSetHook([](fake::Call* call) {
    if (std::strstr(call->subject, fastest)) call->microseconds = 1;
    if (std::strcmp(call->entry, "nvrtcCompileProgram") == 0) usleep(2000);
  });

  {
    LoadedProgram program(bytes, settings);
    // One size, through the swap.
    OnThreads(4, [&](int index) {
      Caller caller(program, region);
      for (uint64_t tag = 1, after = 0; after < 20; ++tag, after += IsTuned(program)) {
        index == 0 ? caller.OnHost(2, tag) : caller.OnGpu(2, tag);
        if (index == 1 && tag % 16 == 0) caller.Captured(2);
        usleep(5000);
      }
    });
    // Through the arrival of narrow kernels, which differ since another tactic is fastest by then.
    Caller(program, region).OnGpu(4, 1);
    Ask(program, "wait_for_tuning");
    fastest = "conv_split_k";
    OnThreads(3, [&](int) {
      Caller caller(program, region);
      for (uint64_t tag = 1, after = 0; after < 20; ++tag, after += ProfileHas(program, "narrow")) {
        caller.OnGpu(4, tag);
        usleep(5000);
      }
    });
    // More sizes than it keeps and more streams than it has lanes, while one thread waits.
    OnThreads(11, [&](int index) {
      if (index == 0) return usleep(200'000), void(Ask(program, "wait_for_tuning"));
      Caller caller(program, region);
      for (uint64_t tag = 1; tag <= 24; ++tag) caller.OnGpu(tag % 4 ? 2 : 9 + index + tag / 4, tag);
    });
  }
  // The second load finds tuned sizes in the cache, and prepares for others behind them.
  for (int load = 0; load < 2; ++load) {
    LoadedProgram program(Contents(arguments[3]), settings);
    OnThreads(5, [&](int index) {
      Caller caller(program, region);
      for (int turn = 0; turn < 24; ++turn) {
        caller.AtHeight(turn % 3 ? 2 + 7 * index + turn : 1);
        if (turn % 6 == 0) usleep(100'000);  // tuning starts only in a pause
        if (index == 0 && turn % 12 == 0) Ask(program, "wait_for_tuning");
      }
    });
  }
  const std::string breaches = FakeTakeBreaches();

  settings.cache_folder = "";
  auto* never_freed = new LoadedProgram(bytes, settings);
  Caller(*never_freed, region).OnGpu(2, 1);
  usleep(100'000);
  std::printf("%d wrong; breaches: [%s]; tuned at exit: %d\n", wrong.load(), breaches.c_str(),
              IsTuned(*never_freed));
}
