// The limits of attention, which the bindings check and its kernels rely on.
#pragma once

#include <cstdint>

namespace gllm {

inline constexpr int kMaxHeadDim = 256;

// Of queries, of keys and of a window: positions and their differences fit 32 bits.
inline constexpr int64_t kMaxPositions = int64_t{1} << 30;

}  // namespace gllm
