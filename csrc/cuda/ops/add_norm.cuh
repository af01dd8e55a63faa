// A block does an AddNorm for one token. A thread reads and writes only its own vecs, so `out` may be `x`.
#pragma once

#include "cuda/ops/add_norm.h"
#include "cuda/ops/row_group.cuh"

namespace gllm::cuda {

__device__ inline float rms_normalizer(float sum_of_squares, uint32_t columns, float eps) {
  const float variance = eps + sum_of_squares / static_cast<float>(columns);
  return variance == 0 ? 0 : rsqrtf(variance);
}

__device__ inline void add_and_normalize(const AddNorm& call, int64_t token) {
  const RowGroup group(blockDim.x);
  const Row residual(call.residual, DType::f32, token * call.columns),
      out(call.out, call.out_type, token * call.columns);
  const auto normalized = [](const Vec& vec, VecRange range, const RmsWeight& norm, float normalizer) {
    if (norm.data == nullptr) return vec;
    const Vec weight = Row(norm.data, norm.type, 0)[range];
    return make_vec([&](int i) { return vec[i] * normalizer * (weight[i] + norm.offset); });
  };

  // Each pass goes one stage further, and all but the last add up the squares for the next norm. A loop keeps the code
  // small, since every load has a branch for each type.
  enum Pass { kBranch, kResidual, kOut };
  float normalizers[2] = {};
  Vec first_sum = {};  // Up to 4096 columns are thus not read again.
#pragma unroll 1
  for (int pass = call.branch_norm.data != nullptr ? kBranch : kResidual; pass <= kOut; ++pass) {
    float squares = 0;
    group.for_each_vec(call.columns, [&](VecRange range) {
      const bool is_first = range.first == group.rank() * kVecElems;
      const bool is_stored = pass == kOut && (is_first || call.residual != nullptr);
      // This load goes first, since it has no conversion that would wait for it.
      Vec vec = {}, old = {};
      if (pass == kOut && is_first) {
        old = first_sum;
      } else if (pass != kBranch && call.residual != nullptr) {
        old = residual[range];
      }
#pragma unroll 2
      for (uint32_t term = 0; term < (is_stored ? 0 : call.terms); ++term) {
        const int64_t row = token * call.terms + term;
        const float factor = call.mixture != nullptr ? call.mixture[row] : 1;
        const Vec x = Row(call.x, call.x_type, row * call.columns)[range];
        vec = make_vec([&](int i) { return fmaf(factor, x[i], vec[i]); });
      }
      if (pass != kBranch && !is_stored) vec = normalized(vec, range, call.branch_norm, normalizers[0]);
      vec = make_vec([&](int i) { return vec[i] + old[i]; });
      if (is_first) first_sum = vec;
      if (pass == kResidual && call.residual != nullptr) residual.set(range, vec);
      if (pass == kOut) out.set(range, normalized(vec, range, call.norm, normalizers[1]));
      float part = 0;  // A vec is summed apart from the total, which would round more of each term away.
#pragma unroll
      for (const float value : vec.values) part = fmaf(value, value, part);
      squares += part;
    });
    if (pass == kOut) return;
    squares = group.combine<Sum>(squares);
    if (pass == kBranch) normalizers[0] = rms_normalizer(squares, call.columns, call.branch_norm.eps);
    if (pass == kResidual) normalizers[1] = rms_normalizer(squares, call.columns, call.norm.eps);
  }
}

}  // namespace gllm::cuda
