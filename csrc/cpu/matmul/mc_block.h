// Blocks a matmul for the caches, as BLIS does. The arithmetic is in microkernel.h. M counts tokens, N the weight's
// rows and K its columns. A panel is nr rows: one or two row tiles.
//
// With few tokens, memory bandwidth sets the time, so each panel is streamed once over all of K and dequantized in
// registers. With many tokens, arithmetic sets the time, and the loops are these:
//
//     for each mc block of tokens              pack its activations, which all threads share
//       for each nc block of rows              threads take these, with work stealing
//         for each kc block of columns         dequantize the nc x kc weights, which stay in L2
//           for each mr tile of tokens         its activations stay in L1
//             for each panel                   the microkernel adds to mr x nr accumulators
//             after the last kc block          apply the epilogue
//
// Activations are packed in the order in which they are read: [kc block][mr tile][k-step][token].
//
// A backward pass multiplies by the weight's transpose, in f32. It has the same loops, with a chunk as both nc and kc,
// since the weights can be dequantized only in whole packed tiles. Each panel is transposed once it is dequantized.
#pragma once

#include <algorithm>

#include "cpu/isa/isa.h"
#include "cpu/matmul/activation_quant.h"
#include "cpu/sparse/metadata.h"
#include "gllm/convert.h"

namespace gllm::cpu {

// kc is long, since a microkernel's prologue and write-back cost as much as several k-steps.
inline constexpr int64_t kNcKcBytes = 256 << 10;  // The dequantized nc x kc block has at most this size.
inline constexpr int64_t kNcRowTiles = 6;         // This many row tiles meet an mr tile while it is in L1.
inline constexpr int64_t kMc = 540;
inline constexpr int64_t kChunkColumns = int64_t{kChunkSteps} * kStep;
inline constexpr int64_t kNcBlocksPerThread = 8;  // Each thread gets at least this many, so that all finish together.
// Only the last tokens prefetch the next weights, which the others' activations would push out of L2 again.
inline constexpr int64_t kPrefetchingTokens = 96;

static_assert(kChunkColumns % kMaxActivationGroup == 0);

// Returns the most whole chunks that fit kNcKcBytes, in k-steps, or a few less if that evens out the kc blocks.
inline int64_t choose_kc_steps(int64_t steps, int64_t nc_step_bytes) {
  const int64_t most = std::max<int64_t>(kNcKcBytes / nc_step_bytes / kChunkSteps, 1) * kChunkSteps;
  return steps <= kChunkSteps ? kChunkSteps : round_up(ceil_div(steps, ceil_div(steps, most)), kChunkSteps);
}

// int8 has kernels of its own. The other precisions quantize and dequantize in f32, and then use the exact kernels.
// A transposed panel holds plain floats, whatever the format.
inline const MatmulKernels& kernels_for(const Isa& isa, const Linear& call, bool is_transposed) {
  if (is_transposed) return isa.kernels(id_of("f32")).exact;
  const FormatKernels& all = isa.kernels(call.weight.format);
  if (call.precision == Precision::int8) return all.int8;
  const bool stays_bf16 = call.precision == Precision::exact && call.type == DType::bf16;
  return stays_bf16 && all.exact_for_bf16 != nullptr ? *all.exact_for_bf16 : all.exact;
}

inline const MicrokernelSet& microkernels_for(const MatmulKernels& kernels, int64_t tokens) {
  if (tokens == 1) return kernels.one_token;
  return tokens <= kernels.max_streamed_tokens ? kernels.few_tokens : kernels.panel;
}

// A matmul with a 2:4 weight needs these beside its Linear.
struct SparseOperand {
  MatmulKernels kernels;
  const uint8_t* metadata;
};

struct McOptions {
  int threads = 1;  // The rows are cut finely enough to keep this many busy.
  const SparseOperand* sparse = nullptr;
  const int32_t* x_rows = nullptr;  // If set, token i is this row of x.
  bool multiplies_y = false;        // If set, y is multiplied by the result, as a gated MLP's up projection needs.
  bool is_transposed = false;       // If set, the call's rows are the stored columns, and its columns the stored rows.
};

// An McBlock multiplies at most kMc tokens, in one pass over the weights. Its mr tiles are packed first, in any order,
// and then its nc blocks are multiplied, in any order.
class McBlock {
 public:
  // These bound activation_bytes() and scratch_bytes(), for any format and precision, unless it is transposed.
  static constexpr int64_t max_activation_bytes(int64_t tokens, int64_t columns) {
    return (tokens + kMaxMr) * ceil_div(columns, kStep) * int64_t{sizeof(FloatStep)};
  }
  static constexpr int64_t kMaxScratchBytes = kNcRowTiles * (kMc + kMaxMr) * kTileRows * sizeof(float) + kNcKcBytes;

  McBlock(const Isa& isa, const Linear& call, const McOptions& options)
      : isa_(isa),
        call_(call),
        x_rows_(options.x_rows),
        metadata_(options.sparse != nullptr ? options.sparse->metadata : nullptr),
        is_transposed_(options.is_transposed),
        kernels_(options.sparse != nullptr ? options.sparse->kernels : kernels_for(isa, call, is_transposed_)),
        microkernels_(is_transposed_ ? kernels_.panel : microkernels_for(kernels_, call.tokens)),
        layout_(kLayouts[call.weight.format]),
        tokens_(call.tokens),
        padded_tokens_(padded(tokens_)),
        first_prefetching_token_(std::max<int64_t>(mr_tiles() - kPrefetchingTokens / microkernels_.mr, 0) *
                                 microkernels_.mr),
        steps_(ceil_div(call.weight.columns, kStep)),
        is_streamed_(!is_transposed_ && tokens_ <= kernels_.max_streamed_tokens),
        kc_steps_(is_transposed_ ? kChunkSteps
                  : is_streamed_
                      ? std::max<int64_t>(steps_, 1)
                      : choose_kc_steps(steps_, kernels_.panel_step_bytes * kNcRowTiles / microkernels_.row_tiles)),
        row_tiles_(ceil_div(call.weight.rows, kTileRows)),
        row_tile_bytes_(bytes_before(is_transposed_ ? call.weight.rows : call.weight.columns)),
        panels_(ceil_div(row_tiles_, microkernels_.row_tiles)),
        nc_panels_(is_transposed_ ? kChunkColumns / nr()
                   : is_streamed_ ? 1
                                  : std::clamp<int64_t>(panels_ / (kNcBlocksPerThread * options.threads), 1,
                                                        kNcRowTiles / microkernels_.row_tiles)),
        multiplies_y_(options.multiplies_y) {}

  int64_t activation_bytes() const {
    return round_up(padded_tokens_ * steps_ * kernels_.activation_step_bytes, kCacheLine);
  }
  int64_t scratch_bytes() const {
    return acc_bytes() + (is_streamed_ ? 0 : (nc_panels_ + (is_transposed_ ? 1 : 0)) * panel_bytes());
  }
  int64_t mr_tiles() const { return ceil_div(tokens_, microkernels_.mr); }
  int64_t nc_blocks() const { return ceil_div(panels_, nc_panels_); }
  bool is_streamed() const { return is_streamed_; }
  bool multiplies_y() const { return multiplies_y_; }

  // Tells whether the nc blocks of the same number have the same rows in both.
  bool cuts_rows_as(const McBlock& other) const {
    return is_streamed_ == other.is_streamed_ && microkernels_.row_tiles == other.microkernels_.row_tiles &&
           row_tiles_ == other.row_tiles_ && nc_panels_ == other.nc_panels_;
  }

  bool reads_activations_as(const McBlock& other) const {
    return call_.x == other.call_.x && x_rows_ == other.x_rows_ && tokens_ == other.tokens_ &&
           call_.weight.columns == other.call_.weight.columns &&
           kernels_.pack_activations == other.kernels_.pack_activations && call_.precision == other.call_.precision &&
           group_size() == other.group_size() && kc_steps_ == other.kc_steps_ &&
           microkernels_.mr == other.microkernels_.mr;
  }

  void pack_mr_tile(int64_t mr_tile, uint8_t* activations) const {
    const int64_t first = mr_tile * microkernels_.mr;
    if (call_.precision != Precision::exact && call_.precision != Precision::int8)
      return quantize_and_pack_mr_tile(first, activations);
    const int64_t columns = call_.weight.columns;
    const int count = mr_tile_tokens(first);
    for (int64_t token = 0; token < count; ++token) {
      for (int64_t step = 0; step < steps_; step += kChunkSteps) {
        const int64_t element = x_row(first + token) * columns + step * kStep;
        kernels_.pack_activations(static_cast<const uint8_t*>(call_.x) + element * size_of(call_.type), call_.type,
                                  std::min(kChunkColumns, columns - step * kStep),
                                  activations + activation_offset(step, first) + token * kernels_.activation_step_bytes,
                                  count);
      }
    }
  }

  // With few tokens, an nc block is one panel.
  void multiply(int64_t nc_block, const uint8_t* activations, uint8_t* scratch) const {
    auto* acc = reinterpret_cast<float*>(scratch);
    if (is_streamed_) return stream_panel(nc_block, activations, acc);
    const int64_t panel = nc_block * nc_panels_;
    macrokernel(panel, std::min(nc_panels_, panels_ - panel), activations, acc, scratch + acc_bytes());
  }

 private:
  int group_size() const { return activation_group_size(call_, metadata_ != nullptr); }
  int64_t nr() const { return int64_t{microkernels_.row_tiles} * kTileRows; }
  int64_t row_tile_acc() const { return padded_tokens_ * kTileRows; }
  int64_t acc_bytes() const { return nc_panels_ * microkernels_.row_tiles * row_tile_acc() * int64_t{sizeof(float)}; }
  int64_t panel_bytes() const { return kc_steps_ * kernels_.panel_step_bytes; }

  // The last mr tile is padded with copies of its last token, whose results are dropped.
  int64_t padded(int64_t tokens) const {
    const int64_t last = (tokens - 1) % microkernels_.mr;
    return tokens - last - 1 + microkernels_.by_tokens[last].tokens;
  }
  int64_t token_of(int64_t slot) const { return std::min(slot, tokens_ - 1); }
  int64_t x_row(int64_t slot) const { return x_rows_ != nullptr ? x_rows_[token_of(slot)] : token_of(slot); }
  int mr_tile_tokens(int64_t token) const {
    return static_cast<int>(std::min<int64_t>(microkernels_.mr, padded_tokens_ - token));
  }
  int64_t kc_steps(int64_t step) const { return std::min(kc_steps_, steps_ - step); }

  // Returns where the packed activations lie for one k-step of the mr tile that starts at `token`.
  int64_t activation_offset(int64_t step, int64_t token) const {
    const int64_t kc_start = step - step % kc_steps_;
    const int64_t index =
        kc_start * padded_tokens_ + token * kc_steps(kc_start) + (step - kc_start) * mr_tile_tokens(token);
    return index * kernels_.activation_step_bytes;
  }

  void quantize_and_pack_mr_tile(int64_t first, uint8_t* activations) const {
    const int count = mr_tile_tokens(first);
    for (int64_t token = 0; token < count; ++token) {
      const ActivationQuantizer quantizer(call_, metadata_ != nullptr, x_row(first + token));
      for (int64_t step = 0; step < steps_; step += kChunkSteps) {
        const int64_t columns = std::min(kChunkColumns, call_.weight.columns - step * kStep);
        float values[kChunkColumns];
        quantizer.fake_quantize(step * kStep, columns, values);
        kernels_.pack_activations(values, DType::f32, columns,
                                  activations + activation_offset(step, first) + token * kernels_.activation_step_bytes,
                                  count);
      }
    }
  }

  // Counts the bytes of one row tile that lie before a column.
  int64_t bytes_before(int64_t column) const {
    return layout_.row_tile_bytes(metadata_ != nullptr ? column / 2 : column);
  }

  // A panel's second row tile may lie past the matrix. The first is then read twice, and the copy is dropped.
  PanelStart panel_start(int64_t row_tile, int64_t second, int64_t step) const {
    const int64_t distance = second < row_tiles_ ? second - row_tile : 0;
    PanelStart start{call_.weight.data + row_tile * row_tile_bytes_, distance * row_tile_bytes_};
    if (step > 0) start.data += bytes_before(step * kStep);
    if (metadata_ != nullptr) {
      start.metadata = metadata_ + (row_tile * steps_ + step) * kStepMetadataBytes;
      start.metadata_stride = distance * steps_ * kStepMetadataBytes;
    }
    return start;
  }

  void apply_epilogue(int64_t row_tile, int64_t row_tiles, int64_t token, int64_t tokens, const float* acc) const {
    const int64_t row = row_tile * kTileRows;
    isa_.apply_epilogue({.call = &call_,
                         .acc = acc + token * kTileRows,
                         .acc_stride = row_tile_acc(),
                         .first_token = token,
                         .tokens = std::min(tokens, tokens_ - token),
                         .first_row = row,
                         .rows = std::min(row_tiles * kTileRows, call_.weight.rows - row),
                         .multiplies_y = multiplies_y_});
  }

  // The two row tiles lie half a matrix apart, which makes two long streams. One alone does not use all bandwidth.
  void stream_panel(int64_t panel, const uint8_t* activations, float* acc) const {
    for (int64_t token = 0; token < tokens_; token += microkernels_.mr) {
      microkernels_.by_tokens[mr_tile_tokens(token) - 1].run({.weights = panel_start(panel, panel + panels_, 0),
                                                              .activations = activations + activation_offset(0, token),
                                                              .steps = steps_,
                                                              .acc = acc + token * kTileRows,
                                                              .acc_stride = row_tile_acc(),
                                                              .accumulate = false});
    }
    for (int64_t row_tile = panel; row_tile < row_tiles_; row_tile += panels_, acc += row_tile_acc())
      apply_epilogue(row_tile, 1, 0, tokens_, acc);
  }

  // A Share is the part of a row tile's kc block that one mr tile prefetches.
  struct Share {
    int64_t offset = 0;
    int64_t step_bytes = 0;
  };

  Share share_of(int64_t bytes, int64_t token, int64_t own_steps) const {
    if (is_transposed_ || token < first_prefetching_token_) return {};
    const int64_t tokens = padded_tokens_ - first_prefetching_token_;
    return {bytes * (token - first_prefetching_token_) / tokens,
            ceil_div(bytes * mr_tile_tokens(token), tokens * own_steps)};
  }

  // The outputs of different tokens lie too far apart for the hardware prefetcher to see the pattern.
  void prefetch_outputs(int64_t panel, int64_t first) const {
    const int64_t size = size_of(call_.type), panel_y_bytes = size * microkernels_.row_tiles * kTileRows;
    for (int64_t slot = first; slot < first + mr_tile_tokens(first); ++slot) {
      const auto* y =
          static_cast<uint8_t*>(call_.y) + token_of(slot) * call_.weight.rows * size + panel * panel_y_bytes;
      for (int64_t offset = 0; offset < panel_y_bytes; offset += kCacheLine) __builtin_prefetch(y + offset, 1, 2);
    }
  }

  void dequantize(int64_t first, int64_t panel_count, int64_t step, uint8_t* dequantized) const {
    for (int64_t i = 0; i < panel_count; ++i) {
      const int64_t row_tile = (first + i) * microkernels_.row_tiles;
      kernels_.dequantize_panel(panel_start(row_tile, row_tile + 1, step), kc_steps(step),
                                dequantized + i * panel_bytes());
      if (kernels_.arrange_panel != nullptr) kernels_.arrange_panel(dequantized + i * panel_bytes(), kc_steps(step));
    }
  }

  // A row tile past the matrix is a copy of the last, and meets the zeros that pad the activations.
  void dequantize_transposed(int64_t first, int64_t step, uint8_t* dequantized) const {
    const int64_t column = first * nr(), steps = ceil_div(std::min(kChunkColumns, call_.weight.rows - column), kStep);
    const int64_t last = (call_.weight.columns - 1) / kTileRows;
    uint8_t* stored = dequantized + nc_panels_ * panel_bytes();
    for (int64_t row = 0; row < kc_steps(step) * kStep; row += nr()) {
      const int64_t row_tile = std::min((step * kStep + row) / kTileRows, last);
      const uint8_t* data = call_.weight.data + row_tile * row_tile_bytes_ + bytes_before(column);
      isa_.kernels(call_.weight.format).dequantize_floats({data, row_tile < last ? row_tile_bytes_ : 0}, steps, stored);
      isa_.transpose_panel(stored, steps * kStep, dequantized + row * nr() * sizeof(float), panel_bytes());
    }
  }

  void macrokernel(int64_t first, int64_t panel_count, const uint8_t* activations, float* acc,
                   uint8_t* dequantized) const {
    const int panel_row_tiles = microkernels_.row_tiles;
    for (int64_t step = 0; step < steps_; step += kc_steps_) {
      const int64_t steps = kc_steps(step);
      const bool is_last = step + steps == steps_;
      if (is_transposed_) {
        dequantize_transposed(first, step, dequantized);
      } else {
        dequantize(first, panel_count, step, dequantized);
      }
      // These panels' next kc block is dequantized next, or else the first one of the following panels.
      const int64_t next_step = is_last ? 0 : step + steps, next_panel = is_last ? first + panel_count : first;
      const int64_t next_bytes = bytes_before(kc_steps(next_step) * kStep);
      PanelStart next[kNcRowTiles] = {};
      for (int64_t i = 0; i < panel_count && next_panel + i < panels_ && !is_transposed_; ++i) {
        const int64_t row_tile = (next_panel + i) * panel_row_tiles;
        next[i] = panel_start(row_tile, row_tile + 1, next_step);
      }
      MicrokernelArgs args = {{}, nullptr, steps, nullptr, row_tile_acc(), step > 0};
      for (int64_t token = 0; token < tokens_; token += microkernels_.mr) {
        const auto microkernel = microkernels_.by_tokens[mr_tile_tokens(token) - 1].run;
        const Share share = share_of(next_bytes, token, steps);
        args.activations = activations + activation_offset(step, token);
        for (int64_t i = 0; i < panel_count; ++i) {
          if (is_last) prefetch_outputs(first + i, token);
          args.weights.later.step_bytes = 0;
          if (share.step_bytes > 0 && next[i].data != nullptr) {
            args.weights.later = {next[i].data + share.offset, next[i].row_tile_stride, share.step_bytes};
          }
          args.weights.data = dequantized + i * panel_bytes();
          args.acc = acc + i * panel_row_tiles * row_tile_acc() + token * kTileRows;
          microkernel(args);
        }
        // The epilogue runs after each mr tile, so that the output's cache misses overlap the arithmetic.
        if (is_last)
          apply_epilogue(first * panel_row_tiles, panel_count * panel_row_tiles, token, microkernels_.mr, acc);
      }
    }
  }

  const Isa& isa_;
  Linear call_;
  const int32_t* x_rows_;
  const uint8_t* metadata_;  // It is null for a dense weight.
  bool is_transposed_;
  const MatmulKernels& kernels_;
  const MicrokernelSet& microkernels_;
  const Layout& layout_;
  int64_t tokens_;
  int64_t padded_tokens_;
  int64_t first_prefetching_token_;
  int64_t steps_;
  bool is_streamed_;
  int64_t kc_steps_;
  int64_t row_tiles_;
  int64_t row_tile_bytes_;
  int64_t panels_;
  int64_t nc_panels_;
  bool multiplies_y_;
};

}  // namespace gllm::cpu
