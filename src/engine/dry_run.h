// What the engine would do with a program, found out without a GPU. Both return JSON.
#pragma once

#include <string>
#include <vector>

#include "program/program.h"

namespace ci8 {

// For each region, its arena's size, and each layer with the graph that cuDNN would get.
std::string DescribeProgram(const Program& program, int batch);

// Compiles the kernels that a typical GPU of this architecture would try, at most `most` of each
// tactic for each distinct layer, and lists them. Throws if one does not compile.
std::string CompileKernels(const Program& program, int batch, int architecture, int most,
                           const std::vector<std::string>& tactics);

}  // namespace ci8
