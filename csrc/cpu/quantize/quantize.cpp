// Chooses a recipe for each format, and shares the rows among threads.
#include "cpu/quantize/quantize.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <vector>

#include "cpu/threads.h"
#include "gllm/real.h"

namespace gllm::cpu {

namespace portable {
extern const Quantizers kQuantizers;
}

namespace {

// No f16 scale reaches the first. The second leaves room for a level to lie beyond the weight that it stands for.
constexpr float kF16ScaleLimit = 0x1p40f;
constexpr float kF32ScaleLimit = 0x1p126f;
constexpr float kNvfp4Limit = 448 * 6;

// Tuned on SmolLM2-1.7B's matrices: longer ladders gain a fraction of a percent.
constexpr Search search_for(Range values) {
  switch (values.high - values.low + 1) {
    case 3:
      return {{{}, {2, 4.5f, 3}}, 2};
    case 4:
      return {{{-1.8f, -3.4f, 3}, {2.6f, 3.4f, 2}}, 1};
    case 8:
      return {{{-3.3f, -4.9f, 9}, {2.9f, 3.7f, 3}}, 1};
    case 16:
      return {{{-6.8f, -9.0f, 12}, {6.6f, 7.6f, 4}}, 1};
    case 32:
      return {{{-13.6f, -16.8f, 15}, {14.2f, 15.4f, 4}}, 1};
    case 64:
      return {{{-27.2f, -32.6f, 19}}, 1};
    default:  // iq4's table
      return {{{-106, -142, 7}, {98, 128, 6}}, 1};
  }
}

constexpr Method method_for(const Encoding& encoding, bool is_weighted) {
  if (encoding.code == Code::twos_complement) return encoding.real == Real::f32 ? Method::summed_bytes : Method::bytes;
  if (encoding.codebook == Codebook::plus_minus) return Method::signs;
  if (encoding.codebook == Codebook::fp4) return Method::minifloat_scales;
  if (encoding.has(Field::sub_min)) return Method::sub_scales_and_mins;
  if (encoding.has(Field::sub_scale)) return Method::sub_scales;
  if (encoding.has(Field::min)) return is_weighted ? Method::scale_and_min : Method::span;
  const bool is_classic = encoding.code == Code::biased && encoding.block == 32;
  return is_classic && !is_weighted ? Method::extreme : Method::scale;
}

Recipe block_recipe(const Format& format, bool is_weighted) {
  const Encoding encoding = format.encoding();
  // tq2_0's fourth code decodes to 2, but a reader may rely on the format being ternary.
  const Range values = std::string_view(format.name) == "tq2_0" ? Range{-1, 1} : value_range(encoding);
  const int lowest_sub = encoding.sub_scale == SubScale::twos_complement ? -128 : -encoding.sub_zero;
  return {.method = method_for(encoding, is_weighted),
          .format = &format,
          .block = encoding.block,
          .group = encoding.group(),
          .values = values,
          .sub_scales = {lowest_sub, lowest_sub + (1 << encoding[Field::sub_scale].bits) - 1},
          .search = search_for(values),
          .limit = encoding.real == Real::none  ? kNvfp4Limit
                   : encoding.real == Real::f16 ? kF16ScaleLimit
                                                : kF32ScaleLimit};
}

Recipe group_recipe(Element element, int64_t group) {
  Recipe recipe{.method = element == Element::int1 ? Method::signs : Method::bytes,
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

// Only ratios matter. The floor lets a group whose columns all have no importance be rounded as if they had the same.
std::vector<float> normalized(const float* importance, int64_t columns) {
  constexpr float kFloor = 0x1p-40f;
  const float largest = *std::max_element(importance, importance + columns);
  std::vector<float> result(columns, 1);
  if (largest == 0) return result;
  for (int64_t column = 0; column < columns; ++column) result[column] = std::max(importance[column] / largest, kFloor);
  return result;
}

int64_t run(const Isa* isa, const Recipe& recipe, FloatMatrix weight, uint8_t* codes, float* scales, int threads) {
  struct alignas(kCacheLine) Vector {
    float lanes[kMaxLanes];
  };
  const Quantizers& quantizers = isa != nullptr ? *isa->quantizers : portable::kQuantizers;
  std::vector<float> importance;
  if (weight.importance != nullptr) {
    importance = normalized(weight.importance, weight.columns);
    weight.importance = importance.data();
  }
  threads = static_cast<int>(
      std::min<int64_t>(threads_for(weight.rows * weight.columns, threads), ceil_div(weight.rows, kMaxLanes)));
  const int64_t share = 3 * (recipe.block + kMaxLanes);
  std::vector<Vector> scratch(threads * share);

  int64_t first_bad = kAllFit;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(min : first_bad)
  for (int64_t row = 0; row < weight.rows; row += kMaxLanes) {
    const Band band{weight, row, codes, scales, &scratch[omp_get_thread_num() * share]};
    first_bad = std::min(first_bad, quantizers.quantize(recipe, band));
  }
  return first_bad == kAllFit ? -1 : first_bad;
}

template <Real Type>
int64_t convert(const FloatMatrix& weight, uint8_t* elements, int threads) {
  const int64_t count = weight.rows * weight.columns;
  int64_t first_bad = kAllFit;
#pragma omp parallel for num_threads(threads_for(count, threads)) schedule(static) reduction(min : first_bad)
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = to_real(Type, load_real(weight.data, weight.type, i));
    std::memcpy(elements + i * size_of(Type), &bits, size_of(Type));
    if (!std::isfinite(from_real(Type, bits))) first_bad = std::min(first_bad, i);
  }
  return first_bad == kAllFit ? -1 : first_bad;
}

}  // namespace

bool can_quantize(FormatId format) {
  const Encoding encoding = kFormats[format].encoding();
  return kFormats[format].ggml_type >= 0 && !encoding.is_grid() && encoding.real != Real::e4m3;
}

int64_t quantize(const Isa* isa, const FloatMatrix& weight, FormatId format, uint8_t* blocks, int threads) {
  if (weight.rows == 0 || weight.columns == 0) return -1;
  if (const Meaning& meaning = kFormats[format].meaning; meaning.code == Code::real) {
    if (meaning.real == Real::f32) return convert<Real::f32>(weight, blocks, threads);
    return (meaning.real == Real::f16 ? convert<Real::f16> : convert<Real::bf16>)(weight, blocks, threads);
  }
  return run(isa, block_recipe(kFormats[format], weight.importance != nullptr), weight, blocks, nullptr, threads);
}

int64_t quantize_groups(const Isa* isa, const FloatMatrix& weight, Element element, int64_t group, uint8_t* codes,
                        float* scales, int threads) {
  if (weight.rows == 0 || weight.columns == 0) return -1;
  return run(isa, group_recipe(element, std::min(group, weight.columns)), weight, codes, scales, threads);
}

}  // namespace gllm::cpu
