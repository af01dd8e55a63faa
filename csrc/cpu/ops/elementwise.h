// One loop serves every elementwise function.
#pragma once

#include "cpu/isa/exp.h"
#include "cpu/ops/row.h"

namespace gllm::cpu::GLLM_ISA {

inline Floats silu(Floats x) { return x / (1.0f + fast_exp(at_most(89.0f, -x))); }

// Near zero 1 - e^-2x cancels, and Taylor's series takes over.
inline Floats hyperbolic_tangent(Floats x) {
  const Floats size = magnitude(x), small = fast_exp(-2.0f * size);
  const Floats series = size * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
  const Floats result = size < 0.25f ? series : (1.0f - small) / (1.0f + small);
  return as<Floats>(as<Words>(result) | (as<Words>(x) & 0x80000000));
}

template <Function F>
inline Floats evaluate(Floats factor, Floats a, Floats b) {
  if constexpr (F == Function::scale) return factor * a;
  if constexpr (F == Function::relu) return activate(Activation::relu, a);
  if constexpr (F == Function::silu) return silu(a);
  if constexpr (F == Function::gelu) return activate(Activation::gelu, a);
  if constexpr (F == Function::gelu_tanh) return activate(Activation::gelu_tanh, a);
  if constexpr (F == Function::tanh) return hyperbolic_tangent(a);
  if constexpr (F == Function::exp) return exponential(a);
  if constexpr (F == Function::add) return a + b;
  if constexpr (F == Function::subtract) return a - b;
  if constexpr (F == Function::multiply) return a * b;
  if constexpr (F == Function::axpy) return fma(factor, a, b);
  if constexpr (F == Function::swiglu) return silu(a) * b;
}

template <Function F, DType Type>
[[gnu::flatten]] void map_rows(const Elementwise& call) {
  const Floats factor = splat(call.factor);
  for (int64_t row = 0; row < call.rows; ++row) {
    const Row<Type> a(call.a, row), b(call.b, row), out(call.out, row);
    for_each_vector(call.columns, [&](Slice slice) {
      out.prefetch(slice);
      out.set(slice, evaluate<F>(factor, a[slice], is_binary(F) ? b[slice] : Floats{}));
    });
  }
}

// Recurses down the enumeration until F is the call's function.
template <Function F = Function::swiglu>
void elementwise(const Elementwise& call) {
  if (call.function == F) return with_type(call.out.type, [&]<DType Type>() { map_rows<F, Type>(call); });
  if constexpr (F != Function{}) elementwise<static_cast<Function>(static_cast<int>(F) - 1)>(call);
}

}  // namespace gllm::cpu::GLLM_ISA
