// Hopper's rings of buffers, tensor copies and matrix instructions. Addresses are in shared memory.
#pragma once

#include "conv.cuh"
#include "copies.cuh"

namespace ci8 {

// One side's place in a ring of buffers. The producer fills a slot once it is empty; each
// consuming warp releases it once.
template <int kSlots>
struct Ring {
  static constexpr int kBarrierBytes = 16 * kSlots;
  unsigned barriers;
  int slot = 0, lap = 0;

  Barrier Full() const { return {barriers + 16 * slot}; }
  Barrier Empty() const { return {barriers + 16 * slot + 8}; }
  void AwaitFull() const { Full().Wait(lap); }
  void AwaitEmpty() const { Empty().Wait(lap ^ 1); }
  // For a slot that only wgmma has read, and has finished with.
  void Release() const {
    if (threadIdx.x % 32 == 0) Empty().Arrive();
  }
  // For a slot read by ordinary loads, which TMA's next write could otherwise overtake.
  void ReleaseAfterLoads() const {
    FenceAsyncProxy();
    __syncwarp();
    Release();
  }
  void Advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }
  void Advance(unsigned slots) {
    if constexpr (kSlots != 0) {
      lap ^= slots / kSlots % 2;
      slot += slots % kSlots;
      if (slot >= kSlots) slot -= kSlots, lap ^= 1;
    }
  }
  void Init(int consuming_warps) const {
    for (Ring ring{barriers}; ring.slot < kSlots; ++ring.slot) {
      ring.Full().Init(1);
      ring.Empty().Init(consuming_warps);
    }
  }
};

// One of a block's 16 named barriers, at which kThreads meet. __syncthreads has number 0.
template <int kThreads>
void AwaitThreads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Arrives there without waiting.
template <int kThreads>
void ReleaseThreads(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// True in one thread of a warp. The compiler knows that, and keeps its work in uniform registers.
inline bool IsElected() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Whole warpgroups give registers to their block, and take them from it.
template <int kRegisters>
void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

inline void Prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

inline void CopyRows(unsigned shared, const TensorMap& map, Barrier done, int channel, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(shared),
      "l"(&map), "r"(done.address), "r"(channel), "r"(row)
      : "memory");
}

// Copies one tap of consecutive windows, from the window that starts at (image, y, x) on.
inline void CopyTap(unsigned shared, const TensorMap& map, Barrier done, int channel, int x, int y,
                    int image, unsigned short across, unsigned short down) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(shared),
      "l"(&map), "r"(done.address), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(across), "h"(down)
      : "memory");
}

// The map's middle dimensions put each slab of channels in the order of ChannelOfColumn.
inline void CopyWeights(unsigned shared, const TensorMap& map, Barrier done, int k, int slab) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %4, %4, %5}], [%2];" ::"r"(shared),
      "l"(&map), "r"(done.address), "r"(k), "r"(0), "r"(slab)
      : "memory");
}

// Describes rows of kRowBytes, swizzled as the copies above leave them. The swizzle depends on
// the address alone, so a matrix may start at any row. Adding n moves the start by 16 n bytes.
template <int kRowBytes>
unsigned long long MatrixDescriptor(unsigned shared) {
  constexpr unsigned long long kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
  constexpr unsigned long long kEightRows = 8 * kRowBytes / 16;
  return kSwizzle << 62 | kEightRows << 32 | 1 << 16 | (shared & 0x3FFFF) / 16;
}

#define CI8_SUMS_8(as, i)                                                          \
  as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3]), as(sums[i + 4]), \
      as(sums[i + 5]), as(sums[i + 6]), as(sums[i + 7])
#define CI8_SUMS_16(as) CI8_SUMS_8(as, 0), CI8_SUMS_8(as, 8)
#define CI8_SUMS_32(as) CI8_SUMS_16(as), CI8_SUMS_8(as, 16), CI8_SUMS_8(as, 24)
#define CI8_SUMS_64(as) \
  CI8_SUMS_32(as), CI8_SUMS_8(as, 32), CI8_SUMS_8(as, 40), CI8_SUMS_8(as, 48), CI8_SUMS_8(as, 56)
#define CI8_FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define CI8_FIRST_32 CI8_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define CI8_SECOND_32                                                \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define CI8_WGMMA_OF(form, operands, accumulate, options, ...)                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " accumulate                          \
               ", 0;"                                                                \
               "wgmma.mma_async.sync.aligned." form " " operands ", p" options "; }" \
               : __VA_ARGS__)
// `options` are those of float16: no side is negated or transposed.
#define CI8_WGMMA(shape, operands, accumulate, options, SUMS, ...)                           \
  if constexpr (kSame<T, float>) {                                                           \
    CI8_WGMMA_OF(shape "k16.f32.f16.f16", operands, accumulate, options,                     \
                 SUMS("+f") : __VA_ARGS__);                                                  \
  } else if constexpr (kSignedInput) {                                                       \
    CI8_WGMMA_OF(shape "k32.s32.s8.s8", operands, accumulate, "", SUMS("+r") : __VA_ARGS__); \
  } else {                                                                                   \
    CI8_WGMMA_OF(shape "k32.s32.u8.s8", operands, accumulate, "", SUMS("+r") : __VA_ARGS__); \
  }

// A warpgroup multiplies 64 rows x 32 bytes by 32 bytes x 32, 64 or 128 channels.
template <bool kSignedInput = ci8::kSignedInput, class T>
void Wgmma(T (&sums)[16], unsigned long long a, unsigned long long b, int accumulate) {
  CI8_WGMMA("m64n32", "{" CI8_FIRST_16 "}, %16, %17", "%18", ", 1, 1, 0, 0", CI8_SUMS_16, "l"(a),
            "l"(b), "r"(accumulate))
}

template <bool kSignedInput = ci8::kSignedInput, class T>
void Wgmma(T (&sums)[32], unsigned long long a, unsigned long long b, int accumulate) {
  CI8_WGMMA("m64n64", "{" CI8_FIRST_32 "}, %32, %33", "%34", ", 1, 1, 0, 0", CI8_SUMS_32, "l"(a),
            "l"(b), "r"(accumulate))
}

template <bool kSignedInput = ci8::kSignedInput, class T>
void Wgmma(T (&sums)[64], unsigned long long a, unsigned long long b, int accumulate) {
  CI8_WGMMA("m64n128", "{" CI8_FIRST_32 "," CI8_SECOND_32 "}, %64, %65", "%66", ", 1, 1, 0, 0",
            CI8_SUMS_64, "l"(a), "l"(b), "r"(accumulate))
}

// With the rows in registers, as Mma takes them.
template <bool kSignedInput = ci8::kSignedInput, class T>
void Wgmma(T (&sums)[32], const unsigned (&a)[4], unsigned long long b, int accumulate) {
  CI8_WGMMA("m64n64", "{" CI8_FIRST_32 "}, {%32,%33,%34,%35}, %36", "%37", ", 1, 1, 0", CI8_SUMS_32,
            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate))
}

template <bool kSignedInput, class T>
void Wgmma(T (&sums)[64], const unsigned (&a)[4], unsigned long long b, int accumulate) {
  CI8_WGMMA("m64n128", "{" CI8_FIRST_32 "," CI8_SECOND_32 "}, {%64,%65,%66,%67}, %68", "%69",
            ", 1, 1, 0", CI8_SUMS_64, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
            "r"(accumulate))
}

inline void BeginWgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void CommitWgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
void AwaitWgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

}  // namespace ci8
