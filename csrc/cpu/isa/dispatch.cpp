// The build defines GLLM_HAS_<name> for each ISA and extension that it has compiled.
#include "cpu/isa/dispatch.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace gllm::cpu {

// clang-format off
namespace avx2 { extern const Isa kIsa; }
namespace avx512 { extern const Isa kIsa; }
namespace neon { extern const Isa kIsa; }
namespace avx_vnni { void extend(FormatKernels* formats); }
namespace avx512_vbmi { void extend(FormatKernels* formats); }
namespace avx512_bf16 { void extend(FormatKernels* formats); }
namespace amx { void extend(FormatKernels* formats); }
namespace i8mm { void extend(FormatKernels* formats); }
namespace neon_bf16 { void extend(FormatKernels* formats); }
// clang-format on

namespace {

// The result is never freed, since a daemon thread may still be in a kernel when the process exits.
[[maybe_unused]] const Isa* extended(const char* name, const Isa& base,
                                     std::initializer_list<ExtendedIsa::Extension> extensions) {
  return &(new ExtendedIsa(name, base, extensions))->isa();
}

#ifdef __x86_64__

struct Features {
  bool avx2, avx_vnni, avx512, avx512_vbmi, avx512_bf16, amx;
};

// Linux saves the tile registers only for a process that has asked it to, and refuses where it cannot.
bool ask_for_tiles() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

Features detect_features() {
  // Older compilers have no names for the later features, so those are read from leaf 7 of cpuid.
  unsigned leaf_edx = 0, subleaf_eax = 0, ignored = 0;
  __get_cpuid_count(7, 0, &ignored, &ignored, &ignored, &leaf_edx);
  __get_cpuid_count(7, 1, &subleaf_eax, &ignored, &ignored, &ignored);
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5, kAmxBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;

  // The builtin also checks that the operating system saves the registers. Every processor with AVX2 has F16C.
  Features has{};
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx_vnni = has.avx2 && (subleaf_eax & kAvxVnni) != 0;
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512vnni");
  has.avx512_vbmi = has.avx512 && __builtin_cpu_supports("avx512vbmi");
  has.avx512_bf16 = has.avx512 && (subleaf_eax & kAvx512Bf16) != 0;
  has.amx = has.avx512 && (leaf_edx & kAmxBf16TileAndInt8) == kAmxBf16TileAndInt8 && ask_for_tiles();
  return has;
}

std::vector<IsaChoice> find_isas() {
  const Features has = detect_features();
  std::vector<IsaChoice> choices;
#ifdef GLLM_HAS_AVX512
  ExtendedIsa::Extension vbmi = nullptr, bf16 = nullptr;
#ifdef GLLM_HAS_AVX512_VBMI
  if (has.avx512_vbmi) vbmi = avx512_vbmi::extend;
#endif
#ifdef GLLM_HAS_AVX512_BF16
  if (has.avx512_bf16) bf16 = avx512_bf16::extend;
#endif
#ifdef GLLM_HAS_AMX
  choices.push_back({extended("amx", avx512::kIsa, {vbmi, has.amx ? amx::extend : nullptr}), has.amx});
#endif
  choices.push_back({extended("avx512", avx512::kIsa, {vbmi, bf16}), has.avx512});
#endif
#ifdef GLLM_HAS_AVX_VNNI
  choices.push_back({extended("avx_vnni", avx2::kIsa, {has.avx_vnni ? avx_vnni::extend : nullptr}), has.avx_vnni});
#endif
#ifdef GLLM_HAS_AVX2
  choices.push_back({&avx2::kIsa, has.avx2});
#endif
  return choices;
}

#elif defined(__aarch64__) && defined(__linux__)

std::vector<IsaChoice> find_isas() {
  const bool has_dot_product = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  std::vector<IsaChoice> choices;
#if defined(GLLM_HAS_I8MM) && defined(GLLM_HAS_NEON_BF16)
  constexpr unsigned long kI8mm = 1 << 13, kBf16 = 1 << 14;  // Older C libraries have no names for these.
  const bool has_i8mm = has_dot_product && (getauxval(AT_HWCAP2) & kI8mm) != 0;
  const bool has_bf16 = has_i8mm && (getauxval(AT_HWCAP2) & kBf16) != 0;
  choices.push_back(
      {extended("i8mm", neon::kIsa, {has_i8mm ? i8mm::extend : nullptr, has_bf16 ? neon_bf16::extend : nullptr}),
       has_i8mm});
#endif
  choices.push_back({&neon::kIsa, has_dot_product});
  return choices;
}

#elif defined(__aarch64__)

// Every Mac with an Arm processor has the dot product.
std::vector<IsaChoice> find_isas() { return {{&neon::kIsa, true}}; }

#else

std::vector<IsaChoice> find_isas() { return {}; }

#endif

}  // namespace

std::span<const IsaChoice> built_isas() {
  static const auto* const choices = new std::vector<IsaChoice>(find_isas());
  return *choices;
}

}  // namespace gllm::cpu
