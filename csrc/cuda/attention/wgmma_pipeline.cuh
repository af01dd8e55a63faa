// These are the rings in smem through which SM90's prefill kernel gets its operands, and the warps that fill them.
//
// A tensor core multiplies a masked value by 0, which does not remove a NaN or an infinity. So the values of a KV tile
// that is not fully visible take a detour: TMA signals two warps, which clear every token that has such a number, note
// it for the consumers, and commit the stage in TMA's place.
#pragma once

#include <cstdint>

#include "cuda/attention/wgmma_scheduler.cuh"
#include "cuda/ptx/tma_4d.cuh"
#include "gllm/sync/named_barrier.cuh"
#include "gllm/sync/pipeline.cuh"

namespace gllm::cuda::wgmma_prefill {

inline constexpr int kSwizzleAlignment = 8 * kBoxRowBytes;
inline constexpr int kClearingWarps = 2;

// The pipeline must lie at a multiple of kSwizzleAlignment.
template <TileConfig Config>
struct Pipeline {
  static constexpr int kKeyBoxes = boxes_across(Config.dim), kValueBoxes = boxes_across(Config.value_dim);
  static constexpr int kPages = Config.keys / kPageTokens, kConsumerWarps = 4 * kConsumers, kWorkStages = 2;
  using Cursor = sync::Pipeline<Config.stages>::Cursor;
  using QueryCursor = sync::Pipeline<Config.query_stages>::Cursor;
  using WorkCursor = sync::Pipeline<kWorkStages>::Cursor;

  uint8_t query_stages[Config.query_stages][kKeyBoxes][kQueries][kBoxRowBytes];
  uint8_t key_stages[Config.stages][kKeyBoxes][Config.keys][kBoxRowBytes];
  uint8_t value_stages[Config.stages][kValueBoxes][Config.keys][kBoxRowBytes];
  uint32_t cleared[Config.stages][Config.keys / kLanes];  // It has a bit for each token of a stage of values.
  WorkTile work_stages[kWorkStages];
  sync::Pipeline<kWorkStages> works;
  sync::Pipeline<Config.query_stages> queries;
  sync::Pipeline<Config.stages> keys;
  sync::Pipeline<Config.stages> values;
  ptx::CopyBarrier uncleared[Config.stages];

  // One warp calls this.
  __device__ void init() {
    works.init(1, kConsumerWarps + kClearingWarps);
    queries.init(1, kConsumerWarps);
    keys.init(1, kConsumerWarps);
    values.init(1, kConsumerWarps);
    sync::init_barriers(uncleared, 1);
  }

  // One thread calls this. It copies in the order of use, in which keys are one KV tile ahead of values.
  __device__ void produce(const Attention& call, const Paging& paging, const TensorMaps& maps) {
    WorkCursor work_at;
    QueryCursor query_at;
    Cursor key_at, value_at;
    for_each_work_tile(call, paging, [&](const WorkTile& work, const Source& source) {
      Slots slots = slots_of(work, source, work.first_key);
      works.acquire(work_at);
      work_stages[work_at.stage] = work;
      works.commit(work_at);
      ++work_at;
      if (work.first_key >= work.end_key) return;
      fetch_queries(query_at, maps.q, work, source);
      fetch_keys(key_at, maps.k, source, slots);
#pragma unroll 1
      for (int key = work.first_key; key < work.end_key; key += Config.keys) {
        const Slots next = slots_of(work, source, key + Config.keys);
        if (key + Config.keys < work.end_key) fetch_keys(key_at, maps.k, source, next);
        fetch_values(value_at, maps.v, source, slots, work.sees_all(key, Config.keys));
        slots = next;
      }
    });
    works.acquire(work_at);
    work_stages[work_at.stage].queries = 0;
    works.commit(work_at);
  }

  // A whole warp calls this, which calls body(work) for each work tile that the producer announces.
  template <class Body>
  __device__ void follow(Body body) {
#pragma unroll 1
    for (WorkCursor at;; release(works, at)) {
      works.wait(at);
      if (work_stages[at.stage].queries == 0) return;
      body(work_stages[at.stage]);
    }
  }

  // A whole warp calls this. It also advances the cursor.
  template <class Ring>
  __device__ static void release(Ring& ring, Ring::Cursor& at) {
    __syncwarp();
    if (threadIdx.x % kLanes == 0) ring.release(at);
    ++at;
  }

  // `thread` counts through the clearing warps, which meet at `barrier`.
  template <DType Type>
  __device__ void clear_non_finite_values(uint32_t thread, sync::NamedBarrier barrier) {
    Cursor at;
    uint32_t parities = 0;  // Each stage has a bit, which flips only with a detour.
    follow([&](const WorkTile& work) {
#pragma unroll 1
      for (int key = work.first_key; key < work.end_key; key += Config.keys, ++at) {
        if (work.sees_all(key, Config.keys)) continue;
        uncleared[at.stage].wait(parities >> at.stage & 1);
        parities ^= 1 << at.stage;
#pragma unroll 1
        for (uint32_t token = thread; token < Config.keys; token += kClearingWarps * kLanes) {
          const uint32_t bits = __ballot_sync(~0u, clear_if_non_finite<Type>(at.stage, token));
          if (token % kLanes == 0) cleared[at.stage][token / kLanes] = bits;
        }
        sync::fence_async_proxy();
        barrier.sync();
        if (thread == 0) values.commit(at);
      }
    });
  }

  // The stage must have taken the detour. The range counts from its first token, and may reach past either end.
  __device__ bool has_cleared(Cursor at, KeyRange range) const {
    uint32_t bits = 0;
#pragma unroll
    for (int first = 0; first < Config.keys; first += kLanes) {
      bits |= cleared[at.stage][first / kLanes] & bits_between(range.begin - first, range.end - first);
    }
    return bits != 0;
  }

 private:
  // Each box of a KV tile begins at this token of its tensor map.
  struct Slots {
    int of_page[kPages];
  };

  // A page that no query sees may be missing from the table. Its box lies before the tensor, so it is not read.
  __device__ static Slots slots_of(const WorkTile& work, const Source& source, int key) {
    Slots slots;
#pragma unroll
    for (int& slot : slots.of_page) {
      slot = key >= work.end_key       ? -kPageTokens
             : source.pages != nullptr ? source.pages[static_cast<uint32_t>(key) / kPageTokens] * kPageTokens
                                       : key;
      key += kPageTokens;
    }
    return slots;
  }

  __device__ void fetch_queries(QueryCursor& at, const TensorMap& map, const WorkTile& work, const Source& source) {
    queries.acquire(at);
    ptx::CopyBarrier& barrier = queries.commit(at, sizeof query_stages[0]);
#pragma unroll
    for (int token = 0; token < kQueries; token += kBoxTokens) {
#pragma unroll
      for (int box = 0; box < kKeyBoxes; ++box) {
        ptx::copy_box_of_head(sync::shared_address(query_stages[at.stage][box][token]), map, box * kBoxRowBytes,
                              source.first_token + token, work.head, source.batch, barrier);
      }
    }
    ++at;
  }

  __device__ void fetch_keys(Cursor& at, const TensorMap& map, const Source& source, const Slots& slots) {
    keys.acquire(at);
    copy(key_stages[at.stage], map, source, slots, keys.full_barrier(at));
    ++at;
  }

  __device__ void fetch_values(Cursor& at, const TensorMap& map, const Source& source, const Slots& slots,
                               bool is_fully_visible) {
    values.acquire(at);
    copy(value_stages[at.stage], map, source, slots, is_fully_visible ? values.full_barrier(at) : uncleared[at.stage]);
    ++at;
  }

  template <int Boxes>
  __device__ static void copy(uint8_t (&stage)[Boxes][Config.keys][kBoxRowBytes], const TensorMap& map,
                              const Source& source, const Slots& slots, ptx::CopyBarrier& barrier) {
    barrier.arrive_and_expect(sizeof stage);
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
#pragma unroll
      for (int box = 0; box < Boxes; ++box) {
        ptx::copy_box_of_head(sync::shared_address(stage[box][page * kPageTokens]), map, box * kBoxRowBytes,
                              slots.of_page[page], source.kv_head, source.batch, barrier);
      }
    }
  }

  // Neighbouring lanes go through their rows in different orders, which keeps them in different banks.
  template <DType Type>
  __device__ bool clear_if_non_finite(uint32_t stage, uint32_t token) {
    constexpr int kRowVecs = kBoxRowBytes / kVectorBytes;
    const auto vec = [&](int box, int i) -> uint4& {
      return reinterpret_cast<uint4*>(value_stages[stage][box][token])[i ^ token % kRowVecs];
    };
    uint32_t zeros[2] = {};
#pragma unroll 1
    for (int box = 0; box < kValueBoxes; ++box) {
#pragma unroll 4
      for (int i = 0; i < kRowVecs; ++i) {
        const uint4 words = vec(box, i);
        zeros[0] = ptx::fma_pairs<Type>(words.x, 0, ptx::fma_pairs<Type>(words.y, 0, zeros[0]));
        zeros[1] = ptx::fma_pairs<Type>(words.z, 0, ptx::fma_pairs<Type>(words.w, 0, zeros[1]));
      }
    }
    if ((zeros[0] | zeros[1]) == 0) return false;
#pragma unroll 1
    for (int i = 0; i < kValueBoxes * kRowVecs; ++i) vec(i / kRowVecs, i % kRowVecs) = {};
    return true;
  }
};

}  // namespace gllm::cuda::wgmma_prefill
