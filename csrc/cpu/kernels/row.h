// A row of f32, f16 or bf16 as vectors of f32, and the two ways to walk along one.
#pragma once

#include "cpu/kernels/reals.h"
#include "gllm/operators.h"

namespace gllm::cpu::GLLM_ISA {

// A type that is known only at run time. It costs a predictable branch for each vector.
inline constexpr Real kAnyType = Real::none;

// Where a vector lies in its row. All but a row's last are full.
struct Span {
  int64_t first;
  int64_t count = kLanes;
};

template <Real Type>
class Row {
 public:
  Row(void* array, Real type, int64_t first) : array_(array), type_(type), first_(first) {}
  Row(const Rows& array, int64_t row) : Row(array.data, array.type, row * array.stride) {}

  Floats operator[](Span span) const { return load_reals(array_, type(), first_ + span.first, span.count); }
  void set(Span span, Floats x) const { store_reals(array_, type(), first_ + span.first, span.count, x); }

 private:
  Real type() const { return Type == kAnyType ? type_ : Type; }

  void* array_;
  Real type_;
  int64_t first_;
};

// Calls body.operator()<type>().
template <class Body>
inline void with_type(Real type, Body body) {
  if (type == Real::f32) {
    body.template operator()<Real::f32>();
  } else if (type == Real::f16) {
    body.template operator()<Real::f16>();
  } else {
    body.template operator()<Real::bf16>();
  }
}

// The body is compiled twice, so that the loop's copy knows that its vectors are full.
template <class Body>
inline void for_each_span(int64_t columns, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= columns; first += kLanes) body(Span{first});
  if (first < columns) body(Span{first, columns - first});
}

// The vector whose lane i is lane Pick(i) of a and b, laid end to end.
template <auto Pick, int... Lane>
inline Floats pick_lanes(Floats a, Floats b) {
  if constexpr (sizeof...(Lane) == kLanes) {
    return __builtin_shufflevector(a, b, Pick(Lane)...);
  } else {
    return pick_lanes<Pick, Lane..., sizeof...(Lane)>(a, b);
  }
}

struct Sum {
  static constexpr float kIdentity = 0;
  static Floats combine(Floats a, Floats b) { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -__builtin_inff();
  // NOLINTNEXTLINE(misc-redundant-expression): b != b finds NaN
  static Floats combine(Floats a, Floats b) { return (b > a) | (b != b) ? b : a; }
};

template <int Distance>
constexpr int partner_lane(int lane) {
  return lane ^ Distance;
}

template <class Monoid, int Distance = kLanes / 2>
inline float fold_lanes(Floats x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return fold_lanes<Monoid, Distance / 2>(Monoid::combine(x, pick_lanes<partner_lane<Distance>>(x, x)));
  }
}

// Combines term(span) along a row. Four chains hide the latency of an addition, and they start afresh every so often,
// so that a long sum does not round its terms away.
template <class Monoid, class Term>
inline float fold(int64_t columns, Term term) {
  constexpr int kChains = 4, kStride = kChains * kLanes, kRun = 64 * kStride;
  const Floats identity = splat(Monoid::kIdentity);
  Floats total = identity;
  int64_t first = 0;
  while (first + kStride <= columns) {
    Floats chains[kChains] = {identity, identity, identity, identity};
    for (const int64_t end = first + kRun < columns ? first + kRun : columns; first + kStride <= end;
         first += kStride) {
      GLLM_UNROLL
      for (int i = 0; i < kChains; ++i) chains[i] = Monoid::combine(chains[i], term(Span{first + i * kLanes}));
    }
    const Floats run = Monoid::combine(Monoid::combine(chains[0], chains[1]), Monoid::combine(chains[2], chains[3]));
    total = Monoid::combine(total, run);
  }
  static constexpr int32_t kLaneIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  for (; first < columns; first += kLanes) {
    const auto left = static_cast<int32_t>(columns - first);
    total = Monoid::combine(total, load<Ints>(kLaneIndices) < left ? term(Span{first, left}) : identity);
  }
  return fold_lanes<Monoid>(total);
}

}  // namespace gllm::cpu::GLLM_ISA
