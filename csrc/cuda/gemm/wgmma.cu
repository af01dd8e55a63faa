// This is the GEMM on wgmma, for SM90. It is persistent and warp-specialized.
//
//   warp 8   TMA ---> ring of weights ---> registers --- dequantize ---> A --+
//                                                                            +-- wgmma ---> acc ---> y     warps 0 to 7
//   warp 9   TMA, multicast to the cluster ---> ring of activations ---> B --+
//
// Dequantized weights never touch smem. A consumer warp dequantizes one k-block while the tensor cores multiply the one
// before. A work tile ends in one of three epilogues: tma_epilogue.cuh, cluster_reduction.cuh, or else epilogue.cuh.
#include "cuda/gemm/cluster_reduction.cuh"
#include "cuda/gemm/deferred_mantissas.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/promotion.cuh"
#include "cuda/gemm/tma_epilogue.cuh"
#include "cuda/gemm/tma_pipeline.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace gllm::cuda {

constexpr int kWeightWarp = kConsumerWarps, kActivationWarp = kConsumerWarps + 1;

template <TileConfig Config>
constexpr int kProducerRegisters = Config.blocks_per_sm == 1 ? 40 : 32;
// With any more, the consumers would wait for ever.
template <TileConfig Config>
constexpr int kConsumerRegisters = (3 * Config.registers - kProducerRegisters<Config>) / 2;

template <TileConfig Config>
struct SharedStorage {
  using Pipeline = TmaPipeline<Config>;
  static_assert(sizeof(ClusterReduction<Config>) <=
                sizeof Pipeline::activation_stages + sizeof Pipeline::weight_stages);

  union {
    Epilogue<Config> epilogue;
    TmaEpilogue<Config> tma_epilogue;
  };
  union {
    Pipeline pipeline;
    ClusterReduction<Config> reduction;
  };
};

extern __shared__ __align__(kSwizzleAlignment) uint8_t smem[];

// Starts the wgmmas of one activation k-block, for some tokens. Partial accumulators, which are to be promoted, begin
// at zero.
template <TileConfig Config, class Fragment, int Count>
__device__ inline void start_wgmma(Fragment (&acc)[Count], const Operands& a, ptx::SmemAddress stage, int first_step,
                                   int first_token = 0) {
  ptx::wgmma_fence();
  static_for<kXBlockSteps>([&]<int Step>() {
    const uint64_t b =
        ptx::wgmma_descriptor(stage, TmaPipeline<Config>::descriptor_offset(first_step + Step, first_token));
    ptx::wgmma<Config.traits.instruction(), (Step > 0 || !Config.traits.is_promoted())>(acc, a.steps[Step], b,
                                                                                        a.metadata[Step]);
  });
  ptx::wgmma_commit();
}

// While one warpgroup promotes, the other has the tensor cores. Beside the accumulators of 256 tokens there are
// registers for the partial ones of only a quarter.
template <TileConfig Config>
__device__ inline void multiply_and_promote(float4 (&acc)[Config.tokens / 8], const Operands& a,
                                            ptx::SmemAddress x_block, ptx::SmemAddress x_scales) {
  constexpr int kFragments = (Config.tokens > 128 ? 64 : Config.tokens) / 8;
#pragma unroll
  for (int first = 0; first < Config.tokens / 8; first += kFragments) {
    Partial<Config.traits> partial[kFragments];
    ptx::pin(partial);
    start_wgmma<Config>(partial, a, x_block, 0, 8 * first);
    ptx::wgmma_wait<0>();
    ptx::pin(partial);
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      ActivationScales<Config>(x_scales, 0, first + i).promote(partial[i], a.groups[0], acc[first + i]);
  }
}

template <TileConfig Config>
__device__ inline void consume(const GemmParams& params, const TensorMap& y, SharedStorage<Config>& storage,
                               uint32_t warp) {
  auto& pipeline = storage.pipeline;
  // A short weight k-block may be the operands themselves, and the next would be loaded over them while they are still
  // in use.
  constexpr int kOverlap = TmaPipeline<Config>::kXBlocks >= 4 && !Config.traits.is_promoted() ? 1 : 0;
  static_assert(kOverlap == 1 || Config.stage_x_blocks == 1);
  typename TmaPipeline<Config>::WeightCursor weight;
  typename TmaPipeline<Config>::ActivationCursor x_block, previous;

  for_each_work_tile(params, [&](const WorkTile& work) {
    float4 acc[Config.tokens / 8] = {};
    ptx::pin(acc);
    const typename TmaPipeline<Config>::Share share(params, work, warp);
    [[maybe_unused]] DeferredMantissas mantissas;
#pragma unroll 1
    for (uint32_t i = 0; i < share.w_blocks; ++i) {
      // Rings that turn together need only one cursor.
      if constexpr (Config.stages == Config.weight_stages && TmaPipeline<Config>::kStagesPerWBlock == 1)
        weight = x_block;
      const auto w_block = pipeline.take_w_block(weight, share);
      static_for<TmaPipeline<Config>::kXBlocks>([&]<int XBlock>() {
        Operands a = w_block.template dequantize<XBlock>();
        ptx::pin(a.steps);
        if constexpr (Config.traits.is_sparse) ptx::pin(a.metadata);
        constexpr int kInStage = XBlock % Config.stage_x_blocks;
        if constexpr (kInStage == 0) {
          pipeline.activations.wait(x_block);
        } else {
          ptx::scheduling_barrier();  // Without it, ptxas mixes the k-blocks' instructions, and then serializes them.
        }
        if constexpr (Config.traits.is_promoted()) {
          multiply_and_promote<Config>(acc, a, pipeline.x_block(x_block), pipeline.x_scales(x_block));
        } else if constexpr (Config.defers_mantissas() && XBlock == 0) {
          // Rescaling needs all MMAs to have ended. A small tile's should have, while this k-block was dequantized.
          ptx::wgmma_wait<0>();
          ptx::pin(acc);
          mantissas.change_to(w_block, acc);
          ptx::pin(acc);
          start_wgmma<Config>(acc, a, pipeline.x_block(x_block), 0);
        } else {
          start_wgmma<Config>(acc, a, pipeline.x_block(x_block), kInStage * kXBlockSteps);
          ptx::wgmma_wait<kOverlap>();
        }
        if constexpr (kInStage == 0) {
          if (XBlock >= kOverlap || i > 0) pipeline.release_x_stage(kOverlap > 0 ? previous : x_block, params);
          previous = x_block;
        }
        if constexpr (kInStage + 1 == Config.stage_x_blocks) ++x_block;
      });
    }
    ptx::wgmma_wait<0>();
    ptx::pin(acc);
    if constexpr (kOverlap > 0) pipeline.release_x_stage(previous, params);
    if constexpr (Config.defers_mantissas()) mantissas.apply(acc);

    if (Config.traits.input != Input::tf32 && params.stores_by_tma) {
      storage.tma_epilogue.store(params, y, work, warp, acc);
    } else if (params.cluster_splits > 1) {
      storage.reduction.store(params, work, [&] { storage.reduction.put(warp, acc); });
    } else {
      storage.epilogue.template store<kConsumerWarps * kLanes>(params, work, threadIdx.x, [&](uint32_t round) {
        storage.epilogue.put(round, warp, threadIdx.x % kLanes, acc);
      });
    }
  });
  storage.tma_epilogue.drain();
}

template <FormatId Id, Input In, bool IsSparse, int Tokens>
__global__ void __launch_bounds__((kTileConfig<Family::sm90, Id, In, IsSparse, Tokens>.threads),
                                  (kTileConfig<Family::sm90, Id, In, IsSparse, Tokens>.blocks_per_sm))
    wgmma_kernel(const __grid_constant__ GemmParams params, const __grid_constant__ TensorMaps maps) {
  constexpr TileConfig Config = kTileConfig<Family::sm90, Id, In, IsSparse, Tokens>;
  auto& storage = *reinterpret_cast<SharedStorage<Config>*>(smem);
  static_assert(sizeof storage <= Config.smem_bytes && Config.stages > 1);
  const uint32_t warp = ptx::warp_index();

  storage.pipeline.warm_up(params, maps, warp);
  if (warp == kWeightWarp) {
    storage.pipeline.init(params, /*commits=*/0, /*releases=*/kConsumerWarps);
    sync::fence_barrier_init();
  }
  if (warp == kActivationWarp && params.stores_by_tma) ptx::prefetch(maps.y);
  if (storage.pipeline.is_multicast(params)) {
    sync::cluster_sync();
  } else {
    __syncthreads();
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  if (warp >= kConsumerWarps) {
    ptx::shrink_to_registers<kProducerRegisters<Config>>();
    if (warp == kWeightWarp && sync::elect_one()) storage.pipeline.produce_weights(params, maps.dense_weight);
    if (warp == kActivationWarp && sync::elect_one()) storage.pipeline.produce_activations(params, maps.x);
    if (params.cluster_splits > 1) ClusterReduction<Config>::stand_by();
  } else {
    ptx::grow_to_registers<kConsumerRegisters<Config>>();
    consume(params, maps.y, storage, warp);
  }
}

}  // namespace gllm::cuda
