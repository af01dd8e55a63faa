// Gathers an ISA's tables of kernels. The build compiles this file once for each ISA header.
#include <utility>

#include "cpu/matmul/epilogue.h"
#include "cpu/matmul/transpose_panel.h"

#define GLLM_QUOTE(name) #name
#define GLLM_NAME_OF(name) GLLM_QUOTE(name)

namespace gllm::cpu::GLLM_ISA {

extern const AttentionKernels kAttention;
extern const Quantizers kQuantizers;
extern const OpKernels kOpKernels;
extern const SparseKernels kSparseKernels;

template <int Shard>
const FormatKernels& kernels_in_shard(int index);

namespace {

template <int... Shard>
constexpr Isa make_isa(std::integer_sequence<int, Shard...> /*shards*/) noexcept {
  return {GLLM_NAME_OF(GLLM_ISA), &kOpKernels,    &kAttention,     &kQuantizers,
          &kSparseKernels,        apply_epilogue, transpose_panel, {kernels_in_shard<Shard>...}};
}

}  // namespace

extern const Isa kIsa;
constinit const Isa kIsa = make_isa(std::make_integer_sequence<int, kShards>());

}  // namespace gllm::cpu::GLLM_ISA
