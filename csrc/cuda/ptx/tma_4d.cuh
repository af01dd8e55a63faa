// This is TMA's copy from a tensor with four axes.
#pragma once

#include <cstdint>

#include "cuda/ptx/cp_async.cuh"

namespace gllm::cuda::ptx {

// The map comes from map_heads. What lies outside the tensor arrives as zeros, and is counted too.
__device__ inline void copy_box_of_head(SmemAddress to, const TensorMap& map, int byte, int token, int head, int batch,
                                        CopyBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(byte), "r"(token), "r"(head), "r"(batch), "r"(barrier.address())
      : "memory");
}

}  // namespace gllm::cuda::ptx
