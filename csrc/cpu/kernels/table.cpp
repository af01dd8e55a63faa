// Instantiates the kernels for every format. The build compiles this file once for each ISA header.
#include <utility>

#include "cpu/kernels/activations.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/multiply.h"
#include "gllm/rounding.h"

#define GLLM_QUOTE(name) #name
#define GLLM_NAME_OF(name) GLLM_QUOTE(name)

namespace gllm::cpu::GLLM_ISA {

extern const AttentionKernels kAttention;
extern const Quantizers kQuantizers;
extern const RowKernels kRowKernels;
extern const SparseKernels kSparseKernels;

namespace {

// Where decoding is cheap, repeating it for each batch of tokens beats a panel up to about twelve.
template <const Layout& L, class Arithmetic, class Panel, int PanelTokens, bool IsCheap>
constexpr Kernels make_kernels(decltype(Kernels::prepare) prepare) {
  constexpr bool only_reads = IsCheap && L.row_bytes >= L.columns && L.encoding.real != Real::e4m3;
  return {.prepare = prepare,
          .activation_step_bytes = sizeof(typename Arithmetic::Activations),
          .one_token = multipliers<Arithmetic, PackedStrip<L, IsCheap ? 2 : kStripTiles, only_reads>, 1>(),
          .few_tokens = multipliers<Arithmetic, PackedStrip<L, kStripTiles>, IsCheap ? kStreamedTokens : 0>(),
          .max_streamed_tokens = IsCheap ? 12 : 1,
          .unpack = unpack<PackedStrip<L, kStripTiles>, typename Panel::Step>,
          .panel_step_bytes = sizeof(typename Panel::Step),
          .panel = multipliers<Arithmetic, Panel, PanelTokens>()};
}

template <const Layout& L>
constexpr Kernels exact_kernels() {
  return make_kernels<L, FloatArithmetic, FloatPanel, kFloatTokens, L.encoding.code == Code::real>(prepare_floats);
}

template <const Layout& L>
constexpr Kernels int8_kernels() {
  constexpr int run = run_length(Precision::int8, L.encoding, false);
  if constexpr (!L.encoding.is_integer()) {
    static_assert(run == kStep);
    return make_kernels<L, FloatArithmetic, FloatPanel, kFloatTokens, L.encoding.code == Code::real>(
        prepare_rounded_floats);
  } else {
    static_assert(L.columns % run == 0);
    constexpr Operand operand = operand_of(L.encoding);
    constexpr Form form = operand.form;
    return make_kernels<L, Int8Arithmetic<form>, Int8Panel<form>, Dot<form.is_unsigned>::kTokens, true>(
        prepare_int8<form, operand.bias, run>);
  }
}

template <FormatId... Id>
constexpr Isa make_isa(std::integer_sequence<FormatId, Id...> /*formats*/) noexcept {
  return {GLLM_NAME_OF(GLLM_ISA),
          &kRowKernels,
          &kAttention,
          &kQuantizers,
          &kSparseKernels,
          finish,
          {exact_kernels<kLayout<Id>>()...},
          {int8_kernels<kLayout<Id>>()...}};
}

}  // namespace

extern const Isa kIsa;
constinit const Isa kIsa = make_isa(std::make_integer_sequence<FormatId, kFormatCount>());

}  // namespace gllm::cpu::GLLM_ISA
