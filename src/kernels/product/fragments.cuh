// Operands of mma.sync, which are signed bytes or float16.
#pragma once

#include "mma.cuh"

namespace ci8 {

template <class T>
constexpr unsigned kOnes = kSame<T, float16> ? 0x3C003C00 : 0x01010101;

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
