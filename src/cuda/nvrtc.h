#pragma once

#include <string>
#include <vector>

namespace ci8::cuda {

struct SourceFile {
  const char* name;
  const char* text;
};

// Loads NVRTC and names its version, as in "13.0".
std::string NvrtcVersion();

// What CompileCubin passes to NVRTC.
std::vector<std::string> NvrtcOptions(int architecture);

// Compiles to a cubin, never PTX, which a driver older than NVRTC could not read. Needs no GPU.
std::string CompileCubin(const std::string& source, const std::vector<SourceFile>& includes,
                         int architecture);

}  // namespace ci8::cuda
