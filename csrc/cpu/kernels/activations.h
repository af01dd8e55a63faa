// Turns one token's activations into the steps that the main loops read.
#pragma once

#include "cpu/kernels/form.h"
#include "cpu/kernels/reals.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kStepVectors = kStep / kLanes;

[[gnu::flatten]] inline void prepare_floats(const void* x, Real type, int64_t columns, void* steps, int stride) {
  auto* step = static_cast<FloatStep*>(steps);
  for (int64_t first = 0; first < columns; first += kStep, step += stride) {
    GLLM_UNROLL
    for (int vector = 0; vector < kStepVectors; ++vector) {
      const int64_t at = first + vector * kLanes;
      store(step->values + vector * kLanes, load_reals(x, type, at, columns - at));
    }
  }
}

// The int8 scale of a run of activations, of which `count` exist. It is NaN if any of them is not finite.
template <int Run>
inline float scale_of_run(const void* x, Real type, int64_t first, int64_t count, Floats* inputs) {
  Ints largest{};  // as integers, magnitudes order as floats do, with NaN on top
  GLLM_UNROLL
  for (int vector = 0; vector < Run / kLanes; ++vector) {
    inputs[vector] = load_reals(x, type, first + vector * kLanes, count - vector * kLanes);
    const Ints magnitude = as<Ints>(inputs[vector]) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  const int32_t bits = reduce_max(largest);
  return bits < 0x7f800000 ? as<float>(bits) / 127 : __builtin_nanf("");
}

inline void round_step(const Floats* inputs, float scale, int8_t* values) {
  Ints codes[kStepVectors] = {};
  if (scale > 0) {
    GLLM_UNROLL
    for (int vector = 0; vector < kStepVectors; ++vector) {
      // A division, since a subnormal scale has no reciprocal. Such a scale is also coarse, hence the clamp.
      const Ints code = round_to_int(inputs[vector] / scale);
      const Ints capped = code > 127 ? Ints{} + 127 : code;
      codes[vector] = capped < -127 ? Ints{} - 127 : capped;
    }
  }
  store_i8(values, codes);
}

// For weights that do not fit int8: the same rounded activations, as floats.
[[gnu::flatten]] inline void prepare_rounded_floats(const void* x, Real type, int64_t columns, void* steps,
                                                    int stride) {
  auto* step = static_cast<FloatStep*>(steps);
  for (int64_t first = 0; first < columns; first += kStep, step += stride) {
    int8_t values[kStep];
    Floats inputs[kStepVectors];
    const float scale = scale_of_run<kStep>(x, type, first, columns - first, inputs);
    round_step(inputs, scale, values);
    for (int i = 0; i < kStep; ++i) step->values[i] = scale * static_cast<float>(values[i]);
  }
}

// The sums of the bytes that meet the low and the high half of a lane: places 0 and 1, and 2 and 3, of each quad.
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

template <Form F, int Bias>
inline void sum_groups(Int8Step& step) {
  GLLM_UNROLL
  for (int group = 0; group < F.groups; ++group) {
    constexpr int size = kStep / F.groups;
    const HalfSums sums = sum_halves<size>(step.values + group * size);
    if constexpr (F.has_offset) step.sums[group] = step.scale * static_cast<float>(sums.low + sums.high);
    if constexpr (F.is_biased) step.seeds[group] = Dot<F.is_narrow>::seed(-Bias * sums.low, -Bias * sums.high);
  }
}

// The steps of a run share a scale. `columns` is a whole number of runs.
template <Form F, int Bias, int Run>
[[gnu::flatten]] void prepare_int8(const void* x, Real type, int64_t columns, void* steps, int stride) {
  auto* step = static_cast<Int8Step*>(steps);
  for (int64_t first = 0; first < columns; first += Run) {
    Floats inputs[Run / kLanes];
    const float scale = scale_of_run<Run>(x, type, first, Run, inputs);
    for (int index = 0; index < Run / kStep; ++index, step += stride) {
      step->scale = scale;
      round_step(inputs + index * kStepVectors, scale, step->values);
      sum_groups<F, Bias>(*step);
    }
  }
}

}  // namespace gllm::cpu::GLLM_ISA
