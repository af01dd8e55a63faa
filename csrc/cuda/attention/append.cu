// This kernel does RoPE and the write to the KV cache where attention cannot, since its tokens see each other.
//
// A block has some heads of one token, of which the queries come first, then the keys and then the values. In the usual
// case they stay in registers: a lane has two vecs of a head, which RoPE rotates into each other. Any other head goes
// through smem, and takes a whole warp.
#include "cuda/attention/append.cuh"
#include "cuda/attention/tiling.h"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

struct Token {
  LayerAddresses layer;
  Segment segment;
  int index;  // It counts from the start of the segment.
};

__device__ inline Token find_token(const PagedAttention& call, int token) {
  const LayerAddresses layer = *call.layer;
  int low = 0;
  for (int high = call.attention.batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    (call.segments[middle].first_token <= token ? low : high) = middle;
  }
  const Segment segment = call.segments[low];
  return {layer, segment, token - segment.first_token};
}

__device__ inline void append_through_smem(const PagedAttention& call, const Token& token, uint32_t head) {
  __shared__ float values[append::kWarps][kMaxHeadDim];
  const Attention& sizes = call.attention;
  const uint32_t heads = sizes.heads, kv_heads = sizes.num_kv_heads;
  const WarpHead own(values[threadIdx.x / kLanes], sizes.head_dim);
  if (head >= heads) {
    return own.append(call, token.layer, token.segment, token.index, head >= heads + kv_heads,
                      (head - heads) % kv_heads);
  }
  const int64_t start = sizes.q.offset(0, head, token.segment.first_token + token.index);
  own.load(sizes.q.data, sizes.q.type, start);
  own.normalize_and_rotate(call.q_norm, token.layer, token.segment.rope_row + token.index);
  own.store(sizes.q.data, sizes.q.type, start);
}

// The head lies in `lanes` neighbouring lanes. All lanes of the warp must call this together.
__device__ inline void normalize(float (&vecs)[2][kVecElems], const int (&columns)[2], const RmsWeight& norm,
                                 bool has_norm, int head_dim, int lanes) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 2 * kVecElems; ++i) squares = fmaf(vecs[i % 2][i / 2], vecs[i % 2][i / 2], squares);
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  if (!has_norm) return;
  const float normalizer = rms_normalizer(squares, head_dim, norm.eps);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float weights[kVecElems];
    load_floats(norm.data, norm.type, columns[half], weights);
#pragma unroll
    for (int i = 0; i < kVecElems; ++i) vecs[half][i] = vecs[half][i] * normalizer * (weights[i] + norm.offset);
  }
}

template <DType Type>
__device__ inline void append_in_registers(const PagedAttention& call, const Token& token, uint32_t first_head,
                                           int lanes) {
  using Vec = Elements<Type, kVecElems>;
  const Attention& sizes = call.attention;
  const auto& [layer, segment, index] = token;
  const int head_dim = sizes.head_dim, pairs = layer.rotary_dim / 2, own = (threadIdx.x & (lanes - 1)) * kVecElems;
  const bool rotates = own < pairs;
  const int columns[2] = {rotates ? own : 2 * own, rotates ? own + pairs : 2 * own + kVecElems};

  // Padding has only queries, and a pool of only keys takes no values.
  const int position = segment.length - segment.tokens + index, row = segment.first_token + index;
  const uint32_t first_key = sizes.heads, kv_heads = sizes.num_kv_heads, first_value = first_key + kv_heads;
  const uint32_t end = 2 * own >= head_dim    ? 0
                       : position < 0         ? first_key
                       : sizes.value_dim != 0 ? first_value
                                              : first_value + kv_heads;
  const auto head_of = [&](int i) { return first_head + ((i * append::kThreads + threadIdx.x) >> (__ffs(lanes) - 1)); };
  const auto source_of = [&](uint32_t head) {
    if (head < first_key) return static_cast<uint16_t*>(sizes.q.data) + sizes.q.offset(0, head, row);
    const Rows& rows = head < first_value ? call.new_keys : call.new_values;
    return static_cast<uint16_t*>(rows.data) + row * rows.stride +
           (head - (head < first_value ? first_key : first_value)) * head_dim;
  };

  Vec loaded[append::kLaneHeads][2] = {};
#pragma unroll
  for (int i = 0; i < append::kLaneHeads; ++i) {
    if (head_of(i) >= end) continue;
    const uint16_t* source = source_of(head_of(i));
#pragma unroll
    for (int half = 0; half < 2; ++half) loaded[i][half] = *reinterpret_cast<const Vec*>(source + columns[half]);
  }
  const int slot = position < 0 ? 0 : slot_of(layer.table + segment.sequence * layer.table_stride, position);
  float cos[kVecElems] = {}, sin[kVecElems] = {};
  if (rotates) {
    load_floats<DType::f32>(layer.cos + (segment.rope_row + index) * layer.rotary_dim + own, 0, cos);
    load_floats<DType::f32>(layer.sin + (segment.rope_row + index) * layer.rotary_dim + own, 0, sin);
  }

#pragma unroll
  for (int i = 0; i < append::kLaneHeads; ++i) {
    const uint32_t head = head_of(i);
    const bool is_query = head < first_key, is_value = head >= first_value;
    float vecs[2][kVecElems];
    loaded[i][0].unpack(vecs[0]);
    loaded[i][1].unpack(vecs[1]);
    if (call.q_norm.data != nullptr || call.k_norm.data != nullptr) {
      const RmsWeight& norm = is_query ? call.q_norm : call.k_norm;
      normalize(vecs, columns, norm, head < end && !is_value && norm.data != nullptr, head_dim, lanes);
    }
    if (head >= end) continue;
    if (rotates && !is_value) {
#pragma unroll
      for (int j = 0; j < kVecElems; ++j) {
        const float a = vecs[0][j], b = vecs[1][j];
        vecs[0][j] = fmaf(a, cos[j], -(b * sin[j]));
        vecs[1][j] = fmaf(a, sin[j], b * cos[j]);
      }
    }
    // The pool's values follow its keys, as the token's do.
    uint16_t* target = is_query ? source_of(head)
                                : reinterpret_cast<uint16_t*>(layer.pool) +
                                      ((head - first_key) * layer.pool_pages * kPageTokens + slot) * head_dim;
#pragma unroll
    for (int half = 0; half < 2; ++half) store_floats(target + columns[half], Type, 0, vecs[half]);
  }
}

template <class = void>
__global__ void __launch_bounds__(append::kThreads, 5)
    rope_append_kernel(const __grid_constant__ PagedAttention call, const append::Grid grid) {
  const Attention& sizes = call.attention;
  const uint32_t first_head = blockIdx.x % grid.token_blocks * grid.block_heads;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Token token = find_token(call, blockIdx.x / grid.token_blocks);

  // Only the device knows the RoPE tables.
  const auto tables = reinterpret_cast<uintptr_t>(token.layer.cos) | reinterpret_cast<uintptr_t>(token.layer.sin);
  if (grid.head_lanes != 0 && token.layer.rotary_dim % (2 * kVecElems) == 0 && tables % kVectorBytes == 0) {
    if (sizes.q.type == DType::f16) return append_in_registers<DType::f16>(call, token, first_head, grid.head_lanes);
    return append_in_registers<DType::bf16>(call, token, first_head, grid.head_lanes);
  }
  const uint32_t end = min(first_head + grid.block_heads, static_cast<uint32_t>(sizes.heads + 2 * sizes.num_kv_heads));
#pragma unroll 1
  for (uint32_t head = first_head + ptx::warp_index(); head < end; head += append::kWarps) {
    append_through_smem(call, token, head);
  }
}

}  // namespace gllm::cuda
