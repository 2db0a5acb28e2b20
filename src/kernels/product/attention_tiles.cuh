// The keys and values of attention_mma.cu, on their way to shared memory and there.
#pragma once

#include "attention.cuh"
#include "fragments.cuh"

namespace ci8 {

constexpr int kThreads = 32 * knob::warps;

constexpr bool kIntegers = !kIsFloat<Queries::Element> && !kIsFloat<Keys::Element>;
using Operand = Either<kIntegers, int8, float16>::Type;
using Score = Either<kIntegers, int, float>::Type;

// The depth is cut into segments, and each lane of a quad has a piece of each.
constexpr int kDepthBytes = CeilDiv(Keys::kColumns * sizeof(Operand), 32) * 32;
constexpr int kSegmentBytes = kDepthBytes % 64 ? 32 : 64, kSegments = kDepthBytes / kSegmentBytes;
constexpr int kPieceSize = kSegmentBytes / 4 / sizeof(Operand);
using Piece = Pack<Operand, kPieceSize>;

// The values' columns are so ordered that a lane ends up with kSpan consecutive ones of 4 kSpan.
constexpr int kPaddedWidth = CeilDiv(kWidth, 16) * 16;
constexpr int kSpan = ResultView::Axis<2>::kRun >= 8 && kWidth % 32 == 0 ? 8 : 4;

// Shared memory holds this many keys at a time.
constexpr int kHeld = knob::keys;

// With wgmma, the same 16 bytes of all keys lie together. One spare spreads those over the banks.
constexpr bool kWgmma = knob::wgmma;
constexpr int kStripBytes = 16 * (kHeld + 1);
static_assert(!kWgmma || (!kIntegers && knob::rows == 16 && knob::warps % 4 == 0));

struct Tiles {
  static constexpr int kValueRowBytes = 2 * kPaddedWidth + 16;  // which also has a spare
  alignas(16) char keys[kDepthBytes * (kHeld + kWgmma)];
  alignas(16) char values[kValueRowBytes * (kHeld + kWgmma)];
  alignas(16) int starts[kHeld];    // of the integer sums
  alignas(16) float biases[kHeld];  // those that all queries share

  static int KeyOffset(unsigned key, unsigned byte) {
    return kWgmma ? byte / 16 * kStripBytes + 16 * key + byte % 16
                  : (byte / kSegmentBytes * kHeld + key) * kSegmentBytes + byte % kSegmentBytes;
  }
  static int ValueOffset(unsigned key, unsigned column) {
    return kWgmma ? column / 8 * kStripBytes + 16 * key + column % 8 * 2
                  : key * kValueRowBytes + 2 * column;
  }
};

// A block's copy of kHeld rows of a matrix, through registers, in units of kUnit elements. Rows
// past the end repeat the last.
template <class Source, class Target, int kColumns, int kUnit>
struct RowCopy {
  static constexpr int kPerRow = kColumns / kUnit, kUnits = kHeld * kPerRow;
  Source source;
  Converter<typename Source::Element, Target> convert{source.zero_point};
  Pack<typename Source::Element, kUnit> units[CeilDiv(kUnits, kThreads)];

  void Load(int first_row) {
#pragma unroll
    for (int i = 0; i < CeilDiv(kUnits, kThreads); ++i) {
      const unsigned unit = threadIdx.x + i * kThreads;
      units[i] = source.template Along<kUnit>(min(first_row + int(unit / kPerRow), kKeys - 1),
                                              unit % kPerRow * kUnit, convert.Padding());
    }
  }

  template <class Put>
  void Store(Put put) const {
#pragma unroll
    for (int i = 0; i < CeilDiv(kUnits, kThreads); ++i) {
      const unsigned unit = threadIdx.x + i * kThreads;
      if ((i + 1) * kThreads <= kUnits || unit < kUnits) {
        put(unit / kPerRow, unit % kPerRow, convert(units[i]));
      }
    }
  }
};

using KeyCopy = RowCopy<Keys, Operand, kDepthBytes / sizeof(Operand), 16 / sizeof(Operand)>;
using ValueCopy = RowCopy<Values, float16, kPaddedWidth, 16>;

inline void Store(const KeyCopy& copy, Tiles& tiles) {
  copy.Store([&](unsigned key, unsigned unit, const auto& pack) {
    if (!kWgmma) return pack.Store(tiles.keys + Tiles::KeyOffset(key, 16 * unit));
    // wgmma reads the depth in order, so word i of each lane's piece goes to the i-th strip.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned segment = 16 * unit / kSegmentBytes, word = 16 * unit % kSegmentBytes / 4 + i;
      const unsigned byte =
          segment * kSegmentBytes + word % Piece::kWords * 16 + word / Piece::kWords * 4;
      *reinterpret_cast<unsigned*>(tiles.keys + Tiles::KeyOffset(key, byte)) = pack.word[i];
    }
  });
}

// Pair n of lane t's span goes to columns 2 t and 2 t + 1 of the n-th eight.
inline void Store(const ValueCopy& copy, Tiles& tiles) {
  copy.Store([&](unsigned key, unsigned unit, const Pack<float16, 16>& pack) {
    constexpr int kLanes = 16 / kSpan, kPairs = kSpan / 2, kUnitsOfQuad = 4 / kLanes;
    const int first = unit / kUnitsOfQuad * 4 * kSpan + unit % kUnitsOfQuad * 2 * kLanes;
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      Pack<float16, 2 * kLanes> pairs;
#pragma unroll
      for (int t = 0; t < kLanes; ++t) pairs.word[t] = pack.word[t * kPairs + n];
      pairs.Store(tiles.values + Tiles::ValueOffset(key, first + 8 * n));
    }
  });
}

inline int SumOfKey(const Tiles& tiles, int key) {
  int sum = 0;
#pragma unroll
  for (int byte = 0; byte < kDepthBytes; byte += 16) {
    const auto pack = Pack<int8, 16>::Load(tiles.keys + Tiles::KeyOffset(key, byte));
#pragma unroll
    for (unsigned word : pack.word) sum = Dot4<int8>(word, kOnes<int8>, sum);
  }
  return sum;
}

// Sixteen keys by sixteen columns, as the right sides of two instructions.
inline void LoadValues(unsigned (&fragment)[4], const Tiles& tiles, int key, int column) {
  const unsigned lane = threadIdx.x % 32;
  const char* row = tiles.values + Tiles::ValueOffset(key + lane % 16, column + lane / 16 * 8);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(SharedAddress(row))
               : "memory");
}

}  // namespace ci8
