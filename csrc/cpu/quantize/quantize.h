// Quantizes float matrices into block formats, or into codes with a scale for each group.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/isa/isa.h"
#include "gllm/quantize/task.h"

namespace gllm::cpu {

bool can_quantize(FormatId format);

// Only ratios of importance matter. A floor makes a group whose columns all have no importance quantize as if they had
// the same.
std::vector<float> normalized_importance(const float* importance, int64_t columns);

// Both functions below return -1, or the index of the first weight of the first block or group that cannot be
// represented, because a weight is not finite or is too large. A null `isa` stands for portable code, which writes the
// same bytes.

// Writes the format's own bytes. A row is a whole number of blocks. `feedback` may be null; feedback.h describes it.
int64_t quantize(const Isa* isa, const FloatMatrix& weight, const float* feedback, FormatId format, uint8_t* blocks,
                 int threads);

// Writes a byte for each weight, and a scale for each `group` weights of a row or what is left of it.
int64_t quantize_groups(const Isa* isa, const FloatMatrix& weight, Element element, int64_t group, uint8_t* codes,
                        float* scales, int threads);

}  // namespace gllm::cpu
