#include "bindings/cpu/quantize.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "bindings/common/arguments.h"
#include "bindings/common/quantize_arguments.h"
#include "bindings/cpu/calls.h"
#include "cpu/quantize/quantize.h"
#include "cpu/quantize/rescale.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

void check_importance(const float* values, int64_t columns) {
  if (values == nullptr) return;
  for (int64_t column = 0; column < columns; ++column) {
    if (!std::isfinite(values[column]) || values[column] < 0) {
      throw py::value_error("importance must be finite and not negative, but column " + std::to_string(column) +
                            " holds " + std::string(py::str(py::float_(values[column]))));
    }
  }
}

// The GPU's quantizers take importance that this function has checked and normalized.
void normalize_importance(py::handle importance, py::handle out) {
  const int64_t columns = Tensor(importance, "importance").size();
  if (columns == 0) return;
  const float* values = view_f32(importance, "importance", columns);
  check_importance(values, columns);
  std::ranges::copy(cpu::normalized_importance(values, columns), view_f32(out, "out", columns));
}

void refuse_if_bad(int64_t bad, const char* unit, int64_t columns, std::string_view format) {
  if (bad < 0) return;
  throw py::value_error(std::string("the ") + unit + " at row " + std::to_string(bad / columns) + ", column " +
                        std::to_string(bad % columns) + " holds NaN, infinity or a weight too large for " +
                        std::string(format));
}

void quantize(py::handle weight, std::string_view format, int64_t rows, int64_t columns, py::handle importance,
              py::handle blocks, int threads, py::handle feedback) {
  const PackedMatrix matrix = describe_matrix(format, rows, columns);
  if (!cpu::can_quantize(matrix.format)) throw py::value_error("there is no quantizer for " + std::string(format));
  const cpu::FloatMatrix source = view_floats(weight, rows, columns, importance);
  check_importance(source.importance, columns);
  if (!feedback.is_none() && columns > cpu::kMaxFeedback) {
    throw py::value_error("feedback spans at most " + std::to_string(cpu::kMaxFeedback) + " columns, not " +
                          std::to_string(columns));
  }
  const float* factors = feedback.is_none() ? nullptr : view_f32(feedback, "feedback", columns * columns);
  uint8_t* destination = view_blocks(blocks, matrix);
  threads = check_threads(threads);
  const cpu::Isa* isa = current_isa();
  const py::gil_scoped_release release;
  refuse_if_bad(cpu::quantize(isa, source, factors, matrix.format, destination, threads), "block", columns, format);
}

void quantize_groups(py::handle weight, std::string_view format, int64_t rows, int64_t columns, int64_t group_size,
                     py::handle importance, py::handle codes, py::handle scales, int threads) {
  const cpu::Element element = find_element(format);
  const cpu::FloatMatrix source = view_floats(weight, rows, columns, importance);
  check_importance(source.importance, columns);
  const auto [bytes, floats] = view_group_outputs(source, group_size, codes, scales);
  threads = check_threads(threads);
  const cpu::Isa* isa = current_isa();
  const py::gil_scoped_release release;
  refuse_if_bad(cpu::quantize_groups(isa, source, element, group_size, bytes, floats, threads), "group", columns,
                format);
}

void rescale_blocks(py::handle blocks, std::string_view format, float factor) {
  const FormatId id = find_format(format);
  const Encoding encoding = kFormats[id].encoding();
  if (encoding.dtype != DType::f16 || !encoding.has(Field::scale) || encoding.has(Field::spare)) {
    throw py::value_error(std::string(format) + " cannot be rescaled");
  }
  const Tensor view(blocks, "blocks");
  const int64_t count = view.size() / kFormats[id].block_bytes;
  view.expect_type(kUint8, "uint8").expect_size(count * kFormats[id].block_bytes);
  cpu::rescale_blocks(view.data<uint8_t>(), id, count, factor);
}

}  // namespace

void define_cpu_quantizers(py::module_& module) {
  module.def("normalize_importance", normalize_importance);
  module.attr("MAX_FEEDBACK") = cpu::kMaxFeedback;
  module.def("quantize", [](py::handle weight, std::string_view format, int64_t rows, int64_t columns,
                            py::handle importance, py::handle blocks, int threads) {
    quantize(weight, format, rows, columns, importance, blocks, threads, py::none());
  });
  module.def("quantize_with_feedback", quantize);
  module.def("rescale_blocks", rescale_blocks);
  module.def("quantize_groups", quantize_groups);
}

}  // namespace gllm::bindings
