// This pipeline has the two rings of stages that TMA fills on SM90 and SM100.
//
//     produce_weights      ---> weight_stages, and 2:4 metadata ---> take_w_block, which also releases the stage
//     produce_activations  ---> activation_stages, and scales   ---> the MMAs ---> release_x_stage
//
// Each ring has one producer thread, so that neither holds the other up, and both run on into the next work tile during
// this one's epilogue.
#pragma once

#include <cstdint>

#include "cuda/gemm/scheduler.cuh"
#include "cuda/gemm/weight_fragment.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/warp.cuh"
#include "gllm/sync/pipeline.cuh"

namespace gllm::cuda {

// The pipeline must lie at a multiple of kSwizzleAlignment.
template <TileConfig Config>
struct TmaPipeline {
  static constexpr GemmTraits kTraits = Config.traits;
  static constexpr int kXBlocks = kTraits.x_blocks_per_w_block();
  static constexpr int kWBlockBytes = kTraits.w_block_bytes(), kMetadataBytes = kTraits.metadata_bytes();
  static constexpr int kXScaleBytes = Config.x_scale_bytes();
  static constexpr int kStageBoxes = Config.stage_x_blocks * kTraits.sparsity();
  static constexpr int kStagesPerWBlock = kXBlocks / Config.stage_x_blocks;
  static_assert(Config.stage_x_blocks == 1 || kXScaleBytes == 0);
  using Fragment = WeightFragment<kTraits, Config.defers_mantissas()>;
  using ActivationCursor = sync::Pipeline<Config.stages>::Cursor;
  using WeightCursor = sync::Pipeline<Config.weight_stages>::Cursor;

  uint8_t activation_stages[Config.stages][kStageBoxes][Config.tokens][kBoxBytes];
  uint8_t weight_stages[Config.weight_stages][kConsumerWarps][kWBlockBytes];
  // This holds the activations' scales and then the 2:4 metadata. The 1 avoids an empty array.
  uint8_t side_stages[Config.stages * kXScaleBytes + Config.weight_stages * kConsumerWarps * kMetadataBytes + 1];
  sync::Pipeline<Config.stages> activations;
  sync::Pipeline<Config.weight_stages> weights;

  // One warp calls this. An activation stage gets `commits` commits besides TMA's, and `releases` releases from each
  // block.
  __device__ void init(const GemmParams& params, uint32_t commits, uint32_t releases) {
    activations.init(1 + commits, releases * params.multicast);
    weights.init(1, kConsumerWarps);
  }

  __device__ static bool is_multicast(const GemmParams& params) {
    return Config.can_multicast() && params.multicast > 1;
  }

  __device__ ptx::SmemAddress x_block(ActivationCursor at) const {
    return sync::shared_address(activation_stages[at.stage]);
  }
  __device__ ptx::SmemAddress x_scales(ActivationCursor at) const {
    return sync::shared_address(side_stages) + at.stage * kXScaleBytes;
  }
  __device__ ptx::SmemAddress metadata(WeightCursor at, uint32_t tile) const {
    return sync::shared_address(side_stages) + Config.stages * kXScaleBytes +
           (at.stage * kConsumerWarps + tile) * kMetadataBytes;
  }

  // Returns what to add to the descriptor of a stage of activations, for one k-step from some token on.
  __device__ static constexpr uint32_t descriptor_offset(int step, int token = 0) {
    const int byte = step * kTraits.sparsity() * kStepBytes;
    return ((byte / kBoxBytes * Config.tokens + token) * kBoxBytes + byte % kBoxBytes) / 16;
  }

  // This prefetches while the previous kernel is ending. That is safe even if it still writes the weights, since it
  // writes them to L2.
  __device__ static void warm_up(const GemmParams& params, const TensorMaps& maps, uint32_t warp) {
    if (warp == kConsumerWarps) ptx::prefetch(maps.x);
    if constexpr (!is_dense(kTraits.format)) {
      if (params.routing.expert_ids != nullptr) return;  // The previous kernel may still be writing the ids.
      const WorkTile work(params, blockIdx.x, Config.rows);
      if (warp >= work.row_tiles(params, kConsumerWarps)) return;
      const uint64_t packed_tile = uint64_t{work.first_row / kTileRows + warp} * params.w_blocks + work.first_w_block;
      const uint32_t byte = min(threadIdx.x % kLanes * 128, work.w_blocks * kWBlockBytes - 1);
      ptx::prefetch_to_l2(params.call.weight.data + packed_tile * kWBlockBytes + byte);
    }
  }

  // Each block of a cluster fetches its part of the tokens, and multicasts it to all.
  __device__ void produce_activations(const GemmParams& params, const TensorMap& x) {
    const uint32_t own_token = is_multicast(params) ? sync::cluster_rank() * (params.tile_tokens / 2) : 0;
    ActivationCursor at;
    for_each_work_tile(params, [&](const WorkTile& work) {
      const uint8_t* own_x_scales = work.x_scales<Config>(params);
#pragma unroll 1
      for (uint32_t i = work.first_w_block * kStagesPerWBlock;
           i < (work.first_w_block + work.w_blocks) * kStagesPerWBlock; ++i, ++at) {
        activations.acquire(at);
        ptx::CopyBarrier& barrier = activations.commit(at, params.tile_tokens * kStageBoxes * kBoxBytes + kXScaleBytes);
#pragma unroll
        for (int box = 0; box < kStageBoxes; ++box) {
          const ptx::SmemAddress to = x_block(at) + (box * Config.tokens + own_token) * kBoxBytes;
          const uint32_t byte = (i * kStageBoxes + box) * kBoxBytes;
          if (!is_multicast(params)) {
            ptx::copy_box(to, x, byte, work.first_token, barrier);
          } else {
            ptx::multicast_box(to, x, byte, work.first_token + own_token, barrier, 0b11);
          }
        }
        if constexpr (kXScaleBytes > 0) ptx::copy_bytes(x_scales(at), own_x_scales, kXScaleBytes, barrier);
        own_x_scales += kXScaleBytes;
      }
    });
    // This block must not exit before the other's releases have arrived.
    if (is_multicast(params)) activations.drain(at);
  }

  __device__ void produce_weights(const GemmParams& params, const TensorMap& dense_weight) {
    WeightCursor at;
    for_each_work_tile(params, [&](const WorkTile& work) {
      const uint32_t row_tiles = work.row_tiles(params, kConsumerWarps);
#pragma unroll 1
      for (uint32_t w_block = work.first_w_block; w_block < work.first_w_block + work.w_blocks; ++w_block, ++at) {
        weights.acquire(at);
        ptx::CopyBarrier& barrier = weights.commit(at, row_tiles * (kWBlockBytes + kMetadataBytes));
#pragma unroll 1
        for (uint32_t tile = 0; tile < row_tiles; ++tile) {
          const ptx::SmemAddress to = sync::shared_address(weight_stages[at.stage][tile]);
          const uint32_t row = work.first_row + work.global_row_tile(params, tile) * kTileRows;
          if constexpr (is_dense(kTraits.format)) {
#pragma unroll
            for (int byte = 0; byte < kDenseWBlockRowBytes; byte += kBoxBytes) {
              ptx::copy_box(to + dense_w_block_offset(0, byte), dense_weight, w_block * kDenseWBlockRowBytes + byte,
                            row, barrier);
            }
          } else {
            const uint64_t packed_tile = uint64_t{row / kTileRows} * params.w_blocks + w_block;
            ptx::copy_bytes(to, params.call.weight.data + packed_tile * kWBlockBytes, kWBlockBytes, barrier);
          }
          if constexpr (kTraits.is_sparse) {
            const uint8_t* from =
                work.metadata<kTraits>(params, row / kTileRows) + (w_block - work.first_w_block) * kMetadataBytes;
            ptx::copy_bytes(metadata(at, tile), from, kMetadataBytes, barrier);
          }
        }
      }
    });
  }

  // This is a consumer's part of a work tile.
  struct Share {
    uint32_t lane;
    // A warp past the matrix's edge takes the last row tile again, and its accumulators are dropped.
    uint32_t tile;
    uint32_t w_blocks;

    // The numbers go through shuffles, or ptxas would save their registers and work them out in every turn of the loop.
    __device__ Share(const GemmParams& params, const WorkTile& work, uint32_t own_tile)
        : lane(ptx::value_of_lane(threadIdx.x % kLanes, threadIdx.x % kLanes)),
          tile(ptx::value_of_lane(min(own_tile, work.row_tiles(params, kConsumerWarps) - 1), 0)),
          w_blocks(ptx::value_of_lane(work.w_blocks, 0)) {}
  };

  __device__ Fragment take_w_block(WeightCursor& at, const Share& share) {
    const uint32_t lane = share.lane, tile = share.tile;
    weights.wait(at);
    const Fragment w_block(sync::shared_address(weight_stages[at.stage][tile]), metadata(at, tile), lane);
    finish_loads();
    if (lane == 0) weights.release(at);
    ++at;
    return w_block;
  }

  // Each consumer warp calls this, which releases the stage to every block that fills it.
  __device__ void release_x_stage(ActivationCursor at, const GemmParams& params) {
    if constexpr (kTraits.is_promoted()) finish_loads();
    const uint32_t lane = threadIdx.x % kLanes;
    if constexpr (Config.can_multicast()) {
      if (lane < params.multicast) activations.release(at, sync::cluster_rank() ^ lane);
    } else {
      if (lane == 0) activations.release(at);
    }
  }

  // An arrival does not wait for a warp's loads, and TMA could overtake them.
  __device__ static void finish_loads() {
    sync::fence_async_proxy();
    __syncwarp();
  }
};

}  // namespace gllm::cuda
