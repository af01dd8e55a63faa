// This is attention for a few queries over a paged KV cache, after Flash-Decoding. In a decode step it also does the
// norms of Q and K, RoPE and the write to the cache, so a layer's attention is one kernel.
//
// As in decode.cu, a block takes a few rows of one GQA group and one split of their keys, and its warps take turns at
// 32 keys. The grid does not depend on any length: the splits that a short sequence has no use for leave at once, and
// the last of the others merges their states.
#include <type_traits>

#include "cuda/attention/append.cuh"
#include "cuda/attention/mma_warp.cuh"
#include "cuda/common/last_block.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

using namespace decode;

// A warp merges up to 32 states of one row. A lane weighs one state, and then adds up four columns of all. The merged
// state goes to `state`, or if that is null, the result goes to the call's `out`.
template <int Pitch, int InFlight>
__device__ inline void merge(const float* states, int count, const Attention& call, float* state, int head,
                             int64_t out_start) {
  const int lane = threadIdx.x % kLanes;
  const float2 own = lane < count ? *reinterpret_cast<const float2*>(states + lane * Pitch) : float2{kMasked, 0};
  const int value_dim = call.value_size();
#pragma unroll 1
  for (int base = 0; base < value_dim; base += 4 * kLanes) {
    const int column = base + 4 * lane;
    float terms[InFlight][4], sums[4] = {};
    const auto load_terms = [&](int first) {
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        const float* values = states + min(first + i, count - 1) * Pitch + kStateHeader;
        load_floats<DType::f32>(values, min(column, (value_dim - 1) / 4 * 4), terms[i]);
      }
    };
    load_terms(0);
    OnlineSoftmax merged = {max_over_lanes<kLanes>(own.x)};
    const float weight = merged.prob_of(own.x);
    merged.row_sum = ptx::sum_over_lanes<kLanes>(weight * own.y);
#pragma unroll 1
    for (int first = 0; first < count; first += InFlight) {
      if (first > 0) load_terms(first);
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        const float factor = ptx::value_of_lane(weight, first + i);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] = first + i < count ? fmaf(factor, terms[i][j], sums[j]) : sums[j];
      }
    }
    if (column >= value_dim) continue;
    if (state != nullptr) {
      if (column == 0) write_softmax(state, merged);
      store_floats(state + kStateHeader, DType::f32, column, sums);
      continue;
    }
    merged.add_sink(sink_of(call, head));
    with_type(call.out.type, [&]<DType Type>() {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i < value_dim)
          store_float(call.out.data, Type, out_start + column + i, sums[i] * merged.normalizer());
      }
    });
  }
}

// `Dim` is what mma_dim_of says, and `MaxDim` what max_dim_of says.
template <DType Type, int Dim, int MaxDim>
__global__ void __launch_bounds__(kThreads, Type != kQ8_0 && (Dim == 64 || Dim == 128) ? 3 : 2)
    paged_attention_kernel(const __grid_constant__ PagedAttention paged, const SplitKv split_kv,
                           const SplitKvWorkspace workspace) {
  constexpr int kRows = paged_rows_of(MaxDim), kStatePitch = state_floats(MaxDim);
  __shared__ SharedStorage<kRows, MaxDim> smem;
  const Attention& call = paged.attention;
  const int head_dim = call.head_dim;
  const uint32_t split = blockIdx.x % split_kv.splits, item = blockIdx.x / split_kv.splits;
  const uint32_t num_kv_heads = call.num_kv_heads, kv_head = item / split_kv.row_blocks % num_kv_heads;
  const uint32_t warp = ptx::warp_index(), lane = threadIdx.x % kLanes;
  // The segments, the addresses, the page table and the RoPE tables were all written before the step's first kernel.
  Segment segment = ptx::load_early(paged.segments + item / split_kv.row_blocks / num_kv_heads);
  LayerAddresses layer = ptx::load_early(paged.layer);

  const int first_row = item % split_kv.row_blocks * kRows;
  const int rows = min(kRows, segment.tokens * split_kv.gqa_group_size - first_row);
  if (rows <= 0) return;
  const auto query_of = [&](int row) { return (first_row + row) / split_kv.gqa_group_size; };
  const auto head_of = [&](int row) {
    return kv_head * split_kv.gqa_group_size + (first_row + row) % split_kv.gqa_group_size;
  };
  const auto start_of = [&](const Heads& heads, int row) {
    return heads.offset(0, head_of(row), segment.first_token + query_of(row));
  };

  // A warp's keys begin at a multiple of 32, so they lie in one page.
  const Sequence sequence(segment.length, segment.tokens, call.window);
  const KeyRange seen = sequence.seen_by_any(query_of(0), query_of(rows - 1));
  const int first_key = seen.begin / kLanes * kLanes, all_keys = max(seen.end - first_key, 1);
  const int split_keys = (all_keys + split_kv.splits * kThreads - 1) / (split_kv.splits * kThreads) * kThreads;
  const uint32_t splits = (all_keys + split_keys - 1) / split_keys;
  if (split >= splits) return;

  const bool appends = paged.new_keys.data != nullptr;
  const int32_t* pages = layer.table + segment.sequence * layer.table_stride;
  const uint8_t *key_rows = rows_of_head(layer, call, false, kv_head),
                *value_rows = rows_of_head(layer, call, true, kv_head);
  const int begin = first_key + split * split_keys, end = min(begin + split_keys, seen.end);
  const auto prefetch = [&](int first) {
    if (first + lane >= end) return;
    const int bytes = row_size(Type, head_dim) * (Type == kQ8_0 ? 1 : bytes_of(Type));
    const int64_t page = ptx::load_early(pages + first / kPageTokens);
    const int64_t start = (page * kPageTokens + first % kPageTokens + lane) * bytes;
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 128) {
      ptx::prefetch_to_l2(key_rows + start + byte);
      ptx::prefetch_to_l2(value_rows + start + byte);
    }
  };
  prefetch(begin + warp * kLanes);
  if (appends) {  // From here on, the token's row of the RoPE tables is in smem, where states will go later.
    float* angles = smem.states[1][0];
    const int pairs = layer.rotary_dim / 2;
#pragma unroll 1
    for (int i = threadIdx.x; i < pairs; i += kThreads) {
      const int64_t entry = segment.rope_row * layer.rotary_dim + i;
      const float cos = ptx::load_early(layer.cos + entry), sin = ptx::load_early(layer.sin + entry);
      angles[i] = cos, angles[pairs + i] = sin;
    }
    layer.cos = angles, layer.sin = angles + pairs;
    segment.rope_row = 0;
  }
#pragma unroll 1
  for (int row = warp; row < kRows; row += kWarps) {
#pragma unroll 1
    for (int column = lane; column < max(Dim, padded_columns(head_dim)); column += kLanes) {
      smem.queries[row][column] = 0;
    }
    if (lane == 0) smem.rows[row] = {row < rows ? sequence.seen_by(query_of(row)) : KeyRange{}};
  }
  __syncthreads();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

#pragma unroll 1
  for (int row = warp; row < rows; row += kWarps) {
    const WarpHead query(smem.queries[row], head_dim);
    query.load(call.q.data, call.q.type, start_of(call.q, row));
    if (appends) query.normalize_and_rotate(paged.q_norm, layer, segment.rope_row);
  }
  // Only the last split reads the new token. If a GQA group has several row blocks, they all write the same bytes.
  if (appends && split == splits - 1 && warp >= kWarps - 2) {
    WarpHead(smem.states[0][warp], head_dim).append(paged, layer, segment, 0, warp == kWarps - 1, kv_head);
  }
  __syncthreads();

  std::conditional_t<Dim == 0, Warp<PageRows<Type>, kRows, MaxDim>, MmaWarp<Type, Dim>> worker(call, smem,
                                                                                               split_kv.value_lanes);
#pragma unroll 1
  for (int key = begin + warp * kLanes; key < end; key += kThreads) {
    prefetch(key + kThreads);
    const int offset = slot_of(pages, key) - key;
    worker.attend({key_rows, offset, head_dim, seen.begin, end - 1},
                  {value_rows, offset, head_dim, seen.begin, end - 1}, key);
  }
  worker.write_states();
  __syncthreads();

  const auto states_of = [&](int row) {
    return workspace.states + int64_t{item * kRows + row} * split_kv.splits * kStatePitch;
  };
#pragma unroll 1
  for (int row = warp; row < rows; row += kWarps) {
    float* state = splits == 1 ? nullptr : states_of(row) + split * kStatePitch;
    merge<kStatePitch, kWarps>(smem.states[row][0], kWarps, call, state, head_of(row), start_of(call.out, row));
  }
  if (splits == 1 || !is_last_block(workspace.counters + item, splits)) return;
#pragma unroll 1
  for (int row = warp; row < rows; row += kWarps) {
    merge<kStatePitch, 16>(states_of(row), splits, call, nullptr, head_of(row), start_of(call.out, row));
  }
}

}  // namespace gllm::cuda
