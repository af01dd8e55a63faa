// This says how the attention kernels divide their work. The kernels and their launchers both read it from here.
#pragma once

#include <cstdint>

#include "cuda/common/layout.h"
#include "gllm/attention.h"

namespace gllm::cuda {

// A warp's registers have room for the accumulators of a head up to this size. Larger heads get kernels of their own.
inline constexpr int kMaxSmallDim = 256;

constexpr bool is_large(int64_t head_dim, int64_t value_dim) {
  return head_dim > kMaxSmallDim || value_dim > kMaxSmallDim;
}

// A state begins with its OnlineSoftmax, padded to 16 bytes. merge_state.cuh has the layout.
inline constexpr int kStateHeader = 4;

inline constexpr int kMaxSplits = 64;  // A warp of the merge weighs two in each lane.

constexpr int state_floats(int64_t head_dim) { return kStateHeader + static_cast<int>(head_dim); }

// q8_0 is dequantized to bf16.
constexpr bool has_mma(DType cache, int sm) { return cache != DType::f32 && sm >= (cache == DType::f16 ? 75 : 80); }

namespace decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kLanes;
inline constexpr int kQuad = 4;
inline constexpr int kMaxRows = 8;
inline constexpr int kLargeHeadRows = 4;
inline constexpr int kBlocksPerSm = 4;  // Split-KV aims for this many.

// This stands for the type of a KV cache that is not in aligned vecs, and so is read one element at a time.
inline constexpr DType kUnaligned = DType::none;

struct SplitKv {
  int gqa_group_size;  // query heads per KV head
  int row_blocks;      // per KV head
  int splits;
  int value_lanes;  // This power of two covers the vecs of one value, or is a whole warp.
};

// Returns the number of blocks of the dense kernel on the tensor cores that the registers of an SM have room for.
constexpr int resident_mma_blocks(int mma_dim) { return mma_dim == 64 ? 4 : mma_dim == 128 ? 3 : 2; }

inline constexpr int kMmaDims[] = {64, 128, 256};

// Returns the head dimension that the paged kernel pads to on the tensor cores, or 0 if it must use the FMA units.
constexpr int mma_dim_of(DType cache, int64_t head_dim, int sm) {
  if (!has_mma(cache, sm) || head_dim % kVecElems != 0 || head_dim > kMaxSmallDim) return 0;
  return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256;
}

constexpr int max_dim_of(int64_t head_dim, int64_t value_dim) {
  return is_large(head_dim, value_dim) ? kMaxHeadDim : kMaxSmallDim;
}

constexpr int paged_rows_of(int max_dim) { return max_dim > kMaxSmallDim ? kLargeHeadRows : kMaxRows; }

}  // namespace decode

namespace append {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kLanes;
inline constexpr int kLaneHeads = 3;  // A lane loads its vecs of so many heads before it waits for any.

struct Grid {
  uint32_t token_blocks;
  uint32_t block_heads;
  int head_lanes;  // This power of two covers a head with two vecs each. With 0, heads cannot be moved in vecs.
};

}  // namespace append

namespace prefill {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kLanes;
inline constexpr int kMmaM = 16;
inline constexpr int kWorkTileBytes = 96;  // The block's WorkTile lies after its tiles in smem.
inline constexpr int kHeadDims[] = {64, 96, 128, 192, 256};

// A row is an odd multiple of 16 bytes, so the eight that an ldmatrix reads together lie in different banks.
constexpr int pitch_of(int dim) { return 2 * dim + kVectorBytes; }

// Returns the size that keys are padded to. With 192, which is for MLA's expanded heads, values are padded to 128.
constexpr int dim_of(int64_t head_dim, int64_t value_dim) {
  const int64_t size = head_dim > value_dim ? head_dim : value_dim;
  return size <= 64 ? 64 : size <= 96 ? 96 : size <= 128 ? 128 : size <= 192 && value_dim <= 128 ? 192 : 256;
}

struct TileConfig {
  int dim;
  int value_dim;
  int m_tiles;  // per warp
  int keys;

  constexpr int queries() const { return kWarps * m_tiles * kMmaM; }
  constexpr int tile_bytes() const { return (queries() + keys) * pitch_of(dim) + keys * pitch_of(value_dim); }
  constexpr int smem_bytes() const { return tile_bytes() + kWorkTileBytes; }
};

// With one m-tile, loading keys and values would keep smem as busy as the tensor cores. So a warp has two wherever
// their accumulators fit 128 registers, and as many keys as the other registers have room for.
constexpr TileConfig tile_config_of(int dim, int sm) {
  if (dim <= 128) return {dim, dim, 2, dim == 64 ? 64 : 32};
  if (dim == 192) return {192, 128, sm >= 80 ? 2 : 1, 32};
  return {256, 256, 1, sm >= 80 ? 32 : 16};
}
static_assert(tile_config_of(192, 75).smem_bytes() <= 64 * 1024 && tile_config_of(192, 80).smem_bytes() <= 99 * 1024);
static_assert(tile_config_of(256, 75).smem_bytes() <= 64 * 1024 && tile_config_of(256, 80).smem_bytes() <= 99 * 1024);

}  // namespace prefill

namespace large_head {

// The warps of a group have the same rows, and each has so many columns of their results.
inline constexpr int kGroupWarps = prefill::kWarps;
inline constexpr int kGroupThreads = kGroupWarps * kLanes;
inline constexpr int kWarpColumns = 128;
inline constexpr int kMaxValueDim = kGroupWarps * kWarpColumns;
inline constexpr int kMaxGroups = 2;
inline constexpr int kKeys = 16;
inline constexpr int kHeadDims[] = {512, kMaxHeadDim};
inline constexpr int kRowBytes = 40;
inline constexpr int kWorkTileBytes = 64;

constexpr bool takes(DType cache, int64_t head_dim, int64_t value_dim, int sm) {
  return is_large(head_dim, value_dim) && value_dim <= kMaxValueDim && (head_dim | value_dim) % kVecElems == 0 &&
         has_mma(cache, sm);
}

constexpr int dim_of(int64_t head_dim) { return head_dim <= 512 ? 512 : kMaxHeadDim; }

struct Grid {
  int gqa_group_size;  // query heads per KV head
  int row_blocks;      // per KV head
  int splits;
  bool are_values_in_keys;
};

// Smem holds two KV tiles and the WorkTile, and then for each group its queries, its parts of Q K^T and its rows.
struct TileConfig {
  int dim;
  int m_tiles;  // per warp

  constexpr int group_rows() const { return m_tiles * prefill::kMmaM; }
  constexpr int part_bytes() const { return kGroupWarps * group_rows() * kKeys * 4; }
  constexpr int smem_bytes(int groups) const {
    const int pitch = prefill::pitch_of(dim);
    return 2 * kKeys * pitch + kWorkTileBytes + groups * (group_rows() * (pitch + kRowBytes) + part_bytes());
  }
};

constexpr TileConfig tile_config_of(int dim, int sm) { return {dim, sm >= 80 ? 2 : 1}; }

// Only the GPUs for data centres have the smem for two groups.
constexpr int max_groups(int sm) { return sm == 80 || sm == 90 || sm / 10 == 10 ? kMaxGroups : 1; }

static_assert(tile_config_of(kMaxHeadDim, 75).smem_bytes(1) <= 64 * 1024);
static_assert(tile_config_of(kMaxHeadDim, 86).smem_bytes(1) <= 99 * 1024);
static_assert(tile_config_of(kMaxHeadDim, 80).smem_bytes(kMaxGroups) <= 163 * 1024);

}  // namespace large_head
}  // namespace gllm::cuda
