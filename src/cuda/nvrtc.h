#pragma once

#include <string>
#include <vector>

#include "cuda/device.h"

namespace ci8::cuda {

struct SourceFile {
  const char* name;
  const char* text;
};

// What to compile for. Code for a real card is a cubin, since a driver older than NVRTC could not
// read its PTX.
struct Target {
  int architecture;
  bool ptx;

  Target(int architecture, bool ptx = false) : architecture(architecture), ptx(ptx) {}
};

// A stand-in runs the older card's own PTX, if there is an NVRTC to make it for this driver.
Target TargetOf(const Gpu& gpu);

// Of the NVRTC that serves an architecture, or any if that is 0: the newest that the driver runs.
// The version is as in "13.0". Both load it, or throw and say what to install.
std::string NvrtcVersion(int architecture = 0);
std::string NvrtcPath(int architecture = 0);

// Loads that of one major version of CUDA, if it is there, for a library that needs it.
void PreloadNvrtc(int major);

// What CompileCubin passes to NVRTC.
std::vector<std::string> NvrtcOptions(Target target);

// Needs no GPU.
std::string CompileCubin(const std::string& source, const std::vector<SourceFile>& includes,
                         Target target);

// The most that any kernel of a source takes.
struct Resources {
  int registers, spilled_bytes, static_shared_bytes;
};
Resources CompileForResources(const std::string& source, const std::vector<SourceFile>& includes,
                              int architecture);

}  // namespace ci8::cuda
