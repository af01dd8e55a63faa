#pragma once

#include <cstdint>

#include "cuda/kernels.h"

namespace gllm::cuda {

// `kept` is what decode_rows gave for the call, whose matrix is half of a 2:4 weight. Rows of `out` are twice as long.
void spread_rows(const DecodeRows& call, const void* kept, const uint8_t* positions, const Queue& queue);

}  // namespace gllm::cuda
