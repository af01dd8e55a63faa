// These functions give a thread's place in its warp and its cluster.
#pragma once

#include <cstdint>

namespace gllm::sync {

// Returns true in one lane of a whole, converged warp. From SM90 the compiler knows that, and keeps the branch uniform.
__device__ inline bool elect_one() {
#if __CUDA_ARCH__ >= 900
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected != 0;
#else
  uint32_t lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane == 0;
#endif
}

// Returns the block's index in its cluster. Before SM90 each block is a cluster of one.
__device__ inline uint32_t cluster_rank() {
  uint32_t rank = 0;
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
#endif
  return rank;
}

// All threads of the cluster must call this. Other blocks may touch a block's shared memory only between its first call
// and its last.
__device__ inline void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  asm volatile("barrier.sync 0;" ::: "memory");
#endif
}

// These are the halves of cluster_sync, and need SM90. A thread that has exited is not waited for.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// This arrival publishes no write, and so does not wait for the thread's stores.
__device__ inline void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Returns the address of the same variable in another block of the cluster. It needs SM90.
__device__ inline uint32_t shared_address(const void* pointer, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

}  // namespace gllm::sync
