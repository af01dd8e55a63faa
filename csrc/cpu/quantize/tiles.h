// Transposes between rows in memory and vectors that hold one row in each lane.
#pragma once

#include "cpu/isa/transpose.h"
#include "cpu/quantize/lanes.h"
#include "gllm/quantize/levels.h"

namespace gllm::cpu::GLLM_ISA::rounding {

static_assert(kMaxLanes % kLanes == 0);

// Spare lanes repeat the last row. `x` must hold `columns` rounded up to a multiple of kLanes. Returns each lane's
// largest magnitude, or NaN if it has one.
inline Floats load_columns(const FloatMatrix weight, int64_t first, int rows, int64_t columns, Floats* x) {
  Ints largest = {};
  const auto load_squares = [&](DType type, int64_t begin, int64_t end, int64_t width) __attribute__((always_inline)) {
    for (int64_t column = begin; column < end; column += kLanes) {
      Words square[kLanes];
      int64_t at = first + column;
      GLLM_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = as<Words>(load_floats(weight.data, type, at, width));
        if (lane + 1 < rows) at += weight.columns;
      }
      transpose(square);
      GLLM_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        x[column + i] = as<Floats>(square[i]);
        largest = max(largest, as<Ints>(square[i] & 0x7fffffff));
      }
    }
  };
  // Whole squares get a loop for each type, with no branches left in it.
  const int64_t whole = columns / kLanes * kLanes;
  if (weight.type == DType::f32) load_squares(DType::f32, 0, whole, kLanes);
  if (weight.type == DType::f16) load_squares(DType::f16, 0, whole, kLanes);
  if (weight.type == DType::bf16) load_squares(DType::bf16, 0, whole, kLanes);
  load_squares(weight.type, whole, columns, columns - whole);
  return as<Floats>(largest);
}

// Writes `bytes` of each lane to its row. It may write up to `available`, as the next block overwrites the rest.
inline void store_rows(const Words* words, int64_t bytes, int64_t available, int rows, int64_t pitch, uint8_t* out) {
  constexpr int64_t kBytes = sizeof(Words);
  for (int64_t at = 0; at < bytes; at += kBytes, words += kLanes) {
    Words square[kLanes];
    GLLM_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = words[i];
    transpose(square);
    for (int row = 0; row < rows; ++row) {
      if (at + kBytes <= available) {
        store(out + row * pitch + at, square[row]);
      } else {
        __builtin_memcpy(out + row * pitch + at, &square[row], available - at);
      }
    }
  }
}

}  // namespace gllm::cpu::GLLM_ISA::rounding
