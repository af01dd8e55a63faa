// This lets the last block of a kernel combine the results of all, where a second kernel would be needed otherwise.
#pragma once

#include <cstdint>

namespace gllm::cuda {

// Returns true in the last of `blocks` blocks to get here, which then sees all that they wrote. The counter starts at
// 0, and ends there. All threads must call it together.
__device__ inline bool is_last_block(uint32_t* counter, uint32_t blocks) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
    is_last = before == blocks - 1;
  }
  return __syncthreads_or(is_last) != 0;
}

}  // namespace gllm::cuda
