#pragma once

#include <cuda.h>

#include <cstdint>

namespace gllm::cuda {

// Describes a row-major matrix of bytes to TMA, in swizzled boxes 128 bytes wide.
CUtensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, uint32_t box_rows);

}  // namespace gllm::cuda
