// Turns dequantized panels around, so that the float microkernels can multiply by a weight's transpose.
#pragma once

#include "cpu/isa/isa.h"
#include "cpu/isa/transpose.h"

namespace gllm::cpu::GLLM_ISA {

[[gnu::flatten]] inline void transpose_panel(const uint8_t* panel, int64_t columns, uint8_t* out, int64_t panel_bytes) {
  constexpr int kNr = kPanelRowTiles * kTileRows;
  const auto* source = reinterpret_cast<const float*>(panel);
  for (int64_t column = 0; column < columns; column += kLanes) {
    float* destination = reinterpret_cast<float*>(out + column / kNr * panel_bytes) + column % kNr;
    for (int64_t row = 0; row < kNr; row += kLanes) {
      Words square[kLanes];
      GLLM_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load<Words>(source + (column + i) * kNr + row);
      transpose(square);
      GLLM_UNROLL
      for (int i = 0; i < kLanes; ++i) store(destination + (row + i) * kNr, square[i]);
    }
  }
}

}  // namespace gllm::cpu::GLLM_ISA
