// The part of <metal_type_traits> that the stand-in and the calibration kernels need.
#pragma once

#include "spaces.h"

namespace metal {

template <class T, T V>
struct integral_constant {
  static constexpr EMULATOR_CONSTANT T value = V;
  constexpr operator T() const { return V; }
};
template <bool V>
using bool_constant = integral_constant<bool, V>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <class A, class B>
struct is_same : false_type {};
template <class A>
struct is_same<A, A> : true_type {};
template <class A, class B>
constexpr EMULATOR_CONSTANT bool is_same_v = is_same<A, B>::value;

template <bool Condition, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
  using type = T;
};
template <bool Condition, class T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, class A, class B>
struct conditional {
  using type = B;
};
template <class A, class B>
struct conditional<true, A, B> {
  using type = A;
};
template <bool Condition, class A, class B>
using conditional_t = typename conditional<Condition, A, B>::type;

template <class T>
struct remove_cv {
  using type = T;
};
template <class T>
struct remove_cv<const T> : remove_cv<T> {};
template <class T>
using remove_cv_t = typename remove_cv<T>::type;

}  // namespace metal

namespace emulator {

template <class T, class... Choices>
constexpr EMULATOR_CONSTANT bool is_one_of = (metal::is_same_v<T, Choices> || ...);

template <bool Condition>
using Require = metal::enable_if_t<Condition, int>;

}  // namespace emulator
