// This is the GEMM on tcgen05, for SM100. It is persistent and warp-specialized.
//
//   warp 8          TMA ---> ring of weights
//   warps 0 to 7    dequantize them ---> ring of operands in TMEM ----------> A --+
//   warp 9          TMA, multicast to the cluster ---> ring of activations -> B --+
//   warp 10         tcgen05.mma ---> one of two accumulator tiles in TMEM <-------+
//   warps 11 to 14  the other tile ---> epilogue ---> y
//
// Dequantized weights go through tensor memory (TMEM), because they would need more bandwidth than smem has. An
// activation k-block and its A operands share one pair of barriers. No thread holds accumulators, so the number of
// tokens is only a field of the instruction.
//
// With promotion, the accumulator tiles alternate at every k-block. The consumer warps then drain them, since they have
// the rows' scales, and the last four warps do not exist.
//
// If a cluster adds up split-K, whoever has the accumulators writes them to smem, and the consumer warps do the rest.
#include "cuda/gemm/cluster_reduction.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/promotion.cuh"
#include "cuda/gemm/tma_pipeline.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/tcgen05.cuh"

namespace gllm::cuda {

constexpr int kWeightWarp = kConsumerWarps, kActivationWarp = kWeightWarp + 1, kMmaWarp = kActivationWarp + 1;
constexpr int kEpilogueWarps = 4;
constexpr int kAccStages = 2;
constexpr int kScaleWordBytes = 128 * 4;  // Each row or token has one word.

template <TileConfig Config>
struct Block {
  static constexpr GemmTraits kTraits = Config.traits;
  static constexpr int kScaleWords = scale_columns(kTraits) / 4;
  // The rest of a stage lies at these columns of TMEM, after its A operands.
  static constexpr int kMetadata = kOperandColumns, kRowScales = kMetadata + metadata_columns(kTraits),
                       kTokenScales = kRowScales + scale_columns(kTraits);
  static_assert(kAccStages * Config.tokens + Config.stages * stage_columns(kTraits) <= ptx::kTmemColumns &&
                Config.stages > 2);
  static_assert(Config.threads == (kMmaWarp + 1 + (kTraits.is_promoted() ? 0 : kEpilogueWarps)) * kLanes);
  using WeightCursor = TmaPipeline<Config>::WeightCursor;
  using ActivationCursor = TmaPipeline<Config>::ActivationCursor;
  using AccCursor = sync::Pipeline<kAccStages>::Cursor;
  static_assert(sizeof(ClusterReduction<Config>) <=
                sizeof TmaPipeline<Config>::activation_stages + sizeof TmaPipeline<Config>::weight_stages);

  union {
    TmaPipeline<Config> pipeline;
    ClusterReduction<Config> reduction;
  };
  Epilogue<Config> epilogue;
  uint8_t row_scale_stages[Config.stages * kScaleWords * kScaleWordBytes + 1];  // The 1 avoids an empty array.
  sync::Pipeline<kAccStages> acc_pipeline;
  ptx::TmemAddress tmem;

  __device__ static uint32_t acc_column(AccCursor at) { return at.stage * Config.tokens; }
  __device__ static uint32_t stage_column(ActivationCursor at) {
    return kAccStages * Config.tokens + at.stage * stage_columns(kTraits);
  }
  __device__ ptx::SmemAddress row_scales(ActivationCursor at) const {
    return sync::shared_address(row_scale_stages) + at.stage * kScaleWords * kScaleWordBytes;
  }

  // Gives a consumer warp a row tile within the rows of TMEM that it can reach.
  __device__ static uint32_t tile_of(uint32_t warp) { return warp % 4 * 2 + warp / 4; }

  // Dequantizes one row tile's part of a stage into TMEM, and commits it.
  template <int XBlock>
  __device__ WeightScales publish(const TmaPipeline<Config>::Fragment& w_block, ActivationCursor& at,
                                  ptx::TmemAddress rows, uint32_t tile) {
    const uint32_t lane = threadIdx.x % kLanes;
    const Operands a = w_block.values.template dequantize<XBlock>();
    pipeline.activations.acquire(at);
    ptx::fence_after_barrier();
    constexpr int kSubBlocks = kTraits.is_sparse ? kTraits.x_block_columns() / 2 / kSubBlockK : 0;
    static_for<kSubBlocks / 2>([&]<int I>() {
      ptx::store_columns(rows + stage_column(at) + kMetadata + 4 * I,
                         w_block.metadata.template of_columns<XBlock * kSubBlocks + 2 * I>());
    });
    if constexpr (kTraits.is_block_scaled()) {
      // Every quarter of TMEM needs all rows' scales, so they go through smem and tcgen05.cp.
      const uint32_t row = tile * kTileRows + lane / 4 + lane % 2 * 8;
      auto* own = static_cast<uint32_t*>(__cvta_shared_to_generic(row_scales(at))) + row % 32 * 4 + row / 32;
#pragma unroll
      for (int word = 0; word < kScaleWords; ++word) {
        if (lane % 4 < 2) own[word * kScaleWordBytes / 4] = a.block_scales[word];
      }
      sync::fence_async_proxy();
    }
    ptx::store_operands(rows + stage_column(at), a.steps);
    ptx::fence_before_barrier();
    __syncwarp();
    if (lane == 0) pipeline.activations.commit(at);
    ++at;
    return a.groups[0];
  }

  __device__ void dequantize(const GemmParams& params, uint32_t tile) {
    const ptx::TmemAddress rows = tmem + tile * kTileRows * ptx::kTmemRow;
    WeightCursor weight;
    ActivationCursor x_block;
    for_each_work_tile(params, [&](const WorkTile& work) {
      const typename TmaPipeline<Config>::Share share(params, work, tile);
#pragma unroll 1
      for (uint32_t i = 0; i < share.w_blocks; ++i) {
        const auto w_block = pipeline.take_w_block(weight, share);
        static_for<TmaPipeline<Config>::kXBlocks>([&]<int XBlock>() { publish<XBlock>(w_block, x_block, rows, tile); });
      }
      if (params.cluster_splits > 1) reduction.store(params, work, [] {});
    });
  }

  // Promotion runs one k-block behind dequantizing, so that the tensor cores always have one to work on.
  __device__ void dequantize_and_promote(const GemmParams& params, uint32_t tile) {
    const ptx::TmemAddress rows = tmem + tile * kTileRows * ptx::kTmemRow;
    WeightCursor weight;
    ActivationCursor x_block, finished;
    AccCursor partial;
    for_each_work_tile(params, [&](const WorkTile& work) {
      float4 acc[Config.tokens / 8] = {};
      WeightScales waiting = {};
      const auto promote = [&] {
        pipeline.activations.wait(finished);  // The stage is full, but this warp has yet to see its scales.
        acc_pipeline.wait(partial);
        ptx::fence_after_barrier();
#pragma unroll
        for (int first = 0; first < Config.tokens / 8; first += 4) {
          if (first > 0 && 8 * first >= params.tile_tokens) break;
          Partial<kTraits> fragments[4];
          ptx::load_fragments(rows + acc_column(partial) + 8 * first, fragments);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            ActivationScales<Config>(pipeline.x_scales(finished), 0, first + i)
                .promote(fragments[i], waiting, acc[first + i]);
          }
        }
        release_acc(partial);
        pipeline.release_x_stage(finished, params);
        ++finished;
      };
      const typename TmaPipeline<Config>::Share share(params, work, tile);
#pragma unroll 1
      for (uint32_t i = 0; i < share.w_blocks; ++i) {
        const auto w_block = pipeline.take_w_block(weight, share);
        static_for<TmaPipeline<Config>::kXBlocks>([&]<int XBlock>() {
          const WeightScales next = publish<XBlock>(w_block, x_block, rows, tile);
          if (XBlock > 0 || i > 0) promote();
          waiting = next;
        });
      }
      promote();
      if (params.cluster_splits > 1) return reduction.store(params, work, [&] { reduction.put(tile, acc); });
      epilogue.template store<kConsumerWarps * kLanes>(
          params, work, threadIdx.x, [&](uint32_t round) { epilogue.put(round, tile, threadIdx.x % kLanes, acc); });
    });
  }

  __device__ void mma_x_block(const GemmParams& params, ptx::TmemAddress base, ActivationCursor at, AccCursor tile,
                              bool adds) {
    const ptx::TmemAddress stage = base + stage_column(at);
    const uint64_t b = ptx::tcgen05_descriptor(pipeline.x_block(at));
    pipeline.activations.wait(at);
    ptx::fence_after_barrier();
    static_for<kScaleWords>([&]<int Word>() {
      ptx::copy_scales(stage + kRowScales + 4 * Word, row_scales(at) + Word * kScaleWordBytes);
      ptx::copy_scales(stage + kTokenScales + 4 * Word, pipeline.x_scales(at) + Word * kScaleWordBytes);
    });
#pragma unroll
    for (uint32_t step = 0; step < kXBlockSteps; ++step) {
      const uint32_t byte = step * kTraits.step_scales(), word = byte / 4 * 4;
      const ptx::Tcgen05Extras extras = {stage + kMetadata + step * (kTraits.is_low_precision() ? 2 : 1),
                                         stage + kRowScales + word, stage + kTokenScales + word, byte % 4};
      ptx::tcgen05_mma<kTraits.instruction()>(base + acc_column(tile), stage + step * kStepBytes / 4,
                                              b + pipeline.descriptor_offset(step), params.tile_tokens,
                                              adds || step > 0, extras);
    }
  }

  __device__ void multiply(const GemmParams& params) {
    const ptx::TmemAddress base = tmem;
    ActivationCursor x_block;
    AccCursor tile;
    for_each_work_tile(params, [&](const WorkTile& work) {
      const uint32_t count = work.w_blocks * TmaPipeline<Config>::kXBlocks;
#pragma unroll 1
      for (uint32_t i = 0; i < count; ++i, ++x_block) {
        const bool is_first = kTraits.is_promoted() || i == 0, is_last = kTraits.is_promoted() || i + 1 == count;
        if (is_first) acc_pipeline.acquire(tile);
        mma_x_block(params, base, x_block, tile, /*adds=*/!is_first);
        if constexpr (!kTraits.is_promoted()) {
          if (params.multicast == 1) {
            ptx::arrive_after_mma(pipeline.activations.empty_barrier(x_block));
          } else {
            ptx::arrive_after_mma(pipeline.activations.empty_barrier(x_block), 0b11);
          }
        }
        if (!is_last) continue;
        ptx::arrive_after_mma(acc_pipeline.full_barrier(tile));
        ++tile;
      }
    });
  }

  __device__ void store(const GemmParams& params, uint32_t warp) {
    const uint32_t row = threadIdx.x % (kEpilogueWarps * kLanes);
    const ptx::TmemAddress rows = tmem + warp % kEpilogueWarps * kLanes * ptx::kTmemRow;
    AccCursor tile;
    for_each_work_tile(params, [&](const WorkTile& work) {
      const auto drain = [&](uint32_t first_token, float (*to)[Config.epilogue_pitch()]) {
        float values[Config.epilogue_tokens];
        ptx::load_rows(rows + acc_column(tile) + first_token, values);
#pragma unroll
        for (int token = 0; token < Config.epilogue_tokens; ++token) to[token][row] = values[token];
      };
      acc_pipeline.wait(tile);
      ptx::fence_after_barrier();
      if (params.cluster_splits > 1) {
        // The block's last MMA has ended, so nothing reads the stages under these sums any more.
#pragma unroll 1
        for (uint32_t first = 0; first < work.tokens(params); first += Config.epilogue_tokens) {
          drain(first, reduction.sums + first);
        }
      } else {
        epilogue.template store<kEpilogueWarps * kLanes>(
            params, work, row, [&](uint32_t round) { drain(round * Config.epilogue_tokens, epilogue.acc); });
      }
      release_acc(tile);
    });
  }

  __device__ void release_acc(AccCursor& at) {
    ptx::fence_before_barrier();
    __syncwarp();
    if (threadIdx.x % kLanes == 0) acc_pipeline.release(at);
    ++at;
  }
};

extern __shared__ __align__(kSwizzleAlignment) uint8_t smem[];

template <FormatId Id, Input In, bool IsSparse>
__global__ void __launch_bounds__((kTileConfig<Family::sm100, Id, In, IsSparse, kTcgen05Tokens>.threads), 1)
    tcgen05_kernel(const __grid_constant__ GemmParams params, const __grid_constant__ TensorMaps maps) {
  constexpr TileConfig Config = kTileConfig<Family::sm100, Id, In, IsSparse, kTcgen05Tokens>;
  constexpr bool kIsPromoted = Config.traits.is_promoted();
  auto& block = *reinterpret_cast<Block<Config>*>(smem);
  static_assert(sizeof block <= Config.smem_bytes);
  const uint32_t warp = ptx::warp_index();

  block.pipeline.warm_up(params, maps, warp);
  if (warp == kWeightWarp) {
    block.pipeline.init(params, /*commits=*/kConsumerWarps, /*releases=*/kIsPromoted ? kConsumerWarps : 1);
    block.acc_pipeline.init(1, kIsPromoted ? kConsumerWarps : kEpilogueWarps);
    sync::fence_barrier_init();
  }
  if (warp == kMmaWarp) ptx::allocate_tmem(block.tmem);
  ptx::fence_before_barrier();
  sync::cluster_sync();
  ptx::fence_after_barrier();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  if (warp < kConsumerWarps) {
    if constexpr (kIsPromoted) {
      block.dequantize_and_promote(params, block.tile_of(warp));
    } else {
      block.dequantize(params, block.tile_of(warp));
    }
  } else if (warp > kMmaWarp) {
    if constexpr (!kIsPromoted) block.store(params, warp);
  } else if (sync::elect_one()) {
    if (warp == kWeightWarp) block.pipeline.produce_weights(params, maps.dense_weight);
    if (warp == kActivationWarp) block.pipeline.produce_activations(params, maps.x);
    if (warp == kMmaWarp) block.multiply(params);
  }
  if (warp >= kConsumerWarps && params.cluster_splits > 1) ClusterReduction<Config>::stand_by();

  __syncwarp();
  ptx::fence_before_barrier();
  __syncthreads();
  ptx::fence_after_barrier();
  if (warp == kMmaWarp) ptx::free_tmem(block.tmem);
}

}  // namespace gllm::cuda
