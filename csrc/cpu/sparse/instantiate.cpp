// Instantiates the kernels for 2:4 weights. The build compiles this file once for each ISA header.
#include <utility>

#include "cpu/sparse/kernels.h"
#include "cpu/sparse/microkernel.h"

namespace gllm::cpu::GLLM_ISA {
namespace {

constexpr int kSparseMr = 4;

template <const Layout& L, class Mainloop, class PanelStep>
constexpr MatmulKernels sparse_kernels(decltype(MatmulKernels::pack_activations) pack_activations,
                                       int max_streamed_tokens) {
  return {.pack_activations = pack_activations,
          .activation_step_bytes = sizeof(typename Mainloop::Activations),
          .one_token = make_microkernels<Mainloop, SparsePanel<L, 2>, 1>(),
          .few_tokens = make_microkernels<Mainloop, SparsePanel<L, kPanelRowTiles>, kSparseMr>(),
          .max_streamed_tokens = max_streamed_tokens,
          .dequantize_panel = dequantize_panel<SparsePanel<L, kPanelRowTiles>, PanelStep>,
          .panel_step_bytes = sizeof(PanelStep),
          .panel = {}};
}

// The limits on streamed tokens are about where, on Zen 3, dequantizing again for each mr tile comes to cost more than
// a dequantized panel.
template <FormatId Id, Precision P>
constexpr SparseKernels::OfFormat kernels_of() {
  constexpr const Layout& L = kLayout<Id>;
  if constexpr (!supports_2of4(Id)) {
    return {};
  } else if constexpr (P == Precision::int8 && L.encoding.is_integer()) {
    // NVFP4's 16 compressed values fill a k-step, so with its zeros it has the integer form of MXFP4.
    constexpr FormatId mxfp4 = id_of("mxfp4");
    constexpr WeightOperand operand = operand_of(kEncoding<mxfp4>);
    static_assert(L.encoding.codebook == Codebook::fp4 && operand_of(L.encoding).bias == operand.bias);
    return {sparse_kernels<L, SparseFp4Mainloop, Int8PanelStep<operand.form>>(pack_signed_activations, 24), mxfp4};
  } else {
    constexpr auto pack_activations = P == Precision::int8 ? pack_fake_quantized_floats : pack_floats;
    return {sparse_kernels<L, SparseFloatMainloop, FloatPanelStep>(pack_activations,
                                                                   L.encoding.code == Code::floating ? 24 : 8),
            id_of("f32")};
  }
}

template <FormatId... Id>
constexpr SparseKernels make_table(std::integer_sequence<FormatId, Id...> /*formats*/) noexcept {
  return {{kernels_of<Id, Precision::exact>()...}, {kernels_of<Id, Precision::int8>()...}};
}

}  // namespace

extern const SparseKernels kSparseKernels;
constinit const SparseKernels kSparseKernels = make_table(std::make_integer_sequence<FormatId, kFormatCount>());

}  // namespace gllm::cpu::GLLM_ISA
