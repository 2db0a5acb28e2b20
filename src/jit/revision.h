// Names for versions of the code. All follow from its text, so nobody has to raise one.
#pragma once

#include <string>

#include "cuda/nvrtc.h"

namespace ci8 {

// A digest of everything in src/. The build writes it.
extern const char kSourceDigest[];

// Changes with any part of the runtime, and with NVRTC.
std::string RuntimeRevision();

// The name of a kernel's cubin in the cache. It covers all that NVRTC is given: its options, the
// source, and the files that this includes, but no other kernel's.
std::string CubinKey(const std::string& source, cuda::Target target);

}  // namespace ci8
