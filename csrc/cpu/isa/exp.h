// Computes e^x as 2^n * e^r with |r| <= ln(2) / 2, within 3e-7, for the operators that spend most of their time on it.
#pragma once

#include "cpu/matmul/epilogue.h"

namespace gllm::cpu::GLLM_ISA {

struct SplitExponential {
  Floats mantissa;  // e^r
  Words exponent;   // n + 127, in the low bits
  Floats n;
};

inline SplitExponential split_exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Its last place is 1.
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  return {polynomial(r, 1.0f, 0.99999940f, 0.49999127f, 0.16668396f, 0.04189977f, 0.00824739f), as<Words>(shifted), n};
}

// x must be at most 89. The result is zero below -87.7, and infinite from 88.4, which is a little early.
inline Floats fast_exp(Floats x) {
  const auto [mantissa, exponent, n] = split_exponential(at_least(-88.0f, x));
  return mantissa * as<Floats>(exponent << 23);
}

// Results overflow and underflow where they should, so 2^n is applied as two factors unless the ISA can scale by it.
inline Floats exponential(Floats x) {
  const auto [mantissa, exponent, n] = split_exponential(at_least(-104.0f, at_most(89.0f, x)));
#ifdef __AVX512F__
  return _mm512_scalef_ps(mantissa, n);
#else
  const Words both = exponent + 127, half = both >> 1;
  return mantissa * as<Floats>(half << 23) * as<Floats>((both - half) << 23);
#endif
}

}  // namespace gllm::cpu::GLLM_ISA
