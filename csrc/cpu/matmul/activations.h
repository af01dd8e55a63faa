// Packs one token's activations into the k-steps that the microkernels read, and quantizes them if the precision asks
// for it.
#pragma once

#include <utility>

#include "cpu/isa/bytes.h"
#include "cpu/isa/convert.h"
#include "cpu/matmul/integer_form.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kStepVectors = kStep / kLanes;

[[gnu::flatten]] inline void pack_floats(const void* x, DType type, int64_t columns, void* steps, int stride) {
  auto* step = static_cast<FloatStep*>(steps);
  for (int64_t first = 0; first < columns; first += kStep, step += stride) {
    GLLM_UNROLL
    for (int vector = 0; vector < kStepVectors; ++vector) {
      const int64_t at = first + vector * kLanes;
      store(step->values + vector * kLanes, load_floats(x, type, at, columns - at));
    }
  }
}

// Loads a group of activations, of which `count` exist, and returns its int8 scale. That is NaN if any is not finite.
template <int GroupSize>
inline float scale_of_group(const void* x, DType type, int64_t first, int64_t count, Floats* inputs) {
  Ints absmax{};  // Magnitudes compare as integers in the same order as floats, with NaN on top.
  GLLM_UNROLL
  for (int vector = 0; vector < GroupSize / kLanes; ++vector) {
    inputs[vector] = load_floats(x, type, first + vector * kLanes, count - vector * kLanes);
    const Ints magnitude = as<Ints>(inputs[vector]) & 0x7fffffff;
    absmax = magnitude > absmax ? magnitude : absmax;
  }
  const int32_t bits = reduce_max(absmax);
  return bits < 0x7f800000 ? as<float>(bits) / 127 : __builtin_nanf("");
}

inline void quantize_step(const Floats* inputs, float scale, int8_t* values) {
  Ints codes[kStepVectors] = {};
  if (scale > 0) {
    GLLM_UNROLL
    for (int vector = 0; vector < kStepVectors; ++vector) {
      // This divides because a subnormal scale has no reciprocal. Such a scale is also coarse, so codes are clamped.
      const Ints code = round_to_int(inputs[vector] / scale);
      const Ints capped = code > 127 ? Ints{} + 127 : code;
      codes[vector] = capped < -127 ? Ints{} - 127 : capped;
    }
  }
  store_i8(values, codes);
}

// Weights that do not fit int8 get the same quantized activations, dequantized to f32.
[[gnu::flatten]] inline void pack_fake_quantized_floats(const void* x, DType type, int64_t columns, void* steps,
                                                        int stride) {
  auto* step = static_cast<FloatStep*>(steps);
  for (int64_t first = 0; first < columns; first += kStep, step += stride) {
    int8_t values[kStep];
    Floats inputs[kStepVectors];
    const float scale = scale_of_group<kStep>(x, type, first, columns - first, inputs);
    quantize_step(inputs, scale, values);
    for (int i = 0; i < kStep; ++i) step->values[i] = scale * static_cast<float>(values[i]);
  }
}

// `low` sums bytes 0 and 1 of each quad and `high` bytes 2 and 3, since those meet the two 16-bit halves of a lane.
struct HalfSums {
  int low;
  int high;
};

template <int Count>
inline HalfSums sum_halves(const int8_t* values) {
  constexpr uint64_t kEvenBytes = 0x00ff00ff00ff00ff;
  uint64_t pairs = 0;
  GLLM_UNROLL
  for (int index = 0; index < Count / 8; ++index) {
    const uint64_t biased = load<uint64_t>(values + 8 * index) ^ 0x8080808080808080;
    pairs += (biased & kEvenBytes) + (biased >> 8 & kEvenBytes);
  }
  const auto halves = static_cast<int>((pairs + (pairs >> 32)) & 0x7fffffff);
  return {(halves & 0xffff) - 64 * Count, (halves >> 16) - 64 * Count};
}

template <IntegerForm F, int Bias>
inline void sum_groups(Int8Step& step) {
  const HalfSums first = sum_halves<kStep / 2>(step.values), second = sum_halves<kStep / 2>(step.values + kStep / 2);
  const auto sums_of = [&](int group, int groups) {
    return groups == 1 ? HalfSums{first.low + second.low, first.high + second.high} : group == 0 ? first : second;
  };
  GLLM_UNROLL
  for (int group = 0; group < 2; ++group) {
    if (group < F.offsets) {
      const HalfSums sums = sums_of(group, F.offsets);
      step.sums[group] = step.scale * static_cast<float>(sums.low + sums.high);
    }
    if (F.is_biased && group < F.groups) {
      const HalfSums sums = sums_of(group, F.groups);
      step.compensation[group] = Dot<F.dot>::compensation(-Bias * sums.low, -Bias * sums.high);
    }
  }
}

// Puts a k-step's values into the order of a grid's weights.
template <GridOrder Order>
inline void reorder(int8_t* values) {
  using Sixteen [[gnu::vector_size(16)]] = int8_t;
  static constexpr ByteTable kColumns = [] {
    ByteTable columns{};
    for (int8_t column = 0; column < 16; ++column) columns.entries[Order.place_of(column)] = column;
    return columns;
  }();
  [&]<int... Place>(std::integer_sequence<int, Place...>) {
    for (int8_t* half : {values, values + 16}) {
      store(half, __builtin_shufflevector(load<Sixteen>(half), Sixteen{}, kColumns.entries[Place]...));
    }
  }(std::make_integer_sequence<int, 16>());
}

// The k-steps of an activation group share a scale. If they also share the weights' offset, the first holds the sum of
// all. `columns` is a whole number of groups. GridWidth is 0 if the weight has no grid.
template <IntegerForm F, int Bias, int GroupSize, int GridWidth>
[[gnu::flatten]] void pack_int8(const void* x, DType type, int64_t columns, void* steps, int stride) {
  static_assert(!F.shares_offset || F.scale_steps * kStep == GroupSize);
  // Each loop covers the whole chunk, since one k-step alone is a long dependency chain.
  Floats inputs[kChunkSteps * kStepVectors];
  float scales[kChunkSteps * kStep / GroupSize];
  const int64_t count = columns / kStep;
  const auto step = [&](int64_t index) -> Int8Step& { return static_cast<Int8Step*>(steps)[index * stride]; };
  for (int64_t group = 0; group < columns / GroupSize; ++group) {
    scales[group] =
        scale_of_group<GroupSize>(x, type, group * GroupSize, GroupSize, inputs + group * (GroupSize / kLanes));
  }
  for (int64_t index = 0; index < count; ++index) {
    step(index).scale = scales[index / (GroupSize / kStep)];
    quantize_step(inputs + index * kStepVectors, step(index).scale, step(index).values);
    if constexpr (GridWidth > 0) reorder<GridOrder{GridWidth}>(step(index).values);
  }
  for (int64_t index = 0; index < count; ++index) {
    sum_groups<F, Bias>(step(index));
    if (const int64_t place = index % (GroupSize / kStep); F.shares_offset && place > 0) {
      step(index - place).sums[0] += step(index).sums[0];
    }
  }
}

}  // namespace gllm::cpu::GLLM_ISA
