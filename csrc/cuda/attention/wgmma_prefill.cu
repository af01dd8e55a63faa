// This is attention for many queries on SM90, after FlashAttention-3. It is persistent and warp-specialized.
//
//     warp 0          TMA ---> rings of queries, keys and values
//     warps 2 and 3   clear masked values that are not finite
//     warps 4 to 11   two warpgroups of consumers, with 64 queries each
//
// The softmax of a KV tile takes about as long as its two matmuls. So a warpgroup starts the Q K^T of one tile together
// with the P V of the one before, and the warpgroups take turns at that:
//
//     warpgroup 0   | Q K^T, P V | softmax    | Q K^T, P V | softmax    |
//     warpgroup 1                | Q K^T, P V | softmax    | Q K^T, P V |
#include "cuda/attention/wgmma_pipeline.cuh"
#include "cuda/attention/wgmma_warp.cuh"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

using namespace wgmma_prefill;

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

extern __shared__ __align__(kSwizzleAlignment) uint8_t smem[];

// Each warpgroup waits for its turn at a barrier of its own, at which the one before it arrives.
class Turns {
 public:
  __device__ explicit Turns(uint32_t warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kConsumers - 1) pass();
  }

  __device__ void take() const { barrier(warpgroup_).sync(); }
  __device__ void pass() const { barrier(warpgroup_ + 1).arrive(); }

  // This leaves no arrival pending.
  __device__ void finish() const {
    if (warpgroup_ == 0) take();
  }

 private:
  __device__ static sync::NamedBarrier barrier(uint32_t warpgroup) {
    return {warpgroup % kConsumers, 2 * kWarpgroupThreads};
  }

  const uint32_t warpgroup_;
};

// `index` counts through the consumer warps.
template <DType Type, TileConfig Config>
__device__ inline void consume(const Attention& call, Pipeline<Config>& pipeline, uint32_t index) {
  // Usually Q K^T can stand for the scores, with the softmax scale folded into the factor of the exponential.
  const bool needs_scores = call.softcap != 0 || call.scale <= 0;
  const float scale = needs_scores ? 1 : call.scale;
  const Turns turns(index / 4);
  typename Pipeline<Config>::QueryCursor query_at;
  typename Pipeline<Config>::Cursor key_at, value_at;

  pipeline.follow([&](const WorkTile& work) {
    Warp<Type, Config> warp(index);
    // These go through a shuffle, so that the compiler knows that a warp never diverges on them.
    const int end_key = ptx::value_of_lane(work.end_key, 0);
    const KeyRange common = {ptx::value_of_lane(work.common.begin, 0), ptx::value_of_lane(work.common.end, 0)};
    const auto sees_all = [&](int key) { return common.begin <= key && key + Config.keys <= common.end; };
    const auto start_qk = [&] {
      warp.start_qk(sync::shared_address(pipeline.query_stages[query_at.stage][0][index / 4 * kWarpgroupQueries]),
                    sync::shared_address(pipeline.key_stages[key_at.stage]));
    };
    const auto softmax = [&](int key) {
      pipeline.release(pipeline.keys, key_at);
      if (needs_scores) warp.scale_and_softcap(call);
      if (!sees_all(key)) warp.apply_mask(work, key);
      warp.update_softmax(scale * kLog2E);
    };
    const auto start_pv = [&] {
      pipeline.values.wait(value_at);
      warp.start_pv(sync::shared_address(pipeline.value_stages[value_at.stage]));
    };
    const auto finish_pv = [&](int key) {
      warp.finish_pv();
      if (!sees_all(key)) {
#pragma unroll
        for (int row = 0; row < warp.kRows; ++row) {
          if (pipeline.has_cleared(value_at, warp.seen_by(work, row, key))) warp.make_nan(row);
        }
      }
      pipeline.release(pipeline.values, value_at);
    };

    if (int key = ptx::value_of_lane(work.first_key, 0); key < end_key) {
      pipeline.queries.wait(query_at);
      pipeline.keys.wait(key_at);
      start_qk();
      warp.template finish_qk<0>();
      softmax(key);
      warp.round_probabilities();
#pragma unroll 1
      for (; key + Config.keys < end_key; key += Config.keys) {
        pipeline.keys.wait(key_at);
        turns.take();
        start_qk();
        start_pv();
        turns.pass();
        warp.template finish_qk<1>();
        softmax(key + Config.keys);
        finish_pv(key);
        warp.rescale();
        warp.round_probabilities();
      }
      pipeline.release(pipeline.queries, query_at);
      start_pv();
      finish_pv(key);
    }
    warp.store_results(call, work, scale);
  });
  turns.finish();
}

template <DType Type, int Dim>
__global__ void __launch_bounds__(wgmma_prefill::kThreads, 1)
    wgmma_prefill_kernel(const __grid_constant__ Attention call, const __grid_constant__ Paging paging,
                         const __grid_constant__ TensorMaps maps) {
  constexpr TileConfig Config = tile_config_of(Dim);
  auto& pipeline = *reinterpret_cast<Pipeline<Config>*>(smem);
  static_assert(sizeof pipeline <= Config.smem_bytes());
  const uint32_t warp = ptx::warp_index();

  if (warp == 0) {
    pipeline.init();
    sync::fence_barrier_init();
  } else if (warp == 1 && sync::elect_one()) {
    ptx::prefetch(maps.q);
    ptx::prefetch(maps.k);
    ptx::prefetch(maps.v);
  }
  __syncthreads();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  if (warp < 4) {
    ptx::shrink_to_registers<kProducerRegisters>();
    if (warp == 0 && sync::elect_one()) pipeline.produce(call, paging, maps);
    if (warp >= 4 - kClearingWarps) {
      pipeline.template clear_non_finite_values<Type>(threadIdx.x % (kClearingWarps * kLanes),
                                                      {kConsumers, kClearingWarps * kLanes});
    }
  } else {
    ptx::grow_to_registers<kConsumerRegisters>();
    consume<Type>(call, pipeline, warp - 4);
  }
}

}  // namespace gllm::cuda
