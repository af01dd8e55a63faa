#include "bindings/common/tile_configs.h"

#include <pybind11/stl.h>

#include "bindings/common/arguments.h"
#include "cuda/gemm/tile_configs.h"
#include "cuda/gemv/launch_shape.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

using Name = std::string_view;

// A type goes by the name of the format that stores it.
DType find_type(Name name) {
  const FormatId format = find_format(name);
  const DType type = kFormats[format].meaning.dtype;
  if (!cuda::is_dense(format) || type == DType::e4m3) throw py::value_error("nothing computes in " + quoted(name));
  return type;
}

std::vector<cuda::TileConfig> gemm_tile_configs(Name family, Name format, Name input, bool is_sparse) {
  return cuda::tile_configs(find_family(family), {find_format(format), find_input(input), is_sparse});
}

// Returns a block's rows, threads, registers and bytes of smem.
py::tuple gemv_shape(Name format, Name type, int64_t tokens, int64_t rows, int64_t columns, int sm, int sm_count,
                     int max_smem_bytes) {
  constexpr int kLeastSmemBytes = 99 << 10;  // Every GPU from SM80 has this much.
  if (tokens < 1 || tokens > cuda::kMaxGemvTokens || rows < 1) throw py::value_error("no GEMV has that size");
  if (sm_count < 1 || (sm >= 80 && max_smem_bytes < kLeastSmemBytes)) throw py::value_error("no GPU has that size");
  Linear call{};
  call.weight = describe_matrix(format, rows, columns);
  call.tokens = tokens;
  call.type = find_type(type);
  if (cuda::has_persistent_gemv(call.weight.format, call.type, tokens, sm)) {
    const cuda::GemvShape shape = cuda::persistent_gemv_shape(static_cast<int>(tokens), sm_count, max_smem_bytes,
                                                              [&](int of_block) { return ceil_div(rows, of_block); });
    return py::make_tuple(shape.rows, shape.warps * cuda::kLanes, cuda::kPersistentGemvRegisters, shape.smem_bytes);
  }
  const cuda::GemvShape shape = cuda::gemv_shape(call, sm_count);
  const int registers = cuda::gemv_registers(cuda::gemv_warps_per_sm(call.weight.format, call.type, tokens), sm < 75);
  return py::make_tuple(shape.rows, shape.warps * cuda::kLanes, registers, shape.smem_bytes);
}

// Estimates the instructions that a thread executes for each weight, to get its integer and its part of the scales.
double dequant_instructions(Name name) {
  const FormatId format = find_format(name);
  const Encoding& encoding = cuda::kLayouts[format].encoding;
  if (cuda::is_dense(format)) return 1;
  const int bits = encoding[Field::code].bits;
  double values = (bits & (bits - 1)) == 0 ? 1.1 : 2.0;  // The codes have one bit plane or two.
  if (encoding.codebook == Codebook::fp4) values = 1.5;
  if (encoding.codebook == Codebook::iq4 || encoding.code == Code::trits) values = 2.5;
  if (encoding.is_grid()) values = 4;
  return values + (encoding.has(Field::sub_scale) ? 0.4 : 0.1) * (encoding.group() < cuda::kSubBlockK ? 2 : 1);
}

// Estimates the instructions that promotion takes for each product of a weight and a token.
double promotion_instructions(cuda::GemmTraits traits) {
  if (!traits.is_promoted()) return 0;
  return (2.25 + (traits.is_integer() ? 1 : 0) + (traits.has_offsets() ? 1 : 0)) / traits.group_size();
}

}  // namespace

cuda::Family find_family(Name name) {
  for (int family = 0; family < cuda::kFamilyCount; ++family) {
    if (name == cuda::kFamilyNames[family]) return static_cast<cuda::Family>(family);
  }
  throw py::value_error("unknown family " + quoted(name));
}

cuda::Input find_input(Name name) {
  for (int input = 0; input < cuda::kInputCount; ++input) {
    if (name == cuda::kInputNames[input]) return static_cast<cuda::Input>(input);
  }
  throw py::value_error("no tensor core takes " + quoted(name));
}

void define_tile_configs(py::module_& module) {
  using cuda::TileConfig;
  // TileConfig.__new__ would give an object whose format is whatever the memory held.
  const py::custom_type_setup made_only_here(
      [](PyHeapTypeObject* type) { type->ht_type.tp_flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION; });
  py::class_<TileConfig>(module, "TileConfig", made_only_here, py::is_final())
      .def_readonly("tokens", &TileConfig::tokens)
      .def_readonly("rows", &TileConfig::rows)
      .def_readonly("threads", &TileConfig::threads)
      .def_readonly("registers", &TileConfig::registers)
      .def_readonly("stages", &TileConfig::stages)
      .def_readonly("shared_bytes", &TileConfig::smem_bytes)
      .def_readonly("blocks_per_sm", &TileConfig::blocks_per_sm)
      .def_readonly("stage_x_blocks", &TileConfig::stage_x_blocks)
      .def_property_readonly("can_multicast", &TileConfig::can_multicast)
      .def_property_readonly("can_reduce_in_cluster", &TileConfig::can_reduce_in_cluster)
      .def_property_readonly("defers_mantissas", &TileConfig::defers_mantissas)
      .def_property_readonly("x_block_columns",
                             [](const TileConfig& config) { return config.traits.x_block_columns(); })
      .def_property_readonly("x_block_bytes", [](const TileConfig& config) { return config.traits.x_block_bytes(); })
      .def_property_readonly("promotion_instructions",
                             [](const TileConfig& config) { return promotion_instructions(config.traits); });
  module.attr("MAX_CLUSTER_BLOCKS") = cuda::kMaxClusterBlocks;
  module.attr("MAX_GEMV_TOKENS") = cuda::kMaxGemvTokens;
  module.attr("PACKED_TILE_COLUMNS") = cuda::kPackedTileColumns;
  module.attr("TOKEN_MULTIPLE") = cuda::kTokenMultiple;
  module.def("gemm_tile_configs", gemm_tile_configs);
  module.def("gemv_shape", gemv_shape);
  module.def("dequant_instructions", dequant_instructions);
}

}  // namespace gllm::bindings
