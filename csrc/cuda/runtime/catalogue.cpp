#include "cuda/runtime/catalogue.h"

#include <utility>

#include "cuda/gemm/tile_configs.h"
#include "cuda/runtime/instances.h"

namespace gllm::cuda {
namespace {

constexpr std::pair<DType, std::string_view> kTypes[] = {
    {DType::f32, "f32"}, {DType::f16, "f16"}, {DType::bf16, "bf16"}};

std::vector<Family> own_families(int sm) {
  using enum Family;
  if (sm < 80) return {sm < 75 ? sm70 : sm75};
  if (sm < 89) return {sm80};
  if (sm == 90) return {sm90};
  if (sm == 100) return {sm100, sm100a};
  if (sm == 103) return {sm100};
  if (sm == 120 || sm == 121) return {sm80, sm89, sm120};
  return {sm80, sm89};
}

void add_gemms(std::vector<CatalogueEntry>& all, Family family, GemmTraits traits) {
  const std::string layout = std::string(kFormats[traits.format].name) + (traits.is_sparse ? ":2of4" : "");
  for (const TileConfig& config : tile_configs(family, traits)) {
    const Instance instance =
        is_persistent(family) ? Instance(instances::persistent_gemm(config)) : Instance(instances::warp_gemm(config));
    // Configurations that share a kernel follow each other.
    if (instance.expression() == all.back().instance.expression()) continue;
    all.push_back({instance, layout, kInputNames[static_cast<int>(traits.input)]});
  }
}

void add_format(std::vector<CatalogueEntry>& all, int sm, FormatId format) {
  const std::string layout = kFormats[format].name;
  if (is_dense(format)) {
    all.push_back({instances::dequantize_dense(format), layout, ""});
    all.push_back({instances::dense_gemv(format), layout, ""});
  } else {
    all.push_back({instances::dequantize(format), layout, ""});
    all.push_back({instances::gemv_multi_token(format), layout, ""});
    for (const auto& [type, name] : kTypes) {
      all.push_back({instances::gemv_single_token(format, type), layout, name});
      const JoinedVariant alone = {{format, format, format}, type, /*has_tokens=*/true, /*has_tail=*/false};
      if (alone.is_persistent(sm)) all.push_back({instances::joined_gemv(alone, sm), layout, name});
    }
  }
  for (const Family family : own_families(sm)) {
    for (int input = 0; input < kInputCount; ++input) {
      for (const bool is_sparse : {false, true}) add_gemms(all, family, {format, static_cast<Input>(input), is_sparse});
    }
  }
}

}  // namespace

std::vector<CatalogueEntry> catalogue(int sm) {
  std::vector<CatalogueEntry> all;
  for (const Instance& instance : std::initializer_list<Instance>{instances::repack(),
                                                                  instances::decompress_2of4(),
                                                                  instances::quantize_blocks(),
                                                                  instances::quantize_groups(),
                                                                  instances::dequantize_lut(),
                                                                  instances::lut_gemv(1),
                                                                  instances::lut_gemv(kMaxLutTokens),
                                                                  instances::splitk_reduce(),
                                                                  instances::quantize_activations(),
                                                                  instances::merge_states(),
                                                                  instances::elementwise(),
                                                                  instances::rope(),
                                                                  instances::reduce(),
                                                                  instances::softmax(),
                                                                  instances::norm(),
                                                                  instances::decode_attention(decode::kUnaligned, 4),
                                                                  instances::scan(true),
                                                                  instances::scan(false),
                                                                  instances::causal_conv1d(),
                                                                  instances::conv_step(),
                                                                  instances::delta_rule_step(),
                                                                  instances::sort_choices(),
                                                                  instances::gate(),
                                                                  instances::group_norm(),
                                                                  instances::copy_heads(),
                                                                  instances::rotate_heads()}) {
    all.push_back({instance, "", ""});
  }
  if (sm >= 75) all.push_back({instances::pack_activations(), "", ""});
  if (sm >= 80) all.push_back({instances::tf32(), "", "tf32"});
  all.push_back(
      {instances::decode_attention(decode::kUnaligned, decode::kLargeHeadRows, kMaxHeadDim), "", "", kMaxHeadDim});
  for (const auto& [type, name] : kTypes) {
    for (const int rows : {1, 4, decode::kMaxRows}) all.push_back({instances::decode_attention(type, rows), "", name});
    all.push_back({instances::decode_attention(type, decode::kLargeHeadRows, kMaxHeadDim), "", name, kMaxHeadDim});
    if (!has_mma(type, sm)) continue;
    for (const int dim : decode::kMmaDims) {
      all.push_back({instances::decode_attention(type, decode::kMaxRows, kMaxSmallDim, dim), "", name, dim});
    }
    for (const int dim : large_head::kHeadDims)
      all.push_back({instances::large_head_attention(type, dim), "", name, dim});
    for (const int dim : prefill::kHeadDims) {
      // Heads of 192 may need either of the two largest kernels, depending on their values.
      const int head_dim = dim > 128 ? kMaxSmallDim : dim;
      all.push_back({instances::prefill_attention(type, dim), "", name, head_dim});
      if (sm == 90) all.push_back({instances::wgmma_prefill(type, dim), "", name, head_dim});
    }
  }
  for (FormatId format = 0; format < kFormatCount; ++format) add_format(all, sm, format);
  return all;
}

std::vector<Instance> plan_kernels(int sm, const PlanTraits& traits) {
  const int dim = decode::mma_dim_of(traits.cache_type, traits.head_dim, sm);
  std::vector<Instance> all = {instances::rope_append(), instances::add_norm(), instances::sample()};
  if (large_head::takes(traits.cache_type, traits.head_dim, traits.head_dim, sm)) {
    all.push_back(instances::large_head_attention(traits.cache_type, large_head::dim_of(traits.head_dim)));
    all.push_back(instances::merge_states());
  } else {
    all.push_back(
        instances::paged_attention(traits.cache_type, dim, decode::max_dim_of(traits.head_dim, traits.head_dim)));
  }
  if (traits.has_experts) all.push_back(instances::route_experts());
  for (const auto& [formats, has_tail] : traits.joins) {
    for (const bool has_tokens : {false, true}) {
      const JoinedFormats distinct = joined_formats(formats.data(), std::ssize(formats));
      all.push_back(instances::joined_gemv({distinct, traits.gemv_type, has_tokens, has_tail}, sm));
    }
  }
  return all;
}

}  // namespace gllm::cuda
