// Puts together the matmul kernels of one format.
#pragma once

#include "cpu/matmul/activations.h"
#include "cpu/matmul/microkernel.h"
#include "gllm/activation_quant.h"

namespace gllm::cpu::GLLM_ISA {

using PackActivations = decltype(MatmulKernels::pack_activations);

// Up to this many tokens, dequantizing again for each mr tile beats a dequantized panel. That is cheap for floats, and
// a grid's lookups are worth doing only once.
consteval int max_streamed_tokens(const Encoding& encoding) {
  if (encoding.is_integer()) return encoding.is_grid() ? kStreamedMr : 12;
  return (encoding[Field::code].bits == 8 ? 3 : 4) * kStreamedMr;
}

template <const Layout& L, class Mainloop, class Panel, int PanelMr, bool IsCheap>
constexpr MatmulKernels make_kernels(PackActivations pack_activations) {
  return {.pack_activations = pack_activations,
          .activation_step_bytes = sizeof(typename Mainloop::Activations),
          .one_token = make_microkernels<Mainloop, PackedPanel<L, IsCheap ? 2 : kPanelRowTiles>, 1>(),
          .few_tokens = make_microkernels<Mainloop, PackedPanel<L, kPanelRowTiles>, IsCheap ? kStreamedMr : 0>(),
          .max_streamed_tokens = IsCheap ? max_streamed_tokens(L.encoding) : 1,
          .dequantize_panel = dequantize_panel<PackedPanel<L, kPanelRowTiles>, typename Panel::Step>,
          .panel_step_bytes = sizeof(typename Panel::Step),
          .panel = make_microkernels<Mainloop, Panel, PanelMr>()};
}

template <const Layout& L>
constexpr MatmulKernels float_kernels(PackActivations pack_activations) {
  using Packed = PackedPanel<L, kPanelRowTiles>;
  using Panel = std::conditional_t<Packed::kScalesSums, Fp8Panel<static_cast<int>(Packed::kUnit)>, FloatPanel>;
  return make_kernels<L, FloatMainloop, Panel, kFloatMr, !L.encoding.is_integer()>(pack_activations);
}

template <const Layout& L>
constexpr MatmulKernels int8_kernels() {
  constexpr int group_size = activation_group_size(Precision::int8, L.encoding, false);
  if constexpr (!L.encoding.is_integer()) {
    static_assert(group_size == kStep);
    return float_kernels<L>(pack_fake_quantized_floats);
  } else {
    static_assert(L.columns % group_size == 0);
    constexpr WeightOperand operand = operand_of(L.encoding);
    constexpr IntegerForm form = operand.form;
    return make_kernels<L, Int8Mainloop<form>, Int8Panel<form>, Dot<form.dot>::kMr, true>(
        pack_int8 < form, operand.bias, group_size, L.encoding.is_grid() ? L.grid_order().width : 0 >);
  }
}

template <const Layout& L>
constexpr FormatKernels format_kernels() {
  return {float_kernels<L>(pack_floats), int8_kernels<L>(),
          dequantize_panel<PackedPanel<L, kPanelRowTiles>, FloatPanelStep>};
}

}  // namespace gllm::cpu::GLLM_ISA
