// A counting sort, with a block for each expert. Each block counts the earlier experts' choices itself, so no block
// waits for another. One more block takes the ids that are out of range, and the rows that are left over.
#include <algorithm>

#include "cuda/ops/choice.h"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

// Returns `experts` if the id is out of range.
__device__ inline uint32_t expert_of(const SortChoices& call, uint32_t choice) {
  const auto id = static_cast<uint64_t>(call.ids[choice]);
  return id < call.experts ? static_cast<uint32_t>(id) : call.experts;
}

__device__ inline uint32_t in_whole_tiles(const SortChoices& call, uint32_t count) {
  return (count + call.tile_tokens - 1) / call.tile_tokens * call.tile_tokens;
}

// A thread has one bucket of the histogram, which takes the earlier experts kSortThreads at a time.
__device__ inline uint32_t first_row_of(const SortChoices& call, uint32_t expert) {
  __shared__ uint32_t histogram[kSortThreads], total;
  if (threadIdx.x == 0) total = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < expert; first += kSortThreads) {
    const uint32_t buckets = std::min<uint32_t>(expert - first, kSortThreads);
    histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (uint32_t choice = threadIdx.x; choice < call.choices; choice += kSortThreads) {
      if (const uint32_t bucket = expert_of(call, choice) - first; bucket < buckets) atomicAdd(&histogram[bucket], 1u);
    }
    __syncthreads();
    if (histogram[threadIdx.x] != 0) atomicAdd(&total, in_whole_tiles(call, histogram[threadIdx.x]));
  }
  __syncthreads();
  return total;
}

template <class = void>
__global__ void __launch_bounds__(kSortThreads, 2) sort_choices_kernel(const SortChoices call) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const uint32_t expert = blockIdx.x, first_row = first_row_of(call, expert);
  const bool is_expert = expert < call.experts;

  // A thread has consecutive choices, which keeps their order.
  const uint32_t share = (call.choices + kSortThreads - 1) / kSortThreads;
  const uint32_t begin = threadIdx.x * share, end = std::min(begin + share, call.choices);
  __shared__ uint32_t counts[kSortThreads];
  uint32_t own = 0;
#pragma unroll 4
  for (uint32_t choice = begin; choice < end; ++choice) own += expert_of(call, choice) == expert;
  counts[threadIdx.x] = own;
  __syncthreads();
  uint32_t row = first_row, count = 0;
#pragma unroll 16
  for (uint32_t thread = 0; thread < kSortThreads; ++thread) {
    if (thread == threadIdx.x) row += count;
    count += counts[thread];
  }

#pragma unroll 1
  for (uint32_t choice = begin; own > 0; ++choice) {
    if (expert_of(call, choice) != expert) continue;
    --own;
    call.row_of_choice[choice] = is_expert ? row : 0;
    if (!is_expert) continue;
    call.expert_of_row[row] = expert;
    call.token_of_row[row++] = choice / call.top_k;
  }
  const uint32_t first_spare = first_row + (is_expert ? count : 0);
  const uint32_t end_of_spare = is_expert ? first_row + in_whole_tiles(call, count) : call.rows;
#pragma unroll 1
  for (uint32_t spare = first_spare + threadIdx.x; spare < end_of_spare; spare += kSortThreads) {
    call.expert_of_row[spare] = call.experts;
    call.token_of_row[spare] = 0;
  }
}

}  // namespace gllm::cuda
