#include "cuda/cards.h"

#include <algorithm>

#include "support/error.h"

namespace ci8::cuda {

const std::vector<Card>& AllCards() {
  constexpr auto kDp4a = Products::kDp4a, kMma = Products::kMma, kWgmma = Products::kWgmma;
  // Before 12.4, NVRTC has no wgmma of unsigned by signed bytes.
  // clang-format off
  static const auto* cards = new std::vector<Card>{
      //                    SMs  shared KiB threads products width copies early  cuDNN  NVRTC  CUDA
      {61,  "GTX 1080 Ti",  28,  48,  96,   2048,   kDp4a,   512,  false, false, false, 12000, 12},
      {70,  "V100",         80,  96,  96,   2048,   kDp4a,   256,  false, false, false, 12000, 12},
      {75,  "T4",           40,  64,  64,   1024,   kMma,    1024, false, false, true,  12000, 0},
      {80,  "A100",         108, 163, 164,  2048,   kMma,    2048, true,  false, true,  12000, 0},
      {86,  "A10",          72,  99,  100,  1536,   kMma,    1024, true,  false, true,  12000, 0},
      {87,  "AGX Orin",     16,  163, 164,  1536,   kMma,    2048, true,  false, true,  12000, 0},
      {89,  "L4",           58,  99,  100,  1536,   kMma,    1024, true,  false, true,  12000, 0},
      {90,  "H100",         132, 227, 228,  2048,   kWgmma,  4096, true,  true,  true,  12040, 0},
      {100, "B200",         148, 227, 228,  2048,   kMma,    8192, true,  true,  true,  12080, 0},
      {120, "RTX 5090",     170, 99,  100,  1536,   kMma,    1024, true,  true,  true,  12080, 0}};
  // clang-format on
  return *cards;
}

const Card& CardOf(int architecture) {
  const std::vector<Card>& cards = AllCards();
  const auto found = std::find_if(cards.rbegin(), cards.rend(), [&](const Card& card) {
    return card.architecture <= architecture;
  });
  if (found == cards.rend()) {
    throw std::runtime_error(Concat("compute capability ", architecture / 10, ".",
                                    architecture % 10,
                                    " has no int8 instructions: 6.1 or later is needed"));
  }
  return *found;
}

}  // namespace ci8::cuda
