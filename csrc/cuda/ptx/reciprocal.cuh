// This is the reciprocal of the special function unit.
#pragma once

namespace gllm::cuda::ptx {

// It is within an ulp, and takes a subnormal for 0.
__device__ inline float approximate_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

}  // namespace gllm::cuda::ptx
