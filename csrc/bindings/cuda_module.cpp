// gllm_ext._native_cuda: tensor views in, checks, a launch on the tensors' device and its current stream.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "bindings/arguments.h"
#include "bindings/catalogue.h"
#include "bindings/cuda_attention.h"
#include "bindings/cuda_calls.h"
#include "bindings/cuda_errors.h"
#include "bindings/cuda_quantize.h"
#include "bindings/row_functions.h"
#include "bindings/tensor.h"
#include "cuda/gemm/gemm.h"
#include "cuda/kernels.h"
#include "cuda/layout.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

using Name = std::string_view;

constexpr int64_t kMaxColumns = int64_t{1} << 28;  // Kernels index a few tokens' activations in 32 bits.

int device_count() {
  int count = 0;
  try {
    cuda::check(cudaGetDeviceCount(&count), "looking for a device");
  } catch (const cuda::Failure& failure) {
    raise_for_start(failure);
  }
  return count;
}

// The compute capability, as in 90, and the number of SMs.
std::pair<int, int> describe_device(py::handle packed) {
  const int device = destination_of(device_of(packed, "packed")).device;
  try {
    const int major = cuda::device_attribute(cudaDevAttrComputeCapabilityMajor, device);
    return {10 * major + cuda::device_attribute(cudaDevAttrComputeCapabilityMinor, device),
            cuda::device_attribute(cudaDevAttrMultiProcessorCount, device)};
  } catch (const cuda::Failure& failure) {
    raise_for(failure, device);
  }
}

std::map<Name, Name> gemm_targets() {
  std::map<Name, Name> targets;
  for (const Name family : cuda::kFamilyNames) targets[family] = cuda::gemm_targets(find_family(family));
  return targets;
}

int64_t packed_bytes(Name format, int64_t rows, int64_t columns) {
  if (columns > kMaxColumns) throw py::value_error("on CUDA a row has at most 2^28 weights");
  return cuda::packed_bytes(describe_matrix(format, rows, columns).format, rows, columns);
}

// Elements from one row to the next, if the format's weights stay a row-major matrix of floats.
std::optional<int64_t> dense_pitch(Name format, int64_t columns) {
  if (!cuda::is_dense(describe_matrix(format, 1, columns).format)) return std::nullopt;
  return cuda::dense_pitch(columns);
}

PackedMatrix view_matrix(py::handle packed, Name format, int64_t rows, int64_t columns, Device device) {
  PackedMatrix matrix = describe_matrix(format, rows, columns);
  const Tensor view(packed, "packed", device);
  view.expect_type(kUint8, "uint8").expect_size(packed_bytes(format, rows, columns));
  matrix.data = view.expect_alignment(cuda::kVectorBytes).data<uint8_t>();
  return matrix;
}

void repack(py::handle blocks, py::handle packed, Name format, int64_t rows, int64_t columns, bool is_packing) {
  const Device device = device_of(packed, "packed");
  const PackedMatrix matrix = view_matrix(packed, format, rows, columns, device);
  if (cuda::is_dense(matrix.format)) throw py::value_error(std::string(format) + " is padded, not repacked");
  uint8_t* block_bytes = view_blocks(blocks, matrix, device);
  auto* packed_data = Tensor(packed, "packed", device).data<uint8_t>();
  launch_on(device, [&](const cuda::Queue& queue) {
    if (is_packing) return cuda::pack(block_bytes, matrix.format, rows, columns, packed_data, queue);
    cuda::unpack(matrix, block_bytes, queue);
  });
}

// `out` decides how many rows there are.
void decode_rows(py::handle packed, Name format, int64_t rows, int64_t columns, py::handle indices, int64_t first,
                 py::handle out) {
  const Device device = device_of(packed, "packed");
  const Tensor destination(out, "out", device);
  cuda::DecodeRows call{};
  call.matrix = view_matrix(packed, format, rows, columns, device);
  call.first = first;
  call.count = destination.size() / columns;
  call.out = destination.expect_size(call.count * columns).expect_alignment(cuda::kVectorBytes).data();
  call.type = destination.real_type();
  if (!indices.is_none()) {
    call.indices =
        Tensor(indices, "indices", device).expect_type(kInt64, "int64").expect_size(call.count).data<int64_t>();
  } else if (first < 0 || first % cuda::kTileRows != 0 || call.count > rows - first) {
    throw py::value_error("the rows must begin a tile, and lie within the matrix");
  }
  launch_on(device, [&](const cuda::Queue& queue) {
    cuda::is_dense(call.matrix.format) ? cuda::decode_dense_rows(call, queue) : cuda::decode_rows(call, queue);
  });
}

Linear view_product(py::handle x, const PackedMatrix& weight, py::handle bias, std::optional<Name> activation,
                    py::handle out, Device device) {
  const Tensor input(x, "x", device);
  const int64_t pitch = cuda::is_dense(weight.format) ? cuda::dense_pitch(weight.columns) : weight.columns;
  const Linear call = view_linear(input, pitch, weight, bias, activation, out, device);
  input.expect_alignment(cuda::kVectorBytes);
  return call;
}

void launch_gemv(const Linear& call, const cuda::Routing& routing, Device device) {
  launch_on(device, [&](const cuda::Queue& queue) {
    cuda::is_dense(call.weight.format) ? cuda::dense_gemv(call, routing, queue) : cuda::gemv(call, routing, queue);
  });
}

void gemv(py::handle x, py::handle packed, Name format, int64_t rows, int64_t columns, py::handle bias,
          std::optional<Name> activation, py::handle out) {
  const Device device = device_of(packed, "packed");
  const Linear call =
      view_product(x, view_matrix(packed, format, rows, columns, device), bias, activation, out, device);
  if (call.tokens > cuda::kMaxGemvTokens) throw py::value_error("x has too many tokens for a GEMV");
  if (call.tokens == 0 || rows == 0) return;
  launch_gemv(call, {}, device);
}

cuda::Tiling find_tiling(Name family, const Linear& call, int tile_tokens, int stages) {
  for (const cuda::Tiling& tiling : cuda::tilings(find_family(family), call.weight.format, call.type)) {
    if (tiling.tokens == tile_tokens && tiling.stages == stages) return tiling;
  }
  throw py::value_error("no kernel of " + quoted(family) + " has that type, tile and number of stages");
}

void launch_gemm(const Linear& call, const cuda::GemmPlan& plan, py::handle out, py::handle workspace, Device device) {
  Tensor(out, "out", device).expect_alignment(cuda::kVectorBytes);
  float* floats = nullptr;
  if (const int64_t count = cuda::gemm_workspace(call, plan); count > 0) {
    const Tensor view(workspace, "workspace", device);
    if (view.real_type() != Real::f32) throw py::type_error("workspace must be float32");
    floats = view.expect_size(count).expect_alignment(cuda::kVectorBytes).data<float>();
  }
  launch_on(device, [&](const cuda::Queue& queue) { cuda::gemm(call, plan, floats, queue); });
}

void gemm(py::handle x, py::handle packed, Name format, int64_t rows, int64_t columns, py::handle bias,
          std::optional<Name> activation, py::handle out, py::handle workspace, Name family, int tile_tokens,
          int stages, int parts, int cluster) {
  const Device device = device_of(packed, "packed");
  const Linear call =
      view_product(x, view_matrix(packed, format, rows, columns, device), bias, activation, out, device);
  if (call.tokens == 0 || rows == 0) return;
  launch_gemm(call, {find_tiling(family, call, tile_tokens, stages), parts, cluster}, out, workspace, device);
}

// Each run of tokens has its expert. Without a family, this is a GEMV.
void grouped_product(py::handle x, py::handle packed, Name format, int64_t experts, int64_t rows, int64_t columns,
                     py::handle expert_ids, int run_tokens, py::handle out, py::handle workspace,
                     std::optional<Name> family, int stages, int cluster) {
  constexpr int64_t kMost = int64_t{1} << 30;
  const Device device = device_of(packed, "packed");
  PackedMatrix weight = view_matrix(packed, format, stacked_rows(experts, rows), columns, device);
  const int64_t records = weight.rows / cuda::kTileRows * ceil_div(columns, cuda::kRecordColumns);
  const int64_t largest = std::max({experts, weight.rows, records});
  weight.rows = rows;
  const Linear call = view_product(x, weight, py::none(), std::nullopt, out, device);
  if (std::max(largest, call.tokens) > kMost) throw py::value_error("on CUDA a stack has at most 2^30 rows and tokens");
  if (run_tokens < 1 || call.tokens % run_tokens != 0 || (!family && run_tokens > cuda::kMaxGemvTokens)) {
    throw py::value_error("the kernel takes no runs of that many tokens");
  }
  const Tensor ids(expert_ids, "expert_ids", device);
  const cuda::Routing routing = {ids.expect_type(kInt64, "int64").expect_size(call.tokens / run_tokens).data<int64_t>(),
                                 static_cast<uint32_t>(experts), static_cast<uint32_t>(run_tokens)};
  if (call.tokens == 0 || rows == 0 || experts == 0) return;
  if (!family) return launch_gemv(call, routing, device);
  launch_gemm(call, {find_tiling(*family, call, run_tokens, stages), 1, cluster, routing}, out, workspace, device);
}

// `out` decides how many rows there are.
void decode_lookup(py::handle packed, int bits, int64_t rows, int64_t columns, py::handle indices, int64_t first,
                   py::handle out) {
  const Device device = device_of(packed, "packed");
  const LookupMatrix matrix = view_lookup(packed, bits, rows, columns, device);
  const Tensor destination(out, "out", device);
  cuda::DecodeRows call{};
  call.first = first;
  call.count = destination.size() / columns;
  call.out = destination.expect_size(call.count * columns).data();
  call.type = destination.real_type();
  if (!indices.is_none()) {
    call.indices =
        Tensor(indices, "indices", device).expect_type(kInt64, "int64").expect_size(call.count).data<int64_t>();
  }
  launch_on(device, [&](const cuda::Queue& queue) { cuda::decode_rows(matrix, call, queue); });
}

void lookup_gemv(py::handle x, py::handle packed, int bits, int64_t rows, int64_t columns, py::handle bias,
                 std::optional<Name> activation, py::handle out) {
  const Device device = device_of(packed, "packed");
  const LookupMatrix matrix = view_lookup(packed, bits, rows, columns, device);
  const Linear call =
      view_linear(Tensor(x, "x", device), columns, {nullptr, 0, rows, columns}, bias, activation, out, device);
  if (call.tokens > kMaxLookupTokens) throw py::value_error("x has too many tokens for a GEMV");
  if (call.tokens > 0) launch_on(device, [&](const cuda::Queue& queue) { cuda::gemv(matrix, call, queue); });
}

}  // namespace
}  // namespace gllm::bindings

PYBIND11_MODULE(_native_cuda, module) {
  using namespace gllm::bindings;
  connect_to_torch();
  module.attr("TARGETS") = GLLM_CUDA_TARGETS;
  module.attr("GEMM_TARGETS") = gemm_targets();
  module.attr("ALIGNMENT") = gllm::cuda::kVectorBytes;
  module.def("send_cpu_tensors_to", send_cpu_tensors_to);
  module.def("device_count", device_count);
  module.def("describe_device", describe_device);
  module.def("packed_bytes", packed_bytes);
  module.def("dense_pitch", dense_pitch);
  module.def("repack", repack);
  module.def("decode_rows", decode_rows);
  define_cuda_attention(module);
  module.def("gemv", gemv);
  module.def("gemm", gemm);
  module.def("grouped_product", grouped_product);
  module.def("decode_lookup", decode_lookup);
  module.def("lookup_gemv", lookup_gemv);
  define_row_functions(module);
  define_cuda_quantizers(module);
}
