// Defines the vector operations for AVX2 with FMA and F16C. The register blocking was tuned on Zen 3.
#pragma once

#include <immintrin.h>

#define GLLM_VECTOR_BYTES 32
#include "cpu/isa/vector.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kRegisters = 16;
inline constexpr int kPanelRowTiles = 1;
// These are mr, the tokens in a microkernel, for a dequantized f32 panel and for streamed packed weights.
inline constexpr int kFloatMr = 6;
inline constexpr int kStreamedMr = 4;

// Forces a value into a register. Left alone, GCC loads shared operands again for each use, and reassociates chains of
// integer additions until every product spills.
template <class Vector>
inline Vector in_register(Vector x) {
  asm("" : "+x"(x));
  return x;
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
// Both clamps keep NaN.
inline Floats at_least(float bound, Floats x) { return _mm256_max_ps(splat(bound), x); }
inline Floats at_most(float bound, Floats x) { return _mm256_min_ps(splat(bound), x); }
inline Ints round_to_int(Floats x) { return as<Ints>(_mm256_cvtps_epi32(x)); }

inline Words widen_u8(const void* at) { return as<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(at))); }
inline Shorts extend_i8(const void* at) { return as<Shorts>(_mm256_cvtepi8_epi16(load<__m128i>(at))); }
inline Words widen_u16(const void* at) { return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(at))); }
inline void store_u16(void* at, Words x) {
  store(at, _mm_packus_epi32(_mm256_castsi256_si128(as<__m256i>(x)), _mm256_extracti128_si256(as<__m256i>(x), 1)));
}
inline Floats load_f16(const void* at) { return _mm256_cvtph_ps(load<__m128i>(at)); }
inline void store_f16(void* at, Floats x) { store(at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

// Narrows 32 integers to bytes and stores them.
inline void store_i8(void* at, const Ints* x) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(as<__m256i>(x[0]), as<__m256i>(x[1])),
                                           _mm256_packs_epi32(as<__m256i>(x[2]), as<__m256i>(x[3])));
  store(at, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

inline int32_t reduce_max(Ints x) {
  __m128i half = _mm_max_epi32(_mm256_castsi256_si128(as<__m256i>(x)), _mm256_extracti128_si256(as<__m256i>(x), 1));
  half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
}

// Repeats 16 bytes across the vector.
inline Words repeat(const int8_t* bytes) { return as<Words>(_mm256_broadcastsi128_si256(load<__m128i>(bytes))); }

// Each byte of `picks` selects a byte from its own 128-bit lane of `from`. A pick of -128 gives zero.
inline Words shuffle(Words from, Words picks) {
  return as<Words>(_mm256_shuffle_epi8(as<__m256i>(from), as<__m256i>(picks)));
}

// Each byte picks one of 16 bytes by its low four bits.
inline Words lut16(const int8_t* table, Words index) { return shuffle(repeat(table), index & 0x0f0f0f0f); }

// Each lane picks one of 16 floats by the low four bits of its index.
inline Floats lut16(const float* table, Words index) {
  const auto half = [&](int first) {
    return _mm256_permutevar8x32_ps(load<__m256>(table + first), as<__m256i>(index));
  };
  return _mm256_blendv_ps(half(0), half(8), as<__m256>(index << 28));
}

// Each lane picks one of four floats by the low two bits of its index.
inline Floats lut4(const float* four, Words index) {
  return _mm256_permutevar_ps(as<__m256>(repeat(reinterpret_cast<const int8_t*>(four))), as<__m256i>(index));
}

// Replaces each 16-bit index in `count` pairs of vectors by its entry in a table of Size.
template <int Size>
inline void gather_u16(const uint16_t* table, Shorts (*pairs)[2], int count) {
  gather_u16_scalar(table, pairs, count * int{sizeof(*pairs)});
}

// Dot accumulates, in each lane, the dot product of four weight bytes with one quad of a token's int8 activations.
template <DotKind Kind>
struct Dot;

#ifdef GLLM_AVX_VNNI

// vpdpbusd takes any unsigned byte.
constexpr int narrow_limit(int /*group*/) { return 128; }
inline constexpr int kWideLimit = 0;

template <>
struct Dot<DotKind::narrow> {
  static constexpr int kMr = 6;
  static constexpr bool kHasFreeMultiply = false;
  __m256i sum;

  static int32_t compensation(int low_half, int high_half) { return low_half + high_half; }
  void start(int32_t compensation) { sum = _mm256_set1_epi32(compensation); }
  void add(Words weights, const int8_t* values, int quad) {
    const Words x = splat(load<uint32_t>(values + 4 * quad));
#ifdef __AVXVNNI__
    // GCC surrounds the intrinsic with copies of the accumulator.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x));
#else
    sum = _mm256_dpbusd_avx_epi32(sum, as<__m256i>(weights), as<__m256i>(x));
#endif
  }
  Ints total() const { return as<Ints>(sum); }
};

#else

// Weights up to this far from zero get a bias that makes them unsigned. The limit is what fits when each 16-bit half of
// a lane sums half of a group's products with activations of up to 127.
constexpr int narrow_limit(int group) { return 32767 / (group / 2 * 127); }
// Other weights get a bias too, if that leaves them at most this large. One vpmaddubsw then cannot saturate.
inline constexpr int kWideLimit = 32767 / (2 * 127);

// The halves stay 16 bits wide to the end of the group, which leaves one multiply for 32 products. They may wrap on the
// way, but the compensation brings the total back into range.
template <>
struct Dot<DotKind::narrow> {
  static constexpr int kMr = 6;
  static constexpr bool kHasFreeMultiply = true;  // `total` applies integer scales at no extra cost.
  __m256i halves;

  static int32_t compensation(int low_half, int high_half) { return high_half * 65536 + (low_half & 0xffff); }
  void start(int32_t compensation) { halves = _mm256_set1_epi32(compensation); }
  void add(Words weights, const int8_t* values, int quad) { add(weights, splat(load<uint32_t>(values + 4 * quad))); }
  // This overload takes a different quad of activations in each lane.
  void add(Words weights, Words x) {
    halves = in_register(_mm256_add_epi16(halves, _mm256_maddubs_epi16(as<__m256i>(weights), as<__m256i>(x))));
  }
  Ints total(Words factors = splat(0x00010001u)) const {
    return as<Ints>(_mm256_madd_epi16(halves, as<__m256i>(factors)));
  }
};

// The other kinds widen each product. vpmaddubsw saturates on full unsigned bytes, so weights of that range stay signed
// and their signs move to the activations.
template <DotKind Kind>
struct Dot {
  static constexpr int kMr = Kind == DotKind::wide ? 5 : 4;
  __m256i sum;

  static int32_t compensation(int low_half, int high_half) { return low_half + high_half; }
  void start(int32_t compensation) { sum = _mm256_set1_epi32(compensation); }
  void add(Words weights, const int8_t* values, int quad) {
    const auto w = as<__m256i>(weights), x = as<__m256i>(splat(load<uint32_t>(values + 4 * quad)));
    const __m256i pairs = Kind == DotKind::wide ? _mm256_maddubs_epi16(w, x)
                                                : _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    sum = in_register(_mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  }
  Ints total() const { return as<Ints>(sum); }
};

#endif

}  // namespace gllm::cpu::GLLM_ISA
