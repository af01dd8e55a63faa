// Instantiates the matmuls of one shard of the formats. The build compiles this once for each ISA and each GLLM_SHARD.
#pragma once

#include <array>
#include <utility>

#include "cpu/matmul/format_kernels.h"

namespace gllm::cpu::GLLM_ISA {
namespace {

template <int... Index>
constexpr auto make_shard(std::integer_sequence<int, Index...> /*indices*/) noexcept {
  return std::array{format_kernels<kLayout<Index * kShards + GLLM_SHARD>>()...};
}

constexpr auto kOwnKernels =
    make_shard(std::make_integer_sequence<int, ceil_div(kFormatCount - GLLM_SHARD, kShards)>());

}  // namespace

template <int Shard>
const FormatKernels& kernels_in_shard(int index);

template <>
const FormatKernels& kernels_in_shard<GLLM_SHARD>(int index) {
  return kOwnKernels[index];
}

}  // namespace gllm::cpu::GLLM_ISA
