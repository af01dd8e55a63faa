// With programmatic dependent launch (PDL), a kernel starts while the one before it in the stream is ending. Before
// SM90 these functions do nothing.
#pragma once

#include <cstdint>

namespace gllm::cuda::ptx {

// Waits until the previous kernel has ended, and its writes can be seen. No access to global memory may come before
// this, but for prefetches and load_early.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Loads something that was written before the previous kernel began. That needs no wait, because every kernel waits
// before it launches its dependents.
template <class T>
__device__ inline T load_early(const T* from) {
  struct {
    uint32_t words[sizeof(T) / 4];
  } loaded;
#pragma unroll
  for (uint32_t i = 0; i < sizeof(T) / 4; ++i) loaded.words[i] = __ldg(reinterpret_cast<const uint32_t*>(from) + i);
  T value;
  memcpy(&value, &loaded, sizeof value);
  return value;
}

__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace gllm::cuda::ptx
