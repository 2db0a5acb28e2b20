// How attention_mma.cu gets the biases of its scores.
#pragma once

#include <vector>

#include "program/program.h"

namespace ci8 {

// Each bias has its bit in one of these.
struct ScoreBiases {
  int by_key = 0;    // the same for all queries, so a block reads it once
  int tabled = 0;    // constant, so summed ahead
  int by_score = 0;  // read through its view

  ScoreBiases(const Region& region, const Layer& attention);
};

// First, where each group's sums start, in units of 16 bytes. Groups with equal sums share them, so
// that they stay in L1. The sums are exponents of 2, in tiles of 16 queries by 8 keys, and each
// lane finds its four of a tile side by side.
std::vector<int32_t> BiasTable(const Region& region, const Layer& attention);

}  // namespace ci8
