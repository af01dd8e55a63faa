// Barriers, simdgroup functions and simdgroup matrices.
#pragma once

#include "functions.h"
#include "runtime.h"

namespace emulator {

// Metal's simdgroup functions take neither bool, bfloat nor 64-bit integers.
template <class T>
constexpr EMULATOR_CONSTANT bool is_lane_value =
    is_one_of<T, char, int8_t, uchar, short, ushort, int, uint, half, float>;

// The type of 32 bits in which a value goes to the runtime.
template <class T>
using Wide = metal::conditional_t<is_real<T>, float, metal::conditional_t<metal::is_same_v<T, uint>, uint, int>>;

template <class T>
T combined(Operation operation, T value) {
  const Number number = is_real<T> ? Number::kFloat : metal::is_same_v<T, uint> ? Number::kUnsigned : Number::kSigned;
  return T(as_type<Wide<T>>(combine(operation, number, as_type<uint>(Wide<T>(value)))));
}

inline int lane() { return attribute(Attribute::thread_index_in_simdgroup, 0); }

}  // namespace emulator

namespace metal {

enum class mem_flags {
  mem_none = 0,
  mem_device = emulator::kDeviceFence,
  mem_threadgroup = emulator::kThreadgroupFence
};
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags flags) {
  emulator::barrier(emulator::Operation::kThreadgroupBarrier, int(flags));
}
inline void simdgroup_barrier(mem_flags flags) {
  emulator::barrier(emulator::Operation::kSimdgroupBarrier, int(flags));
}

#define EMULATOR_COMBINE(name, operation)                               \
  template <class T, emulator::Require<emulator::is_lane_value<T>> = 0> \
  T name(T value) {                                                     \
    return emulator::combined(emulator::Operation::operation, value);   \
  }                                                                     \
  EMULATOR_VECTOR_1(name)
EMULATOR_COMBINE(simd_sum, kSum)
EMULATOR_COMBINE(simd_max, kMax)
EMULATOR_COMBINE(simd_min, kMin)
EMULATOR_COMBINE(simd_prefix_exclusive_sum, kPrefixExclusiveSum)
EMULATOR_COMBINE(simd_prefix_inclusive_sum, kPrefixInclusiveSum)
#undef EMULATOR_COMBINE

inline bool simd_any(bool value) { return simd_max(int(value)); }
inline bool simd_all(bool value) { return simd_min(int(value)); }

#define EMULATOR_SHUFFLE(name, source_lane)                                        \
  template <class T, emulator::Require<emulator::is_lane_value<T>> = 0>            \
  T name(T value, ushort n) {                                                      \
    using W = emulator::Wide<T>;                                                   \
    const int lane = emulator::lane();                                             \
    return T(as_type<W>(emulator::shuffle(as_type<uint>(W(value)), source_lane))); \
  }                                                                                \
  EMULATOR_VECTOR_FORM(name, (vec<T, N, P> a, ushort n), a[i], n)
EMULATOR_SHUFFLE(simd_shuffle, n)
EMULATOR_SHUFFLE(simd_broadcast, n)
EMULATOR_SHUFFLE(simd_shuffle_xor, lane ^ n)
EMULATOR_SHUFFLE(simd_shuffle_down, lane + n < 32 ? lane + n : lane)
EMULATOR_SHUFFLE(simd_shuffle_up, lane >= n ? lane - n : lane)
#undef EMULATOR_SHUFFLE

template <class T>
T quad_sum(T value) {
  value += simd_shuffle_xor(value, 1);
  return value + simd_shuffle_xor(value, 2);
}

template <class T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(emulator::is_real<T> && Columns == 8 && Rows == 8, "Metal has only 8 x 8 matrices of real numbers");

  simdgroup_matrix() = default;

  explicit simdgroup_matrix(T diagonal) {
    const int lane = emulator::lane();
    const int offset = emulator::fragment_row(lane) - emulator::fragment_column(lane);
    EMULATOR_FOR_EACH(i, 2) pair_[i] = i == offset ? diagonal : T(0);
  }

  EMULATOR_THREAD vec<T, 2>& thread_elements() EMULATOR_THREAD { return pair_; }

  vec<T, 2> pair_;
};

using simdgroup_float8x8 = simdgroup_matrix<float, 8>;
using simdgroup_half8x8 = simdgroup_matrix<half, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8>;

template <class T, int Columns, int Rows = Columns, class U>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  simdgroup_matrix<T, Columns, Rows> result;
  result.pair_ = T(value);
  return result;
}

template <class D, class A, class B, class C>
void simdgroup_multiply_accumulate(simdgroup_matrix<D, 8>& d, simdgroup_matrix<A, 8> a, simdgroup_matrix<B, 8> b,
                                   simdgroup_matrix<C, 8> c) {
  const emulator::Fragment sum =
      emulator::multiply_accumulate({a.pair_.x, a.pair_.y}, {b.pair_.x, b.pair_.y}, {c.pair_.x, c.pair_.y});
  d.pair_ = vec<D, 2>(sum.first, sum.second);
}

template <class D, class A, class B>
void simdgroup_multiply(simdgroup_matrix<D, 8>& d, simdgroup_matrix<A, 8> a, simdgroup_matrix<B, 8> b) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<float, 8>(0));
}

}  // namespace metal

namespace emulator {

// The offsets of the calling lane's two elements in a matrix in memory.
inline ulong2 fragment_offsets(ulong address, ulong stride, ulong2 origin, bool transpose) {
  const int lane = begin_matrix_access(address, stride);
  const ulong row_step = transpose ? 1 : stride, column_step = transpose ? stride : 1;
  const ulong first =
      origin.y * stride + origin.x + fragment_row(lane) * row_step + fragment_column(lane) * column_step;
  return ulong2(first, first + column_step);
}

}  // namespace emulator

namespace metal {

#define EMULATOR_MATRIX_ACCESS(space)                                                                        \
  template <class T>                                                                                         \
  void simdgroup_load(simdgroup_matrix<T, 8>& m, const space T* source, ulong stride = 8, ulong2 origin = 0, \
                      bool transpose = false) {                                                              \
    const ulong2 at = emulator::fragment_offsets(ulong(source), stride, origin, transpose);                  \
    m.pair_ = vec<T, 2>(source[at.x], source[at.y]);                                                         \
  }                                                                                                          \
  template <class T>                                                                                         \
  void simdgroup_store(simdgroup_matrix<T, 8> m, space T* target, ulong stride = 8, ulong2 origin = 0,       \
                       bool transpose = false) {                                                             \
    const ulong2 at = emulator::fragment_offsets(ulong(target), stride, origin, transpose);                  \
    target[at.x] = m.pair_.x;                                                                                \
    target[at.y] = m.pair_.y;                                                                                \
  }
EMULATOR_EACH_SHARED_SPACE(EMULATOR_MATRIX_ACCESS)
#undef EMULATOR_MATRIX_ACCESS

}  // namespace metal
