// Which GEMM kernels there are, and what each takes of an SM. The kernels and the planner both read it from here.
//
// All compute the transposed product, W x^T. That makes the weights an MMA's A operand, which may come from registers,
// and the tokens its N, which may be small. Along K,
//   - a step is 32 bytes of each token, which one MMA takes;
//   - a slice is 4 steps, and is what a stage of activations holds;
//   - a panel is a record, or 256 bytes of each of 16 dense rows. A stage of weights holds one for each tile.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cuda/layout.h"

namespace gllm::cuda {

// Named for the first SM that has its instructions.
enum class Family : uint8_t { sm70, sm75, sm80, sm90, sm100 };
inline constexpr const char* kFamilyNames[] = {"sm70", "sm75", "sm80", "sm90", "sm100"};
inline constexpr int kFamilyCount = std::size(kFamilyNames);

constexpr bool is_persistent(Family family) { return family >= Family::sm90; }

inline constexpr int kStepBytes = 32;
inline constexpr int kSliceSteps = 4;
inline constexpr int kSliceBytes = kSliceSteps * kStepBytes;
inline constexpr int kPaddedSliceBytes = kSliceBytes + kVectorBytes;  // Without TMA's swizzle, this parts the banks.
inline constexpr int kDensePanelRowBytes = 2 * kSliceBytes;
inline constexpr int kDecodingWarps = 8;
inline constexpr int kTokenMultiple = 16;
inline constexpr int kMaxTileTokens = 256;
inline constexpr int kTcgen05Tokens = 128;  // Two tiles of sums then fill half of tensor memory.

constexpr int panel_columns(FormatId format) {
  return is_dense(format) ? kDensePanelRowBytes / kFormats[format].block_bytes : kRecordColumns;
}
constexpr int panel_bytes(FormatId format) {
  return is_dense(format) ? kTileRows * kDensePanelRowBytes : kLayouts[format].record_bytes();
}
constexpr int panel_slices(FormatId format, Real type) { return panel_columns(format) * bytes_of(type) / kSliceBytes; }

// Every tile is another kernel to compile, so only the 4-bit formats, which gain most from a close fit, get them all.
constexpr bool has_tile(Family family, FormatId format, Real type, int tokens) {
  const bool is_four_bit = kLayouts[format].encoding[Field::code].bits == 4;
  if (family < Family::sm80 && type != Real::f16) return false;
  if (family == Family::sm100) return tokens <= kTcgen05Tokens;  // One kernel serves them all.
  if (type == Real::f32) return tokens == (family == Family::sm90 ? 128 : 64);
  if (family == Family::sm90) return tokens == 64 || tokens == 256 || (is_four_bit && (tokens == 32 || tokens == 128));
  return tokens == 16 || tokens == 64 || (is_four_bit && tokens == 32);
}

struct Tiling {
  Family family;
  int tokens;
  int rows = kDecodingWarps * kTileRows;
  int threads = kDecodingWarps * kLanes;
  int registers = 255;  // of a thread, at most
  int stages = 0;       // of activations
  int weight_stages = 0;
  int staged_tokens = 0;  // that the epilogue takes at a time
  int shared_bytes = 0;

  constexpr int warp_tiles() const { return rows / kTileRows / kDecodingWarps; }
  constexpr int staging_pitch() const { return rows + 4; }  // in floats; the padding gives each lane its own bank
  constexpr int staging_bytes() const { return staged_tokens * staging_pitch() * 4; }
};

// SM70 to SM89, and SM120. Only with cp.async are there more than two stages.
constexpr Tiling warp_tiling(Family family, FormatId format, Real type, int tokens, int stages = 2) {
  Tiling tiling = {.family = family, .tokens = tokens, .stages = stages, .staged_tokens = kTokenMultiple};
  const bool is_async = family == Family::sm80;
  // A second tile for each warp halves the reading of activations from shared memory, if the registers have room.
  if (tokens == 64 && panel_bytes(format) <= (is_async ? 3400 : 2400)) tiling.rows *= 2;
  if (tokens < 64 && (is_async || (family == Family::sm75 && panel_bytes(format) <= 2400))) tiling.registers = 128;
  tiling.weight_stages = static_cast<int>(ceil_div(stages - 1, panel_slices(format, type)));
  const int decoded_rows = family == Family::sm70 ? tiling.rows : 0;
  const int main_loop_bytes = (stages * tokens + decoded_rows) * kPaddedSliceBytes +
                              tiling.weight_stages * tiling.rows / kTileRows * panel_bytes(format);
  tiling.shared_bytes = std::max(main_loop_bytes, tiling.staging_bytes());
  return tiling;
}

inline constexpr int kAsyncStageCounts[] = {3, 5, 9};

// SM90 and SM100 have an SM to themselves, and fill its shared memory.
constexpr Tiling persistent_tiling(Family family, FormatId format, int tokens) {
  constexpr int kSharedBytes = 227 << 10, kBarrierBytes = 1 << 10;
  const bool is_hopper = family == Family::sm90;
  Tiling tiling = {.family = family,
                   .tokens = tokens,
                   .threads = (kDecodingWarps + (is_hopper ? 4 : 7)) * kLanes,
                   .registers = is_hopper ? 168 : 128,
                   .staged_tokens = is_hopper ? 32 : kTokenMultiple};
  const int slice = (is_hopper ? tokens : kTcgen05Tokens) * kSliceBytes, panels = kDecodingWarps * panel_bytes(format);
  const int room = kSharedBytes - kBarrierBytes - tiling.staging_bytes();
  tiling.stages = std::min((room - 2 * panels) / slice, 8);
  tiling.weight_stages = std::min((room - tiling.stages * slice) / panels, 8);
  tiling.shared_bytes = tiling.stages * slice + tiling.weight_stages * panels + tiling.staging_bytes() + kBarrierBytes;
  return tiling;
}

inline std::vector<Tiling> tilings(Family family, FormatId format, Real type) {
  std::vector<Tiling> all;
  for (int tokens = kTokenMultiple; tokens <= kMaxTileTokens; tokens += kTokenMultiple) {
    if (!has_tile(family, format, type, tokens)) continue;
    if (is_persistent(family)) {
      all.push_back(persistent_tiling(family, format, tokens));
    } else if (family == Family::sm80) {
      for (const int stages : kAsyncStageCounts) all.push_back(warp_tiling(family, format, type, tokens, stages));
    } else {
      all.push_back(warp_tiling(family, format, type, tokens));
    }
  }
  return all;
}

}  // namespace gllm::cuda
