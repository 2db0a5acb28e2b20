// The fake NVRTC. A cubin is its source, followed by the options in a comment.
#include <nvrtc.h>

#include <cstring>

#include "machine.h"

struct _nvrtcProgram {
  std::string text;
};

nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, NVRTC_SUCCESS; }

const char* nvrtcGetErrorString(nvrtcResult) { return "fake NVRTC error"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  return *program = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  fake::LeaveInCLocale();
  if (program->text.empty()) return NVRTC_SUCCESS;  // it only warms the library up
  program->text += "// options:";
  for (int i = 0; i < count; ++i) program->text += std::string(" ") + options[i];
  return static_cast<nvrtcResult>(fake::Announce("nvrtcCompileProgram", program->text).error);
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) { return *size = 1, NVRTC_SUCCESS; }

nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) { return *log = 0, NVRTC_SUCCESS; }

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return *size = program->text.size() + 1, NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  return std::strcpy(cubin, program->text.c_str()), NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  return nvrtcGetCUBINSize(program, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) { return nvrtcGetCUBIN(program, ptx); }
