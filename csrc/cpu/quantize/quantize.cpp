// Schedules the quantizers on threads, in blocks of rows.
#include "cpu/quantize/quantize.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/quantize/recipes.h"
#include "cpu/runtime/interruption.h"
#include "cpu/runtime/openmp.h"
#include "cpu/runtime/threads.h"
#include "gllm/convert.h"

namespace gllm::cpu {

namespace portable {
extern const Quantizers kQuantizers;
}

namespace {

constexpr int64_t kWeightsPerInterruptCheck = 1 << 21;  // This counts one thread's weights.

const Quantizers& quantizers_of(const Isa* isa) { return isa != nullptr ? *isa->quantizers : portable::kQuantizers; }

int64_t run(Quantizer quantizer, const Recipe& recipe, FloatMatrix weight, const float* feedback, uint8_t* codes,
            float* scales, int threads) {
  struct alignas(kCacheLine) Vector {
    float lanes[kMaxLanes];
  };
  std::vector<float> importance;
  if (is_one_pass(recipe.method)) weight.importance = nullptr;
  if (weight.importance != nullptr) {
    importance = normalized_importance(weight.importance, weight.columns);
    weight.importance = importance.data();
  }
  const int64_t work = weight.rows * weight.columns * (feedback != nullptr || recipe.method == Method::grid ? 16 : 1);
  threads = static_cast<int>(std::min<int64_t>(threads_for(work, threads), ceil_div(weight.rows, kMaxLanes)));
  const int64_t thread_scratch = 5 * scratch_length(recipe);
  std::vector<Vector> scratch(threads * thread_scratch);

  int64_t first_bad = kAllFit;
  const int64_t rows_per_check = threads * round_up(ceil_div(kWeightsPerInterruptCheck, weight.columns), kMaxLanes);
  for (int64_t begin = 0; begin < weight.rows && first_bad == kAllFit; begin += rows_per_check) {
    if (begin > 0) check_interrupt();
    const int64_t end = std::min(begin + rows_per_check, weight.rows);
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(min : first_bad)
    for (int64_t row = begin; row < end; row += kMaxLanes) {
      const RowBlock row_block{weight, feedback, row, codes, scales, &scratch[omp_get_thread_num() * thread_scratch]};
      first_bad = std::min(first_bad, quantizer(recipe, row_block));
    }
  }
  return first_bad == kAllFit ? -1 : first_bad;
}

template <DType Type>
int64_t convert(const FloatMatrix& weight, uint8_t* elements, int threads) {
  const int64_t count = weight.rows * weight.columns;
  int64_t first_bad = kAllFit;
#pragma omp parallel for num_threads(threads_for(count, threads)) schedule(static) reduction(min : first_bad)
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = float_to_bits(Type, load_float(weight.data, weight.type, i));
    std::memcpy(elements + i * size_of(Type), &bits, size_of(Type));
    if (!std::isfinite(bits_to_float(Type, bits))) first_bad = std::min(first_bad, i);
  }
  return first_bad == kAllFit ? -1 : first_bad;
}

}  // namespace

std::vector<float> normalized_importance(const float* importance, int64_t columns) {
  constexpr float kFloor = 0x1p-40f;
  const float largest = *std::max_element(importance, importance + columns);
  std::vector<float> result(columns, 1);
  if (largest == 0) return result;
  for (int64_t column = 0; column < columns; ++column) result[column] = std::max(importance[column] / largest, kFloor);
  return result;
}

bool can_quantize(FormatId format) { return is_writable(format); }

int64_t quantize(const Isa* isa, const FloatMatrix& weight, const float* feedback, FormatId format, uint8_t* blocks,
                 int threads) {
  if (weight.rows == 0 || weight.columns == 0) return -1;
  if (const Meaning& meaning = kFormats[format].meaning; meaning.code == Code::floating) {
    if (meaning.dtype == DType::f32) return convert<DType::f32>(weight, blocks, threads);
    return (meaning.dtype == DType::f16 ? convert<DType::f16> : convert<DType::bf16>)(weight, blocks, threads);
  }
  return run(quantizers_of(isa).blocks[format], block_recipe(format, weight.importance != nullptr), weight, feedback,
             blocks, nullptr, threads);
}

int64_t quantize_groups(const Isa* isa, const FloatMatrix& weight, Element element, int64_t group, uint8_t* codes,
                        float* scales, int threads) {
  if (weight.rows == 0 || weight.columns == 0) return -1;
  return run(quantizers_of(isa).groups, group_recipe(element, std::min(group, weight.columns)), weight, nullptr, codes,
             scales, threads);
}

}  // namespace gllm::cpu
