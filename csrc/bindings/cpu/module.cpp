// Defines gllm_ext._native. Each function checks its tensors and calls a kernel. Python allocates every output.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "bindings/common/arguments.h"
#include "bindings/common/ops.h"
#include "bindings/common/recurrent.h"
#include "bindings/common/tensor.h"
#include "bindings/common/tile_configs.h"
#include "bindings/cpu/attention.h"
#include "bindings/cpu/calls.h"
#include "bindings/cpu/formats.h"
#include "bindings/cpu/pages.h"
#include "bindings/cpu/plan.h"
#include "bindings/cpu/process.h"
#include "bindings/cpu/quantize.h"
#include "bindings/cpu/sample.h"
#include "bindings/cpu/sparse.h"
#include "bindings/cpu/step.h"
#include "cpu/isa/dispatch.h"
#include "cpu/matmul/activation_quant.h"
#include "cpu/matmul/experts.h"
#include "cpu/matmul/linear.h"
#include "cpu/matmul/lut.h"
#include "cpu/matmul/repack.h"
#include "cpu/quantize/validate.h"
#include "cpu/reference/reference.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

using Name = std::string_view;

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

int64_t find_non_finite_scale(py::handle blocks, Name format) {
  const FormatId id = find_format(format);
  const Tensor view(blocks, "blocks");
  const int64_t count = view.size() / kFormats[id].block_bytes;
  view.expect_type(kUint8, "uint8").expect_size(count * kFormats[id].block_bytes);
  return cpu::find_non_finite_scale(view.data<uint8_t>(), id, count);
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

void dequantize_rows(py::handle packed, Name format, int64_t rows, int64_t columns, py::handle indices, py::handle out,
                     int threads) {
  const PackedMatrix matrix = view_matrix(packed, format, rows, columns);
  const auto chosen = indices.is_none() ? std::vector<int64_t>() : copy_indices(indices, "indices", rows, "rows");
  const int64_t count = indices.is_none() ? rows : std::ssize(chosen);
  const Tensor destination(out, "out");
  const DType type = destination.expect_size(checked_product(count, columns)).dtype();
  threads = check_threads(threads);
  const py::gil_scoped_release release;
  cpu::reference::dequantize_rows(matrix, chosen.data(), count, destination.data(), type, threads);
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

void transposed_linear(py::handle x, py::handle packed, Name format, int64_t rows, int64_t columns, py::handle out,
                       int threads) {
  PackedMatrix weight = view_matrix(packed, format, rows, columns);
  if (rows == 0) throw py::value_error("the weight must have rows");
  std::swap(weight.rows, weight.columns);
  Linear call = view_linear(Tensor(x, "x"), rows, weight, py::none(), std::nullopt, out);
  call.precision = Precision::exact;
  threads = check_threads(threads);
  const cpu::Isa& isa = tuned_isa();
  const py::gil_scoped_release release;
  cpu::transposed_linear(isa, call, threads);
}

// Each row of x stands for `repeats` tokens, and each token has its expert.
void grouped_linear(py::handle x, py::handle packed, Name format, int64_t experts, int64_t rows, int64_t columns,
                    py::handle expert_ids, int64_t repeats, Name precision, py::handle out, int threads) {
  Linear call{};
  call.weight = view_matrix(packed, format, stacked_rows(experts, rows), columns);
  call.weight.rows = rows;
  const auto chosen = copy_indices(expert_ids, "expert_ids", experts, "experts");
  call.tokens = std::ssize(chosen);
  if (repeats < 1 || call.tokens % repeats != 0) throw py::value_error("repeats must divide the number of expert_ids");
  const Tensor input(x, "x"), output(out, "out");
  call.x = input.expect_size(checked_product(call.tokens / repeats, columns)).data();
  call.y = output.expect_size(checked_product(call.tokens, rows)).data();
  call.type = input.dtype();
  if (output.dtype() != call.type) throw py::type_error("out must have the type of x");
  call.precision = find_precision(precision, call.weight.format);
  threads = check_threads(threads);
  const cpu::Isa* isa = current_isa();
  if (output.size() == 0) return;
  const py::gil_scoped_release release;
  cpu::grouped_linear(isa, call, experts, chosen.data(), repeats, threads);
}

int activation_group_size_of(Name precision, Name format, bool is_sparse) {
  return activation_group_size(precision_named(precision), cpu::kLayouts[find_format(format)].encoding, is_sparse);
}

void quantize_activations(py::handle x, int64_t columns, Name precision, int group_size, py::handle out, int threads) {
  if (group_size < 1 || group_size > cpu::kMaxActivationGroup) {
    throw py::value_error("a group has 1 to " + std::to_string(cpu::kMaxActivationGroup) + " activations, not " +
                          std::to_string(group_size));
  }
  const Tensor input(x, "x"), output(out, "out");
  const int64_t tokens = columns > 0 ? input.size() / columns : 0;
  const cpu::QuantizeActivations call = {.x = input.expect_size(tokens * columns).data(),
                                         .type = input.dtype(),
                                         .out = output.expect_size(input.size()).data(),
                                         .out_type = output.dtype(),
                                         .tokens = tokens,
                                         .columns = columns,
                                         .precision = precision_named(precision),
                                         .group_size = group_size};
  threads = check_threads(threads);
  const py::gil_scoped_release release;
  cpu::quantize_activations(call, threads);
}

// Without `indices`, the size of `out` decides how many rows are dequantized, from row `first` on.
void dequantize_lut(py::handle packed, int bits, int64_t rows, int64_t columns, py::handle indices, int64_t first,
                    py::handle out, int threads) {
  const LutMatrix matrix = view_lut(packed, bits, rows, columns);
  const Tensor destination(out, "out");
  const auto chosen = indices.is_none() ? std::vector<int64_t>() : copy_indices(indices, "indices", rows, "rows");
  const int64_t count = indices.is_none() ? destination.size() / columns : std::ssize(chosen);
  if (indices.is_none() && (first < 0 || count > rows - first))
    throw py::value_error("the rows must lie within the matrix");
  const DType type = destination.expect_size(checked_product(count, columns)).dtype();
  threads = check_threads(threads);
  const py::gil_scoped_release release;
  cpu::dequantize_rows(matrix, chosen.data(), first, count, destination.data(), type, threads);
}

void lut_gemv(py::handle x, py::handle packed, int bits, int64_t rows, int64_t columns, py::handle bias,
              std::optional<Name> activation, py::handle out, int threads) {
  const LutMatrix matrix = view_lut(packed, bits, rows, columns);
  const Linear call = view_linear(Tensor(x, "x"), columns, {nullptr, 0, rows, columns}, bias, activation, out);
  threads = check_threads(threads);
  const cpu::Isa* isa = current_isa();
  const py::gil_scoped_release release;
  cpu::linear(isa, matrix, call, threads);
}

}  // namespace
}  // namespace gllm::bindings

PYBIND11_MODULE(_native, module) {
  using namespace gllm::bindings;
  connect_to_torch();
  install_process_hooks();
  module.def("isas", isas);
  module.def("isa_name", isa_name);
  module.def("check_memory", check_memory);
  module.def("packed_bytes", packed_bytes);
  module.def("pack", pack);
  module.def("find_non_finite_scale", find_non_finite_scale);
  module.def("ask_for_huge_pages", ask_for_huge_pages);
  module.def("unpack", unpack);
  module.def("dequantize_rows", dequantize_rows);
  module.def("linear", linear);
  module.def("transposed_linear", transposed_linear);
  module.def("grouped_linear", grouped_linear);
  module.def("activation_group_size", activation_group_size_of);
  module.def("quantize_activations", quantize_activations);
  module.def("dequantize_lut", dequantize_lut);
  module.def("lut_gemv", lut_gemv);
  module.attr("TILE_ROWS") = gllm::cpu::kTileRows;
  define_formats(module);
  define_plan(module);
  define_step(module);
  define_pages(module);
  define_sample(module);
  define_ops(module);
  define_recurrent(module);
  define_tile_configs(module);
  define_cpu_attention(module);
  define_cpu_quantizers(module);
  define_cpu_sparse(module);
}
