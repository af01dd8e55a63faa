// This binds attention over a paged KV cache, and the write to that.
#include "cuda/attention/paged.h"

#include <pybind11/stl.h>

#include <array>
#include <bit>
#include <string>

#include "bindings/common/arguments.h"
#include "bindings/common/attention.h"
#include "bindings/common/strided.h"
#include "bindings/cuda/calls.h"
#include "bindings/cuda/step.h"
#include "bindings/cuda/step_arguments.h"
#include "cuda/attention/attention.h"
#include "cuda/attention/tiling.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

constexpr int64_t kAddressWords = sizeof(cuda::LayerAddresses) / sizeof(int64_t);
constexpr int64_t kSegmentWords = sizeof(cuda::Segment) / sizeof(int32_t);
constexpr int64_t kSplitKvFloats = int64_t{cuda::decode::kMaxRows} * cuda::state_floats(cuda::kMaxSmallDim);
// This is enough for a group of warps in the kernel for large heads. With less, it makes fewer splits.
constexpr int64_t kLargeHeadSplitKvFloats = int64_t{cuda::large_head::tile_config_of(kMaxHeadDim, 80).group_rows()} *
                                            cuda::state_floats(cuda::large_head::kMaxValueDim);

// heads, KV heads, head_dim, window, the type of the cache, scale, soft cap
using LayerFields = std::tuple<int64_t, int64_t, int64_t, int64_t, std::string, float, float>;
// The segments are [count, kSegmentWords], and the second field is the most tokens of any.
using SegmentFields = std::tuple<py::object, int64_t>;
// keys, values, the norm of the queries, the norm of the keys
using AppendFields = std::tuple<py::object, py::object, NormFields, NormFields>;

// A StepView holds the tensors that all three kernels take. Unless `value_dim` is 0, the pool has only keys, and a
// value is the first `value_dim` numbers of its key.
struct StepView {
  StepView(py::handle q, const LayerFields& layer, const SegmentFields& segment_fields, int64_t value_dim)
      : device(device_of(q, "q")), tokens(Strided(q, "q", 2, device).size(0)) {
    const auto& [heads, num_kv_heads, head_dim, window, cache, scale, softcap] = layer;
    const auto& [segments, longest] = segment_fields;
    const int64_t count = Strided(segments, "segments", 2, device).size(0);
    if (std::min({heads, num_kv_heads, head_dim, longest, count}) < 1 || std::max(longest, count) > tokens ||
        checked_product(tokens, checked_product(heads, 3)) > kMaxPositions || window < 0 || window > kMaxPositions ||
        value_dim > head_dim) {
      throw py::value_error("attention has an impossible size");
    }
    Attention& sizes = call.attention;
    sizes = {.k = {.type = cache_type_named(cache)},
             .batch = count,
             .heads = heads,
             .num_kv_heads = num_kv_heads,
             .queries = longest,
             .head_dim = head_dim,
             .window = window,
             .scale = scale,
             .softcap = softcap,
             .is_causal = true,
             .value_dim = value_dim};
    check_attention(sizes);
    sizes.q = heads_of(q, "q", head_dim);
    const Tensor words(segments, "segments", device);
    call.segments = words.expect_type(kInt32, "int32").expect_size(count * kSegmentWords).data<cuda::Segment>();
  }

  Rows rows_of(py::handle tensor, const char* name, int64_t columns) const {
    const Strided view(tensor, name, 2, device);
    return view.expect_shape({tokens, columns}).expect_no_overlap().rows();
  }

  Heads heads_of(py::handle tensor, const char* name, int64_t dim) const {
    const Rows rows = rows_of(tensor, name, call.attention.heads * dim);
    return {rows.data, rows.type, 0, dim, rows.stride};
  }

  void set_results(py::handle out, py::handle sinks) {
    call.attention.out = heads_of(out, "out", call.attention.value_size());
    call.attention.sinks = view_sinks(sinks, call.attention.heads, device);
  }

  void set_addresses(py::handle addresses) {
    const Tensor words(addresses, "addresses", device);
    call.layer = words.expect_type(kInt64, "int64").expect_size(kAddressWords).data<cuda::LayerAddresses>();
  }

  void set_appended(const AppendFields& fields) {
    const auto& [keys, values, q_norm, k_norm] = fields;
    const int64_t columns = call.attention.num_kv_heads * call.attention.head_dim;
    call.new_keys = rows_of(keys, "keys", columns);
    if (call.attention.value_dim == 0) call.new_values = rows_of(values, "values", columns);
    call.q_norm = view_rms_weight(q_norm, call.attention.head_dim, device);
    call.k_norm = view_rms_weight(k_norm, call.attention.head_dim, device);
  }

  const Device device;
  const int64_t tokens;
  cuda::PagedAttention call;
};

// Returns the addresses of a pool and of its page table, without RoPE tables.
cuda::LayerAddresses view_pages(py::handle pool, py::handle table, const LayerFields& layer, int64_t value_dim,
                                Device device) {
  const int64_t num_kv_heads = std::get<1>(layer), head_dim = std::get<2>(layer);
  if (head_dim < 1 || head_dim > kMaxHeadDim) throw py::value_error("attention has an impossible size");
  const DType type = cache_type_named(std::get<4>(layer));
  const Strided shape(pool, "a pool of pages", 5, device);
  shape.expect_shape({value_dim == 0 ? 2 : 1, num_kv_heads, shape.size(2), kPageTokens,
                      cuda::row_size(type, static_cast<int>(head_dim))});
  const Tensor pages(pool, "a pool of pages", device);
  if (pages.has_type(kUint8) ? type != kQ8_0 : pages.dtype() != type) throw py::type_error("the pool has another type");
  if (shape.size(2) > kMaxPositions / kPageTokens) throw py::value_error("a pool holds at most 2^30 tokens");
  return {.pool = pages.expect_alignment(cuda::kVectorBytes).data<uint8_t>(),
          .pool_pages = shape.size(2),
          .table = Tensor(table, "a page table", device).expect_type(kInt32, "int32").data<int32_t>(),
          .table_stride = Strided(table, "a page table", 2, device).size(1),
          .cos = nullptr,
          .sin = nullptr,
          .rotary_dim = 0};
}

// The caller copies the result to the device, and keeps the tensors alive for as long as kernels may follow it.
std::array<int64_t, kAddressWords> layer_addresses(py::handle pool, py::handle table, py::handle cos, py::handle sin,
                                                   const LayerFields& layer, int64_t value_dim) {
  const Device device = device_of(pool, "a pool of pages");
  cuda::LayerAddresses addresses = view_pages(pool, table, layer, value_dim, device);
  const Strided shape(cos, "cos", 2, device);
  addresses.rotary_dim = shape.size(1);
  if (addresses.rotary_dim % 2 != 0 || addresses.rotary_dim > std::get<2>(layer)) {
    throw py::value_error("a layer has no RoPE table that fits its heads");
  }
  addresses.cos = view_floats(cos, "cos", shape.size(0) * shape.size(1), device);
  addresses.sin = view_floats(sin, "sin", shape.size(0) * shape.size(1), device);
  return std::bit_cast<std::array<int64_t, kAddressWords>>(addresses);
}

void rope_append(py::handle q, const LayerFields& layer, const SegmentFields& segments, py::handle addresses,
                 const AppendFields& appended, bool use_pdl, int64_t value_dim) {
  StepView view(q, layer, segments, value_dim);
  view.set_addresses(addresses);
  view.set_appended(appended);
  launch_on(view.device,
            [&](const cuda::Stream& stream) { cuda::rope_append(view.call, view.tokens, use_pdl, stream); });
}

// `states` should have kSplitKvFloats for each counter, or kLargeHeadSplitKvFloats for large heads.
void paged_decode(py::handle q, const LayerFields& layer, const SegmentFields& segments, py::handle addresses,
                  const std::optional<AppendFields>& appended, py::handle out, py::handle states, py::handle counters,
                  bool use_pdl, py::handle sinks, int64_t value_dim) {
  StepView view(q, layer, segments, value_dim);
  view.set_addresses(addresses);
  view.set_results(out, sinks);
  if (appended && view.call.attention.queries != 1) throw py::value_error("attention appends one token to a sequence");
  if (appended) view.set_appended(*appended);
  const Tensor counts(counters, "counters", view.device);
  const int64_t floats = Tensor(states, "states", view.device).expect_alignment(cuda::kVectorBytes).size();
  const cuda::SplitKvWorkspace workspace = {view_floats(states, "states", floats, view.device),
                                            counts.expect_type(kInt32, "int32").data<uint32_t>(), counts.size(),
                                            floats};
  launch_on(view.device,
            [&](const cuda::Stream& stream) { cuda::paged_decode_attention(view.call, workspace, use_pdl, stream); });
}

bool has_paged_prefill(std::string_view type, int64_t head_dim, int64_t queries, int sm) {
  return cuda::has_paged_prefill(cache_type_named(type), head_dim, queries, sm);
}

void paged_prefill(py::handle q, const LayerFields& layer, const SegmentFields& segments, py::handle pool,
                   py::handle table, py::handle out, bool use_pdl, py::handle sinks, int64_t value_dim) {
  StepView view(q, layer, segments, value_dim);
  view.set_results(out, sinks);
  const cuda::LayerAddresses pages = view_pages(pool, table, layer, value_dim, view.device);
  Attention call = view.call.attention;
  call.keys = pages.pool_pages * kPageTokens;
  call.k = {pages.pool, call.k.type, 0, call.keys * call.head_dim, call.head_dim};
  call.v = call.k;
  if (value_dim == 0) call.v.data = pages.pool + call.num_kv_heads * call.k.head_stride * cuda::bytes_of(call.k.type);
  const cuda::Paging paging = {view.call.segments, pages.table, pages.table_stride};
  launch_on(view.device, [&](const cuda::Stream& stream) {
    cuda::paged_prefill_attention(call, paging, view.tokens, use_pdl, stream);
  });
}

}  // namespace

void define_cuda_paged_attention(py::module_& module) {
  module.attr("ADDRESS_WORDS") = kAddressWords;
  module.attr("SPLIT_KV_FLOATS") = kSplitKvFloats;
  module.attr("LARGE_HEAD_SPLIT_KV_FLOATS") = kLargeHeadSplitKvFloats;
  module.attr("MAX_SMALL_HEAD_DIM") = cuda::kMaxSmallDim;
  const py::arg any;
  const py::arg_v sinks = py::arg("sinks") = py::none(), value_dim = py::arg("value_dim") = 0;
  module.def("layer_addresses", layer_addresses, any, any, any, any, any, value_dim);
  module.def("rope_append", rope_append, any, any, any, any, any, any, value_dim);
  module.def("paged_decode", paged_decode, any, any, any, any, any, any, any, any, any, sinks, value_dim);
  module.def("has_paged_prefill", has_paged_prefill);
  module.def("paged_prefill", paged_prefill, any, any, any, any, any, any, any, sinks, value_dim);
}

}  // namespace gllm::bindings
