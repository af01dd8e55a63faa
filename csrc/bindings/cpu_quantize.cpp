#include "bindings/cpu_quantize.h"

#include <cmath>
#include <string>
#include <utility>

#include "bindings/arguments.h"
#include "bindings/cpu_calls.h"
#include "cpu/quantize/quantize.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

float* view_f32(py::handle object, const char* name, int64_t size) {
  const Tensor tensor(object, name);
  if (tensor.real_type() != Real::f32) throw py::type_error(std::string(name) + " must be float32");
  return tensor.expect_size(size).data<float>();
}

const float* view_importance(py::handle importance, int64_t columns) {
  if (importance.is_none()) return nullptr;
  const float* values = view_f32(importance, "importance", columns);
  for (int64_t column = 0; column < columns; ++column) {
    if (!std::isfinite(values[column]) || values[column] < 0) {
      throw py::value_error("importance must be finite and not negative, but column " + std::to_string(column) +
                            " holds " + std::string(py::str(py::float_(values[column]))));
    }
  }
  return values;
}

cpu::FloatMatrix view_floats(py::handle weight, int64_t rows, int64_t columns, py::handle importance) {
  const Tensor view(weight, "weight");
  const Real type = view.expect_size(checked_product(rows, columns)).real_type();
  return {view.data(), type, rows, columns, view_importance(importance, columns)};
}

cpu::Element find_element(std::string_view name) {
  using enum cpu::Element;
  constexpr std::pair<std::string_view, cpu::Element> kElements[] = {
      {"int8", int8}, {"int4", int4}, {"int2", int2}, {"int1", int1}, {"fp8_e4m3", e4m3}, {"fp8_e5m2", e5m2}};
  for (const auto& [known, element] : kElements) {
    if (name == known) return element;
  }
  throw py::value_error("there is no group quantizer for " + quoted(name));
}

void refuse_if_bad(int64_t bad, const char* unit, int64_t columns, std::string_view format) {
  if (bad < 0) return;
  throw py::value_error(std::string("the ") + unit + " at row " + std::to_string(bad / columns) + ", column " +
                        std::to_string(bad % columns) + " holds NaN, infinity or a weight too large for " +
                        std::string(format));
}

void quantize(py::handle weight, std::string_view format, int64_t rows, int64_t columns, py::handle importance,
              py::handle blocks, int threads) {
  const PackedMatrix matrix = describe_matrix(format, rows, columns);
  if (!cpu::can_quantize(matrix.format)) throw py::value_error("there is no quantizer for " + std::string(format));
  const cpu::FloatMatrix source = view_floats(weight, rows, columns, importance);
  uint8_t* destination = view_blocks(blocks, matrix);
  threads = check_threads(threads);
  const cpu::Isa* isa = current_isa();
  const py::gil_scoped_release release;
  refuse_if_bad(cpu::quantize(isa, source, matrix.format, destination, threads), "block", columns, format);
}

void quantize_groups(py::handle weight, std::string_view format, int64_t rows, int64_t columns, int64_t group_size,
                     py::handle importance, py::handle codes, py::handle scales, int threads) {
  const cpu::Element element = find_element(format);
  if (group_size < 1) throw py::value_error("group_size must be positive, not " + std::to_string(group_size));
  const cpu::FloatMatrix source = view_floats(weight, rows, columns, importance);
  const int64_t groups = columns / group_size + (columns % group_size != 0 ? 1 : 0);
  auto* bytes = Tensor(codes, "codes").expect_type(kUint8, "uint8").expect_size(rows * columns).data<uint8_t>();
  float* floats = view_f32(scales, "scales", rows * groups);
  threads = check_threads(threads);
  const cpu::Isa* isa = current_isa();
  const py::gil_scoped_release release;
  refuse_if_bad(cpu::quantize_groups(isa, source, element, group_size, bytes, floats, threads), "group", columns,
                format);
}

}  // namespace

void define_cpu_quantizers(py::module_& module) {
  module.def("quantize", quantize);
  module.def("quantize_groups", quantize_groups);
}

}  // namespace gllm::bindings
