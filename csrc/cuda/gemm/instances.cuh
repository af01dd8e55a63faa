// Instantiates the kernels of the family and the shard that the build names.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/record.cuh"

namespace gllm::cuda {

constexpr Family kFamily = Family::GLLM_GEMM_FAMILY;
constexpr Shard kShard = Shard::GLLM_GEMM_SHARD;

template <FormatId Id, Input In, bool IsSparse, int Tokens>
constexpr Tiling kTiling = is_persistent(kFamily) ? persistent_tiling(kFamily, {Id, In, IsSparse}, Tokens)
                                                  : warp_tiling(kFamily, {Id, In, IsSparse}, Tokens);

// Of one format.
struct Instances {
  static constexpr int kMost = 16;

  Mode modes[kMost] = {};
  int tiles[kMost] = {};
  int count = 0;

  constexpr explicit Instances(FormatId format) {
    for (int i = 0; i < 2 * kInputCount; ++i) add({format, static_cast<Input>(i / 2), i % 2 == 1});
  }

  constexpr void add(Mode mode) {
    if (shard_of(mode) != kShard) return;
    for (int tokens = kTokenMultiple; tokens <= kMaxTileTokens; tokens += kTokenMultiple) {
      if (tokens != compiled_tokens(tokens) || !has_tile(kFamily, mode, tokens)) continue;
      modes[count] = mode;
      tiles[count++] = tokens;
    }
  }

  static constexpr int compiled_tokens(int tokens) { return has_tensor_memory(kFamily) ? kTcgen05Tokens : tokens; }
};

template <FormatId Id>
constexpr Instances kInstances(Id);

// `kernel_of` is a template of a mode and a number of tokens.
template <class KernelOf>
static const void* kernel_among_instances(const Tiling& tiling, KernelOf kernel_of) {
  const void* found = nullptr;
  static_for<kFormatCount>([&]<FormatId Id>() {
    static_for<kInstances<Id>.count>([&]<int I>() {
      constexpr Mode kMode = kInstances<Id>.modes[I];
      constexpr int kTokens = kInstances<Id>.tiles[I];
      if (tiling.mode != kMode || Instances::compiled_tokens(tiling.tokens) != kTokens) return;
      found = reinterpret_cast<const void*>(kernel_of.template operator()<kMode, kTokens>());
    });
  });
  return found;
}

}  // namespace gllm::cuda
