// Extends AVX-512 by permutes of bytes, which look up the entries of IQ grids in half the time.
#define GLLM_AVX512_VBMI
#include "cpu/extensions/extension.h"

namespace gllm::cpu::GLLM_ISA {

void extend(FormatKernels* formats) {
  for_each_int8(formats, []<const Layout & L>([[maybe_unused]] MatmulKernels& kernels) {
    if constexpr (L.encoding.is_grid()) {
      static constexpr MatmulKernels kOwn = int8_kernels<L>();
      kernels.one_token = kOwn.one_token;
      kernels.few_tokens = kOwn.few_tokens;
      kernels.dequantize_panel = kOwn.dequantize_panel;
    }
  });
}

}  // namespace gllm::cpu::GLLM_ISA
