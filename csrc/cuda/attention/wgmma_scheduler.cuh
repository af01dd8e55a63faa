// This deals the work tiles of SM90's prefill kernel to its persistent blocks. A work tile is some queries of one head.
#pragma once

#include <cstdint>

#include "cuda/attention/paged.h"
#include "cuda/attention/softmax.cuh"
#include "cuda/attention/wgmma_prefill.h"

namespace gllm::cuda::wgmma_prefill {

// So many heads are under way at a time. With more, too few blocks would read the same keys for L2 to serve them.
inline constexpr uint32_t kSectionHeads = 32;

// Returns a word with the bits from `begin` up to `end`. Both may lie outside it.
__device__ inline uint32_t bits_between(int begin, int end) {
  const auto from = [](int bit) { return bit >= 32 ? 0 : ~0u << max(bit, 0); };
  return from(begin) & ~from(end);
}

struct WorkTile {
  Sequence sequence;
  int first_query;
  int queries;    // A block's last work tile has none.
  int first_key;  // The KV tiles begin here.
  int end_key;
  KeyRange common;  // Every query sees these keys.
  int head;
  int64_t out_start;

  // Returns whether every query sees every key of a KV tile, which is so for most of them.
  __device__ bool sees_all(int key, int keys) const { return common.begin <= key && key + keys <= common.end; }
};

// These are a work tile's coordinates in the tensor maps.
struct Source {
  int batch;
  int first_token;
  int kv_head;
  const int32_t* pages;  // These are the sequence's, if the KV cache is paged.
};

// Calls body(work, source) for each of this block's work tiles.
//
// A section's last queries come first, because in causal attention they take longest. The blocks take their turns in
// ascending and descending order alternately, which evens out their sums. In a ragged batch, every segment has as many
// work tiles as the longest, and the spare ones are skipped.
template <class Body>
__device__ inline void for_each_work_tile(const Attention& call, const Paging& paging, Body body) {
  const uint32_t heads = call.heads, all_heads = static_cast<uint32_t>(call.batch) * heads;
  const uint32_t tiles = (static_cast<uint32_t>(call.queries) + kQueries - 1) / kQueries;
  const bool is_paged = paging.segments != nullptr;
#pragma unroll 1
  for (uint32_t round = 0;; ++round) {
    const uint32_t index = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (index >= all_heads * tiles) return;
    const uint32_t first_head = index / kSectionHeads / tiles * kSectionHeads, within = index - first_head * tiles;
    const uint32_t section_heads = min(kSectionHeads, all_heads - first_head);
    const uint32_t any_head = first_head + within % section_heads;
    const int batch = any_head / heads, head = any_head % heads;
    const Segment segment = is_paged ? paging.segments[batch] : Segment{.tokens = static_cast<int>(call.queries)};
    const int first = (tiles - 1 - within / section_heads) * kQueries, last = min(first + kQueries, segment.tokens) - 1;
    if (last < first) continue;
    const Sequence sequence = is_paged ? Sequence(segment.length, segment.tokens, call.window) : Sequence(call, batch);
    const KeyRange seen = sequence.seen_by_any(first, last);
    body(WorkTile{.sequence = sequence,
                  .first_query = first,
                  .queries = last - first + 1,
                  .first_key = is_paged ? seen.begin & -kPageTokens : seen.begin,
                  .end_key = seen.end,
                  .common = sequence.seen_by_all(first, last),
                  .head = head,
                  .out_start = call.out.offset(batch, head, segment.first_token + first)},
         Source{.batch = is_paged ? 0 : batch,
                .first_token = segment.first_token + first,
                .kv_head = static_cast<int>(head / (heads / static_cast<uint32_t>(call.num_kv_heads))),
                .pages = is_paged ? paging.table + segment.sequence * paging.table_stride : nullptr});
  }
}

}  // namespace gllm::cuda::wgmma_prefill
