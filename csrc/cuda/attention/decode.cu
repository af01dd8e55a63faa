// This is attention for a few queries, after Flash-Decoding. It has the paged kernel's warps: on the tensor cores
// where the cache is laid out like one long page, and otherwise on the FMA units, which take whatever no other kernel
// can.
//
// A block takes a few rows of one GQA group, so that it reads each key once for all of them, and one split of the keys
// that they see. Its warps take that split 32 keys at a time, in turns, and wait for each other only at the end. With
// split-KV, a second kernel merges the blocks' states.
//
//                 split 0                    split 1
//     KV cache  | w0 w1 w2 w3 w0 w1 w2 w3  | w0 w1 w2 w3 w0 w1 w2 w3  |     w: the warp that takes 32 keys
//                 \__ merged in smem __/     \__ merged in smem __/
//                            \______ merge_states_kernel ______/
#include <type_traits>

#include "cuda/attention/mma_warp.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

using namespace decode;

// Returns the number of blocks that the registers of an SM have room for.
constexpr int resident_blocks(DType type, int rows, int max_dim, int mma_dim) {
  if (mma_dim != 0) return resident_mma_blocks(mma_dim);
  return rows == kMaxRows || max_dim > kMaxSmallDim ? 2 : type == DType::f32 || type == kUnaligned ? 3 : kBlocksPerSm;
}

// `Dim` is what mma_dim_of says, or 0 for the FMA units.
template <DType Type, int Rows, int MaxDim, int Dim>
__global__ void __launch_bounds__(kThreads, resident_blocks(Type, Rows, MaxDim, Dim))
    decode_attention_kernel(const __grid_constant__ Attention call, const SplitKv split_kv, float* workspace) {
  __shared__ SharedStorage<Rows, MaxDim> smem;
  const int head_dim = call.head_dim, value_dim = call.value_size();
  const uint32_t split = blockIdx.x % split_kv.splits, row_block = blockIdx.x / split_kv.splits % split_kv.row_blocks;
  const uint32_t cache = blockIdx.x / split_kv.splits / split_kv.row_blocks, num_kv_heads = call.num_kv_heads;
  const uint32_t batch = cache / num_kv_heads, kv_head = cache % num_kv_heads;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Sequence sequence(call, batch);

  // The heads of one query are neighbouring rows, so that a block's rows see nearly the same keys.
  const uint32_t first_row = row_block * Rows,
                 rows = min(Rows, static_cast<int>(call.queries * split_kv.gqa_group_size - first_row));
  const auto query_of = [&](uint32_t row) { return (first_row + row) / split_kv.gqa_group_size; };
  const auto head_of = [&](uint32_t row) {
    return kv_head * split_kv.gqa_group_size + (first_row + row) % split_kv.gqa_group_size;
  };

  // The splits divide only the visible keys, so they stay even while a preallocated KV cache fills.
  const auto own_keys = [&] {
    const KeyRange seen = sequence.seen_by_any(query_of(0), query_of(rows - 1));
    const int split_keys =
        (max(seen.end - seen.begin, 0) + split_kv.splits * kLanes - 1) / (split_kv.splits * kLanes) * kLanes;
    const int begin = seen.begin + split * split_keys;
    return KeyRange{begin, min(begin + split_keys, seen.end)};
  };

  // The first keys and values travel while the queries do.
  if (const int key = own_keys().begin + threadIdx.x; Dim != 0 && key < own_keys().end) {
#pragma unroll 1
    for (int column = 0; column < head_dim; column += 64) {
      ptx::prefetch_to_l2(static_cast<const uint16_t*>(call.k.data) + call.k.offset(batch, kv_head, key) + column);
      ptx::prefetch_to_l2(static_cast<const uint16_t*>(call.v.data) + call.v.offset(batch, kv_head, key) + column);
    }
  }

#pragma unroll 1
  for (uint32_t row = threadIdx.x / kLanes; row < Rows; row += kWarps) {
    const uint32_t query = query_of(row), head = head_of(row);
    const int64_t start = call.q.offset(batch, head, query);
#pragma unroll 2
    for (int column = threadIdx.x % kLanes; column < max(Dim, padded_columns(head_dim)); column += kLanes) {
      smem.queries[row][column] =
          row < rows && column < head_dim ? load_float(call.q.data, call.q.type, start + column) : 0;
    }
    if (threadIdx.x % kLanes == 0) {
      smem.rows[row] = {row < rows ? sequence.seen_by(query) : KeyRange{}, mask_offset(call.mask, batch, head, query)};
    }
  }
  __syncthreads();

  const int begin = own_keys().begin, end = own_keys().end;
  const auto reader_of = [&](const Heads& heads, int dim) {
    const int64_t start = heads.offset(batch, kv_head, 0);
    if constexpr (Dim == 0) {
      return KvCache<Type>{heads, start, dim, end - 1};
    } else {
      return PageRows<Type>{static_cast<const uint8_t*>(heads.data) + start * bytes_of(Type), 0, dim, begin, end - 1};
    }
  };
  const auto keys = reader_of(call.k, head_dim), values = reader_of(call.v, value_dim);
  std::conditional_t<Dim == 0, Warp<KvCache<Type>, Rows, MaxDim>, MmaWarp<Type, Dim>> warp(call, smem,
                                                                                           split_kv.value_lanes);
#pragma unroll 1
  for (int key = begin + ptx::warp_index() * kLanes; key < end; key += kThreads) warp.attend(keys, values, key);
  warp.write_states();
  __syncthreads();

#pragma unroll 1
  for (uint32_t row = threadIdx.x / kLanes; row < rows; row += kWarps) {
    const uint32_t query = query_of(row), head = head_of(row);
    MergedState merged(smem.states[row][0], kWarps, state_floats(MaxDim), sequence.is_valid());
    if (split_kv.splits == 1) merged.add_sink(sink_of(call, head));
    const int64_t index = (batch * call.heads + head) * call.queries + query;
#pragma unroll 1
    for (int column = threadIdx.x % kLanes; column < value_dim; column += kLanes) {
      if (split_kv.splits == 1) {
        merged.write_result(call.out, call.out.offset(batch, head, query), column);
      } else {
        merged.write_state(workspace + (index * split_kv.splits + split) * state_floats(value_dim), column);
      }
    }
  }
}

// This is the second kernel of split-KV. A block merges the states of one row, and a thread has one column. Each
// warp weighs the states for itself, two in a lane. With `segments`, those are the batch.
template <class = void>
__global__ void __launch_bounds__(kMaxHeadDim)
    merge_states_kernel(const __grid_constant__ Attention call, const Segment* segments, const float* workspace,
                        int count) {
  const uint32_t queries = call.queries, heads = call.heads, pitch = state_floats(call.value_size());
  const int batch = blockIdx.x / queries / heads, head = blockIdx.x / queries % heads, query = blockIdx.x % queries;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (segments != nullptr && query >= segments[batch].tokens) return;
  const int64_t start = call.out.offset(batch, head, segments != nullptr ? segments[batch].first_token + query : query);
  const float* states = workspace + int64_t{blockIdx.x} * count * pitch;
  const int lane = threadIdx.x % kLanes;
  const bool has_column = threadIdx.x < call.value_size();

  static_assert(kMaxSplits == 2 * kLanes);
  OnlineSoftmax own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float* state = states + (i * kLanes + lane) * pitch;
    if (i * kLanes + lane < count) own[i] = {state[0], state[1]};
  }
  OnlineSoftmax merged = {max_over_lanes<kLanes>(fmaxf(own[0].row_max, own[1].row_max))};
  const float weights[] = {merged.prob_of(own[0].row_max), merged.prob_of(own[1].row_max)};
  merged.row_sum = ptx::sum_over_lanes<kLanes>(fmaf(weights[0], own[0].row_sum, weights[1] * own[1].row_sum));
  merged.add_sink(sink_of(call, head));

  constexpr int kInFlight = 16;  // The latency of these loads is most of this kernel's time.
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight) {
    const float weight = first < kLanes ? weights[0] : weights[1];
    float terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      terms[i] = has_column && first + i < count ? states[(first + i) * pitch + kStateHeader + threadIdx.x] : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum = fmaf(ptx::value_of_lane(weight, (first + i) % kLanes), terms[i], sum);
  }
  if (has_column) store_float(call.out.data, call.out.type, start + threadIdx.x, sum * merged.normalizer());
}

}  // namespace gllm::cuda
