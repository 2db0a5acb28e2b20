// What an epilogue needs of shared memory, in the kernels for Hopper.
#pragma once

#include <algorithm>

#include "kernels/common/params.h"
#include "program/program.h"

namespace ci8 {

// The first step that reads an arena tensor in the output's shape, whose elements have at most
// `most_bytes`, or -1.
inline int WholeOperandStep(const Region& region, const Layer& layer, int most_bytes) {
  for (size_t i = 0; i < layer.epilogue.size(); ++i) {
    if (layer.epilogue[i].tensor < 0) continue;
    const Tensor& added = region.tensors[layer.epilogue[i].tensor];
    if (added.aligned() && SizeOf(added.dtype) <= most_bytes &&
        added.SameShape(region.tensors[layer.output]))
      return i;
  }
  return -1;
}

// Tables come first in shared memory, and the rest starts on the next kibibyte.
inline int TableBytes(const Layer& layer) {
  const auto tables = std::count_if(layer.epilogue.begin(), layer.epilogue.end(),
                                    [](const Step& step) { return step.table.size > 0; });
  return RoundUp(tables * kMaxTableBytes, 1024);
}

// The four-byte constants that the epilogue reads for each channel.
inline int ConstantsPerChannel(const Layer& layer) {
  int count = layer.zero_point != 0 && !layer.window.padded();
  for (const Step& step : layer.epilogue) count += (step.scales.size > 0) + (step.biases.size > 0);
  return count;
}

}  // namespace ci8
