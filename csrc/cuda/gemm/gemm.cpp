#include "cuda/gemm/gemm.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "cuda/gemm/passes.h"
#include "cuda/gemm/problem.h"
#include "cuda/tensor_map.h"

namespace gllm::cuda {
namespace {

constexpr std::string_view kTargets[kFamilyCount] = {GLLM_GEMM_TARGETS};
constexpr int64_t kMostOfAnything = int64_t{1} << 30;  // Kernels count rows, tokens and jobs in 32 bits.

template <int Index = 0>
const void* find_kernel(const Tiling& tiling, FormatId format, Real type) {
  constexpr auto kFamily = static_cast<Family>(Index);
  if constexpr (Index + 1 < kFamilyCount) {
    if (tiling.family != kFamily) return find_kernel<Index + 1>(tiling, format, type);
  }
  if constexpr (kTargets[Index].empty()) {
    throw std::invalid_argument("this family of kernels was not built");
  } else {
    if constexpr (kFamily >= Family::sm80) {
      if (type == Real::f32) return find_gemm_kernel<kFamily, Real::f32>(format, tiling.tokens);
      if (type == Real::bf16) return find_gemm_kernel<kFamily, Real::bf16>(format, tiling.tokens);
    }
    return find_gemm_kernel<kFamily, Real::f16>(format, tiling.tokens);
  }
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Problem describe(const Linear& call, const GemmPlan& plan) {
  const Tiling& tiling = plan.tiling;
  const PackedMatrix& weight = call.weight;
  const int64_t records = ceil_div(weight.columns, kRecordColumns);
  const int64_t row_blocks = ceil_div(weight.rows, tiling.rows), token_tiles = ceil_div(call.tokens, tiling.tokens);
  require(plan.parts > 0 && ceil_div(records, ceil_div(records, plan.parts)) == plan.parts, "a part of K is empty");
  require(plan.cluster == 1 || (plan.cluster == 2 && is_persistent(tiling.family) && row_blocks % 2 == 0),
          "the rows cannot be dealt to clusters of that size");
  require(std::max({weight.rows, call.tokens, row_blocks * token_tiles}) <= kMostOfAnything / plan.parts,
          "on CUDA a product has at most 2^30 tokens, outputs and tiles");
  require(plan.routing.chosen == nullptr || (plan.parts == 1 && std::cmp_equal(plan.routing.run_tokens, tiling.tokens)),
          "a run of tokens must be one tile, over all of K");

  const auto narrow = [](int64_t number) { return static_cast<uint32_t>(number); };
  return {.call = call,
          .routing = plan.routing,
          .pitch = narrow(is_dense(weight.format) ? dense_pitch(weight.columns) : weight.columns),
          .tiles = narrow(ceil_div(weight.rows, kTileRows)),
          .panels = narrow(ceil_div(weight.columns, panel_columns(weight.format))),
          .part_panels = narrow(ceil_div(records, plan.parts) * kRecordColumns / panel_columns(weight.format)),
          .tile_tokens = narrow(tiling.tokens),
          .stages = narrow(tiling.stages),
          .weight_stages = narrow(tiling.weight_stages),
          .cluster = narrow(plan.cluster),
          .row_clusters = narrow(row_blocks / plan.cluster),
          .token_tiles = narrow(token_tiles),
          .jobs = narrow(row_blocks * token_tiles * plan.parts)};
}

int64_t tf32_floats(const Problem& problem) {
  return problem.call.type == Real::f32 ? problem.call.tokens * problem.pitch : 0;
}

TensorMaps map_operands(const Problem& problem, Real type) {
  const Linear& call = problem.call;
  TensorMaps maps{};
  maps.x =
      map_rows(call.x, call.tokens, int64_t{problem.pitch} * bytes_of(type), problem.tile_tokens / problem.cluster);
  if (is_dense(call.weight.format)) {
    const int64_t rows = int64_t{problem.routing.matrices - 1} * problem.tiles * kTileRows + call.weight.rows;
    maps.dense_weight = map_rows(call.weight.data, rows, row_bytes(call.weight.format, problem.pitch), kTileRows);
  }
  return maps;
}

}  // namespace

std::string_view gemm_targets(Family family) { return kTargets[static_cast<int>(family)]; }

int64_t gemm_workspace(const Linear& call, const GemmPlan& plan) {
  const int64_t activations = tf32_floats(describe(call, plan));
  return activations + (plan.parts > 1 ? plan.parts * call.tokens * call.weight.rows : 0);
}

void gemm(const Linear& call, const GemmPlan& plan, float* workspace, const Queue& queue) {
  const Tiling& tiling = plan.tiling;
  const void* kernel = find_kernel(tiling, call.weight.format, call.type);
  queue.allow_all_shared_memory(kernel);  // This also gives a new thread the context that encoding a map needs.

  Problem problem = describe(call, plan);
  float* part_sums = workspace + tf32_floats(problem);
  if (call.type == Real::f32) {
    prepare_tf32(static_cast<const float*>(call.x), tf32_floats(problem), workspace, queue);
    problem.call.x = workspace;
  }
  if (plan.parts > 1) {
    problem.call.y = part_sums;
    problem.call.type = Real::f32;
    problem.call.bias = nullptr;
    problem.call.activation = Activation::none;
  }

  Queue::Shape shape = {problem.jobs, tiling.threads, tiling.shared_bytes};
  TensorMaps maps{};
  if (is_persistent(tiling.family)) {
    maps = map_operands(problem, call.type);
    shape.blocks =
        std::min<int64_t>(problem.jobs, std::max(queue.sm_count() / plan.cluster, 1) * int64_t{plan.cluster});
    shape.cluster = plan.cluster;
    shape.is_early = true;
  }
  void* arguments[] = {&problem, &maps};
  queue.launch_untyped(kernel, shape, arguments);
  if (plan.parts > 1) sum_parts(call, part_sums, plan.parts, shape.is_early, queue);
}

}  // namespace gllm::cuda
