// Arranges an I-quant's grid for an exact search of the point nearest to 4 or 8 weights.
//
// A grid's coordinates take only 3 or 8 different levels, so half of a point is one of at most 81 combinations. A
// search tabulates the error of each combination for both halves. A point then costs one comparison, where a dot
// product would cost eight multiplications: the points are sorted into runs that share their first half.
#pragma once

#include "gllm/codebooks.h"

namespace gllm::cpu {

struct GridIndex {
  static constexpr int kMaxLevels = 8, kMaxHalves = 81, kRunLength = 8, kMaxRuns = 320;

  struct Run {
    uint32_t first;
    uint16_t seconds[kRunLength];  // These are offsets in a table of errors. A short run repeats a point.
  };

  const int8_t* points = nullptr;
  int width = 0;
  int level_count = 0;
  int run_count = 0;
  float mean_square = 0;  // of a coordinate
  float levels[kMaxLevels] = {};
  Run runs[kMaxRuns] = {};
  uint16_t codes[kMaxHalves][kMaxHalves] = {};
};

constexpr GridIndex index_grid(Codebook codebook, int width, int error_bytes) {
  const CodebookView grid = codebook_of(codebook);
  GridIndex index{.points = grid.values, .width = width};
  int digit_of[256] = {};  // It is indexed by a level's byte, and counts from 1.
  for (int i = 0; i < grid.size; ++i) {
    const int level{grid.values[i]};
    index.mean_square += static_cast<float>(level * level) / static_cast<float>(grid.size);
    if (digit_of[level & 0xff] != 0) continue;
    index.levels[index.level_count++] = static_cast<float>(level);
    digit_of[level & 0xff] = index.level_count;
  }

  int open_run[GridIndex::kMaxHalves] = {}, filled[GridIndex::kMaxHalves] = {};
  for (int code = 0; code < grid.size / width; ++code) {
    int halves[2] = {};
    for (int i = 0; i < width; ++i) {
      int& half = halves[2 * i / width];
      half = half * index.level_count + digit_of[grid.values[code * width + i] & 0xff] - 1;
    }
    const auto [first, second] = halves;
    index.codes[first][second] = static_cast<uint16_t>(code);
    const int place = filled[first]++ % GridIndex::kRunLength;
    if (place == 0) open_run[first] = index.run_count++;
    GridIndex::Run& run = index.runs[open_run[first]];
    run.first = static_cast<uint32_t>(first);
    for (int i = place; i < GridIndex::kRunLength; ++i) run.seconds[i] = static_cast<uint16_t>(second * error_bytes);
  }
  return index;
}

template <Codebook Grid, int Width, int ErrorBytes>
inline constexpr GridIndex kGridIndex = index_grid(Grid, Width, ErrorBytes);

}  // namespace gllm::cpu
