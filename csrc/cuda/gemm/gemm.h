// This launches the tensor-core GEMMs. The planner chooses which one runs, and how.
#pragma once

#include <cstdint>

#include "cuda/common/routing.h"
#include "cuda/gemm/tile_config.h"
#include "cuda/runtime/launch.h"
#include "gllm/operands.h"

namespace gllm::cuda {

struct GemmPlan {
  TileConfig config;
  int split_k;
  // With split-K, a cluster of split_k blocks adds up the splits. Without it, clusters of 2 multicast x.
  int cluster;
  int sm_count;  // A persistent kernel may take this many SMs.
  bool use_pdl;  // Programmatic dependent launch needs SM90.
  Routing routing = {};
  const uint8_t* metadata = nullptr;  // For a 2:4 weight, the call has the compressed values.
};

// Returns the size of the workspace in floats. Throws std::invalid_argument if the plan cannot carry out the call.
int64_t gemm_workspace(const Linear& call, const GemmPlan& plan);

// Returns the elements in a row of x. With a dense weight, the rows of x are padded as the weight's are.
constexpr int64_t x_pitch(const PackedMatrix& weight, bool is_sparse) {
  return (is_sparse ? 2 : 1) * (is_dense(weight.format) ? dense_pitch(weight.columns) : weight.columns);
}

// In a weight-only GEMM, x must have the input's type. A low-precision GEMM takes any, and quantizes it.
void gemm(const Linear& call, const GemmPlan& plan, float* workspace, const Stream& stream);

}  // namespace gllm::cuda
