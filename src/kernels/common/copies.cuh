// Asynchronous copies into shared memory, the barriers that they complete, and clusters of blocks.
// All but the copies of a chunk need Hopper.
#pragma once

#include "tensor.cuh"

namespace ci8 {

// Sixteen bytes.
inline void CopyChunk(unsigned shared, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(source) : "memory");
}

inline void CommitChunks() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillRunning>
void AwaitChunks() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

struct Barrier {
  unsigned address;

  void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }
  void Arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  void ArriveExpecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  void Wait(int parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma.
inline void FenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void CopyBytes(unsigned shared, const void* source, int bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared),
      "l"(source), "r"(bytes), "r"(done.address)
      : "memory");
}

// All threads of a cluster arrive, and later wait. That orders only the set-up of barriers.
inline void ArriveInCluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

inline void AwaitCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in another block of the cluster.
inline unsigned InBlock(int rank, unsigned shared) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(shared) : "r"(rank));
  return shared;
}

// These two write to a place in another block, and count their bytes at its barrier.
inline void SendBytes(int rank, unsigned shared, int bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(InBlock(rank, shared)),
      "r"(shared), "r"(bytes), "r"(InBlock(rank, done.address))
      : "memory");
}

inline void SendFour(int rank, unsigned shared, int4 four, Barrier done) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(InBlock(rank, shared)),
      "r"(four.x), "r"(four.y), "r"(four.z), "r"(four.w), "r"(InBlock(rank, done.address))
      : "memory");
}

}  // namespace ci8
