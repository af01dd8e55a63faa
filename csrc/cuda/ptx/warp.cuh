// These shuffles need all the lanes of a warp.
#pragma once

#include <cstdint>
#include <type_traits>

namespace gllm::cuda::ptx {

// Returns the value of lane (own lane ^ Distance).
template <int Distance, class T>
__device__ inline T exchange(T value) {
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(value) : "f"(value), "n"(Distance));
  } else {
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(value) : "r"(value), "n"(Distance));
  }
  return value;
}

template <class T>
__device__ inline T value_of_lane(T value, uint32_t lane) {
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, -1;" : "=f"(value) : "f"(value), "r"(lane));
  } else {
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, -1;" : "=r"(value) : "r"(value), "r"(lane));
  }
  return value;
}

template <class T>
__device__ inline T value_in_quad(T value, int t) {
  return __shfl_sync(~0u, value, t, 4);
}

// The read is volatile, so that the compiler does not keep what follows from it in registers throughout a loop.
__device__ inline uint32_t lane_index() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// The index goes through a shuffle, so that the compiler knows that a warp never diverges on it.
__device__ inline uint32_t warp_index() { return value_of_lane(threadIdx.x / 32, 0); }

// Sums each `Width` consecutive lanes, all of which get the same bits.
template <int Width>
__device__ inline float sum_over_lanes(float value) {
  if constexpr (Width == 1) {
    return value;
  } else {
    return sum_over_lanes<Width / 2>(value + exchange<Width / 2>(value));
  }
}

}  // namespace gllm::cuda::ptx
