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
  Routing routing;           // A run is a tile of tokens.
  const uint8_t* positions;  // of a 2:4 weight, whose kept half is the call's
  const uint8_t* factors;    // these two as in EncodedActivations, whose codes are the call's x
  const float* token_scales;
  uint32_t x_row_bytes;
  uint32_t pitch;  // elements in a row of a dense weight
  uint32_t tiles;  // of 16 rows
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

// A family's source is compiled once for each shard that it has kernels in, which keeps the cores busy.
enum class Shard : uint8_t { f16, bf16, tf32, others };
inline constexpr int kShardCount = 4;

constexpr Shard shard_of(Mode mode) {
  return mode.is_narrow() || mode.is_sparse ? Shard::others : static_cast<Shard>(mode.input);
}

template <Family F, Shard S>
const void* find_gemm_kernel(const Tiling& tiling);

}  // namespace gllm::cuda
