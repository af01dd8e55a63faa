// This says how the prefill kernel of SM90 divides its work. The kernel and its launcher both read it from here.
#pragma once

#include <cstdint>

#include "cuda/attention/tiling.h"
#include "cuda/runtime/tensor_map.h"

namespace gllm::cuda::wgmma_prefill {

inline constexpr int kWarpgroupThreads = 4 * kLanes;
inline constexpr int kWarpgroupQueries = 64;
inline constexpr int kConsumers = 2;  // warpgroups
inline constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
inline constexpr int kQueries = kConsumers * kWarpgroupQueries;

// TMA copies boxes of one page's tokens, and of as many bytes of each as the swizzle spans.
inline constexpr int kBoxTokens = kPageTokens;
inline constexpr int kBoxRowBytes = 128;
inline constexpr int kBoxBytes = kBoxTokens * kBoxRowBytes;
inline constexpr int kControlBytes = 1024;  // The barriers and the work tiles lie after the tiles in smem.

constexpr int boxes_across(int dim) { return (2 * dim + kBoxRowBytes - 1) / kBoxRowBytes; }

struct TileConfig {
  int dim;
  int value_dim;
  int keys;
  int stages;  // of keys, and of values
  int query_stages;

  constexpr int smem_bytes() const {
    const int rows = (query_stages * kQueries + stages * keys) * boxes_across(dim);
    return (rows + stages * keys * boxes_across(value_dim)) * kBoxRowBytes + kControlBytes;
  }
};

// `dim` is what prefill::dim_of says. The stages are as many as smem has room for.
constexpr TileConfig tile_config_of(int dim) {
  if (dim <= 128) return {dim, dim, 128, dim == 64 ? 4 : 2, 2};
  if (dim == 192) return {192, 128, 128, 2, 1};
  return {256, 256, 64, 2, 1};
}
static_assert(tile_config_of(192).smem_bytes() <= 227 * 1024);

struct TensorMaps {
  TensorMap q;
  TensorMap k;
  TensorMap v;
};

}  // namespace gllm::cuda::wgmma_prefill
