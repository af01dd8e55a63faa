// Quantizes a few rows block by block, with a row in each lane. The build compiles this file once for each ISA header.
//
//     rows --- load_columns ---> a vector for each column --- methods.h ---> fields --- pack ---> words --- store_rows
#include "cpu/quantize/grids.h"
#include "cpu/quantize/packing.h"
#include "cpu/quantize/recipes.h"
#include "cpu/quantize/tiles.h"

namespace gllm::cpu::GLLM_ISA {
namespace rounding {
namespace {

template <const Recipe& Known>
[[gnu::flatten]] inline void quantize_one_pass(Group block, Floats largest, Fields& out) {
  round_once(Known, block, largest, out);
}

[[gnu::noinline]] void search_any_format(const Recipe& recipe, Group block, const Feedback& feedback, Fields& out) {
  search(recipe, block, out);
  if (feedback.corner != nullptr) feed_back(recipe, block, feedback, out);
}

// Quantizes one block in each lane, and leaves its bytes in `words`. Returns the lanes whose scales fit.
using BlockQuantizer = Ints (*)(const Recipe&, Group, const Feedback&, Floats largest, Fields&, Words* words);

template <FormatId Id>
Ints quantize_block(const Recipe& recipe, Group block, const Feedback& feedback, Floats largest, Fields& fields,
                    Words* words) {
  static constexpr Recipe kUnweighted = block_recipe(Id, false);
  block.size = kUnweighted.block;
  Codes* signs = fields.codes + kMaxFeedback + kMaxLanes;
  if constexpr (constexpr Encoding E = kEncoding<Id>; E.is_grid()) {
    static constexpr GridFormat kGrid{&kGridIndex<E.codebook, E.block / E[Field::code].count, sizeof(Floats)>,
                                      kFormats[Id].parity_signs,
                                      E.code == Code::shifted_grid ? E.block / E[Field::sign].count : 0};
    search_grid(kGrid, recipe, block, feedback, fields, signs);
  } else if (constexpr bool has_one_pass = is_one_pass(kUnweighted.method);
             has_one_pass && recipe.method == kUnweighted.method) {
    // A one-pass method is short enough to gain from being specialized for its format.
    quantize_one_pass<kUnweighted>(block, largest, fields);
    if constexpr (std::string_view(kFormats[Id].name) == "q8_0") {
      // ggml never writes -128, and some of its kernels negate a code.
      if (feedback.corner != nullptr) feed_back_scale(block, Uniform({-127, 127}, 0), Floats{}, feedback, fields);
    }
  } else {
    search_any_format(recipe, block, feedback, fields);
  }
  return pack<Id>(fields, signs, words);
}

Ints quantize_group(const Recipe& recipe, Group group, const Feedback& /*feedback*/, Floats largest, Fields& fields,
                    Words* words) {
  round_group(recipe, group, largest, fields);
  pack_bytes(fields.codes, group.size, words);
  return ~Ints{};
}

[[gnu::noinline]] int64_t quantize_rows(BlockQuantizer quantize, const Recipe& recipe, const RowBlock& row_block,
                                        int64_t first_row, int rows) {
  const FloatMatrix& weight = row_block.weight;
  const int64_t blocks = (weight.columns + recipe.block - 1) / recipe.block;
  const int64_t block_bytes = recipe.format != nullptr ? recipe.format->block_bytes : recipe.block;
  const int64_t pitch = recipe.format != nullptr ? blocks * block_bytes : weight.columns;

  const int64_t length = scratch_length(recipe);
  auto *x = static_cast<Floats*>(row_block.scratch), *importance = x + length;
  auto* words = static_cast<Words*>(row_block.scratch) + 2 * length;
  Fields fields{};
  fields.codes = words + length;
  for (int64_t i = 0; i < recipe.block; ++i) importance[i] = splat(1.0f);

  // Feedback reaches the later blocks of a row too, so they are all loaded first.
  const bool has_feedback = row_block.feedback != nullptr;
  if (has_feedback) load_columns(weight, first_row * weight.columns, rows, weight.columns, x);

  int64_t first_bad = kAllFit;
  for (int64_t index = 0; index < blocks; ++index) {
    const int64_t column = index * recipe.block, first = first_row * weight.columns + column;
    const int64_t size = min(recipe.block, weight.columns - column);
    const Feedback feedback = has_feedback
                                  ? Feedback{row_block.feedback, weight.columns, x, weight.columns}.from(column)
                                  : Feedback{nullptr, 0, x, size};
    const Group block{feedback.x, importance, size};
    const Floats largest = has_feedback ? largest_magnitude(block) : load_columns(weight, first, rows, size, x);
    if (weight.importance != nullptr) {
      for (int64_t i = 0; i < block.size; ++i) importance[i] = splat(weight.importance[column + i]);
    }

    // A lane that does not fit is quantized like the others, safely, since no value steers a branch or an address.
    const Ints fits = quantize(recipe, block, feedback, largest, fields, words) & (largest <= recipe.limit);
    const int64_t at = index * block_bytes, available = pitch - at;
    store_rows(words, min(block_bytes, available), available, rows, pitch, row_block.codes + first_row * pitch + at);
    if (row_block.scales != nullptr) {
      for (int row = 0; row < rows; ++row) row_block.scales[(first_row + row) * blocks + index] = fields.scale[row];
    }
    if (reduce_max(fits) == 0) [[unlikely]] {  // A lane that does not fit holds 0, and the others hold -1.
      int row = 0;
      while (fits[row] != 0) ++row;
      first_bad = min(first_bad, first + row * weight.columns);
    }
  }
  return first_bad;
}

template <BlockQuantizer Quantize>
int64_t quantize_row_block(const Recipe& recipe, const RowBlock& row_block) {
  const int64_t end = min(row_block.first_row + kMaxLanes, row_block.weight.rows);
  for (int64_t row = row_block.first_row; row < end; row += kLanes) {
    const int64_t bad =
        quantize_rows(Quantize, recipe, row_block, row, static_cast<int>(min<int64_t>(end - row, kLanes)));
    if (bad != kAllFit) return bad;
  }
  return kAllFit;
}

template <FormatId Id>
constexpr Quantizer block_quantizer() {
  if constexpr (is_writable(Id) && kFormats[Id].meaning.code != Code::floating)
    return quantize_row_block<quantize_block<Id>>;
  return nullptr;
}

template <FormatId... Id>
constexpr Quantizers make_quantizers(std::integer_sequence<FormatId, Id...> /*formats*/) noexcept {
  return {quantize_row_block<quantize_group>, {block_quantizer<Id>()...}};
}

}  // namespace
}  // namespace rounding

extern const Quantizers kQuantizers;
constinit const Quantizers kQuantizers =
    rounding::make_quantizers(std::make_integer_sequence<FormatId, kFormatCount>());

}  // namespace gllm::cpu::GLLM_ISA
