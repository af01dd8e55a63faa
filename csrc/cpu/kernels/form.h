// The integer form of a weight: scale * value + offset, with an int8 value, and scale and offset fixed over a group.
#pragma once

#include GLLM_ISA_HEADER
#include "cpu/isa.h"
#include "gllm/codebooks.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kTileVectors = kTileRows / kLanes;
inline constexpr int kStepQuads = kStep / 4;

// All that the int8 main loop knows of a format. Several formats share each form.
struct Form {
  int groups;      // in a step
  bool is_narrow;  // see Dot
  bool is_biased;  // the bytes are the values plus a constant, which the activations' seeds cancel
  bool has_offset;
  bool splits_scale;  // into an integer for each group and a float for each chunk
};

constexpr bool has_integer_sub_scales(const Encoding& encoding) {
  return encoding.has(Field::sub_scale) && encoding.sub_scale != SubScale::unsigned_e4m3;
}

// How a format's values become the bytes that Dot takes: byte = value - center + bias.
struct Operand {
  Form form;
  int center;  // moved from the values into the offset
  int bias;
};

consteval Operand operand_of(const Encoding& encoding) {
  const int group = encoding.group() < kStep ? encoding.group() : kStep;
  const Range range = value_range(encoding);
  // Each 16-bit half of a lane sums half of a group's products with activations of up to 127.
  const int limit = 32767 / (group / 2 * 127);
  const bool has_offset = encoding.has(Field::min) || encoding.has(Field::zero);
  const int center = has_offset && range.high > limit ? (range.high + 1) / 2 : 0;
  const bool is_narrow = center - range.low <= limit && range.high - center <= limit;
  const int bias = is_narrow ? center - range.low : Dot<false>::kBias;
  const bool splits_scale = is_narrow && has_integer_sub_scales(encoding) && encoding.block == kChunkSteps * kStep &&
                            Dot<true>::kHasFreeMultiply;
  return {{kStep / group, is_narrow, bias != 0, has_offset, splits_scale}, center, bias};
}

}  // namespace gllm::cpu::GLLM_ISA
