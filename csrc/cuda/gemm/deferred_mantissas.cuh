// K-quants and IQ formats have one f16 scale for a row of a weight k-block, and a small integer for each group. Their
// product does not fit a bf16, but it does without the f16's mantissa. So the weights leave that mantissa out, and the
// accumulators count in units of it, which change with each k-block:
//
//     acc = acc * (previous mantissa / mantissa) + (W / mantissa) x          y = acc * last mantissa
#pragma once

#include "cuda/dequant/scales.cuh"

namespace gllm::cuda {

// This holds the units of a row tile's accumulators, for the lane's two rows.
class DeferredMantissas {
 public:
  // Call this before the MMAs of each weight k-block.
  template <class Fragment, int Count>
  __device__ void change_to(const Fragment& w_block, float4 (&acc)[Count]) {
    const Mantissas& next = w_block.values.mantissas;
    units_ = {units_.x * next.reciprocals[0], units_.y * next.reciprocals[1]};
    apply(acc);
    units_ = {next.values[0], next.values[1]};
  }

  // Call this after the last MMA.
  template <int Count>
  __device__ void apply(float4 (&acc)[Count]) const {
#pragma unroll
    for (float4& four : acc) four = {four.x * units_.x, four.y * units_.x, four.z * units_.y, four.w * units_.y};
  }

 private:
  float2 units_ = {1, 1};
};

}  // namespace gllm::cuda
