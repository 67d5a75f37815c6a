#pragma once

// Copies into shared memory that run in the background, and the barriers that say when they are in.

#include "backends/cuda/kernels/common.cuh"

// On sm_120, shared::cluster would become a call for which the driver sets gigabytes aside.
// Toolkits from before that card have nothing else.
#if CUDART_VERSION >= 12080
#define PD_OWN_SHARED "shared::cta"
#else
#define PD_OWN_SHARED "shared::cluster"
#endif

namespace pd::cuda {

// An mbarrier, in shared memory. A phase ends when all that are due have arrived.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address())
                 : "memory");
  }

  // Arrives once the thread's fetch_or_zero calls so far are done.
  __device__ void arrive_after_fetches() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Until the phase of this parity has ended. A new barrier counts as past an odd one.
  __device__ void wait(unsigned parity) {
#if __CUDA_ARCH__ >= 900
#define PD_WAIT "try_wait"
#else
#define PD_WAIT "test_wait"
#endif
    asm volatile("{ .reg .pred done; again: mbarrier." PD_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(address()),
                 "r"(parity)
                 : "memory");
#undef PD_WAIT
  }

  __device__ unsigned address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

// Lets the copy engine and the warpgroup products see what was written to shared memory before.
__device__ inline void fence_for_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Likewise for new barriers alone, without waiting for the thread's loads.
__device__ inline void publish_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// A place in a ring of slots.
struct Cursor {
  int slot = 0;
  unsigned parity = 0;

  __device__ void advance(int slots) {
    if (++slot == slots) *this = {0, parity ^ 1};
  }
};

// The barriers of a ring that some warps fill and others read.
template <int kMostSlots>
struct Ring {
  Barrier full[kMostSlots];
  Barrier empty[kMostSlots];

  // The whole block calls it, and must then meet.
  __device__ void init(int filling_arrivals, int reading_arrivals) {
    if (threadIdx.x >= kMostSlots) return;
    full[threadIdx.x].init(filling_arrivals);
    empty[threadIdx.x].init(reading_arrivals);
    publish_barriers();
  }

  __device__ void wait_for_room(const Cursor& at) { empty[at.slot].wait(at.parity ^ 1); }
  __device__ void wait_for_data(const Cursor& at) { full[at.slot].wait(at.parity); }
  __device__ void release(int slot) { empty[slot].arrive(); }
  // Warpgroup products finish reading for a whole warp at once, so one arrival can stand for it.
  __device__ void release_for_warp(int slot) {
    if (threadIdx.x % 32 == 0) release(slot);
  }
};

// Brings weights into shared memory: by the copy engine of sm_90 and later, or else with the lanes.
// A whole warp calls each function.
class WeightCopier {
 public:
  // Weights that are used `once` should not push the input or the KV out of the cache.
  __device__ WeightCopier(bool bulk, bool once) : bulk_(bulk) {
    if (once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy_));
    }
  }

  // How many arrivals a commit makes.
  __device__ int arrivals() const { return bulk_ ? 1 : 32; }

  __device__ void start(std::byte* to, const std::byte* from, int bytes, Barrier& done) const {
#if __CUDA_ARCH__ >= 900
    if (bulk_) {
      if (threadIdx.x % 32 != 0) return;
      asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(done.address()), "r"(bytes)
                   : "memory");
      asm volatile("cp.async.bulk." PD_OWN_SHARED
                   ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
                   "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                   "l"(from), "r"(bytes), "r"(done.address()), "l"(policy_)
                   : "memory");
      return;
    }
#endif
#pragma unroll 1
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16)
      fetch_or_zero(to + at, from + at, true);
  }

  __device__ void commit(Barrier& done) const {
    if (!bulk_) {
      done.arrive_after_fetches();
    } else if (threadIdx.x % 32 == 0) {
      done.arrive();
    }
  }

 private:
  bool bulk_;
  std::uint64_t policy_ = 0;
};

// A copy that is still on its way when its thread ends may be lost.
__device__ inline void finish_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace pd::cuda
