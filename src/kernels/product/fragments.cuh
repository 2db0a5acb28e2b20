// Operands of mma.sync, which are signed bytes or float16. An instruction takes 16 rows and 8
// columns over 32 bytes of depth. Lane 4 g + t holds words of rows g and g + 8 and of column g, and
// gets their sums with columns 2 t and 2 t + 1.
#pragma once

#include "tensor.cuh"

namespace ci8 {

template <class T>
constexpr unsigned kOnes = kSame<T, float16> ? 0x3C003C00 : 0x01010101;

// Words 0 and 2 of `a` are the upper row's. Turing takes the product in smaller parts.
inline void MultiplyAdd(int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if FEATURE_LEVEL >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i < 2 ? b0 : b1));
  }
#endif
}

inline void MultiplyAdd(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if FEATURE_LEVEL >= 80
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[i]), "r"(a[i + 1]), "r"(i ? b1 : b0));
  }
#endif
}

// The depth may be taken in any order that both sides share. So each lane brings consecutive
// bytes of its two rows and of its column, and these need no ldmatrix.
template <class Sum, class Piece>
void MultiplyPieces(Sum (&sums)[4], const Piece& upper, const Piece& lower, const Piece& column) {
#pragma unroll
  for (int i = 0; i < Piece::kWords; i += 2) {
    const unsigned a[4] = {upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]};
    MultiplyAdd(sums, a, column.word[i], column.word[i + 1]);
  }
}

inline unsigned Float16Pair(float low, float high) {
#if FEATURE_LEVEL >= 80
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return Float16Bits(low) | unsigned(Float16Bits(high)) << 16;
#endif
}

// How elements stored as T become an operand, with no rounding. As a signed byte, a uint8 is less
// by 128. As a float16, a byte is less by its zero point.
template <class T, class Operand>
struct Converter {
  static constexpr int kShift = kSame<T, uint8> ? 128 : 0;
  int zero_point;

  // What is still to be taken off the operand.
  int ZeroPointLeft() const { return kIsFloat<Operand> ? 0 : zero_point - kShift; }

  // A word of elements that become zeros.
  unsigned Padding() const {
    return kIsFloat<T> ? 0 : uint8(kIsFloat<Operand> ? zero_point : kShift) * 0x01010101u;
  }

  template <int V>
  Pack<Operand, V> operator()(const Pack<T, V>& stored) const {
    Pack<Operand, V> operand;
#pragma unroll
    for (int i = 0; i < operand.kWords; ++i) {
      if constexpr (sizeof(T) == sizeof(Operand)) {
        operand.word[i] = stored.word[i] ^ kShift * 0x01010101u;
      } else {
        // 0x6400 is 1024, whose last ten bits count in ones.
        const unsigned bytes = stored.word[i / 2] ^ (128 - kShift) * 0x01010101u;
        const unsigned zero = (0x6400 + zero_point + 128 - kShift) * 0x00010001u;
        asm("sub.f16x2 %0, %1, %2;"
            : "=r"(operand.word[i])
            : "r"(__byte_perm(bytes, 0x64, i % 2 ? 0x4342 : 0x4140)), "r"(zero));
      }
    }
    return operand;
  }
};

}  // namespace ci8
