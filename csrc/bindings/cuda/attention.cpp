#include "bindings/cuda/attention.h"

#include "bindings/common/attention.h"
#include "bindings/cuda/calls.h"
#include "cuda/attention/attention.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

int64_t workspace_floats(const Attention& call, Device device) {
  int64_t floats = 0;
  if (call.out.data == nullptr) return floats;
  launch_on(device, [&](const cuda::Stream& stream) { floats = cuda::attention_workspace(call, stream); });
  return floats;
}

int64_t attention_workspace(py::handle q, py::handle k, py::handle v, py::handle mask, py::handle key_lengths,
                            bool is_causal, float scale, int64_t window, float softcap, py::handle sinks,
                            py::handle out) {
  const Device device = device_of(q, "q");
  return workspace_floats(
      view_attention(q, k, v, mask, key_lengths, is_causal, scale, window, softcap, sinks, out, device), device);
}

void attention(py::handle q, py::handle k, py::handle v, py::handle mask, py::handle key_lengths, bool is_causal,
               float scale, int64_t window, float softcap, py::handle sinks, py::handle out, py::handle workspace,
               bool use_pdl) {
  const Device device = device_of(q, "q");
  const Attention call =
      view_attention(q, k, v, mask, key_lengths, is_causal, scale, window, softcap, sinks, out, device);
  if (call.out.data == nullptr) return;
  float* floats = nullptr;
  if (const int64_t count = workspace_floats(call, device); count > 0) {
    const Tensor view(workspace, "workspace", device);
    if (view.dtype() != DType::f32) throw py::type_error("workspace must be float32");
    floats = view.expect_size(count).data<float>();
  }
  launch_on(device, [&](const cuda::Stream& stream) { cuda::attention(call, floats, use_pdl, stream); });
}

}  // namespace

void define_cuda_attention(py::module_& module) {
  module.def("attention_workspace", attention_workspace);
  module.def("attention", attention);
}

}  // namespace gllm::bindings
