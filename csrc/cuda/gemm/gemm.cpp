#include "cuda/gemm/gemm.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "cuda/gemm/activations.h"
#include "cuda/gemm/params.h"
#include "cuda/gemm/passes.h"
#include "cuda/runtime/instances.h"
#include "cuda/runtime/tensor_map.h"

namespace gllm::cuda {
namespace {

constexpr int64_t kMaxCount = int64_t{1} << 30;  // Kernels count rows, tokens and work tiles in 32 bits.

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

GemmParams make_params(const Linear& call, const GemmPlan& plan) {
  const TileConfig& config = plan.config;
  const GemmTraits& traits = config.traits;
  const PackedMatrix& weight = call.weight;
  const int64_t w_blocks = ceil_div(weight.columns, traits.w_block_columns());
  const int64_t k_tiles = ceil_div(weight.columns, kPackedTileColumns);
  const int64_t row_blocks = ceil_div(weight.rows, config.rows), token_tiles = ceil_div(call.tokens, config.tokens);
  require(plan.split_k > 0 && ceil_div(k_tiles, ceil_div(k_tiles, plan.split_k)) == plan.split_k,
          "a split of K is empty");
  const bool reduces_in_cluster = config.can_reduce_in_cluster() && plan.split_k > 1 && plan.cluster != 1;
  const int multicast = reduces_in_cluster ? 1 : plan.cluster;
  require(!reduces_in_cluster || (plan.cluster == plan.split_k && plan.cluster <= kMaxClusterBlocks),
          "clusters that add up split-K have a block for each split, and at most 8");
  require(multicast == 1 || (multicast == 2 && config.can_multicast() && row_blocks % 2 == 0),
          "the rows cannot be divided among clusters of that size");
  require(std::max({weight.rows, call.tokens, row_blocks * token_tiles}) <= kMaxCount / plan.split_k,
          "on CUDA a matmul has at most 2^30 tokens, outputs and tiles");
  require(plan.routing.expert_ids == nullptr ||
              (plan.split_k == 1 && std::cmp_equal(plan.routing.block_tokens, config.tokens)),
          "a block of tokens must be one tile, without split-K");
  require(plan.routing.expert_ids == nullptr || !(traits.is_low_precision() || traits.is_sparse),
          "experts take only weight-only inputs, and no 2:4 weights");
  require(traits.is_low_precision() || traits.type() == call.type, "a weight-only input must be the type of x");

  const auto to_u32 = [](int64_t number) { return static_cast<uint32_t>(number); };
  return {.call = call,
          .routing = plan.routing,
          .metadata = plan.metadata,
          .x_scales = nullptr,
          .token_scales = nullptr,
          .x_row_bytes =
              to_u32(traits.is_low_precision() ? w_blocks * traits.x_blocks_per_w_block() * traits.x_block_bytes()
                                               : x_pitch(weight, traits.is_sparse) * bytes_of(call.type)),
          .pitch = to_u32(x_pitch(weight, false)),
          .row_tiles = to_u32(ceil_div(weight.rows, kTileRows)),
          .w_blocks = to_u32(w_blocks),
          .w_blocks_per_split = to_u32(ceil_div(k_tiles, plan.split_k) * kPackedTileColumns / traits.w_block_columns()),
          .tile_tokens = to_u32(config.tokens),
          .stages = to_u32(config.stages),
          .weight_stages = to_u32(config.weight_stages),
          .multicast = to_u32(multicast),
          .cluster_splits = to_u32(reduces_in_cluster ? plan.split_k : 1),
          .stores_by_tma = config.family == Family::sm90 && plan.split_k == 1 && call.activation == Activation::none &&
                           call.type != DType::f32 && weight.rows * bytes_of(call.type) % kVectorBytes == 0,
          .row_clusters = to_u32(row_blocks / multicast),
          .token_tiles = to_u32(token_tiles),
          .work_tiles = to_u32(row_blocks * token_tiles * plan.split_k)};
}

bool has_reduce_pass(const GemmParams& params, const GemmPlan& plan) {
  return plan.split_k > 1 && params.cluster_splits == 1;
}

// These are offsets into the workspace, in floats. If x is converted, it comes first.
struct Workspace {
  int64_t x_scales = 0;
  int64_t token_scales = 0;
  int64_t partials = 0;
  int64_t end = 0;

  Workspace(const GemmParams& params, const GemmPlan& plan) {
    const GemmTraits& traits = plan.config.traits;
    const int64_t tokens = params.call.tokens;
    const int64_t padded_tokens =
        traits.is_low_precision() ? int64_t{params.token_tiles} * plan.config.stage_tokens() : 0;
    x_scales = traits.is_low_precision() || traits.input == Input::tf32 ? tokens * params.x_row_bytes / 4 : 0;
    token_scales =
        x_scales + padded_tokens * params.w_blocks * traits.x_blocks_per_w_block() * traits.x_scale_bytes() / 4;
    partials = token_scales + padded_tokens;
    end = partials + (has_reduce_pass(params, plan) ? plan.split_k * tokens * params.call.weight.rows : 0);
  }
};

// Returns NVFP4's global scale, or null if the weight has none.
const float* global_scale(const PackedMatrix& weight, GemmTraits traits) {
  if (!traits.has_token_scales() || !traits.encoding().has(Field::scale)) return nullptr;
  return reinterpret_cast<const float*>(weight.data + kLayouts[weight.format].position(Field::scale, 0, 0, 0) / 8);
}

// Converts x to what the tensor cores take, and points `params` at the result.
void convert_activations(GemmParams& params, const TileConfig& config, const Workspace& offsets, float* workspace,
                         const Stream& stream) {
  const GemmTraits& traits = config.traits;
  const Linear& call = params.call;
  if (traits.is_low_precision()) {
    const Activations from = {call.x,
                              call.type,
                              static_cast<uint32_t>(call.tokens),
                              static_cast<uint32_t>(x_pitch(call.weight, traits.is_sparse)),
                              traits.precision(),
                              static_cast<uint32_t>(traits.group_size())};
    const PackedActivations to = {reinterpret_cast<uint8_t*>(workspace),
                                  reinterpret_cast<uint8_t*>(workspace + offsets.x_scales),
                                  workspace + offsets.token_scales, global_scale(call.weight, traits),
                                  params.w_blocks * traits.w_block_columns() * traits.sparsity()};
    pack_activations(from, config, to, stream);
    params.x_scales = to.x_scales;
    params.token_scales = to.token_scales;
  } else if (traits.input == Input::tf32) {
    prepare_tf32(static_cast<const float*>(call.x), offsets.x_scales, workspace, stream);
  } else {
    return;
  }
  params.call.x = workspace;
}

TensorMaps map_operands(const GemmParams& params, const TileConfig& config) {
  const Linear& call = params.call;
  TensorMaps maps{};
  maps.x = map_rows(call.x, call.tokens, params.x_row_bytes, params.tile_tokens / params.multicast);
  if (is_dense(call.weight.format)) {
    const int64_t rows = int64_t{params.routing.experts - 1} * params.row_tiles * kTileRows + call.weight.rows;
    maps.dense_weight = map_rows(call.weight.data, rows, row_bytes(call.weight.format, params.pitch), kTileRows);
  }
  if (params.stores_by_tma) {
    maps.y = map_rows(call.y, call.tokens, call.weight.rows * bytes_of(call.type), config.epilogue_tokens);
  }
  return maps;
}

}  // namespace

int64_t gemm_workspace(const Linear& call, const GemmPlan& plan) {
  return Workspace(make_params(call, plan), plan).end;
}

void gemm(const Linear& call, const GemmPlan& plan, float* workspace, const Stream& stream) {
  const TileConfig& config = plan.config;
  GemmParams params = make_params(call, plan);
  require(plan.cluster == 1 || is_persistent(config.family) || stream.sm() >= 90, "clusters need SM90 or later");
  const Workspace offsets(params, plan);
  float* partials = workspace + offsets.partials;
  convert_activations(params, config, offsets, workspace, stream);
  if (has_reduce_pass(params, plan)) {
    params.call.y = partials;
    params.call.type = DType::f32;
    params.call.bias = nullptr;
    params.call.activation = Activation::none;
  }

  Stream::Shape shape = {params.work_tiles, config.threads, config.smem_bytes};
  shape.cluster = plan.cluster;
  if (is_persistent(config.family)) {
    // A cluster adds up its splits in the pipeline's smem, so each of its blocks has a single work tile.
    if (params.cluster_splits == 1) {
      const int64_t clusters = std::max<int64_t>(int64_t{plan.sm_count} * config.blocks_per_sm / plan.cluster, 1);
      shape.blocks = std::min(shape.blocks, clusters * plan.cluster);
    }
    shape.use_pdl = plan.use_pdl;
    stream.launch(instances::persistent_gemm(config), shape, params, map_operands(params, config));
  } else {
    stream.launch(instances::warp_gemm(config), shape, params);
  }
  if (has_reduce_pass(params, plan)) splitk_reduce(call, partials, plan.split_k, shape.use_pdl, stream);
}

}  // namespace gllm::cuda
