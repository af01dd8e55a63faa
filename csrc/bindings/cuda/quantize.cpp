// `importance` is already normalized. `first_bad` is one int64, which the caller sets high and reads afterwards.
#include "bindings/cuda/quantize.h"

#include <algorithm>
#include <string>

#include "bindings/common/arguments.h"
#include "bindings/common/quantize_arguments.h"
#include "bindings/cuda/calls.h"
#include "cpu/quantize/recipes.h"
#include "cuda/quantize/quantize.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

void launch_quantizer(Device device, cuda::Quantization call, py::handle first_bad) {
  call.first_bad = Tensor(first_bad, "first_bad", device).expect_type(kInt64, "int64").expect_size(1).data<int64_t>();
  launch_on(device, [&](const cuda::Stream& stream) { cuda::quantize(call, stream); });
}

void quantize(py::handle weight, std::string_view format, int64_t rows, int64_t columns, py::handle importance,
              py::handle blocks, py::handle first_bad) {
  const Device device = device_of(weight, "weight");
  const PackedMatrix matrix = describe_matrix(format, rows, columns);
  const Encoding encoding = kFormats[matrix.format].encoding();
  if (!cpu::is_writable(matrix.format) || encoding.code == Code::floating || encoding.is_grid()) {
    throw py::value_error("there is no quantizer for " + std::string(format));
  }
  cuda::Quantization call{};
  call.weight = view_floats(weight, rows, columns, importance, device);
  call.recipe = cpu::block_recipe(matrix.format, !importance.is_none());
  call.codes = view_blocks(blocks, matrix, device);
  launch_quantizer(device, call, first_bad);
}

int64_t quantization_workspace(int64_t rows, int64_t columns, int64_t group_size) {
  if (group_size < 1) throw py::value_error("group_size must be positive, not " + std::to_string(group_size));
  if (checked_product(rows, columns) == 0) return 0;
  return cuda::quantization_workspace(rows, columns, std::min(group_size, columns));
}

void quantize_groups(py::handle weight, std::string_view format, int64_t rows, int64_t columns, int64_t group_size,
                     py::handle importance, py::handle codes, py::handle scales, py::handle workspace,
                     py::handle first_bad) {
  const Device device = device_of(weight, "weight");
  const cpu::Element element = find_element(format);
  cuda::Quantization call{};
  call.weight = view_floats(weight, rows, columns, importance, device);
  const GroupOutputs outputs = view_group_outputs(call.weight, group_size, codes, scales, device);
  if (rows == 0 || columns == 0) return;
  call.recipe = cpu::group_recipe(element, std::min(group_size, columns));
  call.codes = outputs.codes;
  call.scales = outputs.scales;
  if (const int64_t floats = quantization_workspace(rows, columns, group_size); floats > 0) {
    call.workspace = view_f32(workspace, "workspace", floats, device);
  }
  launch_quantizer(device, call, first_bad);
}

}  // namespace

void define_cuda_quantizers(py::module_& module) {
  module.def("quantize", quantize);
  module.def("quantization_workspace", quantization_workspace);
  module.def("quantize_groups", quantize_groups);
}

}  // namespace gllm::bindings
