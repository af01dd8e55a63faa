// These are the parameters of a GEMM kernel.
#pragma once

#include <cstdint>

#include "cuda/common/routing.h"
#include "cuda/gemm/tile_config.h"
#include "cuda/runtime/tensor_map.h"
#include "gllm/operands.h"

namespace gllm::cuda {

struct GemmParams {
  // With split-K outside clusters, y holds the partial sums in f32, as [split][token][row], and there is no bias or
  // activation.
  Linear call;
  Routing routing;          // A token block is one tile of tokens.
  const uint8_t* metadata;  // For a 2:4 weight, the call has the compressed values.
  // These two are as in PackedActivations, whose codes are the call's x.
  const uint8_t* x_scales;
  const float* token_scales;
  uint32_t x_row_bytes;
  uint32_t pitch;  // elements in a row of a dense weight
  uint32_t row_tiles;
  uint32_t w_blocks;
  uint32_t w_blocks_per_split;
  uint32_t tile_tokens;
  uint32_t stages;
  uint32_t weight_stages;
  // At most one of these two is above 1, and is then the size of a cluster.
  uint32_t multicast;       // This many blocks have the same tokens and neighbouring rows.
  uint32_t cluster_splits;  // This many blocks have the splits of one output tile, and add them up themselves.
  bool stores_by_tma;
  uint32_t row_clusters;
  uint32_t token_tiles;
  uint32_t work_tiles;  // output tiles times splits
};

// Kernels that use TMA take this as a second argument. All maps have boxes 128 bytes wide.
struct TensorMaps {
  TensorMap x;
  TensorMap dense_weight;
  TensorMap y;
};

}  // namespace gllm::cuda
