// The traits say what a GEMM kernel multiplies, and what follows from that for its operands.
//
// All kernels compute y^T = W x^T. That makes the weights an MMA's A operand, which may come from registers and may be
// sparse, and the tokens its N, which may be small. K is cut at three sizes:
//
//     weight k-block (w_block)      |                               |
//     activation k-block (x_block)  |       |       |       |       |      as for packed weights and a 16-bit input
//     MMA k-step (step)             | | | | | | | | | | | | | | | | |
//
// - A k-step is what one MMA takes: 32 bytes of each token, or 64 with a 2:4 weight.
// - An activation k-block is 4 k-steps, and a stage of activations holds one, or for a small tile several.
// - A weight k-block is a packed tile, or 256 bytes of each of 16 dense rows. A stage of weights holds one for each row
//   tile.
//
// A weight-only GEMM (W4A16 and the like) has a 16-bit or TF32 input, and scales the weights as it dequantizes them. A
// low-precision GEMM (W8A8, FP8, FP4) takes the codes as they are. Then either the instruction applies block scales, or
// the partial accumulators of each activation group are promoted: scaled, and added up in f32.
#pragma once

#include <cstdint>

#include "cuda/common/layout.h"
#include "cuda/common/sparse_layout.h"
#include "cuda/ptx/instruction.h"
#include "gllm/activation_quant.h"

namespace gllm::cuda {

inline constexpr int kStepBytes = 32;
inline constexpr int kXBlockSteps = 4;
inline constexpr int kBoxBytes = kXBlockSteps * kStepBytes;  // TMA swizzles rows of this width.
inline constexpr int kSwizzleAlignment = 8 * kBoxBytes;
inline constexpr int kDenseWBlockRowBytes = 2 * kBoxBytes;

// This is the order of low-precision activations within a sub-block. It is whichever leaves the weights' codes where a
// packed tile has them.
enum class Order : uint8_t { natural, bytes, nibbles, nibbles_by_group, fours };

// Returns the column that an MMA finds at a place along K. Lane t has the places that its words of A cover.
constexpr int column_at(Order order, int place) {
  if (order == Order::bytes) return place / 16 * 16 + place % 2 * kVecElems + place % 16 / 4 * 2 + place % 4 / 2;
  const int t = place / 8, i = place % 8;
  if (order == Order::nibbles) return i % 4 * kVecElems + 2 * t + i / 4;
  if (order == Order::nibbles_by_group) return t / 2 * 16 + i % 2 * kVecElems + 2 * (i < 4 ? t : t ^ 2) + i / 2 % 2;
  return order == Order::fours ? i / 4 * 16 + 4 * t + i % 4 : place;
}

struct GemmTraits {
  FormatId format = 0;  // For a 2:4 weight, this is the format of the compressed values.
  Input input = Input::f16;
  bool is_sparse = false;

  bool operator==(const GemmTraits&) const = default;

  constexpr const Encoding& encoding() const { return kLayouts[format].encoding; }
  constexpr bool is_low_precision() const { return input >= Input::int8; }
  constexpr bool is_integer() const { return input == Input::int8 || input == Input::int4; }
  constexpr bool is_fp8() const { return input == Input::fp8_e4m3 || input == Input::fp8_e5m2; }
  constexpr bool is_promoted() const { return is_integer() || is_fp8(); }
  constexpr bool is_block_scaled() const { return input >= Input::mxfp8; }

  // type() applies to a weight-only input, and precision() to a low-precision one.
  constexpr DType type() const {
    return input == Input::f16 ? DType::f16 : input == Input::bf16 ? DType::bf16 : DType::f32;
  }
  constexpr Precision precision() const {
    static_assert(static_cast<int>(Input::nvfp4) - static_cast<int>(Input::tf32) == static_cast<int>(Precision::nvfp4));
    return static_cast<Precision>(static_cast<int>(input) - static_cast<int>(Input::tf32));
  }

  constexpr Instruction instruction() const {
    return {!is_fp8() ? input : encoding().code == Code::e5m2 ? Input::fp8_e5m2 : Input::fp8_e4m3, input, is_sparse};
  }

  // Returns the bits that one element of an operand takes. Sparse FP4 instructions keep pairs, so each code is paired
  // with a zero.
  constexpr int bits() const {
    return !is_low_precision() ? 8 * bytes_of(type()) : is_sparse ? 8 : grid_of(precision()).bits;
  }
  constexpr int sparsity() const { return is_sparse ? 2 : 1; }  // activations per stored weight

  constexpr int x_block_bytes() const { return sparsity() * kBoxBytes; }
  constexpr int x_block_columns() const { return 8 * x_block_bytes() / bits(); }
  constexpr int w_block_columns() const {
    return is_dense(format) ? kDenseWBlockRowBytes / kFormats[format].block_bytes : kPackedTileColumns;
  }
  constexpr int w_block_bytes() const {
    return is_dense(format) ? kTileRows * kDenseWBlockRowBytes : kLayouts[format].packed_tile_bytes();
  }
  constexpr int x_blocks_per_w_block() const { return w_block_columns() * sparsity() / x_block_columns(); }
  constexpr int metadata_bytes() const { return is_sparse ? w_block_columns() * kMetadataBytesPerColumn : 0; }

  constexpr Order order() const {
    if (is_sparse) return Order::fours;
    if (bits() == 4) return input == Input::nvfp4 ? Order::nibbles_by_group : Order::nibbles;
    return is_dense(format) ? Order::natural : Order::bytes;
  }

  constexpr int group_size() const { return activation_group_size(precision(), encoding(), is_sparse); }
  constexpr int x_block_groups() const { return x_block_columns() / group_size(); }
  constexpr bool has_offsets() const { return encoding().has(Field::min) || encoding().has(Field::zero); }
  constexpr bool has_token_scales() const { return input == Input::nvfp4; }

  // Returns a row's scale bytes in a k-step, which is also its words of scales in an activation k-block.
  constexpr int step_scales() const { return input == Input::nvfp4 ? 4 : input == Input::mxfp4 ? 2 : 1; }

  // Returns the bytes that a token has beside its codes, for each k-block. Promoting a group takes its scale, and with
  // offsets the sum of its codes too.
  constexpr int x_scale_bytes() const {
    return is_block_scaled() ? 4 * step_scales() : is_promoted() ? x_block_groups() * (has_offsets() ? 8 : 4) : 0;
  }

  // Returns whether the format's codes can be this input.
  constexpr bool is_possible() const {
    const Encoding& weight = encoding();
    const bool has_f32_scales = weight.dtype == DType::f32 && !is_dense(format);
    const bool is_scaled_fp8 = weight.is_fp8() && has_f32_scales;
    const bool is_mxfp4 = weight.codebook == Codebook::fp4 && weight.dtype == DType::e8m0;
    const bool is_nvfp4 = weight.sub_scale == SubScale::unsigned_e4m3 && (has_f32_scales || !is_sparse);
    const bool is_plain = (weight.code == Code::biased || weight.code == Code::twos_complement) && !is_sparse;
    const int code_bits = weight[Field::code].bits;
    switch (input) {
      case Input::f16:
      case Input::bf16:
        return !is_sparse || (is_dense(format) && weight.dtype == type()) || is_scaled_fp8 || is_mxfp4 || is_nvfp4;
      case Input::tf32:
        return !is_sparse;
      case Input::int8:  // ggml's formats with spare fields are for its own activations.
        return is_plain && code_bits % 4 == 0 && weight.group() == group_size() && !weight.has(Field::spare);
      case Input::int4:
        return is_plain && code_bits == 4 && weight.group() == group_size() && x_block_groups() <= kXBlockSteps;
      case Input::fp8_e4m3:
      case Input::fp8_e5m2:
        return is_sparse ? is_scaled_fp8 && instruction().a == input : is_scaled_fp8 || weight.dtype == DType::e4m3;
      case Input::mxfp8:
        return !is_sparse && weight.dtype == DType::e8m0;
      case Input::mxfp4:
        return is_mxfp4;
      case Input::nvfp4:
        return is_nvfp4;
    }
    return false;
  }
};

}  // namespace gllm::cuda
