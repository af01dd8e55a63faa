// Views a row of f32, f16 or bf16 as vectors of f32. for_each_vector maps over a row, and reduce_row reduces it.
#pragma once

#include "cpu/isa/convert.h"
#include "gllm/operators.h"

namespace gllm::cpu::GLLM_ISA {

// This stands for a type that is known only at run time, which costs a predictable branch for each vector.
inline constexpr DType kAnyType = DType::none;

// A Slice is the part of a row that one vector holds. All but a row's last are full.
struct Slice {
  int64_t first;
  int64_t count = kLanes;
};

template <DType Type>
class Row {
 public:
  Row(void* array, DType type, int64_t first) : array_(array), type_(type), first_(first) {}
  Row(const Rows& array, int64_t row) : Row(array.data, array.type, row * array.stride) {}

  Floats operator[](Slice slice) const { return load_floats(array_, type(), first_ + slice.first, slice.count); }
  void set(Slice slice, Floats x) const { store_floats(array_, type(), first_ + slice.first, slice.count, x); }
  // Asks early for a line that set() will write.
  void prefetch(Slice slice) const {
    __builtin_prefetch(static_cast<uint8_t*>(array_) + (first_ + slice.first) * element_bytes(type()) + 1024, 1);
  }

 private:
  DType type() const { return Type == kAnyType ? type_ : Type; }

  void* array_;
  DType type_;
  int64_t first_;
};

// Calls body.operator()<type>().
template <class Body>
inline void with_type(DType type, Body body) {
  if (type == DType::f32) {
    body.template operator()<DType::f32>();
  } else if (type == DType::f16) {
    body.template operator()<DType::f16>();
  } else {
    body.template operator()<DType::bf16>();
  }
}

// The body is compiled twice, so that the loop's copy knows that its vectors are full.
template <class Body>
inline void for_each_vector(int64_t columns, Body body) {
  int64_t first = 0;
#pragma GCC unroll 2
  for (; first + kLanes <= columns; first += kLanes) body(Slice{first});
  if (first < columns) body(Slice{first, columns - first});
}

// Returns the vector whose lane i is lane Pick(i) of a and b, laid end to end.
template <auto Pick, int... Lane>
inline Floats shuffle_lanes(Floats a, Floats b) {
  if constexpr (sizeof...(Lane) == kLanes) {
    return __builtin_shufflevector(a, b, Pick(Lane)...);
  } else {
    return shuffle_lanes<Pick, Lane..., sizeof...(Lane)>(a, b);
  }
}

template <int Odd>
constexpr int alternate_lane(int lane) {
  return 2 * lane + Odd;
}

// Adds neighbouring lanes. The sums of a fill the first half of the result, and those of b the second.
inline Floats pairwise_sums(Floats a, Floats b) {
  return shuffle_lanes<alternate_lane<0>>(a, b) + shuffle_lanes<alternate_lane<1>>(a, b);
}

struct Sum {
  static constexpr float kIdentity = 0;

  template <class T>
  static T combine(T a, T b) {
    return a + b;
  }
};

struct Max {
  static constexpr float kIdentity = -__builtin_inff();

  // Both overloads keep NaN, the one value that differs from itself. A lane with all its bits set is a NaN.
  static double combine(double a, double b) { return b > a || __builtin_isnan(b) ? b : a; }
  static Floats combine(Floats a, Floats b) {
    return as<Floats>(as<Ints>(b > a ? b : a) | (b != b));  // NOLINT(misc-redundant-expression)
  }
};

template <int Distance>
constexpr int partner_lane(int lane) {
  return lane ^ Distance;
}

template <class Monoid, int Distance = kLanes / 2>
inline float horizontal_reduce(Floats x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return horizontal_reduce<Monoid, Distance / 2>(Monoid::combine(x, shuffle_lanes<partner_lane<Distance>>(x, x)));
  }
}

// Combines term(slice) from `first` to `end`. Four chains hide the latency of an addition.
template <class Monoid, class Term>
inline float reduce_range(int64_t first, int64_t end, Term term) {
  static constexpr int32_t kLaneIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Floats identity = splat(Monoid::kIdentity);
  Floats chains[] = {identity, identity, identity, identity};
  for (; first + 4 * kLanes <= end; first += 4 * kLanes) {
    GLLM_UNROLL
    for (int i = 0; i < 4; ++i) chains[i] = Monoid::combine(chains[i], term(Slice{first + i * kLanes}));
  }
  Floats total = Monoid::combine(Monoid::combine(chains[0], chains[1]), Monoid::combine(chains[2], chains[3]));
  for (; first < end; first += kLanes) {
    const auto left = static_cast<int32_t>(end - first);
    total = Monoid::combine(total, load<Ints>(kLaneIndices) < left ? term(Slice{first, left}) : identity);
  }
  return horizontal_reduce<Monoid>(total);
}

// Reduces a whole row. Its chunks are combined in double, so that a long sum does not round its terms away.
template <class Monoid, class Term>
inline float reduce_row(int64_t columns, Term term) {
  constexpr int kChunk = 256 * kLanes;
  double total = Monoid::kIdentity;
  for (int64_t first = 0; first < columns; first += kChunk) {
    total = Monoid::combine(
        total, double{reduce_range<Monoid>(first, first + kChunk < columns ? first + kChunk : columns, term)});
  }
  return static_cast<float>(total);
}

}  // namespace gllm::cpu::GLLM_ISA
