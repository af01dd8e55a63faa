// This is the GEMV for packed weights and 2 to 8 tokens in 16 bits, from SM80. joined.h has the contract, but for
// experts, which come one token at a time.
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

constexpr int kPrefetchedTiles = 2;  // by each warp

// It holds the accumulators as [warp][row tile][g][t], for each t that has a token. The warps' stages of x follow, and
// then each output's addends.
extern __shared__ float4 smem[];

__device__ inline uint32_t thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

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

template <uint32_t Bytes>
__device__ inline void prefetch_packed_tile(const uint8_t* tile) {
  constexpr uint32_t kLine = 128;
#pragma unroll
  for (uint32_t first = 0; first < Bytes; first += kLine * kLanes) {
    if (const uint32_t byte = first + threadIdx.x % kLanes * kLine; byte < Bytes) ptx::prefetch_to_l2(tile + byte);
  }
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
  TileCursor cursor(k_tiles, rows.tiles);
  TileCursor ahead = cursor;  // Memory would idle while the previous kernel ends.
#pragma unroll
  for (int i = 0; i < kPrefetchedTiles && ahead.left != 0; ++i, ahead.advance(rows.tiles)) {
    prefetch_packed_tile<kTileBytes>(address_of(ahead));
  }

  const uint32_t lane = threadIdx.x % kLanes, warp = ptx::value_of_lane(thread_in_block(), 0) / kLanes;
  const uint32_t per_tile = gemv_tile_accumulators(tokens);
  float4* accumulators = accumulators_of(call, warp);
#pragma unroll 1
  for (uint32_t i = lane; i < rows.tiles * per_tile; i += kLanes) accumulators[i] = {};
  accumulators += lane / 4 * (per_tile / 8) + lane % 4;
  const ptx::SmemAddress stage =
      sync::shared_address(accumulators_of(call, kPersistentGemvWarps)) + warp * tokens * kGemvStagePitch;

  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const auto* x = static_cast<const uint8_t*>(matrix.x);
  if (cursor.left == 0) return meanwhile();

  const ptx::EvictFirst policy;  // The weights would push the step's small operands and its code out of L2.
  const auto load = [&](const TileCursor& at) {
    return PackedTile<Id>(ptx::Streamed{address_of(at), policy}, ptx::lane_index());
  };
  ActivationTile<Id, Type> activations;
  activations.fetch(stage, x, tokens, columns, cursor.k_tile);
  PackedTile<Id> tile = load(cursor);
  meanwhile();
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    if (is_first || cursor.row_tile == 0) {
      activations.take(stage, tokens);
      if (cursor.row_tile + cursor.left > rows.tiles) activations.fetch(stage, x, tokens, columns, cursor.k_tile + 1);
    }
    const bool has_token = 2 * (lane % 4) < tokens;
    float4& acc = accumulators[cursor.row_tile * per_tile];
    const float4 sum = activations.multiply(tile, has_token ? acc : float4{});
    if (has_token) acc = sum;
    cursor.advance(rows.tiles);
    if (cursor.left == 0) return;
    tile = load(cursor);
  }
}

__device__ inline float sum_of_warps(const JoinedGemv& call, uint32_t first_warp, uint32_t tile, uint32_t token) {
  const uint32_t row = threadIdx.x % kTileRows;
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

// Calls visit(output, row tile, token, its addends in smem). The half-warps count through the tokens, and then the
// block's row tiles. Whole warps go round the loop, so that `visit` may shuffle.
template <class Visit>
__device__ inline void for_each_output(const JoinedGemv& call, const JoinedCoord& at, Visit visit) {
  const BlockRows rows(call, at);
  const uint32_t stages = kPersistentGemvWarps * call.tokens * kGemvStagePitch / sizeof(float4);
  auto* addends = reinterpret_cast<JoinedOutput::Addends*>(accumulators_of(call, kPersistentGemvWarps) + stages);
#pragma unroll 1
  for (uint32_t i = thread_in_block(); i / kLanes * 2 < rows.tiles * call.tokens; i += kPersistentGemvWarps * kLanes) {
    const uint32_t tile = i / kTileRows * call.inverse_tokens >> 16, token = i / kTileRows - tile * call.tokens;
    visit(JoinedOutput(call, at, token, rows.first_tile + tile, tile < rows.tiles), tile, token, addends[i]);
  }
}

template <FormatId First, FormatId Second, FormatId Third, DType Type, bool HasTail>
__global__ void __maxnreg__(kPersistentGemvRegisters) persistent_gemv_kernel(const __grid_constant__ JoinedGemv call) {
  static_assert(sizeof(JoinedOutput::Addends) == kGemvAddendBytes);
  __shared__ float normalizers[kMaxGemvTokens];
  {
    const JoinedCoord at(call);
    with_format<First, Second, Third>(call.matrices[at.index].weight.format, [&]<FormatId Id>() {
      multiply<Id, Type>(call, at, [&] {
        for_each_output(call, at, [&](const JoinedOutput& output, uint32_t, uint32_t, JoinedOutput::Addends& addends) {
          if (output.is_inside) addends = output.load_addends();
        });
        find_normalizers(call, at.first_token, call.tokens, normalizers);
      });
    });
  }

  const JoinedCoord at(call);
  float units[2] = {};
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    const FormatId format = call.matrices[call.gate != Activation::none ? half : at.index].weight.format;
    with_format<First, Second, Third>(format, [&]<FormatId Id>() { units[half] = GemvValues<Id, false, Type>::kUnit; });
  }
  __syncthreads();
  for_each_output(call, at, [&](const JoinedOutput& output, uint32_t tile, uint32_t token, const auto& addends) {
    output.finish<Type>(addends, [&](uint32_t half) {
      return sum_of_warps(call, half * blockDim.x / kLanes, tile, token) * units[half] * normalizers[token];
    });
  });
  if constexpr (HasTail) finish_tail(call, call.tokens);
}

}  // namespace gllm::cuda
