// Transposes a square of vectors in registers.
#pragma once

#include <utility>

#include GLLM_ISA_HEADER

namespace gllm::cpu::GLLM_ISA {

// Exchanges one bit of the vector's index with that bit of the lane's, for each bit in turn.
template <int Bit = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Words (&square)[kLanes]) {
  [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    GLLM_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if ((i & Bit) != 0) continue;
      const Words a = square[i], b = square[i + Bit];
      square[i] = __builtin_shufflevector(a, b, ((Lane & Bit) != 0 ? kLanes + Lane - Bit : Lane)...);
      square[i + Bit] = __builtin_shufflevector(a, b, ((Lane & Bit) != 0 ? kLanes + Lane : Lane + Bit)...);
    }
  }(std::make_integer_sequence<int, kLanes>());
  if constexpr (Bit > 1) transpose<Bit / 2>(square);
}

}  // namespace gllm::cpu::GLLM_ISA
