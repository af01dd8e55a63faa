// Defines the vector operations for NEON with the dot-product extension (Armv8.2). avx2.h says what each one does.
#pragma once

#include <arm_neon.h>

#define GLLM_VECTOR_BYTES 16
#include "cpu/isa/vector.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kRegisters = 32;
inline constexpr int kPanelRowTiles = 1;
inline constexpr int kFloatMr = 4;
inline constexpr int kStreamedMr = 4;

template <class Vector>
inline Vector in_register(Vector x) {
  return x;
}

inline Floats fma(Floats a, Floats b, Floats c) {
  return as<Floats>(vfmaq_f32(as<float32x4_t>(c), as<float32x4_t>(a), as<float32x4_t>(b)));
}
inline Floats at_least(float bound, Floats x) { return as<Floats>(vmaxq_f32(vdupq_n_f32(bound), as<float32x4_t>(x))); }
inline Floats at_most(float bound, Floats x) { return as<Floats>(vminq_f32(vdupq_n_f32(bound), as<float32x4_t>(x))); }
inline Ints round_to_int(Floats x) { return as<Ints>(vcvtnq_s32_f32(as<float32x4_t>(x))); }

inline Words widen_u8(const void* at) {
  return as<Words>(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(at))))));
}
inline Shorts extend_i8(const void* at) { return as<Shorts>(vmovl_s8(load<int8x8_t>(at))); }
inline Words widen_u16(const void* at) { return as<Words>(vmovl_u16(load<uint16x4_t>(at))); }
inline void store_u16(void* at, Words x) { store(at, __builtin_convertvector(x, HalfWords)); }
inline Floats load_f16(const void* at) { return as<Floats>(vcvt_f32_f16(load<float16x4_t>(at))); }
inline void store_f16(void* at, Floats x) { store(at, vcvt_f16_f32(as<float32x4_t>(x))); }

inline void store_i8(void* at, const Ints* x) {
  const auto halves = [x](int i) { return as<int8x16_t>(vuzp1q_s16(as<int16x8_t>(x[i]), as<int16x8_t>(x[i + 1]))); };
  store(at, vuzp1q_s8(halves(0), halves(2)));
  store(static_cast<int8_t*>(at) + 16, vuzp1q_s8(halves(4), halves(6)));
}

inline int32_t reduce_max(Ints x) { return vmaxvq_s32(as<int32x4_t>(x)); }

inline Words repeat(const int8_t* bytes) { return load<Words>(bytes); }
inline Words shuffle(Words from, Words picks) {
  return as<Words>(vqtbl1q_u8(as<uint8x16_t>(from), as<uint8x16_t>(picks)));
}

inline Words lut16(const int8_t* table, Words index) { return shuffle(repeat(table), index & 0x0f0f0f0f); }

inline Floats lut16(const float* table, Words index) {
  return as<Floats>(vqtbl4q_u8(load<uint8x16x4_t>(table), as<uint8x16_t>((index & 15) * 0x04040404 + 0x03020100)));
}

inline Floats lut4(const float* four, Words index) {
  return as<Floats>(shuffle(load<Words>(four), (index & 3) * 0x04040404 + 0x03020100));
}

template <int Size>
inline void gather_u16(const uint16_t* table, Shorts (*pairs)[2], int count) {
  gather_u16_scalar(table, pairs, count * int{sizeof(*pairs)});
}

// sdot is signed on both sides, so unsigned bytes serve as they are if they stay below 128.
constexpr int narrow_limit(int /*group*/) { return 63; }
inline constexpr int kWideLimit = 0;

template <DotKind Kind>
struct Dot {
  static constexpr int kMr = 4;
  static constexpr bool kHasFreeMultiply = false;
  int32x4_t sum;

  static int32_t compensation(int low_half, int high_half) { return low_half + high_half; }
  void start(int32_t compensation) { sum = vdupq_n_s32(compensation); }
  // One load serves four quads. The lane must be a literal.
  void add(Words weights, const int8_t* values, int quad) {
    const auto w = as<int8x16_t>(weights);
    const int8x16_t x = vld1q_s8(values + quad / 4 * 16);
    if (quad % 4 == 0) sum = vdotq_laneq_s32(sum, w, x, 0);
    if (quad % 4 == 1) sum = vdotq_laneq_s32(sum, w, x, 1);
    if (quad % 4 == 2) sum = vdotq_laneq_s32(sum, w, x, 2);
    if (quad % 4 == 3) sum = vdotq_laneq_s32(sum, w, x, 3);
  }
  void add(Words weights, Words x) { sum = vdotq_s32(sum, as<int8x16_t>(weights), as<int8x16_t>(x)); }
  Ints total() const { return as<Ints>(sum); }
};

}  // namespace gllm::cpu::GLLM_ISA
