#include "cuda/attention/attention.h"

#include <algorithm>
#include <bit>
#include <initializer_list>
#include <limits>
#include <stdexcept>

#include "cuda/attention/tiling.h"
#include "cuda/runtime/instances.h"

namespace gllm::cuda {
namespace {

// Up to this many queries a call is bound by reading the KV cache, and the prefill kernel, with one block for each
// head, would leave most SMs idle.
constexpr int64_t kMaxDecodeQueries = 8;
constexpr int64_t kMinLargeHeadSplitKeys = 64;  // With fewer, the states would be as large as the keys.

// Returns whether every row consists of whole, aligned vecs.
bool has_aligned_vecs(const Heads& heads, int64_t head_dim) {
  return reinterpret_cast<uintptr_t>(heads.data) % kVectorBytes == 0 &&
         (heads.batch_stride | heads.head_stride | heads.token_stride | head_dim) % kVecElems == 0;
}

bool has_aligned_cache(const Attention& call) {
  return has_aligned_vecs(call.k, call.head_dim) && has_aligned_vecs(call.v, call.value_size());
}

bool is_aligned(const Attention& call) {
  return has_aligned_cache(call) && has_aligned_vecs(call.q, call.head_dim) &&
         has_aligned_vecs(call.out, call.value_size());
}

bool has_large_heads(const Attention& call) { return is_large(call.head_dim, call.value_size()); }

bool is_prefill(const Attention& call, const Stream& stream) {
  return call.queries > kMaxDecodeQueries && !has_large_heads(call) && is_aligned(call) &&
         has_mma(call.q.type, stream.sm());
}

// The tensor cores round q and the probabilities to `type`.
bool suits_large_head_kernel(const Attention& call, DType type, const Stream& stream) {
  return large_head::takes(type, call.head_dim, call.value_size(), stream.sm()) && is_aligned(call);
}

// Returns the keys that a block's rows may see, at most.
int64_t visible_keys(const Attention& call) {
  return call.window != 0 ? std::min(call.keys, call.window + call.queries - 1) : call.keys;
}

int64_t floats_of_states(const Attention& call, int64_t splits) {
  return call.batch * call.heads * call.queries * splits * state_floats(call.value_size());
}

void merge_states(const Attention& call, const Segment* segments, const float* states, int splits, bool use_pdl,
                  const Stream& stream) {
  if (splits == 1) return;
  const Stream::Shape shape = {.blocks = call.batch * call.heads * call.queries,
                               .threads = static_cast<int>(ceil_div(call.value_size(), kLanes)) * kLanes,
                               .use_pdl = use_pdl};
  stream.launch(instances::merge_states(), shape, call, segments, states, splits);
}

// A LargeHeadLaunch divides a call among the blocks of the kernel for large heads.
struct LargeHeadLaunch {
  LargeHeadLaunch(const Attention& call, int64_t most_splits, const Stream& stream)
      : config(large_head::tile_config_of(large_head::dim_of(call.head_dim), stream.sm())) {
    const int64_t gqa_group_size = call.heads / call.num_kv_heads, rows = gqa_group_size * call.queries;
    groups = rows > config.group_rows() ? large_head::max_groups(stream.sm()) : 1;
    const int64_t row_blocks = ceil_div(rows, int64_t{groups} * config.group_rows());
    items = call.batch * call.num_kv_heads * row_blocks;
    const int64_t wanted = int64_t{large_head::max_groups(stream.sm()) / groups} * stream.sm_count() / items;
    grid = {static_cast<int>(gqa_group_size), static_cast<int>(row_blocks),
            static_cast<int>(std::clamp<int64_t>(std::min(wanted, most_splits), 1, kMaxSplits)), false};
  }

  void run(const PagedAttention& call, float* states, const Stream& stream) const {
    stream.launch(instances::large_head_attention(call.attention.k.type, config.dim),
                  {items * grid.splits, groups * large_head::kGroupThreads, config.smem_bytes(groups)}, call, grid,
                  states);
    merge_states(call.attention, call.segments, states, grid.splits, /*use_pdl=*/false, stream);
  }

  large_head::TileConfig config;
  int groups;
  int64_t items;
  large_head::Grid grid;
};

LargeHeadLaunch dense_large_head_launch(const Attention& call, const Stream& stream) {
  LargeHeadLaunch launch(call, visible_keys(call) / kMinLargeHeadSplitKeys, stream);
  const Heads &k = call.k, &v = call.v;
  launch.grid.are_values_in_keys = v.data == k.data && v.batch_stride == k.batch_stride &&
                                   v.head_stride == k.head_stride && v.token_stride == k.token_stride &&
                                   call.value_size() <= call.head_dim;
  return launch;
}

// This kernel does not append, so another goes first. No length is known here, since a graph replays the launch.
void paged_large_head_attention(const PagedAttention& call, SplitKvWorkspace workspace, const Stream& stream) {
  if (call.new_keys.data != nullptr) rope_append(call, call.attention.batch, /*use_pdl=*/false, stream);
  LargeHeadLaunch launch(call.attention, workspace.floats / floats_of_states(call.attention, 1), stream);
  launch.grid.are_values_in_keys = call.attention.value_dim != 0;
  launch.run(call, workspace.states, stream);
}

// That kernel reads no mask, and a tensor map cannot be empty.
bool suits_wgmma_prefill(const Attention& call, const Stream& stream) {
  return stream.sm() == 90 && call.mask.data == nullptr && call.keys > 0;
}

// Pages and ragged queries have no batch axis.
void wgmma_prefill_attention(const Attention& call, const Paging& paging, int64_t tokens, bool use_pdl,
                             const Stream& stream) {
  const int64_t batch = paging.segments != nullptr ? 1 : call.batch;
  const auto map = [&](const Heads& tensor, int64_t heads, int64_t count, int64_t dim) {
    return map_heads(tensor.data, 2 * dim, {count, heads, batch},
                     {2 * tensor.token_stride, 2 * tensor.head_stride, 2 * tensor.batch_stride},
                     wgmma_prefill::kBoxTokens);
  };
  const wgmma_prefill::TensorMaps maps = {map(call.q, call.heads, tokens, call.head_dim),
                                          map(call.k, call.num_kv_heads, call.keys, call.head_dim),
                                          map(call.v, call.num_kv_heads, call.keys, call.value_size())};
  const wgmma_prefill::TileConfig config =
      wgmma_prefill::tile_config_of(prefill::dim_of(call.head_dim, call.value_size()));
  const int64_t work_tiles = call.batch * call.heads * ceil_div(call.queries, wgmma_prefill::kQueries);
  if (work_tiles > std::numeric_limits<int32_t>::max()) throw std::length_error("the tensor is too large to launch");
  stream.launch(instances::wgmma_prefill(call.q.type, config.dim),
                {.blocks = std::min<int64_t>(work_tiles, stream.sm_count()),
                 .threads = wgmma_prefill::kThreads,
                 .smem_bytes = config.smem_bytes(),
                 .use_pdl = use_pdl},
                call, paging, maps);
}

// q has so many tokens along its axis of tokens.
void prefill_attention(const Attention& call, const Paging& paging, int64_t tokens, bool use_pdl,
                       const Stream& stream) {
  if (suits_wgmma_prefill(call, stream)) return wgmma_prefill_attention(call, paging, tokens, use_pdl, stream);
  const prefill::TileConfig config =
      prefill::tile_config_of(prefill::dim_of(call.head_dim, call.value_size()), stream.sm());
  const int64_t blocks = call.batch * call.heads * ceil_div(call.queries, config.queries());
  stream.launch(instances::prefill_attention(call.q.type, config.dim), {blocks, prefill::kThreads, config.smem_bytes()},
                call, paging);
}

int value_lanes_of(const Attention& call) {
  const auto vecs =
      static_cast<unsigned>(std::clamp<int64_t>(ceil_div(call.value_size(), kVecElems), decode::kQuad, kLanes));
  return static_cast<int>(std::bit_ceil(vecs));
}

// The warp on the tensor cores reads no mask, and takes a head's keys or values for one long page.
int mma_dim_of(const Attention& call, const Stream& stream) {
  const bool is_like_a_page = has_aligned_cache(call) && call.value_size() == call.head_dim &&
                              call.k.token_stride == call.head_dim && call.v.token_stride == call.head_dim;
  if (!is_like_a_page || call.q.type != call.k.type || call.mask.data != nullptr) return 0;
  return decode::mma_dim_of(call.k.type, call.head_dim, stream.sm());
}

int rows_in_block(const Attention& call, const Stream& stream) {
  if (mma_dim_of(call, stream) != 0) return decode::kMaxRows;
  const int64_t rows = call.heads / call.num_kv_heads * call.queries;
  if (has_large_heads(call)) return decode::kLargeHeadRows;
  return !has_aligned_cache(call) ? 4 : rows == 1 ? 1 : rows <= 4 ? 4 : decode::kMaxRows;
}

decode::SplitKv split_kv_of(const Attention& call, const Stream& stream) {
  const int64_t gqa_group_size = call.heads / call.num_kv_heads,
                row_blocks = ceil_div(gqa_group_size * call.queries, rows_in_block(call, stream));
  const int64_t keys = visible_keys(call);
  const int mma_dim = mma_dim_of(call, stream);
  const int64_t blocks_per_sm = mma_dim != 0 ? decode::resident_mma_blocks(mma_dim) : decode::kBlocksPerSm;
  const int64_t wanted = blocks_per_sm * stream.sm_count() / (call.batch * call.num_kv_heads * row_blocks);
  const int64_t splits = std::clamp<int64_t>(std::min(wanted, ceil_div(keys, decode::kThreads)), 1, kMaxSplits);
  return {static_cast<int>(gqa_group_size), static_cast<int>(row_blocks), static_cast<int>(splits),
          value_lanes_of(call)};
}

void decode_attention(const Attention& call, float* workspace, bool use_pdl, const Stream& stream) {
  const decode::SplitKv split_kv = split_kv_of(call, stream);
  const int64_t blocks = call.batch * call.num_kv_heads * split_kv.row_blocks * split_kv.splits;
  const DType type = has_aligned_cache(call) ? call.k.type : decode::kUnaligned;
  const int max_dim = decode::max_dim_of(call.head_dim, call.value_size());
  stream.launch(instances::decode_attention(type, rows_in_block(call, stream), max_dim, mma_dim_of(call, stream)),
                {.blocks = blocks, .threads = decode::kThreads, .use_pdl = use_pdl}, call, split_kv, workspace);
  merge_states(call, nullptr, workspace, split_kv.splits, use_pdl, stream);
}

// A head stays in registers if it is whole pairs of aligned vecs, in the same 16-bit type throughout.
int append_lanes_of(const PagedAttention& call) {
  const Attention& sizes = call.attention;
  const DType type = sizes.q.type;
  const auto is_aligned = [](const void* data) { return reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0; };
  const auto suits = [&](const Rows& rows) {
    return rows.data == nullptr || (rows.type == type && is_aligned(rows.data) && rows.stride % kVecElems == 0);
  };
  const auto lanes = static_cast<unsigned>(sizes.head_dim / (2 * kVecElems));
  const bool has_pairs_of_vecs = sizes.head_dim % (2 * kVecElems) == 0 && lanes <= kLanes &&
                                 has_aligned_vecs(sizes.q, sizes.head_dim) && suits(call.new_keys) &&
                                 suits(call.new_values) && is_aligned(call.q_norm.data) && is_aligned(call.k_norm.data);
  return has_pairs_of_vecs && type != DType::f32 && sizes.k.type == type ? static_cast<int>(std::bit_ceil(lanes)) : 0;
}

}  // namespace

int64_t attention_workspace(const Attention& call, const Stream& stream) {
  if (is_prefill(call, stream)) return 0;
  const int splits = suits_large_head_kernel(call, call.q.type, stream)
                         ? dense_large_head_launch(call, stream).grid.splits
                         : split_kv_of(call, stream).splits;
  return splits > 1 ? floats_of_states(call, splits) : 0;
}

void attention(const Attention& call, float* workspace, bool use_pdl, const Stream& stream) {
  // Kernels count the rows of a sequence in 32 bits.
  if (call.heads * call.queries > std::numeric_limits<int32_t>::max()) {
    throw std::length_error("on CUDA a sequence has fewer than 2^31 pairs of head and query");
  }
  if (is_prefill(call, stream)) return prefill_attention(call, {}, call.queries, use_pdl, stream);
  if (!suits_large_head_kernel(call, call.q.type, stream)) return decode_attention(call, workspace, use_pdl, stream);
  PagedAttention dense;
  dense.attention = call;
  dense_large_head_launch(call, stream).run(dense, workspace, stream);
}

bool has_paged_prefill(DType type, int64_t head_dim, int64_t queries, int sm) {
  return queries > kMaxDecodeQueries && head_dim % kVecElems == 0 && head_dim <= kMaxSmallDim && type != kQ8_0 &&
         has_mma(type, sm);
}

void paged_prefill_attention(const Attention& call, const Paging& paging, int64_t tokens, bool use_pdl,
                             const Stream& stream) {
  if (call.k.type != call.q.type || call.out.type != call.q.type || !is_prefill(call, stream)) {
    throw std::invalid_argument("the prefill kernel does not take these queries and pages");
  }
  prefill_attention(call, paging, tokens, use_pdl, stream);
}

void paged_decode_attention(const PagedAttention& call, SplitKvWorkspace workspace, bool use_pdl,
                            const Stream& stream) {
  const Attention& sizes = call.attention;
  if (suits_large_head_kernel(sizes, sizes.k.type, stream)) return paged_large_head_attention(call, workspace, stream);
  const int max_dim = decode::max_dim_of(sizes.head_dim, sizes.value_size()), rows = decode::paged_rows_of(max_dim);
  const int64_t gqa_group_size = sizes.heads / sizes.num_kv_heads;
  const int64_t row_blocks = ceil_div(gqa_group_size * sizes.queries, rows);
  const int64_t items = sizes.batch * sizes.num_kv_heads * row_blocks;
  // No length is known here, since a graph replays the launch. The kernel leaves the splits idle that it does not need.
  const int64_t blocks = std::min(workspace.blocks, workspace.floats / rows / state_floats(max_dim));
  const int64_t splits = std::clamp<int64_t>(blocks / items, 1, kLanes);
  const decode::SplitKv split_kv = {static_cast<int>(gqa_group_size), static_cast<int>(row_blocks),
                                    static_cast<int>(splits), value_lanes_of(sizes)};
  const int dim = decode::mma_dim_of(sizes.k.type, sizes.head_dim, stream.sm());
  stream.launch(instances::paged_attention(sizes.k.type, dim, max_dim),
                {.blocks = items * splits, .threads = decode::kThreads, .use_pdl = use_pdl}, call, split_kv, workspace);
}

void rope_append(const PagedAttention& call, int64_t tokens, bool use_pdl, const Stream& stream) {
  const int lanes = append_lanes_of(call),
            block_heads = lanes != 0 ? append::kLaneHeads * append::kThreads / lanes : append::kWarps;
  const int64_t token_blocks = ceil_div(call.attention.heads + 2 * call.attention.num_kv_heads, block_heads);
  stream.launch(instances::rope_append(),
                {.blocks = tokens * token_blocks, .threads = append::kThreads, .use_pdl = use_pdl}, call,
                {static_cast<uint32_t>(token_blocks), static_cast<uint32_t>(block_heads), lanes});
}

}  // namespace gllm::cuda
