// Stands in for the compiler's header, so that the AVX-512 kernels run on any processor. The intrinsics are SIMDe's.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

#include "amx.h"

// The intrinsics that SIMDe 0.7 lacks, or does not fuse, are defined below, lane by lane.
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_reduce_max_epi32
#undef _mm512_fmadd_ps
#undef _mm512_permutevar_ps

namespace simulated {

// Applies `change` to each of 16 lanes.
template <class Result, class ResultLane, class Lane, class Vector, class Change>
[[gnu::noinline]] Result map(Vector vector, Change change) {
  Lane lanes[16];
  ResultLane results[16];
  static_assert(sizeof(lanes) == sizeof(Vector) && sizeof(results) == sizeof(Result));
  std::memcpy(lanes, &vector, sizeof(lanes));
  for (int lane = 0; lane < 16; ++lane) results[lane] = static_cast<ResultLane>(change(lanes[lane]));
  return __builtin_bit_cast(Result, results);
}

inline constexpr auto same = [](auto lane) { return lane; };

}  // namespace simulated

inline __m512i _mm512_cvtepu8_epi32(__m128i x) { return simulated::map<__m512i, int32_t, uint8_t>(x, simulated::same); }
inline __m512i _mm512_cvtepu16_epi32(__m256i x) {
  return simulated::map<__m512i, int32_t, uint16_t>(x, simulated::same);
}
inline __m128i _mm512_cvtepi32_epi8(__m512i x) { return simulated::map<__m128i, uint8_t, int32_t>(x, simulated::same); }

inline __m512i _mm512_cvtps_epi32(__m512 x) {
  return simulated::map<__m512i, int32_t, float>(
      x, [](float lane) { return __builtin_fabsf(lane) < 0x1p31f ? __builtin_nearbyintf(lane) : -0x1p31f; });
}
inline __m512 _mm512_cvtph_ps(__m256i x) { return simulated::map<__m512, float, _Float16>(x, simulated::same); }
inline __m256i _mm512_cvtps_ph(__m512 x, int /*nearest*/) {
  return simulated::map<__m256i, _Float16, float>(x, simulated::same);
}

[[gnu::noinline]] inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

[[gnu::noinline]] inline __m512 _mm512_permutevar_ps(__m512 from, __m512i index) {
  int lane = 0;
  return simulated::map<__m512, float, uint32_t>(index, [&](uint32_t pick) { return from[lane++ / 4 * 4 + pick % 4]; });
}

inline int _mm512_reduce_max_epi32(__m512i x) {
  int32_t largest = INT32_MIN;
  simulated::map<__m512i, int32_t, int32_t>(x, [&](int32_t lane) { return largest = lane > largest ? lane : largest; });
  return largest;
}

// These wrappers are not inlined, which keeps the build short.
[[gnu::noinline]] inline __m512i simulated_dpbusd(__m512i sum, __m512i a, __m512i b) {
  return simde_mm512_dpbusd_epi32(sum, a, b);
}
[[gnu::noinline]] inline __m512i simulated_shuffle(__m512i from, __m512i picks) {
  return simde_mm512_shuffle_epi8(from, picks);
}
[[gnu::noinline]] inline __m512i simulated_permute(__m512i picks, __m512i from) {
  return simde_mm512_permutexvar_epi8(picks, from);
}
[[gnu::noinline]] inline __m512i simulated_permute2(__m512i low, __m512i picks, __m512i high) {
  return simde_mm512_permutex2var_epi8(low, picks, high);
}
[[gnu::noinline]] inline __m512i simulated_blend(simde__mmask64 is_second, __m512i first, __m512i second) {
  return simde_mm512_mask_blend_epi8(is_second, first, second);
}
#undef _mm512_permutexvar_epi8
#undef _mm512_permutex2var_epi8
#undef _mm512_mask_blend_epi8
#define _mm512_permutexvar_epi8 simulated_permute
#define _mm512_permutex2var_epi8 simulated_permute2
#define _mm512_mask_blend_epi8 simulated_blend
#undef _mm512_dpbusd_epi32
#undef _mm512_shuffle_epi8
#define _mm512_dpbusd_epi32 simulated_dpbusd
#define _mm512_shuffle_epi8 simulated_shuffle
