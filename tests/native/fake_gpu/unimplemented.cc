// Each entry point that the runtime binds, as a weak symbol that fails when it is called. So the
// runtime loads even if driver.cc lacks one.
#include "cuda/driver.h"
#include "machine.h"

#define DEFINE_FALLBACK(name)                                                   \
  __attribute__((weak)) CUresult Fallback##name() asm(CI8_QUOTE(name));         \
  CUresult Fallback##name() {                                                   \
    return fake::Machine::Get().Serve(#name, [](fake::Machine&) {               \
      throw fake::Misuse{CUDA_ERROR_NOT_SUPPORTED, "the fake driver lacks it"}; \
    });                                                                         \
  }

CI8_DRIVER_ENTRIES(DEFINE_FALLBACK)
