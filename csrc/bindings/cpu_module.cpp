// gllm_ext._native: tensor views in, checks, a kernel call. Python allocates every output.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "bindings/arguments.h"
#include "bindings/block.h"
#include "bindings/catalogue.h"
#include "bindings/cpu_attention.h"
#include "bindings/cpu_calls.h"
#include "bindings/cpu_quantize.h"
#include "bindings/row_functions.h"
#include "bindings/tensor.h"
#include "cpu/dispatch.h"
#include "cpu/linear.h"
#include "cpu/quantize/quantize.h"
#include "cpu/reference/reference.h"
#include "cpu/repack.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

using Name = std::string_view;

py::list formats() {
  py::list result;
  for (FormatId id = 0; id < kFormatCount; ++id) {
    const Format& format = kFormats[id];
    result.append(py::make_tuple(format.name, format.ggml_type, format.block, format.block_bytes,
                                 format.encoding().group(), cpu::can_quantize(id)));
  }
  return result;
}

py::dict isas() {
  py::dict result;
  for (const auto& [isa, is_supported] : cpu::built_isas()) result[isa->name] = is_supported;
  result["reference"] = true;
  return result;
}

const char* isa_name() {
  const cpu::Isa* isa = current_isa();
  return isa != nullptr ? isa->name : "reference";
}

int64_t packed_bytes(Name format, int64_t rows, int64_t columns) {
  return cpu::packed_bytes(describe_matrix(format, rows, columns).format, rows, columns);
}

void pack(py::handle blocks, py::handle packed, Name format, int64_t rows, int64_t columns, int threads) {
  const PackedMatrix matrix = view_matrix(packed, format, rows, columns);
  const uint8_t* source = view_blocks(blocks, matrix);
  auto* destination = Tensor(packed, "packed").data<uint8_t>();
  threads = check_threads(threads);
  const py::gil_scoped_release release;
  cpu::pack(source, matrix.format, rows, columns, destination, threads);
}

void ask_for_huge_pages(py::handle packed) {
  const Tensor view(packed, "packed");
  cpu::ask_for_huge_pages(view.expect_type(kUint8, "uint8").data<uint8_t>(), view.size());
}

void unpack(py::handle packed, Name format, int64_t rows, int64_t columns, py::handle blocks, int threads) {
  const PackedMatrix matrix = view_matrix(packed, format, rows, columns);
  uint8_t* destination = view_blocks(blocks, matrix);
  threads = check_threads(threads);
  const py::gil_scoped_release release;
  cpu::unpack(matrix, destination, threads);
}

void decode_rows(py::handle packed, Name format, int64_t rows, int64_t columns, py::handle indices, py::handle out,
                 int threads) {
  const PackedMatrix matrix = view_matrix(packed, format, rows, columns);
  const int64_t* chosen = nullptr;
  int64_t count = rows;
  if (!indices.is_none()) {
    const Tensor view(indices, "indices");
    chosen = view.expect_type(kInt64, "int64").data<int64_t>();
    count = view.size();
    for (int64_t i = 0; i < count; ++i) {
      if (chosen[i] < 0 || chosen[i] >= rows) {
        throw py::index_error("index " + std::to_string(chosen[i]) + " is out of range for " + std::to_string(rows) +
                              " rows");
      }
    }
  }
  const Tensor destination(out, "out");
  const Real type = destination.expect_size(checked_product(count, columns)).real_type();
  threads = check_threads(threads);
  const py::gil_scoped_release release;
  cpu::reference::decode_rows(matrix, chosen, count, destination.data(), type, threads);
}

void linear(py::handle x, py::handle packed, Name format, int64_t rows, int64_t columns, py::handle bias,
            std::optional<Name> activation, Name precision, py::handle out, int threads) {
  const PackedMatrix weight = view_matrix(packed, format, rows, columns);
  Linear call = view_linear(Tensor(x, "x"), columns, weight, bias, activation, out);
  call.precision = find_precision(precision, weight.format);
  threads = check_threads(threads);
  const cpu::Isa* isa = current_isa();
  const py::gil_scoped_release release;
  if (isa != nullptr) {
    cpu::linear(*isa, call, threads);
  } else {
    cpu::reference::linear(call, threads);
  }
}

}  // namespace
}  // namespace gllm::bindings

PYBIND11_MODULE(_native, module) {
  using namespace gllm::bindings;
  connect_to_torch();
  module.def("formats", formats);
  module.def("isas", isas);
  module.def("isa_name", isa_name);
  module.def("packed_bytes", packed_bytes);
  module.def("pack", pack);
  module.def("ask_for_huge_pages", ask_for_huge_pages);
  module.def("unpack", unpack);
  module.def("decode_rows", decode_rows);
  module.def("linear", linear);
  define_block(module);
  define_row_functions(module);
  define_catalogue(module);
  define_cpu_attention(module);
  define_cpu_quantizers(module);
}
