// Metal's scalar types.
#pragma once

#include "traits.h"

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;

#if defined(__clang__)
// C++ for OpenCL has `half` built in.
#elif defined(__aarch64__) && __GNUC__ < 13
using half = __fp16;
#else
using half = _Float16;
#endif

template <class To, class From>
constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of one size");
  return __builtin_bit_cast(To, value);
}

namespace emulator {

template <class T>
constexpr EMULATOR_CONSTANT bool is_integer =
    is_one_of<T, bool, char, int8_t, uchar, short, ushort, int, uint, long, ulong>;

}  // namespace emulator

// As in Metal, it widens to float implicitly, and a float narrows to it only by a cast.
class bfloat {
 public:
  bfloat() = default;
  constexpr explicit bfloat(float value) : bits_(round_bits_(as_type<uint>(value))) {}
  template <class T, emulator::Require<emulator::is_integer<T>> = 0>
  constexpr bfloat(T value) : bfloat(float(value)) {}

  constexpr operator float() const { return as_type<float>(uint(bits_) << 16); }
  EMULATOR_WITH_SPACES(operator float() const __constant;)
  constexpr bfloat operator-() const { return bfloat(-float(*this)); }

#define EMULATOR_OPERATOR(op)                                            \
  template <class T, emulator::Require<metal::is_same_v<T, bfloat>> = 0> \
  friend constexpr T operator op(T a, T b) {                             \
    return bfloat(float(a) op float(b));                                 \
  }                                                                      \
  template <class T>                                                     \
  constexpr void operator op## = (T other) {                             \
    *this = bfloat(float(*this) op float(other));                        \
  }
  EMULATOR_OPERATOR(+)
  EMULATOR_OPERATOR(-)
  EMULATOR_OPERATOR(*)
  EMULATOR_OPERATOR(/)
#undef EMULATOR_OPERATOR

 private:
  static constexpr ushort round_bits_(uint bits) {
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  ushort bits_;
};

namespace emulator {

template <class T>
constexpr EMULATOR_CONSTANT bool is_real = is_one_of<T, float, half, bfloat>;

template <class T>
constexpr EMULATOR_CONSTANT bool is_scalar = is_integer<T> || is_real<T> || __is_enum(T);

}  // namespace emulator

namespace metal {

template <class T>
struct is_integral : bool_constant<emulator::is_integer<remove_cv_t<T>>> {};
template <class T>
constexpr EMULATOR_CONSTANT bool is_integral_v = is_integral<T>::value;

template <class T>
struct numeric_limits;

#define EMULATOR_LIMITS(T, largest)                                  \
  template <>                                                        \
  struct numeric_limits<T> {                                         \
    static constexpr T max() { return T(largest); }                  \
    static constexpr T lowest() { return T(-largest); }              \
    static constexpr T infinity() { return T(__builtin_inff()); }    \
    static constexpr T quiet_NaN() { return T(__builtin_nanf("")); } \
  };
EMULATOR_LIMITS(float, 0x1.fffffep127f)
EMULATOR_LIMITS(half, 65504.0f)
EMULATOR_LIMITS(bfloat, 0x1.fep127f)
#undef EMULATOR_LIMITS

}  // namespace metal
