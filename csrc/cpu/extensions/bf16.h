// Holds the operands of the matmuls that multiply bf16 weights by bf16 activations, without converting either. Their
// products are exact and their sums are f32, but the instructions take a subnormal number for zero.
#pragma once

#include "cpu/extensions/extension.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr FormatId kBf16 = id_of("bf16");
inline constexpr int kStepPairs = kStep / 2;

struct Bf16Step {
  uint32_t pairs[kStepPairs];
};

inline void pack_bf16(const void* x, DType /*type*/, int64_t columns, void* steps, int stride) {
  const auto* values = static_cast<const uint16_t*>(x);
  auto* step = static_cast<Bf16Step*>(steps);
  for (; columns >= kStep; columns -= kStep, values += kStep, step += stride) *step = load<Bf16Step>(values);
  if (columns == 0) return;
  *step = {};
  __builtin_memcpy(step, values, columns * sizeof(uint16_t));
}

struct Bf16PanelStep {
  Words pairs[kStepPairs][kPanelVectors];

  template <class Source>
  void fill(const Source& source, int /*step*/) {
    GLLM_UNROLL
    for (int pair = 0; pair < kStepPairs; ++pair) {
      GLLM_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector)
        pairs[pair][vector] = load<Words>(source.pair_at(pair, vector));
    }
  }
};

struct Bf16Panel : DequantizedPanel<Bf16PanelStep, 1, 1> {
  using DequantizedPanel::DequantizedPanel;

  const void* pair_at(int pair, int vector) const { return &at(0).pairs[pair][vector]; }
};

}  // namespace gllm::cpu::GLLM_ISA
