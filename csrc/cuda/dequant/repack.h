// These are the parameters of the repacking kernel.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/common/layout.h"

namespace gllm::cuda {

inline constexpr int kRepackThreads = 256;
// This many words hold a row's blocks for one packed tile. The count is odd, to spread the rows over the banks.
inline constexpr int kMaxRowWords = 81;
inline constexpr int kMaxWords = kTileRows * kMaxRowWords;

// This cuts a field's values into segments, whose bits lie together within a byte, both in a block and in a packed
// tile.
struct BitSegments {
  uint8_t count = 0;
  uint8_t first_bits[33] = {};  // One more entry marks the end of the last segment.
};
using FieldSegments = std::array<BitSegments, kFieldCount>;

struct RepackParams {
  Format format;
  Layout layout;
  FieldSegments segments;
  uint8_t* blocks;
  uint8_t* packed;
  int64_t rows;
  int64_t row_bytes;
  uint32_t k_tiles;  // packed tiles per row tile
  bool is_packing;
};

}  // namespace gllm::cuda
