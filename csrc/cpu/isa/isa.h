// Declares the interface between portable code and the kernels, which are compiled once for each ISA. matmul/mc_block.h
// explains the matmul's blocking, and matmul/layout.h the packed weights.
#pragma once

#include <cstdint>
#include <string_view>

#include "cpu/matmul/layout.h"

namespace gllm::cpu {

inline constexpr int kCacheLine = 64;
// Activations are packed a chunk at a time. A chunk is a whole number of any format's packed tiles, and of any
// precision's activation groups.
inline constexpr int kChunkSteps = 8;
// No microkernel takes more tokens than this.
inline constexpr int kMaxMr = 16;

// An Int8Step holds one token's activations for one k-step, quantized to int8. A group is the 16 or 32 columns that
// share a weight scale.
struct Int8Step {
  int8_t values[kStep];
  float scale;
  float sums[2];            // Each group's sum multiplies the weights' offset.
  int32_t compensation[2];  // Each group's dot product starts here, which cancels the bias on unsigned weights.
};

struct FloatStep {
  float values[kStep];
};

// These are the packed weights that one call of a microkernel prefetches for a later panel.
struct LaterWeights {
  const uint8_t* data = nullptr;
  int64_t row_tile_stride = 0;
  int64_t step_bytes = 0;  // It covers so much of each row tile in each of its own k-steps.
};

// A PanelStart locates a panel, which is one or two row tiles.
struct PanelStart {
  const uint8_t* data;                // This is the first packed tile, or the dequantized panel.
  int64_t row_tile_stride = 0;        // The second row tile lies this many bytes after the first.
  const uint8_t* metadata = nullptr;  // A 2:4 weight has metadata, with a stride of its own.
  int64_t metadata_stride = 0;
  LaterWeights later = {};  // Only a dequantized panel has these.
};

// A microkernel multiplies one panel by mr tokens, over `steps` k-steps.
struct MicrokernelArgs {
  PanelStart weights;
  const void* activations;  // [step][token], of Int8Step or FloatStep
  int64_t steps;
  float* acc;          // [token][row], for the first row tile
  int64_t acc_stride;  // The second row tile's accumulators lie this many floats later.
  bool accumulate;
};

struct Microkernel {
  void (*run)(const MicrokernelArgs&);
  int tokens;
};

struct MicrokernelSet {
  int row_tiles;  // A panel has this many, so nr is 16 times it.
  int mr;
  Microkernel by_tokens[kMaxMr];  // Entry t takes at least t + 1 tokens.
};

// MatmulKernels holds the kernels for one format at one precision.
struct MatmulKernels {
  // Packs up to kChunkSteps k-steps of one token's activations, and writes them `stride` steps apart.
  void (*pack_activations)(const void* x, DType type, int64_t columns, void* steps, int stride);
  int activation_step_bytes;

  // For few tokens, these stream the packed weights and dequantize them in registers.
  MicrokernelSet one_token;
  MicrokernelSet few_tokens;
  int max_streamed_tokens;

  // For many tokens, a panel is dequantized once, and the `panel` microkernels read it from the cache for each mr tile.
  void (*dequantize_panel)(const PanelStart& start, int64_t steps, uint8_t* panel);
  int panel_step_bytes;
  MicrokernelSet panel;
  // If set, this rearranges a dequantized panel for those microkernels.
  void (*arrange_panel)(uint8_t* panel, int64_t steps) = nullptr;
};

struct FormatKernels {
  MatmulKernels exact;
  MatmulKernels int8;
  // Fills a panel with the weights themselves, in f32. Each column has a float for each of the panel's rows.
  void (*dequantize_floats)(const PanelStart& start, int64_t steps, uint8_t* panel);
  // If set, these take the place of `exact` when the activations are bf16.
  const MatmulKernels* exact_for_bf16 = nullptr;
};

consteval FormatId id_of(std::string_view name) {
  FormatId id = 0;
  while (name != kFormats[id].name) ++id;
  return id;
}

// The formats are assigned round-robin to this many files, which compile in parallel. build/isas.cmake must agree.
inline constexpr int kShards = 4;

// The epilogue applies the bias and the activation to a rectangle of accumulators, and stores it in the output's type.
struct EpilogueArgs {
  const Linear* call;
  const float* acc;    // [token][row], for the first row tile
  int64_t acc_stride;  // The next row tile's accumulators lie this many floats later.
  int64_t first_token;
  int64_t tokens;
  int64_t first_row;
  int64_t rows;
  bool multiplies_y;  // If set, y is multiplied by the result, as a gated MLP needs.
};

struct AttentionKernels;
struct Quantizers;
struct OpKernels;
struct SparseKernels;

struct Isa {
  const char* name;
  const OpKernels* ops;
  const AttentionKernels* attention;
  const Quantizers* quantizers;
  const SparseKernels* sparse;
  void (*apply_epilogue)(const EpilogueArgs&);
  // Each nr columns of a float panel become nr rows of one of the panels at `out`, which lie `panel_bytes` apart.
  void (*transpose_panel)(const uint8_t* panel, int64_t columns, uint8_t* out, int64_t panel_bytes);
  const FormatKernels& (*shards[kShards])(int index);
  const FormatKernels* extended = nullptr;  // If set, this table of all formats takes the place of the shards.

  const FormatKernels& kernels(FormatId format) const {
    return extended != nullptr ? extended[format] : shards[format % kShards](format / kShards);
  }
};

}  // namespace gllm::cpu
