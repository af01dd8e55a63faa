// These instructions take results from registers through smem to global memory, from SM90.
#pragma once

#include <cstdint>

#include "cuda/ptx/loads.cuh"
#include "cuda/runtime/tensor_map.h"

namespace gllm::cuda::ptx {

// Stores four matrices of 8 rows of 16 bytes. Lane 8i + g names row g of matrix i, and lane 4g + t has element g of
// rows 2t and 2t + 1.
__device__ inline void store_transposed_matrices(SmemAddress row, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Starts a store by TMA, which leaves out what lies outside the tensor.
__device__ inline void store_box(const TensorMap& map, uint32_t column, uint32_t row, SmemAddress from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(column),
               "r"(row), "r"(from)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's stores have read their smem.
__device__ inline void wait_for_store_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace gllm::cuda::ptx
