// Shows Python the table of gllm/formats.h.
#include "bindings/cpu/formats.h"

#include <pybind11/stl.h>

#include <vector>

#include "bindings/common/arguments.h"
#include "cpu/quantize/quantize.h"
#include "gllm/codebooks.h"
#include "gllm/formats.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

py::list formats() {
  py::list result;
  for (FormatId id = 0; id < kFormatCount; ++id) {
    const Format& format = kFormats[id];
    result.append(py::make_tuple(format.name, format.ggml_type, format.block, format.block_bytes,
                                 format.encoding().group(), cpu::can_quantize(id)));
  }
  return result;
}

// Returns where each stored bit of a field lies in the block, value after value, from the low bits up.
std::vector<int> bit_positions(const Format& format, Field field) {
  const FieldShape shape = format.encoding()[field];
  std::vector<int> positions;
  for (int value = 0; value < shape.count; ++value) {
    if (format.is_parity(field, value)) continue;
    for (int bit = 0; bit < shape.bits; ++bit) positions.push_back(format.position(field, value, bit));
  }
  return positions;
}

// Returns the numbers of a format's Meaning, its codebook, and the count, width and bits of each Field.
py::tuple describe_format(std::string_view name) {
  const Format& format = kFormats[find_format(name)];
  const Encoding encoding = format.encoding();
  py::dict meaning;
  meaning["Coding"] = static_cast<int>(encoding.code);
  meaning["Bias"] = encoding.zero;
  meaning["FloatType"] = static_cast<int>(encoding.dtype);
  meaning["SubScaleCoding"] = static_cast<int>(encoding.sub_scale);
  meaning["SubScaleBias"] = encoding.sub_zero;
  meaning["Exponent"] = encoding.exponent;
  meaning["HasParitySigns"] = static_cast<int>(format.parity_signs);
  const CodebookView codebook = codebook_of(encoding.codebook);
  py::list fields;
  for (const Field field : kFields) {
    fields.append(py::make_tuple(encoding[field].count, encoding[field].bits, bit_positions(format, field)));
  }
  return py::make_tuple(meaning, std::vector<int>(codebook.values, codebook.values + codebook.size), fields);
}

}  // namespace

void define_formats(py::module_& module) {
  module.def("formats", formats);
  module.def("describe_format", describe_format);
}

}  // namespace gllm::bindings
