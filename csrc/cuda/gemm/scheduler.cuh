// The tile scheduler gives each block its work tiles. A work tile is one tile of the output, over one split of K.
//
// Work tiles are rasterized in groups of four tiles of tokens, so that those in flight share both operands in L2:
//
//                 tiles of tokens --->
//     rows    |  0  1  2  3 | 12 13 14 15 |
//      |      |  4  5  6  7 | 16 17 18 19 |     The next split of K follows the last tile.
//      v      |  8  9 10 11 | 20 21 22 23 |
//
// Splits that a cluster adds up are consecutive instead.
#pragma once

#include <cstdint>

#include "cuda/gemm/params.h"

namespace gllm::cuda {

struct WorkTile {
  static constexpr uint32_t kRasterGroup = 4;

  uint32_t first_row;
  uint32_t first_token;
  uint32_t split;
  uint32_t first_w_block;
  uint32_t w_blocks;
  uint32_t expert;

  __device__ WorkTile(const GemmParams& params, uint32_t index, uint32_t rows) {
    const uint32_t is_paired = params.multicast / 2, rank = index & is_paired;
    index >>= is_paired;
    if (params.cluster_splits > 1) {
      split = index;
      index = take_quotient(split, params.cluster_splits);
    } else {
      split = take_quotient(index, params.row_clusters * params.token_tiles);
    }
    const uint32_t first_token_tile = kRasterGroup * take_quotient(index, params.row_clusters * kRasterGroup);
    const uint32_t row_cluster = take_quotient(index, min(kRasterGroup, params.token_tiles - first_token_tile));
    first_row = (row_cluster * params.multicast + rank) * rows;
    first_token = (first_token_tile + index) * params.tile_tokens;
    first_w_block = split * params.w_blocks_per_split;
    w_blocks = min(params.w_blocks_per_split, params.w_blocks - first_w_block);
    expert = params.routing.expert_of(first_token_tile + index);
  }

  __device__ bool is_idle(const GemmParams& params) const { return expert == params.routing.experts; }

  __device__ uint32_t tokens(const GemmParams& params) const {
    return min(params.tile_tokens, static_cast<uint32_t>(params.call.tokens) - first_token);
  }

  // Counts a row tile of this expert from the first row of the first expert.
  __device__ uint32_t global_row_tile(const GemmParams& params, uint32_t tile) const {
    return expert * params.row_tiles + tile;
  }

  // These return the scales of its first activation k-block, and the metadata of one row tile's first weight k-block.
  template <TileConfig Config>
  __device__ const uint8_t* x_scales(const GemmParams& params) const {
    const uint32_t token_tile = first_token / (has_tmem(Config.family) ? params.tile_tokens : Config.tokens);
    const uint64_t w_block = uint64_t{token_tile} * params.w_blocks + first_w_block;
    return params.x_scales + w_block * (Config.traits.x_blocks_per_w_block() * Config.x_scale_bytes());
  }
  template <GemmTraits Traits>
  __device__ const uint8_t* metadata(const GemmParams& params, uint32_t tile) const {
    return params.metadata + tile * row_tile_metadata_bytes(params.call.weight.columns) +
           first_w_block * Traits.metadata_bytes();
  }

  // Returns how many of its `most` row tiles lie within the matrix.
  __device__ uint32_t row_tiles(const GemmParams& params, uint32_t most) const {
    return min(most, params.row_tiles - first_row / kTileRows);
  }

 private:
  __device__ static uint32_t take_quotient(uint32_t& number, uint32_t divisor) {
    const uint32_t quotient = number / divisor;
    number -= quotient * divisor;
    return quotient;
  }
};

// A persistent block takes every gridDim.x-th work tile. Each of its warp roles walks through them on its own.
template <class Body>
__device__ inline void for_each_work_tile(const GemmParams& params, Body body) {
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < params.work_tiles; index += gridDim.x) {
    const WorkTile work(params, index, kConsumerWarps * kTileRows);
    if (!work.is_idle(params)) body(work);
  }
}

}  // namespace gllm::cuda
