// The sets of values that a code can stand for, and how a weight, in units of its scale, finds the nearest.
//
// Each has `nearest`, which the searches call, and `code`, which gives the bits to store.
#pragma once

#include "cpu/kernels/reals.h"
#include "cpu/quantize/task.h"

namespace gllm::cpu::GLLM_ISA::rounding {

template <class Vector>
inline Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}
template <class Vector>
inline Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

inline Floats abs(Floats x) { return as<Floats>(as<Words>(x) & 0x7fffffff); }
inline Words sign_bit(Floats x) { return as<Words>(x) & 0x80000000; }
inline Floats with_sign(Floats magnitude, Floats of) { return as<Floats>(as<Words>(magnitude) | sign_bit(of)); }
inline Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }

// Magnitudes are ordered as their bits are, with NaN above all others.
inline Floats at_most(float bound, Floats magnitude) {
  return as<Floats>(min(as<Ints>(magnitude), as<Ints>(splat(bound))));
}

// A scale that is too small to invert rounds every weight to zero.
inline Floats inverse_of(Floats scale) {
  const Floats inverse = 1 / scale;
  return abs(inverse) < __builtin_inff() ? inverse : Floats{};
}

inline Words f16_bits(Floats x) {
  HalfWords halves;
  store_f16(&halves, x);
  return widen_u16(&halves);
}

inline Floats rounded_to_f16(Floats x) {
  HalfWords halves;
  store_f16(&halves, x);
  return load_f16(&halves);
}

// The integers in a range. Adding kRounder leaves the nearest in a float's low bits, where it is clamped as an integer.
// That is quicker than clamping floats, and brings even NaN into range.
struct Uniform {
  static constexpr float kRounder = 0x1.8p23f;
  Ints low, high;
  int zero;

  explicit Uniform(Range range, int zero = 0)
      : low(as<Ints>(splat(kRounder)) + range.low), high(as<Ints>(splat(kRounder)) + range.high), zero(zero) {}

  Ints shifted(Floats t) const { return min(max(as<Ints>(t + kRounder), low), high); }
  Floats nearest(Floats t) const { return as<Floats>(shifted(t)) - kRounder; }
  Words code(Floats t) const { return as<Words>(shifted(t) - as<Ints>(splat(kRounder)) + zero); }
};

// iq4's table is nearly a parabola on each side of zero, so a formula finds a value's place in it to within a sixth of
// a step. The searches make do with that; the codes that are stored compare both neighbours.
struct Iq4 {
  Words table = repeat(kIq4);

  static Floats place(Floats t) { return t * (0.089f - 0.00022f * at_most(127, abs(t))) + 7.9f; }
  Floats value(Words index) const { return to_float(as<Ints>(shuffle(table, index << 24)) >> 24); }
  Floats nearest(Floats t) const { return value(as<Words>(Uniform({0, 15}).shifted(place(t)))); }
  Words code(Floats t) const {
    const Words below = Uniform({0, 14}).code(place(t) - 0.5f);
    return t + t > value(below) + value(below + 1) ? below + 1 : below;
  }
};

// A sign, an exponent and a mantissa, rounded to nearest even and saturating.
struct Minifloat {
  int bits;
  int mantissa_bits;
  float smallest_normal;
  float largest;

  // The power of two whose last place is the spacing of the values around `magnitude`.
  Floats rounder(Floats magnitude) const {
    const Ints binade = max(as<Ints>(magnitude) & 0x7f800000, as<Ints>(splat(smallest_normal)));
    return as<Floats>(binade + ((23 - mantissa_bits) << 23));
  }
  Floats nearest(Floats t) const {
    const Floats magnitude = at_most(largest, abs(t)), shift = rounder(magnitude);
    return with_sign(magnitude + shift - shift, t);
  }
  Words code(Floats t) const {
    const Floats magnitude = at_most(largest, abs(t)), shift = rounder(magnitude);
    const Words binades = (as<Words>(shift) - as<Words>(rounder(Floats{}))) >> (23 - mantissa_bits);
    return (binades + (as<Words>(magnitude + shift) - as<Words>(shift))) | sign_bit(t) >> (32 - bits);
  }
};

inline constexpr Minifloat kDoubledFp4{4, 1, 2, 12};
inline constexpr Minifloat kE4m3{8, 3, 0x1p-6f, 448};
inline constexpr Minifloat kE5m2{8, 2, 0x1p-14f, 57344};

}  // namespace gllm::cpu::GLLM_ISA::rounding
