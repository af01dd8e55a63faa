// This says how the GEMV kernels are launched, and what they take of an SM. The planner reads it too.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/common/layout.h"

namespace gllm::cuda {

inline constexpr int kMaxGemvTokens = 8;
inline constexpr int kMaxGemvWarps = 8;  // per block
// A block's rows share each load of x, and this many put 64 bytes in flight for each thread.
inline constexpr int kDenseGemvRows = 4;

// Returns as many warps as the registers allow without a spill.
constexpr int gemv_warps_per_sm(FormatId format, DType type, int64_t tokens) {
  const Encoding& encoding = kLayouts[format].encoding;
  // These warps each hold a dequantized packed tile, or accumulators for every token.
  if (tokens > 1 || is_dense(format)) return 8;
  if (encoding.is_grid()) return 12;  // A codebook's entries are in flight too.
  if (encoding.group() < kSubBlockK) return type == DType::f32 ? 12 : 16;
  if (encoding[Field::min].bits == 32) return 12;  // With 16 warps, its larger packed tile spills on SM120.
  // With 24 warps, this one spills on SM75.
  if (type == DType::bf16 && encoding[Field::code].bits == 2 && encoding.has(Field::zero)) return 20;
  return type != DType::f32 && encoding[Field::code].bits <= 4 ? 24 : 16;
}

// Volta multiplies on the FMA units, which takes registers that a tensor core does not.
constexpr int gemv_registers(int warps_per_sm, bool is_volta) {
  return std::min(65536 / ((is_volta ? std::min(warps_per_sm, 16) : warps_per_sm) * kLanes) / 8 * 8, 255);
}

struct GemvShape {
  int rows;  // per block
  int warps;
  int smem_bytes;
};

constexpr GemvShape gemv_shape(const Linear& call, int sm_count) {
  const PackedMatrix& weight = call.weight;
  if (is_dense(weight.format)) {
    constexpr int kTurns = 4;  // A thread should get this many turns, to pay for the reduction.
    const int64_t vectors = packed_bytes(weight.format, 1, weight.columns) / kVectorBytes;
    const auto warps = static_cast<int>(std::min<int64_t>(ceil_div(vectors, kTurns * kLanes), kMaxGemvWarps));
    return {kDenseGemvRows, warps, warps * kMaxGemvTokens * kDenseGemvRows * 4};
  }
  // This takes as many warps as leave all row tiles resident at once, so that there is no thin last wave. Then it takes
  // as few as need the same number of turns, so that none is idle.
  const int64_t resident = int64_t{sm_count} * gemv_warps_per_sm(weight.format, call.type, call.tokens);
  const int64_t most = std::clamp<int64_t>(resident / ceil_div(weight.rows, kTileRows), 2, kMaxGemvWarps);
  const int64_t k_tiles = ceil_div(weight.columns, kPackedTileColumns);
  const auto warps = static_cast<int>(ceil_div(k_tiles, ceil_div(k_tiles, most)));
  return {kTileRows, warps, static_cast<int>(call.tokens) * warps * kTileRows * 16};
}

// A block of the persistent GEMV has all of an SM's registers.
inline constexpr int kPersistentGemvWarps = 16;
inline constexpr int kPersistentGemvRegisters = 128;
inline constexpr int kGemvStaticBytes = 1 << 10;  // Its static smem is no larger.
inline constexpr int kGemvAddendBytes = 16;       // for each output
// A warp's stage in smem has this many bytes for each token.
inline constexpr int kGemvStagePitch = 2 * kPackedTileColumns + 2 * kVectorBytes;

constexpr bool has_persistent_gemv(FormatId format, DType type, int64_t tokens, int sm) {
  return tokens > 1 && sm >= 80 && type != DType::f32 && !is_dense(format);
}

// Returns the accumulators of one warp for one row tile, in fours.
constexpr uint32_t gemv_tile_accumulators(uint32_t tokens) { return (tokens + 1) / 2 * 8; }

// This takes as few waves of blocks as smem allows, and then as few row tiles for a block as fill those.
// `blocks_for(rows)` counts the blocks of a launch if each has that many rows.
template <class BlocksFor>
constexpr GemvShape persistent_gemv_shape(int tokens, int sm_count, int max_smem_bytes, BlocksFor blocks_for) {
  constexpr int kMostBytes = 160 << 10;  // The rest of an SM's memory is L1, which holds the loads in flight.
  const int stage_bytes = kPersistentGemvWarps * tokens * kGemvStagePitch;
  const int tile_bytes = kPersistentGemvWarps * static_cast<int>(gemv_tile_accumulators(tokens)) * kVectorBytes +
                         tokens * kTileRows * kGemvAddendBytes;
  const int most = (std::min(max_smem_bytes - kGemvStaticBytes, kMostBytes) - stage_bytes) / tile_bytes;
  const int64_t blocks = round_up(blocks_for(most * kTileRows), sm_count);
  int row_tiles = 1;
  while (blocks_for(row_tiles * kTileRows) > blocks) ++row_tiles;
  return {row_tiles * kTileRows, kPersistentGemvWarps, stage_bytes + row_tiles * tile_bytes};
}

}  // namespace gllm::cuda
