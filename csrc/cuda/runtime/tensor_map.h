#pragma once

#include <cstdint>

namespace gllm::cuda {

// This is the driver's CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// Describes a row-major matrix of bytes to TMA, in swizzled boxes 128 bytes wide. It needs a current context.
TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, uint32_t box_rows);

// Describes [batch][head][token][row_bytes] in the same way. The sizes and the strides, which count bytes, begin with
// the tokens'. A box lies in one head.
TensorMap map_heads(const void* data, int64_t row_bytes, const int64_t (&sizes)[3], const int64_t (&strides)[3],
                    uint32_t box_tokens);

}  // namespace gllm::cuda
