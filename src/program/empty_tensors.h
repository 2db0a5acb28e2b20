// An open size may be 0, and no layer runs on an empty tensor.
#pragma once

#include "program/read.h"

namespace ci8 {

// Takes the region's empty ports away, and gives it the layers that the other results need.
// A sum or a product over no elements becomes one over a single 0.
void ReadNeededLayers(const saved::Json& layers, Region& region);

// Gives each one element. For after validation, which has shown that nothing reads them.
void FillEmptyTensors(Region& region);

}  // namespace ci8
