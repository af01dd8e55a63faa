// This binds the routing of experts, the sorting of their choices, and sampling.
#include "cuda/ops/choice.h"

#include <algorithm>

#include "bindings/common/arguments.h"
#include "bindings/common/strided.h"
#include "bindings/cuda/calls.h"
#include "bindings/cuda/step.h"
#include "bindings/cuda/step_arguments.h"
#include "cuda/common/layout.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

constexpr dlpack::DataType kFloat64{dlpack::TypeCode::ieee_float, 64, 1};

int64_t* view_ids(py::handle tensor, const char* name, int64_t size, Device device) {
  return Tensor(tensor, name, device).expect_type(kInt64, "int64").expect_size(size).data<int64_t>();
}

// whether scores are sigmoids, whether to renormalize, eps, scale, bias, groups, top groups, the experts' scales
using RoutingFields = std::tuple<bool, bool, float, float, py::object, int64_t, int64_t, py::object>;

// `ids` and `weights` are [tokens, top_k].
void route_experts(py::handle logits, const RoutingFields& routing, py::handle ids, py::handle weights, bool use_pdl) {
  const Device device = device_of(logits, "logits");
  const Strided rows(logits, "logits", 2, device);
  const int64_t tokens = rows.size(0), experts = rows.size(1), top_k = Strided(ids, "ids", 2, device).size(1);
  if (top_k < 1 || top_k > experts || experts > kMaxStepWidth) {
    throw py::value_error("top_k must be from 1 to the number of experts, which is at most 2^24");
  }
  const auto& [is_sigmoid, renormalizes, eps, scale, bias, groups, top_groups, expert_scales] = routing;
  if (top_groups < 1 || top_groups > groups || experts % groups != 0 || top_k > experts / groups * top_groups ||
      (top_groups < groups && experts / groups < 2)) {
    throw py::value_error("the groups do not fit the experts");
  }
  if (top_groups < groups && groups > cuda::kMaxExpertGroups) {
    throw py::value_error("on CUDA a router chooses among at most 32 groups");
  }
  const cuda::RouteExperts call = {rows.rows(),
                                   view_ids(ids, "ids", tokens * top_k, device),
                                   view_floats(weights, "weights", tokens * top_k, device),
                                   static_cast<uint32_t>(experts),
                                   static_cast<uint32_t>(top_k),
                                   is_sigmoid,
                                   renormalizes,
                                   eps,
                                   scale,
                                   view_table(bias, "bias", 1, experts, device),
                                   static_cast<uint32_t>(groups),
                                   static_cast<uint32_t>(top_groups),
                                   view_table(expert_scales, "expert_scales", 1, experts, device)};
  launch_on(device, [&](const cuda::Stream& stream) { cuda::route_experts(call, tokens, use_pdl, stream); });
}

// cuda/ops/choice.h describes the arguments.
void sort_choices(py::handle ids, int64_t experts, int64_t top_k, int64_t tile_tokens, py::handle expert_of_row,
                  py::handle token_of_row, py::handle row_of_choice, bool use_pdl) {
  const Device device = device_of(ids, "ids");
  const int64_t choices = Tensor(ids, "ids", device).size(),
                rows = Tensor(expert_of_row, "expert_of_row", device).size();
  if (experts < 0 || std::min(top_k, tile_tokens) < 1 ||
      std::max({experts, top_k, tile_tokens, choices, rows}) > 1 << 30) {
    throw py::value_error("on CUDA there are at most 2^30 experts, choices and rows, and no tile is empty");
  }
  if (rows / tile_tokens < (choices + std::min(experts, choices) * (tile_tokens - 1)) / tile_tokens) {
    throw py::value_error("the rows are too few for some ids");
  }
  const cuda::SortChoices call = {view_ids(ids, "ids", choices, device),
                                  view_ids(expert_of_row, "expert_of_row", rows, device),
                                  view_ids(token_of_row, "token_of_row", rows, device),
                                  view_ids(row_of_choice, "row_of_choice", choices, device),
                                  static_cast<uint32_t>(choices),
                                  static_cast<uint32_t>(experts),
                                  static_cast<uint32_t>(top_k),
                                  static_cast<uint32_t>(tile_tokens),
                                  static_cast<uint32_t>(rows)};
  launch_on(device, [&](const cuda::Stream& stream) { cuda::sort_choices(call, use_pdl, stream); });
}

// cuda/ops/choice.h describes the arguments.
void sample(py::handle logits, py::handle settings, py::handle uniforms, py::handle flags, py::handle scores,
            py::handle picked, py::handle next_ids, bool use_pdl) {
  const Device device = device_of(logits, "logits");
  const Strided view(logits, "logits", 2, device);
  const int64_t rows = view.size(0), vocabulary = view.size(1), pitch = Strided(flags, "flags", 2, device).size(1);
  if (vocabulary < 1 || vocabulary > 1 << cuda::kTokenIdBits) {
    throw py::value_error("on CUDA, sampling takes a vocabulary of 1 to 2^22 tokens");
  }
  if (pitch < vocabulary || pitch > kMaxStepWidth || pitch % cuda::kVecElems != 0) {
    throw py::value_error("flags must have whole vecs that cover the vocabulary");
  }
  const Tensor flag_bytes(flags, "flags", device), draws(uniforms, "uniforms", device);
  Tensor(scores, "scores", device).expect_alignment(cuda::kVectorBytes);
  const cuda::Sample call = {view.rows(),
                             reinterpret_cast<const cuda::SamplingSettings*>(view_floats(
                                 settings, "settings", sizeof(cuda::SamplingSettings) / sizeof(float), device)),
                             draws.expect_type(kFloat64, "float64").expect_size(rows).data<double>(),
                             flag_bytes.expect_type(kUint8, "uint8")
                                 .expect_size(rows * pitch)
                                 .expect_alignment(cuda::kVecElems)
                                 .data<uint8_t>(),
                             view_floats(scores, "scores", rows * pitch, device),
                             view_ids(picked, "picked", rows, device),
                             view_ids(next_ids, "next_ids", rows, device),
                             static_cast<uint32_t>(vocabulary),
                             static_cast<uint32_t>(pitch)};
  launch_on(device, [&](const cuda::Stream& stream) { cuda::sample(call, rows, use_pdl, stream); });
}

}  // namespace

void define_cuda_choices(py::module_& module) {
  module.def("route_experts", route_experts);
  module.def("sort_choices", sort_choices);
  module.def("sample", sample);
}

}  // namespace gllm::bindings
