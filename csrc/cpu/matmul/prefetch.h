// Prefetches weights. Hardware prefetchers stop at page ends, and do not run far enough ahead for one core to fill its
// bandwidth. Prefetching past the end of an array is harmless.
#pragma once

#include "cpu/matmul/integer_form.h"

namespace gllm::cpu::GLLM_ISA {

template <int Locality = 3>
inline void prefetch_line(const uint8_t* at) {
  __builtin_prefetch(at, 0, Locality);
  asm volatile("");  // Without this, GCC finds that a loop of prefetches has no effect, and deletes it.
}

// A kernel that reads StepBytes at `step` calls this for each quad, because bursts of prefetches stall.
//
// While it reads a few pages in turn, as many later ones are prefetched side by side. The hardware prefetcher runs
// ahead in each page by itself, so this multiplies its streams. More pages waste more at the end of a matrix, so only
// wide weights get four.
template <int StepBytes, int RowTiles>
inline void prefetch_stream(const uint8_t* step, int64_t row_tile_stride, int quad) {
  constexpr int kPage = 4096, kPages = StepBytes >= 1024 ? 4 : 2, kDistance = kPages * kPage - kPage / 2;
  constexpr int kRoundBytes = kPages * kCacheLine, kRounds = (StepBytes + kRoundBytes - 1) / kRoundBytes;
  GLLM_UNROLL
  for (int round = quad * kRounds / kStepQuads; round < (quad + 1) * kRounds / kStepQuads; ++round) {
    const uint8_t* at = step + (kDistance + kRoundBytes * round);
    const uint8_t* ahead = at - reinterpret_cast<uintptr_t>(at) % (size_t{kPages} * kPage) * (kPages - 1) / kPages;
    GLLM_UNROLL
    for (int row_tile = 0; row_tile < RowTiles; ++row_tile) {
      GLLM_UNROLL
      for (int page = 0; page < kPages; ++page) prefetch_line(ahead + row_tile * row_tile_stride + page * kPage);
    }
  }
}

// The microkernels of a dequantized panel prefetch the packed weights of a later one, or memory would idle until those
// are dequantized. Each does its share in `per_step` even parts for each k-step.
class PanelPrefetcher {
 public:
  PanelPrefetcher(const LaterWeights& later, int per_step)
      : at_(later.data), row_tile_stride_(later.row_tile_stride), part_((later.step_bytes + per_step - 1) / per_step) {}

  void next() {
    if (part_ == 0) return;
    GLLM_UNROLL
    for (int row_tile = 0; row_tile < kPanelRowTiles; ++row_tile) prefetch_line<2>(at_ + row_tile * row_tile_stride_);
    at_ += part_;
  }

 private:
  const uint8_t* at_;
  int64_t row_tile_stride_;
  int64_t part_;
};

}  // namespace gllm::cpu::GLLM_ISA
