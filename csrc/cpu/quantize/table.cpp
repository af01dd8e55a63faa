// Walks a band of rows block by block, with a row in each lane. The build compiles this file once for each ISA header.
#include "cpu/quantize/packing.h"
#include "cpu/quantize/tiles.h"

namespace gllm::cpu::GLLM_ISA {
namespace rounding {
namespace {

void round_block(const Recipe& recipe, Group block, Floats largest, Fields& out) {
  const Meaning& meaning = recipe.format->meaning;
  const bool is_iq4 = meaning.codebook == Codebook::iq4;
  const Uniform uniform(recipe.values, meaning.zero);
  switch (recipe.method) {
    case Method::extreme:
      return round_to_extreme(block, recipe.values, out);
    case Method::span:
      return round_to_span(block, recipe.values.high, out);
    case Method::bytes:
      return round_to_bytes(block, largest, recipe.format->pieces[1].field == Field::spare, out);
    case Method::summed_bytes:
      return round_to_summed_bytes(block, out);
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

int64_t quantize_rows(const Recipe& recipe, const Band& band, int64_t first_row, int rows) {
  const FloatMatrix& weight = band.weight;
  const int64_t blocks = (weight.columns + recipe.block - 1) / recipe.block;
  const int64_t block_bytes = recipe.format != nullptr ? recipe.format->block_bytes : recipe.block;
  const int64_t pitch = recipe.format != nullptr ? blocks * block_bytes : weight.columns;

  auto* x = static_cast<Floats*>(band.scratch);
  Floats* importance = x + recipe.block + kMaxLanes;
  for (int64_t i = 0; i < recipe.block; ++i) importance[i] = splat(1.0f);
  Fields fields{};
  fields.codes = reinterpret_cast<Words*>(importance + recipe.block + kMaxLanes);
  Words words[kMaxBlockWords] = {};

  int64_t first_bad = kAllFit;
  for (int64_t index = 0; index < blocks; ++index) {
    const int64_t column = index * recipe.block, first = first_row * weight.columns + column;
    const Group block{x, importance, index + 1 < blocks ? recipe.block : weight.columns - column};
    load_columns(weight, first, rows, block.size, x);
    if (weight.importance != nullptr) {
      for (int64_t i = 0; i < block.size; ++i) importance[i] = splat(weight.importance[column + i]);
    }

    // A lane that does not fit is rounded like the others: no value steers a branch or an address.
    const Floats largest = largest_magnitude(block);
    Ints fits = largest <= recipe.limit;
    uint8_t* out = band.codes + first_row * pitch + index * block_bytes;
    const int64_t room = pitch - index * block_bytes;
    if (recipe.format != nullptr) {
      round_block(recipe, block, largest, fields);
      fits &= pack(*recipe.format, fields, words);
      store_rows(words, block_bytes, room, rows, pitch, out);
    } else {
      round_group(recipe, block, largest, fields);
      pack_bytes(fields.codes, block.size);
      store_rows(fields.codes, block.size, room, rows, pitch, out);
      for (int row = 0; row < rows; ++row) band.scales[(first_row + row) * blocks + index] = fields.scale[row];
    }
    for (int row = 0; row < rows; ++row) {
      if (fits[row] == 0) first_bad = min(first_bad, first + row * weight.columns);
    }
  }
  return first_bad;
}

int64_t quantize_band(const Recipe& recipe, const Band& band) {
  const int64_t end = min(band.first_row + kMaxLanes, band.weight.rows);
  for (int64_t row = band.first_row; row < end; row += kLanes) {
    const int64_t bad = quantize_rows(recipe, band, row, static_cast<int>(min<int64_t>(end - row, kLanes)));
    if (bad != kAllFit) return bad;
  }
  return kAllFit;
}

}  // namespace
}  // namespace rounding

extern const Quantizers kQuantizers;
constinit const Quantizers kQuantizers = {rounding::quantize_band};

}  // namespace gllm::cpu::GLLM_ISA
