// This says which GEMM kernels there are, and what each takes of an SM. The kernels and the planner both read it from
// here.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/gemm/traits.h"

namespace gllm::cuda {

// A family is named for the first SM that has its instructions. sm89 and sm120 only add input types to the main loop of
// sm80, and sm100a adds int8, which SM103 lacks, to that of sm100.
enum class Family : uint8_t { sm70, sm75, sm80, sm89, sm120, sm90, sm100, sm100a };
inline constexpr const char* kFamilyNames[] = {"sm70", "sm75", "sm80", "sm89", "sm120", "sm90", "sm100", "sm100a"};
inline constexpr int kFamilyCount = std::size(kFamilyNames);

constexpr bool is_persistent(Family family) { return family >= Family::sm90; }
constexpr bool has_tmem(Family family) { return family >= Family::sm100; }
constexpr bool has_async_copies(Family family) { return family >= Family::sm80 && !is_persistent(family); }

inline constexpr int kConsumerWarps = 8;
inline constexpr int kTokenMultiple = 16;
inline constexpr int kMaxTileTokens = 256;
inline constexpr int kMaxClusterBlocks = 8;  // Larger clusters are not portable.
inline constexpr int kTcgen05Tokens = 128;   // Two accumulator tiles then fill half of TMEM.

constexpr bool has_instruction(Family family, GemmTraits traits) {
  // With shorter groups, wgmma or tcgen05 would have to be drained after every k-step, and weight-only inputs are
  // faster.
  const bool is_long_int8 = traits.input == Input::int8 && traits.x_block_groups() == 1;
  const bool is_dense_f16 = traits.input == Input::f16 && !traits.is_sparse;
  switch (family) {
    case Family::sm70:
      return is_dense_f16;
    case Family::sm75:
      return is_dense_f16 || traits.is_integer();
    case Family::sm80:
      return !traits.is_low_precision() || traits.is_integer();
    case Family::sm89:
      return traits.is_fp8();
    case Family::sm120:
      return traits.is_block_scaled();
    case Family::sm90:
      return !traits.is_low_precision() || traits.is_fp8() || is_long_int8;
    case Family::sm100:
      return !traits.is_integer();
    case Family::sm100a:
      return is_long_int8;
  }
  return false;
}

// Returns the most tokens whose accumulators leave a thread the registers for everything else.
constexpr int max_tile_tokens(Family family, GemmTraits traits) {
  if (has_tmem(family)) return kTcgen05Tokens;
  if (family != Family::sm90) return 64;
  if (traits.is_sparse) return is_dense(traits.format) ? kMaxTileTokens : 128;
  return traits.bits() == 16 || traits.is_fp8() ? kMaxTileTokens : 128;
}

// A tile's unused tokens take the tensor cores' time too, so every format has small tiles. Each is another kernel to
// compile, hence the powers of two. But on SM100 one kernel serves every tile, and promotes 32 tokens at a time.
constexpr bool has_tile(Family family, GemmTraits traits, int tokens) {
  if (!traits.is_possible() || !has_instruction(family, traits) || tokens > max_tile_tokens(family, traits)) {
    return false;
  }
  if (has_tmem(family)) return tokens % (traits.is_promoted() ? 32 : kTokenMultiple) == 0;
  return (tokens & (tokens - 1)) == 0;
}

struct TileConfig {
  Family family;
  GemmTraits traits;
  int tokens;
  int rows = kConsumerWarps * kTileRows;
  int threads = kConsumerWarps * kLanes;
  int registers = 255;     // A thread has at most this many.
  int stages = 0;          // These are the stages of activations.
  int stage_x_blocks = 1;  // One of them holds this many activation k-blocks.
  int weight_stages = 0;
  int epilogue_tokens = 0;  // The epilogue takes this many at a time.
  int smem_bytes = 0;
  int blocks_per_sm = 1;  // It applies only to a persistent kernel.

  // Blocks that share an SM have so few tokens that multicasting them would save nothing.
  constexpr bool can_multicast() const { return is_persistent(family) && blocks_per_sm == 1; }
  // The GPU must have clusters too. Of those that run mma.sync, only SM90 and later do.
  constexpr bool can_reduce_in_cluster() const { return family >= Family::sm80; }
  // A stage of activations has room for this many tokens.
  constexpr int stage_tokens() const { return has_tmem(family) ? kTcgen05Tokens : tokens; }
  // This saves an FMA for each pair of weights, but costs a multiplication of every accumulator, which must be in
  // registers. deferred_mantissas.cuh explains it.
  constexpr bool defers_mantissas() const {
    const Encoding& weight = traits.encoding();
    // At 64 tokens a warp of mma.sync has two row tiles, and the lookups of IQ1 to IQ3 would then spill.
    const int most_tokens = weight.is_grid() && !is_persistent(family) ? 32 : 64;
    return traits.input == Input::bf16 && !has_tmem(family) && tokens <= most_tokens && weight.has(Field::sub_scale) &&
           weight.dtype == DType::f16 && weight.block == kPackedTileColumns;
  }
  constexpr int warp_tiles() const { return rows / kTileRows / kConsumerWarps; }
  constexpr int x_scale_bytes() const { return stage_tokens() * traits.x_scale_bytes(); }  // per stage
  // Without TMA's swizzle, this padding avoids bank conflicts.
  constexpr int padded_pitch() const { return traits.x_block_bytes() + kVectorBytes; }
  // This is in floats. The padding gives each lane its own bank.
  constexpr int epilogue_pitch() const { return rows + 4; }
  constexpr int epilogue_bytes() const { return epilogue_tokens * epilogue_pitch() * 4; }
  constexpr int cluster_reduction_bytes() const { return tokens * epilogue_pitch() * 4; }
};

// This configures SM70 to SM89, and SM120. Only with cp.async are there more than two stages.
constexpr TileConfig warp_tile_config(Family family, GemmTraits traits, int tokens, int stages = 2) {
  TileConfig config = {
      .family = family, .traits = traits, .tokens = tokens, .stages = stages, .epilogue_tokens = kTokenMultiple};
  const bool is_async = has_async_copies(family), is_small = traits.w_block_bytes() <= (is_async ? 3400 : 2400);
  // A second row tile for each warp halves the reading of activations from smem, if there is room for it.
  const bool has_room = is_small && !traits.is_sparse && !traits.is_promoted() && traits.x_blocks_per_w_block() > 1;
  if (tokens == 64 && has_room) config.rows *= 2;
  // Two blocks of a small tile share an SM, unless promotion, or on SM75 a grid's lookups, need the registers.
  const bool is_tight = traits.is_promoted() || (!is_async && traits.encoding().is_grid());
  if (tokens <= (is_tight ? 16 : 32) && (is_async || (family == Family::sm75 && is_small))) config.registers = 128;
  config.weight_stages = static_cast<int>(ceil_div(stages - 1, traits.x_blocks_per_w_block()));
  const int dequantized_rows = family == Family::sm70 ? config.rows : 0;
  const int main_loop_bytes =
      (stages * tokens + dequantized_rows) * config.padded_pitch() + stages * config.x_scale_bytes() +
      config.weight_stages * config.rows / kTileRows * (traits.w_block_bytes() + traits.metadata_bytes());
  config.smem_bytes = std::max(
      main_loop_bytes, config.can_reduce_in_cluster() ? config.cluster_reduction_bytes() : config.epilogue_bytes());
  return config;
}

inline constexpr int kAsyncStageCounts[] = {3, 5, 9};

// A stage in TMEM holds a k-block of A, its 2:4 metadata, and the scales of A and of B.
inline constexpr int kOperandColumns = kBoxBytes / 4;
constexpr int metadata_columns(GemmTraits traits) { return traits.is_sparse ? 8 : 0; }
constexpr int scale_columns(GemmTraits traits) { return traits.is_block_scaled() ? 4 * traits.step_scales() : 0; }
constexpr int stage_columns(GemmTraits traits) {
  return kOperandColumns + metadata_columns(traits) + 2 * scale_columns(traits);
}

// Gives a persistent block up to `most_stages` of activations, and fills the rest of its share of smem with weights.
constexpr TileConfig with_stages(TileConfig config, int most_stages) {
  constexpr int kSmBytes = 228 << 10, kReservedBytes = 1 << 10, kBarrierBytes = 1 << 10;
  const GemmTraits& traits = config.traits;
  // Block scales pass through shared memory for both operands.
  const int x_stage = config.stage_x_blocks * config.stage_tokens() *
                      (traits.x_block_bytes() + (traits.is_block_scaled() ? 2 : 1) * traits.x_scale_bytes());
  const int w_blocks = kConsumerWarps * (traits.w_block_bytes() + traits.metadata_bytes());
  const int fixed = kBarrierBytes + static_cast<int>(round_up(config.epilogue_bytes(), kSwizzleAlignment));
  const int room = kSmBytes / config.blocks_per_sm - kReservedBytes - fixed;
  config.stages = std::min((room - 2 * w_blocks) / x_stage, most_stages);
  config.weight_stages = std::min((room - config.stages * x_stage) / w_blocks, 8);
  config.smem_bytes = config.stages * x_stage + config.weight_stages * w_blocks + fixed;
  return config;
}

constexpr TileConfig wgmma_tile_config(GemmTraits traits, int tokens) {
  TileConfig alone = {.family = Family::sm90,
                      .traits = traits,
                      .tokens = tokens,
                      .threads = (kConsumerWarps + 4) * kLanes,
                      .registers = 168,
                      .epilogue_tokens = std::min(tokens, 32)};
  if (traits.bits() != 16 || traits.is_sparse || is_dense(traits.format)) return with_stages(alone, 8);

  // A stage's barriers cost a warp as many instructions however few tokens it has, so a small tile has long stages.
  alone.stage_x_blocks = std::clamp(128 / tokens, 1, traits.x_blocks_per_w_block());
  // With few tokens the time goes into dequantizing, whose latencies eight warps cannot hide. Two blocks then share an
  // SM, if there is room. The lookups of a grid leave no registers for 64 tokens.
  TileConfig shared = alone;
  shared.blocks_per_sm = 2;
  shared.registers = 80;
  shared.epilogue_tokens = kTokenMultiple;
  shared = with_stages(shared, 3);
  const bool has_room = tokens <= (traits.encoding().is_grid() ? 32 : 64) && shared.stages * shared.stage_x_blocks >= 6;
  return has_room ? shared : with_stages(alone, std::max(8 / alone.stage_x_blocks, 4));
}

constexpr TileConfig tcgen05_tile_config(Family family, GemmTraits traits, int tokens) {
  const bool has_epilogue_warps = !traits.is_promoted();
  return with_stages({.family = family,
                      .traits = traits,
                      .tokens = tokens,
                      .threads = (kConsumerWarps + (has_epilogue_warps ? 7 : 3)) * kLanes,
                      .registers = has_epilogue_warps ? 128 : 168,
                      .epilogue_tokens = has_epilogue_warps ? kTokenMultiple : 32},
                     2 * kTcgen05Tokens / stage_columns(traits));
}

constexpr TileConfig persistent_tile_config(Family family, GemmTraits traits, int tokens) {
  return has_tmem(family) ? tcgen05_tile_config(family, traits, tokens) : wgmma_tile_config(traits, tokens);
}

// A kernel is compiled with this configuration. One without TMA takes its number of stages from the launch.
template <Family F, FormatId Id, Input In, bool IsSparse, int Tokens>
inline constexpr TileConfig kTileConfig = is_persistent(F) ? persistent_tile_config(F, {Id, In, IsSparse}, Tokens)
                                                           : warp_tile_config(F, {Id, In, IsSparse}, Tokens);

}  // namespace gllm::cuda
