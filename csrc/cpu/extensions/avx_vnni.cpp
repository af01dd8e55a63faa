// Extends AVX2 by the 256-bit vpdpbusd. That takes bytes of another range, so all the int8 kernels change.
#define GLLM_AVX_VNNI
#include "cpu/extensions/extension.h"

namespace gllm::cpu::GLLM_ISA {

void extend(FormatKernels* formats) {
  for_each_int8(formats, []<const Layout & L>(MatmulKernels& kernels) {
    static constexpr MatmulKernels kOwn = int8_kernels<L>();
    kernels = kOwn;
  });
}

}  // namespace gllm::cpu::GLLM_ISA
