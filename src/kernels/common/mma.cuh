// mma.sync, of bytes or float16. An instruction takes 16 rows and 8 columns over 32 bytes of depth.
// Lane 4 g + t holds words of rows g and g + 8 and of column g, and gets their sums with columns
// 2 t and 2 t + 1. Turing takes the product in smaller parts.
#pragma once

#include "tensor.cuh"

namespace ci8 {

// Four matrices of 8 rows x 16 bytes. Each lane of the warp names one row.
inline void LoadMatrices(unsigned (&fragment)[4], unsigned address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

inline void LoadMatrices(unsigned (&fragment)[4], const void* shared) {
  LoadMatrices(fragment, SharedAddress(shared));
}

#define CI8_MMA_16x8x32(types)                                     \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." types               \
      ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define CI8_MMA_16x8x16(types)                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.s32." types               \
      ".s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"          \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(b0))
#define CI8_MMA_8x8x16(types)                                                            \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
      : "+r"(sums[0]), "+r"(sums[1])                                                     \
      : "r"(a), "r"(b))

// Turing's instruction: two sums of a thread, over 16 bytes of depth.
template <class Left>
void MultiplyAddEightRows(int* sums, unsigned a, unsigned b) {
  if constexpr (kSame<Left, int8>) {
    CI8_MMA_8x8x16("s8.s8");
  } else {
    CI8_MMA_8x8x16("u8.s8");
  }
}

// Over 16 bytes of depth. The right side's bytes are signed.
template <class Left = int8>
void MultiplyAddHalf(int (&sums)[4], const unsigned* a, unsigned b0) {
#if FEATURE_LEVEL >= 80
  if constexpr (kSame<Left, int8>) {
    CI8_MMA_16x8x16("s8.s8");
  } else {
    CI8_MMA_16x8x16("u8.s8");
  }
#else
  MultiplyAddEightRows<Left>(sums, a[0], b0);
  MultiplyAddEightRows<Left>(sums + 2, a[1], b0);
#endif
}

// Words 0 and 2 of `a` are the upper row's.
template <class Left = int8>
void MultiplyAdd(int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if FEATURE_LEVEL >= 80
  if constexpr (kSame<Left, int8>) {
    CI8_MMA_16x8x32("s8.s8");
  } else {
    CI8_MMA_16x8x32("u8.s8");
  }
#else
  MultiplyAddHalf<Left>(sums, a, b0);
  MultiplyAddHalf<Left>(sums, a + 2, b1);
#endif
}

template <class Left = float16>
void MultiplyAdd(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if FEATURE_LEVEL >= 80
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[i]), "r"(a[i + 1]), "r"(i ? b1 : b0));
  }
#endif
}

}  // namespace ci8
