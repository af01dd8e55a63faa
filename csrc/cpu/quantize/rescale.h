// Multiplies quantized weights by a number, without touching their codes.
#pragma once

#include <cstdint>

#include "gllm/formats.h"

namespace gllm::cpu {

// The format's scale must be an f16. A block whose scale or minimum would overflow stays as it is.
void rescale_blocks(uint8_t* blocks, FormatId format, int64_t count, float factor);

}  // namespace gllm::cpu
