// This is the GEMV for packed weights and 16-bit activations, from SM80. joined.h has the contract.
//
// A block fills an SM and has a few row tiles, so that every SM gets the same work however early its block starts. The
// warps divide the block's packed tiles evenly, going down the columns so that they seldom load x:
//
//                    K --->
//     row tile 0   | 0 | 0 | 1 | 2 | 2 | 3 |       the warp that takes each packed tile
//     row tile 1   | 0 | 1 | 1 | 2 | 3 | 3 |
//
// Each warp has accumulators of its own in smem, which are added up in a fixed order.
#include "cuda/gemv/activation_tile.cuh"
#include "cuda/gemv/joined_epilogue.cuh"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

// It holds the accumulators as [warp][row tile][g][t], for each t that has a token, and then the warps' stages of x.
extern __shared__ float4 smem[];

// This walks through a warp's packed tiles.
struct TileCursor {
  uint32_t left;  // The current tile counts too.
  uint32_t k_tile;
  uint32_t row_tile;

  __device__ TileCursor(uint32_t k_tiles, uint32_t row_tiles) {
    const uint32_t warp = ptx::warp_index(), shift = 31 - __clz(blockDim.x / kLanes);  // The warps are a power of two.
    const uint32_t first = warp * k_tiles * row_tiles >> shift;
    left = ((warp + 1) * k_tiles * row_tiles >> shift) - first;
    k_tile = first / row_tiles;
    row_tile = first - k_tile * row_tiles;
  }

  __device__ void advance(uint32_t row_tiles) {
    --left;
    if (++row_tile == row_tiles) row_tile = 0, ++k_tile;
  }
};

struct BlockRows {
  uint32_t first_tile;
  uint32_t tiles;

  __device__ BlockRows(const JoinedGemv& call, const JoinedCoord& at)
      : first_tile(at.row_block * call.block_row_tiles),
        tiles(min(call.block_row_tiles, tiles_of(call.matrices[at.index].weight.rows, kTileRows) - first_tile)) {}
};

__device__ inline float4* accumulators_of(const JoinedGemv& call, uint32_t warp) {
  return smem + warp * call.block_row_tiles * gemv_tile_accumulators(call.tokens);
}

__device__ inline void prefetch_bytes(const JoinedGemv& call, const uint8_t* first, uint32_t bytes) {
  const uint32_t lane = ptx::lane_index();
#if __CUDA_ARCH__ >= 900 && defined(X_BULK)
  if (lane == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#else
#pragma unroll
  for (uint32_t byte = 0; byte < bytes; byte += 128 * kLanes) {
    if (byte + 128 * lane < bytes) ptx::prefetch_to_l2(first + byte + 128 * lane);
  }
#endif
}

// `meanwhile` is called while the first loads are in flight.
template <FormatId Id, DType Type, class Meanwhile>
__device__ inline void multiply(const JoinedGemv& call, const JoinedCoord& at, Meanwhile meanwhile) {
  constexpr uint32_t kTileBytes = PackedTile<Id>::kBytes;
  const JoinedMatrix& matrix = call.matrices[at.index];
  const BlockRows rows(call, at);
  const uint32_t columns = matrix.weight.columns, k_tiles = tiles_of(columns, kPackedTileColumns), tokens = call.tokens;
  const uint8_t* weights = matrix.weight.data + uint64_t{rows.first_tile} * k_tiles * kTileBytes;
  const auto address_of = [&](const TileCursor& cursor) {
    return weights + uint64_t{cursor.row_tile * k_tiles + cursor.k_tile} * kTileBytes;
  };
  TileCursor cursor(k_tiles, rows.tiles), ahead = cursor;
  const auto prefetch = [&] {
    if (ahead.left == 0) return;
    prefetch_bytes(call, address_of(ahead), kTileBytes);
    ahead.advance(rows.tiles);
  };
  // Memory would idle while the previous kernel ends. That may still be writing the ids of the experts.
  if (call.expert_ids == nullptr) {
#pragma unroll 1
    for (uint32_t i = 0; i < call.x_ahead; ++i) prefetch();
  }

  const uint32_t lane = threadIdx.x % kLanes,
                 warp = ptx::value_of_lane(threadIdx.y * blockDim.x + threadIdx.x, 0) / kLanes;
  const uint32_t per_tile = gemv_tile_accumulators(tokens);
  float4* accumulators = accumulators_of(call, warp);
#pragma unroll 1
  for (uint32_t i = lane; i < rows.tiles * per_tile; i += kLanes) accumulators[i] = {};
  accumulators += lane / 4 * (per_tile / 8) + lane % 4;
  const ptx::SmemAddress stage =
      sync::shared_address(accumulators_of(call, blockDim.y * blockDim.x / kLanes)) + warp * tokens * kGemvStagePitch;

  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const auto* x = static_cast<const uint8_t*>(matrix.x);
  if (call.expert_ids != nullptr) {
    const uint32_t expert = min(static_cast<uint32_t>(call.expert_ids[at.slot]), call.experts - 1);
    weights += uint64_t{expert * tiles_of(matrix.weight.rows, kTileRows)} * k_tiles * kTileBytes;
    x += uint64_t{at.first_token} * columns * bytes_of(Type);
  }
  if (cursor.left == 0) return meanwhile();

#ifdef X_EVICT
  const ptx::EvictFirst policy;
  const auto load = [&](const TileCursor& at) {
    return PackedTile<Id>(ptx::Streamed{address_of(at), policy}, ptx::lane_index());
  };
#else
  const auto load = [&](const TileCursor& at) { return PackedTile<Id>(address_of(at), ptx::lane_index()); };
#endif
  ActivationTile<Id, Type> activations;
  activations.fetch(stage, x, tokens, columns, cursor.k_tile);
  PackedTile<Id> tile = load(cursor);
  meanwhile();
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    if (call.x_loop) prefetch();
    TileCursor next = cursor;
    next.advance(rows.tiles);
#ifdef X_DOUBLE
    const PackedTile<Id> following = load(next.left != 0 ? next : cursor);
#endif
    if (is_first || cursor.row_tile == 0) {
      activations.take(stage, tokens);
      if (cursor.row_tile + cursor.left > rows.tiles) activations.fetch(stage, x, tokens, columns, cursor.k_tile + 1);
    }
    if (next.left == 0 && call.x_next_bytes != 0) {
      const uint32_t each = call.x_next_bytes;
      const uint8_t* first = call.x_next + uint64_t{blockIdx.x * (blockDim.y * blockDim.x / kLanes) + warp} * each;
#pragma unroll 1
      for (uint32_t done = 0; done < each; done += 2048) prefetch_bytes(call, first + done, 2048);
    }
    const bool has_token = 2 * (lane % 4) < tokens;
    float4& acc = accumulators[cursor.row_tile * per_tile];
    const float4 sum = activations.multiply(tile, has_token ? acc : float4{});
    if (has_token) acc = sum;
    if (next.left == 0) return;
    cursor = next;
#ifdef X_DOUBLE
    tile = following;
#else
    tile = load(cursor);
#endif
  }
}

// The block's half-warps count through its tokens, and then its row tiles.
__device__ inline JoinedOutput output_of(const JoinedGemv& call, const JoinedCoord& at, uint32_t half_warp) {
  const BlockRows rows(call, at);
  const uint32_t tile = half_warp * call.inverse_tokens >> 16;
  return {call, at, half_warp - tile * call.tokens, rows.first_tile + tile, tile < rows.tiles};
}

__device__ inline float sum_of_warps(const JoinedGemv& call, uint32_t first_warp, uint32_t half_warp) {
  const uint32_t tile = half_warp * call.inverse_tokens >> 16, token = half_warp - tile * call.tokens,
                 row = threadIdx.x % kTileRows;
  const uint32_t per_tile = gemv_tile_accumulators(call.tokens), pitch = 4 * call.block_row_tiles * per_tile;
  const float4* quad = accumulators_of(call, first_warp) + tile * per_tile + row % 8 * (per_tile / 8) + token / 2;
  const float* term = reinterpret_cast<const float*>(quad) + row / 8 * 2 + token % 2;
  float sum = 0;
#pragma unroll 2
  for (uint32_t warp = 0; warp < blockDim.x / kLanes; warp += 4, term += 4 * pitch) {
    sum += (term[0] + term[pitch]) + (term[2 * pitch] + term[3 * pitch]);
  }
  return sum;
}

// Unlike __syncthreads, this may be reached in different places.
__device__ inline void wait_for_all_warps() { asm volatile("barrier.sync 0;" ::: "memory"); }

#ifndef X_REGS
#define X_REGS kPersistentGemvRegisters
#endif
template <FormatId First, FormatId Second, FormatId Third, DType Type, bool HasTail>
__global__ void __maxnreg__(X_REGS) persistent_gemv_kernel(const __grid_constant__ JoinedGemv call) {
  __shared__ float normalizers[kMaxGemvTokens];
  const uint32_t own_half_warp = (threadIdx.y * blockDim.x + threadIdx.x) / kTileRows;
  const bool has_outputs = own_half_warp / 2 * 2 < call.block_row_tiles * call.tokens;
  JoinedOutput::Addends addends;
  {
    const JoinedCoord at(call);
    with_format<First, Second, Third>(call.matrices[at.index].weight.format, [&]<FormatId Id>() {
      multiply<Id, Type>(call, at, [&] {
        if (has_outputs) addends = output_of(call, at, own_half_warp).load_addends();
        find_normalizers(call, at.first_token, call.tokens, normalizers);
      });
    });
  }

  if (has_outputs) {
    // All that does not need the other warps' sums comes before the barrier.
    const JoinedCoord at(call);
    float units[2] = {};
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const FormatId format = call.matrices[call.gate != Activation::none ? half : at.index].weight.format;
      with_format<First, Second, Third>(format,
                                        [&]<FormatId Id>() { units[half] = GemvValues<Id, false, Type>::kUnit; });
    }
#pragma unroll 1
    for (uint32_t i = own_half_warp; i / 2 * 2 < call.block_row_tiles * call.tokens;
         i += blockDim.y * blockDim.x / kTileRows) {
      const JoinedOutput output = output_of(call, at, i);
      if (i == own_half_warp) {
        wait_for_all_warps();
      } else {
        addends = output.load_addends();
      }
      output.finish<Type>(addends, [&](uint32_t half) {
        return sum_of_warps(call, half * blockDim.x / kLanes, i) * units[half] * normalizers[output.token - at.slot];
      });
    }
  } else {
    wait_for_all_warps();
  }
  if constexpr (HasTail) finish_tail(call, call.tokens);
}

}  // namespace gllm::cuda
