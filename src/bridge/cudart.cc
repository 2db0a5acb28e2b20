// Passes for libcudart.so.13, and hands each call to CUDA 12's. apache-tvm's wheel is linked to the
// former, which refuses a driver older than 580. It has only the functions that TVM calls.
#include <dlfcn.h>

#include <cstdint>
#include <cstring>

namespace {

using Word = std::uintptr_t;
using Function = Word (*)(Word, Word, Word, Word, Word, Word);

// The package has loaded the library before this one.
Function Find(const char* name) {
  return reinterpret_cast<Function>(dlsym(dlopen("libcudart.so.12", RTLD_LAZY), name));
}

}  // namespace

#pragma GCC visibility push(default)

// These are the same in both versions. None takes more than six integers or pointers, so all
// their arguments are in registers, and unused ones do no harm.
#define CI8_FORWARD(name)                                                \
  extern "C" Word name(Word a, Word b, Word c, Word d, Word e, Word f) { \
    static const Function real = Find(#name);                            \
    return real(a, b, c, d, e, f);                                       \
  }

CI8_FORWARD(cudaDeviceGetAttribute)
CI8_FORWARD(cudaEventCreate)
CI8_FORWARD(cudaEventDestroy)
CI8_FORWARD(cudaEventElapsedTime)
CI8_FORWARD(cudaEventRecord)
CI8_FORWARD(cudaEventSynchronize)
CI8_FORWARD(cudaFree)
CI8_FORWARD(cudaFreeHost)
CI8_FORWARD(cudaGetDevice)
CI8_FORWARD(cudaGetDeviceCount)
CI8_FORWARD(cudaGetErrorName)
CI8_FORWARD(cudaGetErrorString)
CI8_FORWARD(cudaGetLastError)
CI8_FORWARD(cudaGraphDestroy)
CI8_FORWARD(cudaGraphExecDestroy)
CI8_FORWARD(cudaGraphInstantiate)
CI8_FORWARD(cudaGraphLaunch)
CI8_FORWARD(cudaMalloc)
CI8_FORWARD(cudaMallocHost)
CI8_FORWARD(cudaMemGetInfo)
CI8_FORWARD(cudaMemcpyAsync)
CI8_FORWARD(cudaMemcpyPeerAsync)
CI8_FORWARD(cudaPeekAtLastError)
CI8_FORWARD(cudaSetDevice)
CI8_FORWARD(cudaStreamBeginCapture)
CI8_FORWARD(cudaStreamCreate)
CI8_FORWARD(cudaStreamCreateWithFlags)
CI8_FORWARD(cudaStreamDestroy)
CI8_FORWARD(cudaStreamEndCapture)
CI8_FORWARD(cudaStreamSynchronize)
CI8_FORWARD(cudaStreamWaitEvent)

// The two structures agree up to maxGridSize. TVM reads only the size of the memory, which is
// before.
extern "C" int cudaGetDeviceProperties(void* properties, int device) {
  constexpr int kCommonBytes = 348;
  static const Function real = Find("cudaGetDeviceProperties_v2");
  Word older[256] = {};
  const int result = real(reinterpret_cast<Word>(older), device, 0, 0, 0, 0);
  std::memcpy(properties, older, kCommonBytes);
  return result;
}

#pragma GCC visibility pop
