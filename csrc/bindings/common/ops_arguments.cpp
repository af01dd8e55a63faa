#include "bindings/common/ops_arguments.h"

#include <algorithm>
#include <string>
#include <utility>

#include "bindings/common/arguments.h"
#include "bindings/common/strided.h"

namespace py = pybind11;

namespace gllm::bindings {
namespace {

// These names are in the order of Function and of ReduceOp.
constexpr std::string_view kFunctions[] = {"scale", "relu", "silu",     "gelu",     "gelu_tanh", "tanh",
                                           "exp",   "add",  "subtract", "multiply", "axpy",      "swiglu"};
constexpr std::string_view kReduceOps[] = {"sum", "max", "sum_squares", "dot"};

template <class Enum, size_t Count>
Enum find(const std::string_view (&names)[Count], std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == std::end(names)) throw py::value_error("unknown operation " + quoted(name));
  return static_cast<Enum>(found - names);
}

// A Matrix is a tensor whose leading dimensions are flattened into one.
struct Matrix {
  Rows array;
  int64_t rows = 1;
  int64_t columns = 1;
};

Matrix view_rows(handle tensor, const char* name, Device device) {
  const dlpack::Tensor view = view_on(device, tensor, name);
  Matrix matrix{{.type = dtype_of(view.dtype, name)}};
  bool is_even = true;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    const int64_t size = view.shape[axis], stride = view.data != nullptr ? view.strides[axis] : 0;
    if (axis == view.ndim - 1) {
      matrix.columns = matrix.array.stride = size;
      is_even = size == 1 || stride == 1;
    } else if (size != 1) {
      if (matrix.rows == 1) matrix.array.stride = stride;
      is_even = is_even && stride == matrix.rows * matrix.array.stride;
      matrix.rows = checked_product(matrix.rows, size);
    }
  }
  if (checked_product(matrix.rows, matrix.columns) == 0) return matrix;
  if (!is_even) throw py::value_error(std::string(name) + " must have contiguous rows that are evenly spaced");
  matrix.array.data = view.data;
  return matrix;
}

void expect_type(DType type, const char* name, DType wanted) {
  if (type != wanted) throw py::type_error(std::string(name) + " must have the type of the first operand");
}

Rows view_like(const Matrix& first, handle tensor, const char* name, Device device) {
  const Matrix matrix = view_rows(tensor, name, device);
  expect_type(matrix.array.type, name, first.array.type);
  if (matrix.rows != first.rows || matrix.columns != first.columns) {
    throw py::value_error(std::string(name) + " must have the shape of the first operand");
  }
  return matrix.array;
}

Rows view_result(const Matrix& like, handle tensor, const char* name, Device device) {
  const Tensor view(tensor, name, device);
  expect_type(view.expect_size(like.rows * like.columns).dtype(), name, like.array.type);
  return {view.data(), like.array.type, like.columns};
}

Rows view_parameter(handle tensor, const char* name, int64_t columns, Device device) {
  if (tensor.is_none()) return {};
  const Tensor view(tensor, name, device);
  return {view.expect_size(columns).data(), view.dtype(), 0};
}

Heads with_tokens_first(Heads array) {
  std::swap(array.head_stride, array.token_stride);
  return array;
}

}  // namespace

Elementwise view_elementwise(std::string_view function, handle a, handle b, float factor, handle out, Device device) {
  const Matrix first = view_rows(a, "a", device);
  const auto found = find<Function>(kFunctions, function);
  Elementwise call = {.function = found,
                      .a = first.array,
                      .b = is_binary(found) ? view_like(first, b, "b", device) : Rows{},
                      .out = view_result(first, out, "out", device),
                      .rows = first.rows,
                      .columns = first.columns,
                      .factor = factor};
  // Contiguous rows are treated as one long row, which splits evenly among threads and has only one ragged end.
  if (call.a.stride == call.columns && (!is_binary(found) || call.b.stride == call.columns)) {
    call.columns *= std::exchange(call.rows, 1);
  }
  return call;
}

Reduce view_reduce(std::string_view op, handle a, handle b, handle out, Device device) {
  const Matrix first = view_rows(a, "a", device);
  // A GEMV is a dot product in which all rows meet the same b.
  const bool is_gemv = op == "gemv";
  const auto found = is_gemv ? ReduceOp::dot : find<ReduceOp>(kReduceOps, op);
  Rows second;
  if (is_gemv) {
    second = view_result({first.array, 1, first.columns}, b, "b", device);
    second.stride = 0;
  } else if (found == ReduceOp::dot) {
    second = view_like(first, b, "b", device);
  }
  return {.op = found,
          .a = first.array,
          .b = second,
          .out = view_result({first.array, first.rows, 1}, out, "out", device),
          .rows = first.rows,
          .columns = first.columns};
}

Softmax view_softmax(handle x, handle out, Device device) {
  const Matrix first = view_rows(x, "x", device);
  return {first.array, view_result(first, out, "out", device), first.rows, first.columns};
}

Norm view_norm(handle x, handle residual, handle weight, handle bias, float eps, float weight_offset, bool is_centered,
               handle out, handle sum, Device device) {
  const Matrix first = view_rows(x, "x", device);
  return {.x = first.array,
          .residual = residual.is_none() ? Rows{} : view_like(first, residual, "residual", device),
          .sum = residual.is_none() ? Rows{} : view_result(first, sum, "sum", device),
          .weight = view_parameter(weight, "weight", first.columns, device),
          .bias = view_parameter(bias, "bias", first.columns, device),
          .out = view_result(first, out, "out", device),
          .rows = first.rows,
          .columns = first.columns,
          .eps = eps,
          .weight_offset = weight_offset,
          .is_centered = is_centered};
}

Rope view_rope(handle x, handle cos, handle sin, handle positions, int64_t first_position, bool is_interleaved,
               handle out, Device device) {
  const Strided source(x, "x", 4, device), cosines(cos, "cos", 2, device);
  const int64_t batch = source.size(0), tokens = source.size(1), heads = source.size(2), head_dim = source.size(3);
  const int64_t token_size = checked_product(heads, head_dim);
  const Rows result = view_result({{.type = source.dtype()}, batch * tokens, token_size}, out, "out", device);
  Rope call = {.x = with_tokens_first(source.heads()),
               .out = {result.data, result.type, tokens * token_size, head_dim, token_size},
               .cos = cosines.rows(),
               .sin = Strided(sin, "sin", 2, device).expect_shape({cosines.size(0), cosines.size(1)}).rows(),
               .first_position = first_position,
               .table_rows = cosines.size(0),
               .batch = batch,
               .heads = heads,
               .tokens = tokens,
               .head_dim = head_dim,
               .rotary_dim = 2 * cosines.size(1),
               .is_interleaved = is_interleaved};
  if (cosines.size(1) > head_dim / 2) throw py::value_error("the tables have more pairs than a head");

  if (!positions.is_none()) {
    const Strided view(positions, "positions", 2, device);
    if (view.expect_shape({batch, tokens}).type() != kInt64) throw py::type_error("positions must be int64");
    if (view.data() != nullptr && tokens > 1 && view.stride(1) != 1) {
      throw py::value_error("positions must be contiguous in its last dimension");
    }
    call.positions = static_cast<const int64_t*>(view.data());
    call.position_batch_stride = view.stride(0);
  } else if (tokens > 0) {
    check_position(call, first_position);
    check_position(call, first_position + tokens - 1);
  }
  return call;
}

void check_position(const Rope& call, int64_t position) {
  if (position < 0 || position >= call.table_rows) {
    throw py::index_error("position " + std::to_string(position) + " is out of range for tables of " +
                          std::to_string(call.table_rows) + " rows");
  }
}

}  // namespace gllm::bindings
