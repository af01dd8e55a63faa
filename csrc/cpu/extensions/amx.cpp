// Extends AVX-512 by AMX's tiles, for int8 and for bf16.
#include "cpu/extensions/amx_bf16.h"
#include "cpu/extensions/amx_int8.h"

namespace gllm::cpu::GLLM_ISA {
namespace {

using PackedBf16 = PackedPanel<kLayout<kBf16>, kPanelRowTiles>;
using StreamedBf16 = AmxBf16<PackedBf16, sizeof(Words)>;

constexpr MatmulKernels kBf16Kernels = {
    .pack_activations = pack_bf16,
    .activation_step_bytes = sizeof(Bf16Step),
    .one_token = make_tile_microkernels<StreamedBf16::Kernel, 1, 1>(),
    .few_tokens = make_tile_microkernels<StreamedBf16::Kernel, 1>(),
    .max_streamed_tokens = 2 * kTileTokens,
    .dequantize_panel = dequantize_panel<PackedBf16, Bf16PanelStep>,
    .panel_step_bytes = sizeof(Bf16PanelStep),
    .panel = make_tile_microkernels<AmxBf16<Bf16Panel, kPanelVectors * sizeof(Words)>::Kernel, 4>()};

}  // namespace

void extend(FormatKernels* formats) {
  formats[kBf16].exact_for_bf16 = &kBf16Kernels;
  for_each_int8(formats, []<const Layout & L>(MatmulKernels& kernels) {
    using Form = AmxInt8<operand_of(L.encoding).form>;
    static constexpr MicrokernelSet kOwn = make_tile_microkernels<Form::template Kernel, Form::kVectorTokens>();
    kernels.panel = kOwn;
  });
}

}  // namespace gllm::cpu::GLLM_ISA
