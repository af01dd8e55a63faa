// The kernels for a LookupMatrix. A warp takes a row, and holds its table in its lanes, so a lookup is one shuffle.
#include <cmath>

#include "cuda/epilogue.cuh"
#include "cuda/kernels.h"
#include "cuda/ptx/warp.cuh"

namespace gllm::cuda {
namespace {

constexpr int kWarps = 4;
static_assert(kLookupChunkWords == kLanes);

// Calls visit(column, weight) for the lane's columns, without their outliers.
template <class Visit>
__device__ inline void for_each_entry(const LookupMatrix& matrix, int64_t row, uint32_t lane, Visit visit) {
  const float entry = matrix.tables[row * kLookupEntries + lane % kLookupEntries];
  const uint32_t* words = matrix.words + row * matrix.row_words() + lane;
  const uint32_t columns = matrix.columns, codes = matrix.word_codes();
  uint32_t next = *words;
#pragma unroll 1
  for (uint32_t first = 0; first < columns;) {
    uint32_t word = next;
    if (first + codes * kLanes < columns) next = *(words += kLanes);
#pragma unroll 2
    for (uint32_t i = 0; i < codes; ++i, word >>= matrix.bits, first += kLanes) {
      const float weight = ptx::value_of_lane(entry, word % kLanes);
      if (first + lane < columns) visit(first + lane, weight);
    }
  }
}

__global__ void __launch_bounds__(kWarps* kLanes, 1) lookup_gemv_kernel(const LookupMatrix matrix, const Linear call) {
  const uint32_t lane = threadIdx.x % kLanes, tokens = call.tokens;
  const int64_t row = int64_t{blockIdx.x} * kWarps + ptx::warp_index();
  if (row >= matrix.rows) return;
  float sums[kMaxLookupTokens] = {};
  const auto add = [&](uint32_t column, float weight) {
#pragma unroll
    for (uint32_t token = 0; token < kMaxLookupTokens; ++token) {
      if (token == tokens) break;
      sums[token] = fmaf(weight, load_real(call.x, call.type, token * matrix.columns + column), sums[token]);
    }
  };
  for_each_entry(matrix, row, lane, add);
  matrix.for_each_outlier(row, lane, kLanes, [&](Outlier outlier) { add(outlier.column, outlier.value); });

  float own = 0;
#pragma unroll
  for (uint32_t token = 0; token < kMaxLookupTokens; ++token) {
    const float sum = ptx::sum_over_lanes<kLanes>(sums[token]);
    if (lane == token) own = sum;
  }
  if (lane < tokens) finish(call, lane, row, own);
}

__global__ void __launch_bounds__(kWarps* kLanes, 1)
    lookup_decode_kernel(const LookupMatrix matrix, const DecodeRows call) {
  const uint32_t lane = threadIdx.x % kLanes;
  const int64_t out_row = int64_t{blockIdx.x} * kWarps + ptx::warp_index();
  if (out_row >= call.count) return;
  const int64_t row = call.indices != nullptr ? call.indices[out_row] : call.first + out_row;
  const auto write = [&](int64_t column, float weight) {
    store_real(call.out, call.type, out_row * matrix.columns + column, weight);
  };
  if (row < 0 || row >= matrix.rows) {
    for (int64_t column = lane; column < matrix.columns; column += kLanes) write(column, NAN);
    return;
  }
  for_each_entry(matrix, row, lane, write);
  __syncwarp();
  matrix.for_each_outlier(row, lane, kLanes, [&](Outlier outlier) {
    write(outlier.column, matrix.entry(row, outlier.column) + outlier.value);
  });
}

}  // namespace

void gemv(const LookupMatrix& matrix, const Linear& call, const Queue& queue) {
  queue.launch(lookup_gemv_kernel, {ceil_div(matrix.rows, kWarps), kWarps * kLanes}, matrix, call);
}

void decode_rows(const LookupMatrix& matrix, const DecodeRows& call, const Queue& queue) {
  queue.launch(lookup_decode_kernel, {ceil_div(call.count, kWarps), kWarps * kLanes}, matrix, call);
}

}  // namespace gllm::cuda
