// Hopper's wgmma for float16, with the left side in registers. Each of four warps brings 16 rows,
// and both operands and sums lie among its lanes as they do for mma.sync.
#pragma once

#include "tensor.cuh"

namespace ci8 {

// The right side, in unswizzled squares of eight by eight elements. Strides are in bytes.
template <int kColumnStride, int kDepthStride, bool kColumnsAreAdjacent>
struct Squares {
  unsigned address;

  unsigned long long Descriptor() const {
    constexpr unsigned long long kStrides = (kColumnStride / 16ull) << 32 | kDepthStride / 16 << 16;
    return kStrides | (address & 0x3FFFF) / 16;
  }
};

#define CI8_FLOATS_8(i)                                                                      \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define CI8_WGMMA_F16(shape, operands, accumulate, transpose, ...)                                \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " accumulate                                       \
               ", 0;"                                                                             \
               "wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands                     \
               ", p, 1, 1, " transpose "; }"                                                      \
               : __VA_ARGS__                                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.Descriptor()), "r"(int(adds)), \
                 "n"(int(kAdjacent)))
#define CI8_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define CI8_NAMES_16 CI8_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define CI8_NAMES_32 CI8_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"

// Starts a product over a depth of 16, for a multiple of 16 columns.
template <int kColumns, int kColumnStride, int kDepthStride, bool kAdjacent>
void StartProduct(float* sums, const unsigned (&a)[4],
                  Squares<kColumnStride, kDepthStride, kAdjacent> b, bool adds) {
  constexpr int kNow = kColumns >= 64 ? 64 : kColumns >= 32 ? 32 : 16;
  if constexpr (kNow == 64) {
    CI8_WGMMA_F16("m64n64k16", "{" CI8_NAMES_32 "}, {%32,%33,%34,%35}, %36", "%37", "%38",
                  CI8_FLOATS_8(0), CI8_FLOATS_8(8), CI8_FLOATS_8(16), CI8_FLOATS_8(24));
  } else if constexpr (kNow == 32) {
    CI8_WGMMA_F16("m64n32k16", "{" CI8_NAMES_16 "}, {%16,%17,%18,%19}, %20", "%21", "%22",
                  CI8_FLOATS_8(0), CI8_FLOATS_8(8));
  } else {
    CI8_WGMMA_F16("m64n16k16", "{" CI8_NAMES_8 "}, {%8,%9,%10,%11}, %12", "%13", "%14",
                  CI8_FLOATS_8(0));
  }
  b.address += kNow / 8 * kColumnStride;
  if constexpr (kNow < kColumns) StartProduct<kColumns - kNow>(sums + kNow / 2, a, b, adds);
}

// Runs the products that `start` starts, whose sums are these, to their end.
template <int kSums, class Start>
void RunProducts(float* sums, Start start) {
  // The compiler must not move a use of the sums in among the products.
  auto pin = [&] {
#pragma unroll
    for (int i = 0; i < kSums; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  };
  pin();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin();
}

}  // namespace ci8
