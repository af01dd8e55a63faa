// This is the GEMM on mma.sync, for SM75 to SM89, SM120, and any later GPU. SM75 has no cp.async, and later families
// only add input types.
//
//     W ---> the warp's ring of weights ---> registers --- dequantize ---> A --+
//                                                                              +-- mma.sync ---> acc ---> y
//     x ---> the block's ring of activations --------------- ldmatrix ---> B --+
//
// Eight warps lie side by side along the rows. So no weight is dequantized twice, and no warp waits for another's
// weights; in return, every warp reads the whole activation k-block.
#include "cuda/gemm/cluster_reduction.cuh"
#include "cuda/gemm/cp_async_pipeline.cuh"
#include "cuda/gemm/deferred_mantissas.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/promotion.cuh"
#include "cuda/ptx/any_mma.cuh"

namespace gllm::cuda {

extern __shared__ __align__(128) uint8_t smem[];

// This holds the B operands of one k-step, for two fragments of 8 tokens.
template <TileConfig Config>
struct BFragment {
  static constexpr GemmTraits kTraits = Config.traits;

  uint32_t words[2][4] = {};
  uint32_t scales[2] = {};

  __device__ BFragment(ptx::SmemAddress x_block, uint32_t lane, int step, int fragment) {
    const ptx::SmemAddress corner =
        x_block + 8 * fragment * Config.padded_pitch() + step * kTraits.sparsity() * kStepBytes;
    if constexpr (kTraits.is_sparse) {
      const ptx::SmemAddress own_row = corner + lane % 8 * Config.padded_pitch() + lane / 8 * kVectorBytes;
      ptx::load_matrices(own_row, words[0]);
      ptx::load_matrices(own_row + 8 * Config.padded_pitch(), words[1]);
    } else {
      uint32_t both[4];
      ptx::load_matrices(corner + ((lane / 16 * 8 + lane % 8) * Config.padded_pitch() + lane / 8 % 2 * kVectorBytes),
                         both);
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i / 2][i % 2] = both[i];
    }
    if constexpr (kTraits.is_block_scaled()) {
      const int byte = step * kTraits.step_scales();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::load<4>(x_scales_of<Config>(x_block) + 4 * (byte / 4 * Config.tokens + 8 * (fragment + i) + lane / 4),
                     scales + i);
        scales[i] >>= byte % 4 * 8;
      }
    }
  }

  __device__ float4 mma(const Operands& a, int step, int i, float4 acc) const {
    const int byte = step * kTraits.step_scales();
    const ptx::MmaExtras extras = {a.metadata[step], a.block_scales[byte / 4] >> byte % 4 * 8, scales[i]};
    return ptx::mma<kTraits.instruction()>(a.steps[step], words[i], acc, extras);
  }
};

template <TileConfig Config, int Tiles = Config.warp_tiles()>
__device__ inline void multiply(const Operands (&a)[Tiles], ptx::SmemAddress x,
                                float4 (&acc)[Tiles][Config.tokens / 8]) {
#pragma unroll
  for (int step = 0; step < kXBlockSteps; ++step) {
#pragma unroll
    for (int first = 0; first < Config.tokens / 8; first += 2) {
      const BFragment<Config> b(x, threadIdx.x % kLanes, step, first);
#pragma unroll
      for (int i = 0; i < 2 * Tiles; ++i) {
        acc[i / 2][first + i % 2] = b.mma(a[i / 2], step, i % 2, acc[i / 2][first + i % 2]);
      }
    }
  }
}

// Stopping at the last token also keeps ptxas from starting all MMAs at once, and spilling their accumulators.
template <TileConfig Config>
__device__ inline void multiply_and_promote(const Operands& a, ptx::SmemAddress x, uint32_t tokens,
                                            float4 (&acc)[Config.tokens / 8]) {
  constexpr int kGroupSteps = kXBlockSteps / Config.traits.x_block_groups();
  // An integer that is added to this float's bits is added to its value. Up to SM80 a conversion takes 8 cycles.
  constexpr float kStart = Config.traits.is_integer() ? 0x1.8p23f : 0;
#pragma unroll
  for (int first = 0; first < Config.tokens / 8; first += 2) {
    if (first > 0 && 8 * first >= tokens) break;
#pragma unroll
    for (int group = 0; group < Config.traits.x_block_groups(); ++group) {
      float4 partial[2] = {{kStart, kStart, kStart, kStart}, {kStart, kStart, kStart, kStart}};
#pragma unroll
      for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; ++step) {
        const BFragment<Config> b(x, threadIdx.x % kLanes, step, first);
#pragma unroll
        for (int i = 0; i < 2; ++i) partial[i] = b.mma(a, step, i, partial[i]);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 four = {partial[i].x - kStart, partial[i].y - kStart, partial[i].z - kStart,
                             partial[i].w - kStart};
        ActivationScales<Config>(x_scales_of<Config>(x), group, first + i)
            .promote(four, a.groups[group], acc[first + i]);
      }
    }
  }
}

template <Family F, FormatId Id, Input In, bool IsSparse, int TileTokens>
__global__ void __maxnreg__((kTileConfig<F, Id, In, IsSparse, TileTokens>.registers))
    mma_kernel(const __grid_constant__ GemmParams params) {
  constexpr TileConfig Config = kTileConfig<F, Id, In, IsSparse, TileTokens>;
  constexpr int kTiles = Config.warp_tiles();
  constexpr bool kIsPromoted = Config.traits.is_promoted();
  const uint32_t warp = ptx::warp_index(), lane = threadIdx.x % kLanes;

  const WorkTile work(params, blockIdx.x, Config.rows);
  if (work.is_idle(params)) return;
  CpAsyncPipeline<Config> pipeline(params, work, sync::shared_address(smem), warp);
  float4 acc[kTiles][TileTokens / 8] = {};
  [[maybe_unused]] DeferredMantissas mantissas[kTiles];
#pragma unroll 1
  for (uint32_t left = work.w_blocks; left > 0; --left) {
    const auto w_blocks = pipeline.next_w_blocks();
    if constexpr (Config.defers_mantissas()) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) mantissas[tile].change_to(w_blocks[tile], acc[tile]);
    }
    static_for<pipeline.kXBlocks>([&]<int XBlock>() {
      const ptx::SmemAddress x = pipeline.next_x_block();
      Operands a[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
#if __CUDA_ARCH__ >= 1200
        // With two tiles of iq3_s in flight at once, ptxas spills on these GPUs.
        if (tile > 0 && kEncoding<Id>.codebook == Codebook::iq3_s) ptx::scheduling_barrier();
#endif
        a[tile] = w_blocks[tile].template dequantize<XBlock>();
      }
      if constexpr (kIsPromoted) {
        multiply_and_promote<Config>(a[0], x, params.call.tokens - work.first_token, acc[0]);
      } else {
        multiply<Config>(a, x, acc);
      }
    });
  }
  if constexpr (Config.defers_mantissas()) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) mantissas[tile].apply(acc[tile]);
  }

#if __CUDA_ARCH__ >= 900
  if constexpr (Config.can_reduce_in_cluster()) {
    if (params.cluster_splits > 1) {
      auto& reduction = *reinterpret_cast<ClusterReduction<Config>*>(smem);
      return reduction.store(params, work, [&] {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) reduction.put(warp * kTiles + tile, acc[tile]);
      });
    }
  }
#endif
  auto& epilogue = *reinterpret_cast<Epilogue<Config>*>(smem);
  epilogue.template store<Config.threads>(params, work, threadIdx.x, [&](uint32_t round) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) epilogue.put(round, warp * kTiles + tile, lane, acc[tile]);
  });
}

}  // namespace gllm::cuda
