// The int8 microkernel sees every weight as scale * value + offset, where the value is a byte and the scale and offset
// are constant over some columns. This file works out that form for each format, at compile time.
#pragma once

#include GLLM_ISA_HEADER
#include "cpu/isa/isa.h"
#include "gllm/codebooks.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kTileVectors = kTileRows / kLanes;
inline constexpr int kStepQuads = kStep / 4;

// An IntegerForm is all that the int8 microkernel knows of a format. Several formats share each form.
struct IntegerForm {
  int groups;           // A k-step has this many groups, each with its own dot product.
  int scale_steps;      // This many k-steps share a float scale. If it is 1, each group has its own.
  bool has_sub_scales;  // Each group has an integer scale under the shared one.
  int offsets;          // A k-step has this many offsets.
  bool shares_offset;   // All the k-steps that share a scale also share an offset.
  DotKind dot;          // This selects the Dot that takes the bytes.
  bool is_biased;       // The bytes are the values plus a constant, which the activations' compensation cancels.
};

constexpr bool has_integer_sub_scales(const Encoding& encoding) {
  return encoding.has(Field::sub_scale) && encoding.sub_scale != SubScale::unsigned_e4m3;
}

// A WeightOperand says how a format's values become the bytes that Dot takes: byte = value - center + bias.
struct WeightOperand {
  IntegerForm form;
  bool folds_sub_scales;  // The sub-scales are multiplied into the values, since the products fit a byte.
  int center;             // This much is moved from the values into the offset.
  int bias;
};

// Returns the range of a code's value times its group's sub-scale.
consteval Range folded_range(const Encoding& encoding) {
  const Range values = value_range(encoding);
  Range range{0, 0};
  for (const int field : {0, (1 << encoding[Field::sub_scale].bits) - 1}) {
    for (const int value : {values.low, values.high}) {
      const int product = value * (field - encoding.sub_zero);
      range = {product < range.low ? product : range.low, product > range.high ? product : range.high};
    }
  }
  return range;
}

consteval DotKind dot_for(Range range, int group) {
  const int span = range.high - range.low;
  if (-range.low <= narrow_limit(group) && range.high <= narrow_limit(group) && span < 256) return DotKind::narrow;
  return span <= kWideLimit ? DotKind::wide : DotKind::with_signs;
}

consteval WeightOperand operand_of(const Encoding& encoding) {
  const bool folds = encoding.code == Code::biased && has_integer_sub_scales(encoding) &&
                     encoding.sub_scale == SubScale::biased &&
                     dot_for(folded_range(encoding), kStep) == DotKind::narrow;
  const int group = folds || encoding.group() > kStep ? kStep : encoding.group();
  const Range range = folds ? folded_range(encoding) : value_range(encoding);
  const bool has_offset = encoding.has(Field::min) || encoding.has(Field::zero);
  const int center = has_offset && range.high > narrow_limit(group) ? (range.high + 1) / 2 : 0;
  const DotKind dot = dot_for({range.low - center, range.high - center}, group);
  const int bias = dot == DotKind::with_signs ? 0 : center - range.low;
  const bool has_sub_scales =
      !folds && has_integer_sub_scales(encoding) && dot == DotKind::narrow && Dot<DotKind::narrow>::kHasFreeMultiply;
  const bool shares_scale = folds || has_sub_scales || !encoding.has(Field::sub_scale);
  const IntegerForm form{.groups = kStep / group,
                         .scale_steps = shares_scale ? encoding.block / kStep : 1,
                         .has_sub_scales = has_sub_scales,
                         .offsets = has_offset ? static_cast<int>(ceil_div(kStep, encoding.group())) : 0,
                         .shares_offset = has_offset && encoding.group() > kStep,
                         .dot = dot,
                         .is_biased = bias != 0};
  return {form, folds, center, bias};
}

}  // namespace gllm::cpu::GLLM_ISA
