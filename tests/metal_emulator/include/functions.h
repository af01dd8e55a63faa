// Metal's arithmetic functions. Each is a set of overloads and not a template, so that a call with mixed types, such as
// min(int, long) or exp(int), is as ambiguous as it is in Metal.
#pragma once

#include "vectors.h"

// These extend a function of one, two or three scalars to vectors. The later vectors may be given as scalars.
#define EMULATOR_VECTOR_FORM(name, parameters, ...)                           \
  template <class T, int N, bool P>                                           \
  auto name parameters {                                                      \
    int i = 0;                                                                \
    vec<decltype(name(__VA_ARGS__)), N> result;                               \
    _Pragma("GCC unroll 4") for (; i < N; ++i) result[i] = name(__VA_ARGS__); \
    return result;                                                            \
  }
#define EMULATOR_VECTOR_1(name) EMULATOR_VECTOR_FORM(name, (vec<T, N, P> a), a[i])
#define EMULATOR_VECTOR_2(name) EMULATOR_VECTOR_FORM(name, (vec<T, N, P> a, emulator::Like<T, N> b), a[i], b[i])
#define EMULATOR_VECTOR_3(name) \
  EMULATOR_VECTOR_FORM(name, (vec<T, N, P> a, emulator::Like<T, N> b, emulator::Like<T, N> c), a[i], b[i], c[i])

#define EMULATOR_REAL_1(name, expression)             \
  inline float name(float x) { return expression; }   \
  inline half name(half x) { return name(float(x)); } \
  EMULATOR_VECTOR_1(name)
#define EMULATOR_REAL_2(name, expression)                               \
  inline float name(float x, float y) { return expression; }            \
  inline half name(half x, half y) { return name(float(x), float(y)); } \
  EMULATOR_VECTOR_2(name)
#define EMULATOR_PREDICATE(name, expression)          \
  inline bool name(float x) { return expression; }    \
  inline bool name(half x) { return name(float(x)); } \
  EMULATOR_VECTOR_1(name)

namespace emulator {

// A vector that takes no part in the deduction of template arguments.
template <class T, int N>
using Like = metal::enable_if_t<N != 0, metal::vec<T, N>>;

}  // namespace emulator

namespace metal {

#define EMULATOR_INTEGER(T)                                                                   \
  constexpr T min(T a, T b) { return b < a ? b : a; }                                         \
  constexpr T max(T a, T b) { return a < b ? b : a; }                                         \
  constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); }                    \
  constexpr T abs(T x) { return x < 0 ? -x : x; }                                             \
  constexpr T select(T a, T b, bool take_b) { return take_b ? b : a; }                        \
  constexpr T popcount(T x) { return __builtin_popcountl(x & ~0ul >> (64 - 8 * sizeof(T))); } \
  constexpr T ctz(T x) { return x ? __builtin_ctzl(x) : 8 * sizeof(T); }
EMULATOR_INTEGER(char)
EMULATOR_INTEGER(uchar)
EMULATOR_INTEGER(short)
EMULATOR_INTEGER(ushort)
EMULATOR_INTEGER(int)
EMULATOR_INTEGER(uint)
EMULATOR_INTEGER(long)
EMULATOR_INTEGER(ulong)
#undef EMULATOR_INTEGER
EMULATOR_VECTOR_1(popcount)

EMULATOR_REAL_1(abs, __builtin_fabsf(x))
EMULATOR_REAL_1(fabs, __builtin_fabsf(x))
EMULATOR_REAL_1(ceil, __builtin_ceilf(x))
EMULATOR_REAL_1(floor, __builtin_floorf(x))
EMULATOR_REAL_1(rint, __builtin_rintf(x))
EMULATOR_REAL_1(round, __builtin_roundf(x))
EMULATOR_REAL_1(trunc, __builtin_truncf(x))
EMULATOR_REAL_1(sign, x > 0 ? 1.0f : x < 0 ? -1.0f : x == 0 ? x : 0.0f)
EMULATOR_REAL_1(sqrt, __builtin_sqrtf(x))
EMULATOR_REAL_1(rsqrt, 1 / __builtin_sqrtf(x))
EMULATOR_REAL_1(exp, __builtin_expf(x))
EMULATOR_REAL_1(exp2, __builtin_exp2f(x))
EMULATOR_REAL_1(log, __builtin_logf(x))
EMULATOR_REAL_1(log2, __builtin_log2f(x))
EMULATOR_REAL_1(sin, __builtin_sinf(x))
EMULATOR_REAL_1(cos, __builtin_cosf(x))
EMULATOR_REAL_1(tanh, __builtin_tanhf(x))

// Metal's min and max of real numbers ignore a NaN, as fmin and fmax do.
EMULATOR_REAL_2(min, y < x || x != x ? y : x)
EMULATOR_REAL_2(max, y > x || x != x ? y : x)
EMULATOR_REAL_2(fmin, min(x, y))
EMULATOR_REAL_2(fmax, max(x, y))
EMULATOR_REAL_2(pow, __builtin_powf(x, y))
EMULATOR_REAL_2(copysign, __builtin_copysignf(x, y))

EMULATOR_PREDICATE(isnan, __builtin_isnan(x))
EMULATOR_PREDICATE(isinf, __builtin_isinf(x))
EMULATOR_PREDICATE(isfinite, __builtin_isfinite(x))
EMULATOR_PREDICATE(signbit, as_type<int>(x) < 0)

#define EMULATOR_REAL(T)                                                \
  inline T clamp(T x, T low, T high) { return min(max(x, low), high); } \
  inline T fma(T a, T b, T c) { return __builtin_fmaf(a, b, c); }       \
  inline T ldexp(T x, int power) { return __builtin_ldexpf(x, power); } \
  inline T select(T a, T b, bool take_b) { return take_b ? b : a; }
EMULATOR_REAL(float)
EMULATOR_REAL(half)
#undef EMULATOR_REAL
EMULATOR_VECTOR_3(clamp)
EMULATOR_VECTOR_3(fma)
EMULATOR_VECTOR_FORM(select, (vec<T, N, P> a, emulator::Like<T, N> b, emulator::Like<bool, N> c), a[i], b[i], c[i])

template <class T, int N, bool P, emulator::Require<emulator::is_real<T>> = 0>
T dot(vec<T, N, P> a, emulator::Like<T, N> b) {
  T sum = 0;
  EMULATOR_FOR_EACH(i, N) sum += a[i] * b[i];
  return sum;
}

// The fast functions are as exact as the precise ones here.
namespace precise {
using metal::cos, metal::exp, metal::exp2, metal::log, metal::log2, metal::pow, metal::rsqrt, metal::sin, metal::sqrt,
    metal::tanh;
}
namespace fast = precise;

}  // namespace metal

#undef EMULATOR_REAL_1
#undef EMULATOR_REAL_2
#undef EMULATOR_PREDICATE
