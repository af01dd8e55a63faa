// This names every kernel, with its parameters. Launchers and the catalogue name kernels only through these functions.
#pragma once

#include <cstdint>

#include "cuda/attention/paged.h"
#include "cuda/attention/tiling.h"
#include "cuda/attention/wgmma_prefill.h"
#include "cuda/dequant/repack.h"
#include "cuda/gemm/activations.h"
#include "cuda/gemm/params.h"
#include "cuda/gemv/joined.h"
#include "cuda/ops/add_norm.h"
#include "cuda/ops/choice.h"
#include "cuda/ops/gate.h"
#include "cuda/ops/heads.h"
#include "cuda/quantize/quantize.h"
#include "cuda/recurrent/step.h"
#include "cuda/runtime/instance.h"
#include "cuda/runtime/kernels.h"
#include "gllm/operators.h"
#include "gllm/recurrent.h"

namespace gllm::cuda::instances {

inline Kernel<RepackParams> repack() { return {"dequant/repack.cu", "repack_kernel"}; }
inline Kernel<DequantizeRows, uint32_t> dequantize(FormatId format) {
  return {"dequant/dequantize.cu", "dequantize_kernel", {format}};
}
inline Kernel<DequantizeRows, int64_t> dequantize_dense(FormatId format) {
  return {"gemv/dense.cu", "dequantize_dense_kernel", {kFormats[format].meaning.dtype}};
}
inline Kernel<LutMatrix, DequantizeRows> dequantize_lut() { return {"gemv/lut.cu", "dequantize_lut_kernel"}; }
inline Kernel<DequantizeRows, const void*, const uint8_t*> decompress_2of4() {
  return {"dequant/decompress_2of4.cu", "decompress_2of4_kernel"};
}

inline Kernel<Quantization, Format> quantize_blocks() {
  return Kernel<Quantization, Format>("quantize/quantize.cu", "quantize_blocks_kernel").with_max_smem();
}
inline Kernel<Quantization> quantize_groups() { return {"quantize/quantize.cu", "quantize_groups_kernel"}; }

inline Kernel<Linear, uint32_t, Routing> gemv_single_token(FormatId format, DType type) {
  return {"gemv/gemv.cu", "gemv_single_token_kernel", {format, type}};
}
inline Kernel<Linear, uint32_t, Routing> gemv_multi_token(FormatId format) {
  return {"gemv/gemv.cu", "gemv_multi_token_kernel", {format}};
}
inline Kernel<Linear, Routing> dense_gemv(FormatId format) {
  return {"gemv/dense.cu", "dense_gemv_kernel", {kFormats[format].meaning.dtype}};
}
inline Kernel<JoinedGemv> joined_gemv(const JoinedVariant& variant, int sm) {
  const auto& [formats, type, has_tokens, has_tail] = variant;
  if (variant.is_persistent(sm)) {
    const Instance::Arguments arguments = {formats[0], formats[1], formats[2], type, has_tail};
    return Kernel<JoinedGemv>("gemv/persistent.cu", "persistent_gemv_kernel", arguments)
        .with_max_smem(kGemvStaticBytes);
  }
  return {"gemv/joined.cu", "joined_gemv_kernel", {formats[0], formats[1], formats[2], type, has_tokens, has_tail}};
}
inline Kernel<LutMatrix, Linear> lut_gemv(int max_tokens) { return {"gemv/lut.cu", "lut_gemv_kernel", {max_tokens}}; }

// These are the GEMMs of SM70 to SM89 and of SM120.
inline Kernel<GemmParams> warp_gemm(const TileConfig& config) {
  const auto [format, input, is_sparse] = config.traits;
  const Kernel<GemmParams> kernel =
      config.family == Family::sm70
          ? Kernel<GemmParams>("gemm/wmma.cu", "wmma_kernel", {format, config.tokens})
          : Kernel<GemmParams>("gemm/mma.cu", "mma_kernel", {config.family, format, input, is_sparse, config.tokens});
  return kernel.with_max_smem();
}

// These are the GEMMs of SM90 and SM100. One tcgen05 kernel serves every number of tokens.
inline Kernel<GemmParams, TensorMaps> persistent_gemm(const TileConfig& config) {
  using Gemm = Kernel<GemmParams, TensorMaps>;
  const auto [format, input, is_sparse] = config.traits;
  const Gemm kernel = has_tmem(config.family)
                          ? Gemm("gemm/tcgen05.cu", "tcgen05_kernel", {format, input, is_sparse})
                          : Gemm("gemm/wgmma.cu", "wgmma_kernel", {format, input, is_sparse, config.tokens});
  return kernel.with_max_smem();
}

inline Kernel<const float*, int64_t, float*> tf32() { return {"gemm/passes.cu", "tf32_kernel"}; }
inline Kernel<Linear, const float*, int> splitk_reduce() { return {"gemm/passes.cu", "splitk_reduce_kernel"}; }
inline Kernel<Activations, Grid, void*, DType> quantize_activations() {
  return {"gemm/activations.cu", "quantize_activations_kernel"};
}
inline Kernel<Activations, PackingShape, PackedActivations> pack_activations() {
  return {"gemm/activations.cu", "pack_activations_kernel"};
}

inline Kernel<Attention, Paging> prefill_attention(DType type, int head_dim) {
  return Kernel<Attention, Paging>("attention/prefill.cu", "prefill_attention_kernel", {type, head_dim})
      .with_max_smem();
}
inline Kernel<Attention, Paging, cuda::wgmma_prefill::TensorMaps> wgmma_prefill(DType type, int head_dim) {
  using Prefill = Kernel<Attention, Paging, cuda::wgmma_prefill::TensorMaps>;
  return Prefill("attention/wgmma_prefill.cu", "wgmma_prefill_kernel", {type, head_dim}).with_max_smem();
}
inline Kernel<Attention, cuda::decode::SplitKv, float*> decode_attention(DType type, int rows,
                                                                         int max_dim = kMaxSmallDim, int mma_dim = 0) {
  return {"attention/decode.cu", "decode_attention_kernel", {type, rows, max_dim, mma_dim}};
}
inline Kernel<Attention, const Segment*, const float*, int> merge_states() {
  return {"attention/decode.cu", "merge_states_kernel"};
}
inline Kernel<PagedAttention, cuda::decode::SplitKv, SplitKvWorkspace> paged_attention(DType cache, int dim,
                                                                                       int max_dim) {
  return {"attention/paged.cu", "paged_attention_kernel", {cache, dim, max_dim}};
}
inline Kernel<PagedAttention, large_head::Grid, float*> large_head_attention(DType cache, int dim) {
  return Kernel<PagedAttention, large_head::Grid, float*>("attention/large_head.cu", "large_head_attention_kernel",
                                                          {cache, dim})
      .with_max_smem();
}
inline Kernel<PagedAttention, append::Grid> rope_append() { return {"attention/append.cu", "rope_append_kernel"}; }

inline Kernel<Elementwise, int64_t> elementwise() { return {"ops/elementwise.cu", "elementwise_kernel"}; }
inline Kernel<Rope> rope() { return {"ops/elementwise.cu", "rope_kernel"}; }
inline Kernel<Reduce, int, int64_t> reduce() { return {"ops/reductions.cu", "reduce_kernel"}; }
inline Kernel<Softmax, int> softmax() { return {"ops/reductions.cu", "softmax_kernel"}; }
inline Kernel<Norm, int> norm() { return {"ops/reductions.cu", "norm_kernel"}; }
inline Kernel<AddNorm> add_norm() { return {"ops/add_norm.cu", "add_norm_kernel"}; }
inline Kernel<Gate, uint32_t> gate() { return {"ops/gate.cu", "gate_kernel"}; }
inline Kernel<GroupNorm> group_norm() { return {"ops/gate.cu", "group_norm_kernel"}; }
inline Kernel<CopyHeads> copy_heads() { return {"ops/heads.cu", "copy_heads_kernel"}; }
inline Kernel<RotateHeads> rotate_heads() { return {"ops/heads.cu", "rotate_heads_kernel"}; }
inline Kernel<RouteExperts> route_experts() { return {"ops/route_experts.cu", "route_experts_kernel"}; }
inline Kernel<SortChoices> sort_choices() { return {"ops/sort_choices.cu", "sort_choices_kernel"}; }
inline Kernel<Sample> sample() { return {"ops/sample.cu", "sample_kernel"}; }

inline Kernel<Scan, uint32_t> scan(bool is_delta_rule) { return {"recurrent/scan.cu", "scan_kernel", {is_delta_rule}}; }
inline Kernel<CausalConv1d, uint32_t, uint32_t> causal_conv1d() {
  return {"recurrent/causal_conv1d.cu", "causal_conv1d_kernel"};
}
inline Kernel<ConvStep, uint32_t, uint32_t, int> conv_step() { return {"recurrent/conv_step.cu", "conv_step_kernel"}; }
inline Kernel<DeltaRuleStep, uint32_t> delta_rule_step() { return {"recurrent/scan.cu", "delta_rule_step_kernel"}; }

}  // namespace gllm::cuda::instances
