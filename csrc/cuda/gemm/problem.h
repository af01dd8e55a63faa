// What a GEMM kernel is given, and how the launcher finds it.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/gemm/tiling.h"
#include "cuda/routing.h"
#include "gllm/operands.h"

namespace gllm::cuda {

struct Problem {
  // With K in several parts, y is their sums in f32, [part][token][row], and there is no bias or activation.
  Linear call;
  Routing routing;  // A run is a tile of tokens.
  uint32_t pitch;   // elements in a row of x, and in one of a dense weight
  uint32_t tiles;   // of 16 rows
  uint32_t panels;
  uint32_t part_panels;
  uint32_t tile_tokens;
  uint32_t stages;
  uint32_t weight_stages;
  uint32_t cluster;  // blocks, which have the same tokens and neighbouring rows
  uint32_t row_clusters;
  uint32_t token_tiles;
  uint32_t jobs;  // output tiles times parts
};

// A second argument, from SM90. Both have boxes 128 bytes wide.
struct TensorMaps {
  CUtensorMap x;
  CUtensorMap dense_weight;
};

// Each family's source defines this, and is compiled once for each of its types.
template <Family F, Real Type>
const void* find_gemm_kernel(FormatId format, int tile_tokens);

}  // namespace gllm::cuda
