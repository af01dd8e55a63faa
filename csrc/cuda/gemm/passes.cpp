// This launches the kernels that run before and after a GEMM.
#include "cuda/gemm/passes.h"

#include "cuda/gemm/activations.h"
#include "cuda/runtime/instances.h"
#include "cuda/runtime/launch.h"

namespace gllm::cuda {

void quantize_activations(const Activations& from, void* out, DType type, const Stream& stream) {
  stream.launch(instances::quantize_activations(), {from.tokens, kActivationThreads}, from, grid_of(from.precision),
                out, type);
}

// The tokens that pad the last tile get scales too.
void pack_activations(const Activations& from, const TileConfig& config, const PackedActivations& to,
                      const Stream& stream) {
  const GemmTraits& traits = config.traits;
  const int sub_block_scales =
      traits.is_block_scaled() ? traits.x_scale_bytes() * kSubBlockK / traits.x_block_columns() : 0;
  const PackingShape shape = {.grid = grid_of(from.precision),
                              .order = traits.order(),
                              .tile_tokens = static_cast<uint32_t>(config.tokens),
                              .stage_tokens = static_cast<uint32_t>(config.stage_tokens()),
                              .sub_block_scales = static_cast<uint32_t>(sub_block_scales),
                              .has_sums = traits.has_offsets(),
                              .is_for_tmem = traits.is_block_scaled() && has_tmem(config.family)};
  stream.launch(instances::pack_activations(), {round_up(from.tokens, config.tokens), kActivationThreads}, from, shape,
                to);
}

void prepare_tf32(const float* x, int64_t count, float* out, const Stream& stream) {
  stream.launch(instances::tf32(), {ceil_div(count / kVecElems, kPassThreads), kPassThreads}, x, count, out);
}

void splitk_reduce(const Linear& call, const float* partials, int split_k, bool use_pdl, const Stream& stream) {
  const int64_t blocks = ceil_div(call.tokens * call.weight.rows, kPassThreads);
  stream.launch(instances::splitk_reduce(), {.blocks = blocks, .threads = kPassThreads, .use_pdl = use_pdl}, call,
                partials, split_k);
}

}  // namespace gllm::cuda
