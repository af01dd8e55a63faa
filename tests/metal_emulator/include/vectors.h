// Metal's vectors and matrices. They are classes, since a compiler's own vector types lack Metal's constructors.
#pragma once

#include "scalars.h"

// Unrolling lets the compiler keep a vector in registers, where its elements need no checks.
#define EMULATOR_FOR_EACH(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < count; ++i)

namespace emulator {

template <class T, int N>
struct Elements {
  T at_[N];
};

#define EMULATOR_ELEMENTS(N, ...) \
  template <class T>              \
  struct Elements<T, N> {         \
    union {                       \
      T at_[N];                   \
      struct {                    \
        T __VA_ARGS__;            \
      };                          \
    };                            \
  };
EMULATOR_ELEMENTS(2, x, y)
EMULATOR_ELEMENTS(3, x, y, z)
EMULATOR_ELEMENTS(4, x, y, z, w)
#undef EMULATOR_ELEMENTS

}  // namespace emulator

namespace metal {

template <class T, int N, bool Packed = false>
struct alignas(sizeof(T) * (Packed ? 1 : N + (N == 3))) vec : emulator::Elements<T, N> {
  vec() = default;

  template <class U, emulator::Require<emulator::is_scalar<U>> = 0>
  constexpr vec(U value) : emulator::Elements<T, N>{} {
    EMULATOR_FOR_EACH(i, N) this->at_[i] = T(value);
  }

  template <class... U, emulator::Require<N != 1 && sizeof...(U) == N && (emulator::is_scalar<U> && ...)> = 0>
  constexpr vec(U... values) : emulator::Elements<T, N>{T(values)...} {}

  constexpr vec(const vec<T, N, !Packed>& other) : emulator::Elements<T, N>(other) {}

  template <class U, bool P, emulator::Require<!is_same_v<T, U>> = 0>
  constexpr explicit vec(vec<U, N, P> other) : emulator::Elements<T, N>{} {
    EMULATOR_FOR_EACH(i, N) this->at_[i] = T(other.at_[i]);
  }

#define EMULATOR_ELEMENT(space)                                       \
  constexpr space T& operator[](int i) space { return this->at_[i]; } \
  constexpr const space T& operator[](int i) const space { return this->at_[i]; }
  EMULATOR_EACH_WRITABLE_SPACE(EMULATOR_ELEMENT)
#undef EMULATOR_ELEMENT
  EMULATOR_WITH_SPACES(const __constant T& operator[](int i) const __constant;)
  EMULATOR_WITH_SPACES(template <class = void> vec(const __constant vec& other);)

#define EMULATOR_UNARY(op)                             \
  friend constexpr vec operator op(vec a) {            \
    EMULATOR_FOR_EACH(i, N) a.at_[i] = T(op a.at_[i]); \
    return a;                                          \
  }
#define EMULATOR_BINARY(op)                                     \
  friend constexpr vec<T, N> operator op(vec a, vec b) {        \
    EMULATOR_FOR_EACH(i, N) a.at_[i] = T(a.at_[i] op b.at_[i]); \
    return a;                                                   \
  }                                                             \
  constexpr void operator op## = (vec other) { *this = *this op other; }
#define EMULATOR_COMPARISON(op)                                   \
  friend constexpr vec<bool, N> operator op(vec a, vec b) {       \
    vec<bool, N> result = false;                                  \
    EMULATOR_FOR_EACH(i, N) result.at_[i] = a.at_[i] op b.at_[i]; \
    return result;                                                \
  }
  EMULATOR_UNARY(-)
  EMULATOR_UNARY(~)
  EMULATOR_BINARY(+)
  EMULATOR_BINARY(-)
  EMULATOR_BINARY(*)
  EMULATOR_BINARY(/)
  EMULATOR_BINARY(%)
  EMULATOR_BINARY(&)
  EMULATOR_BINARY(|)
  EMULATOR_BINARY(^)
  EMULATOR_BINARY(<<)
  EMULATOR_BINARY(>>)
  EMULATOR_COMPARISON(==)
  EMULATOR_COMPARISON(!=)
  EMULATOR_COMPARISON(<)
  EMULATOR_COMPARISON(<=)
  EMULATOR_COMPARISON(>)
  EMULATOR_COMPARISON(>=)
#undef EMULATOR_UNARY
#undef EMULATOR_BINARY
#undef EMULATOR_COMPARISON
};

template <class T, int Columns, int Rows>
class matrix {
 public:
  matrix() = default;

  template <class U>
  explicit matrix(matrix<U, Columns, Rows> other) {
    EMULATOR_FOR_EACH(i, Columns) columns_[i] = vec<T, Rows>(other[i]);
  }

  vec<T, Rows>& operator[](int i) { return columns_[i]; }
  const vec<T, Rows>& operator[](int i) const { return columns_[i]; }

 private:
  vec<T, Rows> columns_[Columns];
};

using float2x4 = matrix<float, 2, 4>;
using float4x4 = matrix<float, 4, 4>;
using half2x4 = matrix<half, 2, 4>;
using half4x4 = matrix<half, 4, 4>;

}  // namespace metal

#define EMULATOR_VECTORS(T)                     \
  using T##2 = metal::vec<T, 2>;                \
  using T##3 = metal::vec<T, 3>;                \
  using T##4 = metal::vec<T, 4>;                \
  using packed_##T##2 = metal::vec<T, 2, true>; \
  using packed_##T##3 = metal::vec<T, 3, true>; \
  using packed_##T##4 = metal::vec<T, 4, true>;
EMULATOR_VECTORS(bool)
EMULATOR_VECTORS(char)
EMULATOR_VECTORS(uchar)
EMULATOR_VECTORS(short)
EMULATOR_VECTORS(ushort)
EMULATOR_VECTORS(int)
EMULATOR_VECTORS(uint)
EMULATOR_VECTORS(long)
EMULATOR_VECTORS(ulong)
EMULATOR_VECTORS(half)
EMULATOR_VECTORS(bfloat)
EMULATOR_VECTORS(float)
#undef EMULATOR_VECTORS
