// Walks a band of rows block by block, with a row in each lane. The build compiles this file once for each ISA header.
#include "cpu/quantize/packing.h"
#include "cpu/quantize/recipes.h"
#include "cpu/quantize/tiles.h"

namespace gllm::cpu::GLLM_ISA {
namespace rounding {
namespace {

template <Method M>
[[gnu::flatten]] inline void round_once(const Recipe& recipe, Group block, Floats largest, Fields& out) {
  if constexpr (M == Method::extreme) round_to_extreme(block, recipe.values, out);
  if constexpr (M == Method::span) round_to_span(block, recipe.values.high, out);
  if constexpr (M == Method::bytes) round_to_bytes(block, largest, out);
  if constexpr (M == Method::summed_bytes) round_to_summed_bytes(block, out);
}

[[gnu::noinline]] void search(const Recipe& recipe, Group block, Fields& out) {
  const Meaning& meaning = recipe.format->meaning;
  const bool is_iq4 = meaning.codebook == Codebook::iq4;
  const Uniform uniform(recipe.values, meaning.zero);
  switch (recipe.method) {
    case Method::signs:
      return keep_signs(block, 0, out);
    case Method::scale:
      return is_iq4 ? search_scale(block, Iq4{}, recipe, out) : search_scale(block, uniform, recipe, out);
    case Method::scale_and_min:
      return search_scale_and_min(block, recipe.values.high, out);
    case Method::sub_scales:
      return is_iq4 ? search_sub_scales(block, Iq4{}, recipe, out) : search_sub_scales(block, uniform, recipe, out);
    case Method::sub_scales_and_mins:
      return search_sub_scales_and_mins(block, recipe, out);
    case Method::minifloat_scales:
      return search_minifloat_scales(block, recipe, out);
    default:
      return;
  }
}

void round_group(const Recipe& recipe, Group group, Floats largest, Fields& out) {
  switch (recipe.element) {
    case Element::int8:
      return divide_by_largest(group, Uniform({-127, 127}), largest / 127, out);
    case Element::int4:
    case Element::int2:
      return search_scale(group, Uniform(recipe.values), recipe, out);
    case Element::int1:
      return keep_signs(group, -1, out);
    case Element::e4m3:
      return divide_by_largest(group, kE4m3, largest / kE4m3.largest, out);
    case Element::e5m2:
      return divide_by_largest(group, kE5m2, largest / kE5m2.largest, out);
  }
}

// Rounds one block in each lane, and leaves its bytes in `words`. Returns the lanes whose scales fit.
using Encoder = Ints (*)(const Recipe&, Group, Floats largest, Fields&, Words* words);

template <FormatId Id>
Ints encode_block(const Recipe& recipe, Group block, Floats largest, Fields& fields, Words* words) {
  static constexpr Recipe kUnweighted = block_recipe(Id, false);
  block.size = kUnweighted.block;
  // A single pass is short enough to gain from knowing its format.
  if (constexpr bool has_one_pass = is_one_pass(kUnweighted.method);
      has_one_pass && recipe.method == kUnweighted.method) {
    round_once<kUnweighted.method>(kUnweighted, block, largest, fields);
  } else {
    search(recipe, block, fields);
  }
  return pack<Id>(fields, words);
}

Ints encode_group(const Recipe& recipe, Group group, Floats largest, Fields& fields, Words* words) {
  round_group(recipe, group, largest, fields);
  pack_bytes(fields.codes, group.size, words);
  return ~Ints{};
}

[[gnu::noinline]] int64_t quantize_rows(Encoder encode, const Recipe& recipe, const Band& band, int64_t first_row,
                                        int rows) {
  const FloatMatrix& weight = band.weight;
  const int64_t blocks = (weight.columns + recipe.block - 1) / recipe.block;
  const int64_t block_bytes = recipe.format != nullptr ? recipe.format->block_bytes : recipe.block;
  const int64_t pitch = recipe.format != nullptr ? blocks * block_bytes : weight.columns;

  const int64_t length = recipe.block + kMaxLanes;
  auto *x = static_cast<Floats*>(band.scratch), *importance = x + length;
  auto* words = static_cast<Words*>(band.scratch) + 2 * length;
  Fields fields{};
  fields.codes = words + length;
  for (int64_t i = 0; i < recipe.block; ++i) importance[i] = splat(1.0f);

  int64_t first_bad = kAllFit;
  for (int64_t index = 0; index < blocks; ++index) {
    const int64_t column = index * recipe.block, first = first_row * weight.columns + column;
    const Group block{x, importance, min(recipe.block, weight.columns - column)};
    const Floats largest = load_columns(weight, first, rows, block.size, x);
    if (weight.importance != nullptr) {
      for (int64_t i = 0; i < block.size; ++i) importance[i] = splat(weight.importance[column + i]);
    }

    // A lane that does not fit is rounded like the others: no value steers a branch or an address.
    const Ints fits = encode(recipe, block, largest, fields, words) & (largest <= recipe.limit);
    const int64_t at = index * block_bytes, room = pitch - at;
    store_rows(words, min(block_bytes, room), room, rows, pitch, band.codes + first_row * pitch + at);
    if (band.scales != nullptr) {
      for (int row = 0; row < rows; ++row) band.scales[(first_row + row) * blocks + index] = fields.scale[row];
    }
    if (reduce_max(fits) == 0) [[unlikely]] {  // true is -1
      int row = 0;
      while (fits[row] != 0) ++row;
      first_bad = min(first_bad, first + row * weight.columns);
    }
  }
  return first_bad;
}

template <Encoder Encode>
int64_t quantize_band(const Recipe& recipe, const Band& band) {
  const int64_t end = min(band.first_row + kMaxLanes, band.weight.rows);
  for (int64_t row = band.first_row; row < end; row += kLanes) {
    const int64_t bad = quantize_rows(Encode, recipe, band, row, static_cast<int>(min<int64_t>(end - row, kLanes)));
    if (bad != kAllFit) return bad;
  }
  return kAllFit;
}

template <FormatId Id>
constexpr Quantizer block_quantizer() {
  if constexpr (is_writable(Id) && kFormats[Id].meaning.code != Code::real) return quantize_band<encode_block<Id>>;
  return nullptr;
}

template <FormatId... Id>
constexpr Quantizers make_quantizers(std::integer_sequence<FormatId, Id...> /*formats*/) noexcept {
  return {quantize_band<encode_group>, {block_quantizer<Id>()...}};
}

}  // namespace
}  // namespace rounding

extern const Quantizers kQuantizers;
constinit const Quantizers kQuantizers =
    rounding::make_quantizers(std::make_integer_sequence<FormatId, kFormatCount>());

}  // namespace gllm::cpu::GLLM_ISA
