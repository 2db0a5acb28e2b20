// A module's kind names its program's format version. Copies of several releases may meet in one
// process, and whichever registers a kind first loads all programs of that version.
#pragma once

#include <dlfcn.h>

#include <cstring>
#include <string>

#include "program/program.h"

namespace ci8 {

inline std::string KindOf(uint32_t version) { return "cudnn_int8_v" + std::to_string(version); }

inline std::string KindOf(const Program& program) {
  uint32_t version;
  std::memcpy(&version, program.bytes().data() + 4, sizeof version);
  return KindOf(version);
}

// For the library that a registry points into.
inline void KeepThisLibraryLoaded() {
  static const char inside = 0;
  Dl_info info;
  if (dladdr(&inside, &info)) dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

}  // namespace ci8
