// Chooses the method and the search that quantize each format.
#pragma once

#include <algorithm>
#include <cmath>
#include <string_view>

#include "gllm/quantize/task.h"

namespace gllm::cpu {

constexpr bool is_writable(FormatId id) {
  return kFormats[id].ggml_type >= 0 && kFormats[id].meaning.dtype != DType::e4m3;
}

// Every ISA's code calls this, so the linker must get no copy of it to choose from.
[[gnu::always_inline]] constexpr int64_t scratch_length(const Recipe& recipe) {
  return (recipe.block > kMaxFeedback ? recipe.block : kMaxFeedback) + kMaxLanes;
}

// No f16 scale can represent a weight at the first limit. The second leaves room for a level to lie beyond the weight
// that it stands for.
inline constexpr float kF16ScaleLimit = 0x1p40f;
inline constexpr float kF32ScaleLimit = 0x1p126f;
inline constexpr float kNvfp4Limit = 448 * 6;

// Each candidate costs a pass over the weights. These are enough to beat ggml's error at twice its speed or more.
constexpr Search search_for(Range values) {
  switch (values.high - values.low + 1) {
    case 3:
      return {{{}, {2.3f, 3.4f, 2}}, 2};
    case 4:
      return {{{-2.0f, -2.9f, 2}, {2.6f, 3.4f, 2}}, 1};
    case 8:
      return {{{-3.3f, -4.9f, 9}, {2.9f, 3.7f, 3}}, 1};
    case 16:
      return {{{-6.8f, -9.0f, 12}, {6.6f, 7.6f, 4}}, 1};
    case 32:
      return {{{-13.6f, -16.8f, 15}, {14.2f, 15.4f, 4}}, 1};
    case 64:
      return {{{-27.2f, -32.6f, 19}}, 1};
    default:  // This case is IQ4's LUT.
      return {{{-106, -142, 7}, {98, 128, 6}}, 1};
  }
}

constexpr Method method_for(const Encoding& encoding, bool is_weighted) {
  if (encoding.is_grid()) return Method::grid;
  if (encoding.code == Code::twos_complement)
    return encoding.dtype == DType::f32 ? Method::int8_with_sums : Method::int8;
  if (encoding.codebook == Codebook::plus_minus) return Method::signs;
  if (encoding.codebook == Codebook::fp4) return Method::minifloat_scales;
  if (encoding.has(Field::sub_min)) return Method::sub_scales_and_mins;
  if (encoding.has(Field::sub_scale)) return Method::sub_scales;
  if (encoding.has(Field::min)) return is_weighted ? Method::scale_and_min : Method::min_max;
  const bool is_classic = encoding.code == Code::biased && encoding.block == 32;
  return is_classic && !is_weighted ? Method::extreme : Method::scale;
}

constexpr Recipe block_recipe(FormatId id, bool is_weighted) {
  const Format& format = kFormats[id];
  const Encoding encoding = format.encoding();
  // tq2_0's fourth code dequantizes to 2, but a reader may rely on the format being ternary.
  const Range values = std::string_view(format.name) == "tq2_0" ? Range{-1, 1} : value_range(encoding);
  const int lowest_sub = encoding.sub_scale == SubScale::twos_complement ? -128 : -encoding.sub_zero;
  return {.method = method_for(encoding, is_weighted),
          .format = &format,
          .meaning = format.meaning,
          .block = encoding.block,
          .group = encoding.group(),
          .values = values,
          .sub_scales = {lowest_sub, lowest_sub + (1 << encoding[Field::sub_scale].bits) - 1},
          .search = search_for(values),
          .limit = encoding.dtype == DType::none  ? kNvfp4Limit
                   : encoding.dtype == DType::f16 ? kF16ScaleLimit
                                                  : kF32ScaleLimit};
}

inline Recipe group_recipe(Element element, int64_t group) {
  Recipe recipe{.method = element == Element::int1 ? Method::signs : Method::int8,
                .element = element,
                .block = group,
                .group = group,
                .limit = kF32ScaleLimit};
  if (element == Element::int4 || element == Element::int2) {
    const int half = element == Element::int4 ? 8 : 2;
    // The longer the group, the further out its extreme lies, and the less clipping it costs.
    const float doublings = std::max(0.0f, std::log2(static_cast<float>(group) / 16));
    const float reach = static_cast<float>(half), last = reach + 2 + (reach + 3) * doublings * doublings / 20;
    recipe.method = Method::scale;
    recipe.values = {-half, half - 1};
    recipe.search = {{{0.5f - 0.85f * reach, -last, 20}, {0.85f * reach - 1, last - 1, 16}}, 3};
  }
  return recipe;
}

}  // namespace gllm::cpu
