// An extension replaces some of an ISA's matmul kernels by ones that use further instructions, and shares all the rest.
// It is compiled over the ISA's own header, so both agree on how panels and activations lie.
#pragma once

#include <utility>

#include "cpu/matmul/format_kernels.h"

namespace gllm::cpu::GLLM_ISA {

// Each extension defines this. It changes a table of all formats.
void extend(FormatKernels* formats);

// Calls body.operator()<layout>(kernels) for each integer format.
template <class Body>
void for_each_int8(FormatKernels* formats, Body body) {
  const auto visit = [&]<FormatId Id>() {
    if constexpr (kEncoding<Id>.is_integer()) body.template operator()<kLayout<Id>>(formats[Id].int8);
  };
  [&]<FormatId... Id>(std::integer_sequence<FormatId, Id...>) {
    (visit.template operator()<Id>(), ...);
  }(std::make_integer_sequence<FormatId, kFormatCount>());
}

}  // namespace gllm::cpu::GLLM_ISA
