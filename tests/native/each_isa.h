// Runs a check on each ISA that the processor has, or on the simulated ones.
#pragma once

#include "cpu/isa/dispatch.h"

// clang-format off
namespace gllm::cpu {
namespace avx2 { extern const Isa kIsa; }
namespace avx512 { extern const Isa kIsa; }
namespace simulated_avx_vnni { void extend(FormatKernels* formats); }
namespace simulated_vbmi { void extend(FormatKernels* formats); }
namespace simulated_bf16 { void extend(FormatKernels* formats); }
namespace simulated_amx { void extend(FormatKernels* formats); }
}
// clang-format on

inline int check_each_isa(int (*count_mismatches)(const gllm::cpu::Isa&)) {
  using namespace gllm::cpu;
  int mismatches = 0;
#if defined(GLLM_SIMULATED_AVX512)
  mismatches += count_mismatches(avx512::kIsa);
#ifdef GLLM_SIMULATED_EXTENSIONS
  mismatches += count_mismatches(
      ExtendedIsa("vbmi and bf16", avx512::kIsa, {simulated_vbmi::extend, simulated_bf16::extend}).isa());
  mismatches +=
      count_mismatches(ExtendedIsa("amx", avx512::kIsa, {simulated_vbmi::extend, simulated_amx::extend}).isa());
#endif
#elif defined(GLLM_SIMULATED_EXTENSIONS)
  mismatches += count_mismatches(ExtendedIsa("avx_vnni", avx2::kIsa, {simulated_avx_vnni::extend}).isa());
#else
  for (const auto& [isa, is_supported] : built_isas()) mismatches += is_supported ? count_mismatches(*isa) : 0;
#endif
  return mismatches == 0 ? 0 : 1;
}
