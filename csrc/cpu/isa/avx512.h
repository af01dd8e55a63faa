// Defines the vector operations for AVX-512 F, BW, DQ and VL with VNNI (Cascade Lake, Zen 4 and later). avx2.h says
// what each one does.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define GLLM_VECTOR_BYTES 64
#include "cpu/isa/vector.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kRegisters = 32;
inline constexpr int kPanelRowTiles = 2;
inline constexpr int kFloatMr = 6;
inline constexpr int kStreamedMr = 8;

template <class Vector>
inline Vector in_register(Vector x) {
  return x;
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats at_least(float bound, Floats x) { return _mm512_max_ps(splat(bound), x); }
inline Floats at_most(float bound, Floats x) { return _mm512_min_ps(splat(bound), x); }
inline Ints round_to_int(Floats x) { return as<Ints>(_mm512_cvtps_epi32(x)); }

inline Words widen_u8(const void* at) { return as<Words>(_mm512_cvtepu8_epi32(load<__m128i>(at))); }
inline Shorts extend_i8(const void* at) { return as<Shorts>(_mm512_cvtepi8_epi16(load<__m256i>(at))); }
inline Words widen_u16(const void* at) { return as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(at))); }
inline void store_u16(void* at, Words x) { store(at, __builtin_convertvector(x, HalfWords)); }
inline Floats load_f16(const void* at) { return _mm512_cvtph_ps(load<__m256i>(at)); }
inline void store_f16(void* at, Floats x) { store(at, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline void store_i8(void* at, const Ints* x) {
  store(at, _mm512_cvtepi32_epi8(as<__m512i>(x[0])));
  store(static_cast<int8_t*>(at) + kLanes, _mm512_cvtepi32_epi8(as<__m512i>(x[1])));
}

inline int32_t reduce_max(Ints x) { return _mm512_reduce_max_epi32(as<__m512i>(x)); }

inline Words repeat(const int8_t* bytes) { return as<Words>(_mm512_broadcast_i32x4(load<__m128i>(bytes))); }
inline Words shuffle(Words from, Words picks) {
  return as<Words>(_mm512_shuffle_epi8(as<__m512i>(from), as<__m512i>(picks)));
}

inline Words lut16(const int8_t* table, Words index) {
#ifdef GLLM_AVX512_VBMI
  return as<Words>(_mm512_permutexvar_epi8(as<__m512i>(index), as<__m512i>(repeat(table))));
#else
  return shuffle(repeat(table), index & 0x0f0f0f0f);
#endif
}

inline Floats lut16(const float* table, Words index) {
  return as<Floats>(_mm512_permutexvar_ps(as<__m512i>(index), load<__m512>(table)));
}

inline Floats lut4(const float* four, Words index) {
  return _mm512_permutevar_ps(as<__m512>(repeat(reinterpret_cast<const int8_t*>(four))), as<__m512i>(index));
}

// One permute serves 64 entries, and the index's higher bits choose among them. Both vectors share the table's loads.
template <int Size>
inline void gather_u16_pair(const uint16_t* table, const Shorts (&index)[2], Shorts (&entries)[2]) {
  if constexpr (Size == 64) {
    const auto low = load<__m512i>(table), high = load<__m512i>(table + 32);
    for (int i = 0; i < 2; ++i) entries[i] = as<Shorts>(_mm512_permutex2var_epi16(low, as<__m512i>(index[i]), high));
  } else {
    Shorts upper[2];
    gather_u16_pair<Size / 2>(table, index, entries);
    gather_u16_pair<Size / 2>(table + Size / 2, index, upper);
    for (int i = 0; i < 2; ++i) {
      const auto is_upper = _mm512_test_epi16_mask(as<__m512i>(index[i]), _mm512_set1_epi16(Size / 2));
      entries[i] = as<Shorts>(_mm512_mask_blend_epi16(is_upper, as<__m512i>(entries[i]), as<__m512i>(upper[i])));
    }
  }
}

template <int Size>
inline void gather_u16(const uint16_t* table, Shorts (*pairs)[2], int count) {
  if constexpr (Size > 1024) {
    gather_u16_scalar(table, pairs, count * int{sizeof(*pairs)});
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i) gather_u16_pair<Size>(table, {pairs[i][0], pairs[i][1]}, pairs[i]);
  }
}

#ifdef GLLM_AVX512_VBMI
// Each byte picks one of Size bytes. Its index has eight bits in `low` and the rest in `high`.
template <int Size>
inline Words gather_u8(const uint8_t* table, Words low, Words high) {
  if constexpr (Size == 128) {
    return as<Words>(_mm512_permutex2var_epi8(load<__m512i>(table), as<__m512i>(low), load<__m512i>(table + 64)));
  } else {
    const auto is_upper = Size == 256 ? _mm512_movepi8_mask(as<__m512i>(low))
                                      : _mm512_test_epi8_mask(as<__m512i>(high), _mm512_set1_epi8(Size / 512));
    return as<Words>(_mm512_mask_blend_epi8(is_upper, as<__m512i>(gather_u8<Size / 2>(table, low, high)),
                                            as<__m512i>(gather_u8<Size / 2>(table + Size / 2, low, high))));
  }
}
#endif

// vpdpbusd takes any unsigned byte.
constexpr int narrow_limit(int /*group*/) { return 128; }
inline constexpr int kWideLimit = 0;

template <DotKind Kind>
struct Dot {
  static constexpr int kMr = 6;  // 12 integer and 12 float accumulators take 24 of the 32 registers.
  static constexpr bool kHasFreeMultiply = false;
  static_assert(Kind == DotKind::narrow);
  __m512i sum;

  static int32_t compensation(int low_half, int high_half) { return low_half + high_half; }
  void start(int32_t compensation) { sum = _mm512_set1_epi32(compensation); }
  void add(Words weights, const int8_t* values, int quad) { add(weights, splat(load<uint32_t>(values + 4 * quad))); }
  void add(Words weights, Words x) {
#ifdef __AVX512VNNI__
    // GCC surrounds the intrinsic with copies of the accumulator.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
#else
    sum = _mm512_dpbusd_epi32(sum, as<__m512i>(weights), as<__m512i>(x));
#endif
  }
  Ints total() const { return as<Ints>(sum); }
};

}  // namespace gllm::cpu::GLLM_ISA
