// Instantiates a family's kernels, for the family and the type of activations that the build names.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/record.cuh"

namespace gllm::cuda {

constexpr Family kFamily = Family::GLLM_GEMM_FAMILY;
constexpr Real kType = Real::GLLM_GEMM_TYPE;

// `kernel_of(format, tokens)` takes integral constants.
template <class KernelOf>
static const void* kernel_among_instances(FormatId format, int tile_tokens, KernelOf kernel_of) {
  const void* found = nullptr;
  static_for<kFormatCount>([&]<FormatId Id>() {
    static_for<kMaxTileTokens / kTokenMultiple>([&]<int I>() {
      constexpr int kTokens = (I + 1) * kTokenMultiple;
      if constexpr (has_tile(kFamily, Id, kType, kTokens)) {
        if (format != Id || tile_tokens != kTokens) return;
        found = reinterpret_cast<const void*>(
            kernel_of(std::integral_constant<FormatId, Id>(), std::integral_constant<int, kTokens>()));
      }
    });
  });
  return found;
}

}  // namespace gllm::cuda
