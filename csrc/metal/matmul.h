// Holds the arguments and the epilogue that the GEMV and the GEMM share.
//
// A call is a batch of matmuls. x and out are [batch, tokens, columns], and the bias is [matrices, rows]. Item b of the
// batch multiplies x[b / repeats] by matrix b, or by matrix ids[b] if there are ids.

enum Combination { kStore, kAdd, kMultiply };

struct MatmulArguments {
  Matrix matrix;
  Layout x, bias, out;
  long tokens;
  long rows;
  long first_row;  // Matrix m has the packed rows from first_row + m * matrix_stride on.
  long matrix_stride;
  long matrices;
  long has_ids;
  long repeats;
  long activation;
  long combination;  // It says how a result is combined with what `out` holds.
};

struct MatmulOperands {
  const device uchar* x;
  const device uchar* packed;
  const device uchar* bias;
  const device long* ids;
  device uchar* out;
  float scale;
};

inline Row weight_row(MatmulOperands operands, constant MatmulArguments& args, long matrix, long row) {
  // A tile that passes the last row repeats it, and those results are dropped.
  return row_of(operands.packed, args.matrix, args.first_row + matrix * args.matrix_stride + min(row, args.rows - 1));
}

template <int Count>
inline void load_run(const device uchar* data, long type, long index, uint available, thread float* values) {
  // Only rows of plain floats can end inside a slice. The type is tested once, and not for each number.
  if (kBlock == 1 && available < Count) {
    GLLM_UNROLL
    for (uint i = 0; i < Count; ++i) values[i] = i < available ? load(data, type, index + i) : 0.0f;
  } else if (type == kF32) {
    GLLM_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = load(data, kF32, index + i);
  } else if (type == kF16) {
    GLLM_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = load(data, kF16, index + i);
  } else {
    GLLM_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = load(data, kBf16, index + i);
  }
}

// `index` is the result's place in `out`. An id that names no matrix gives NaN.
inline void write_result(MatmulOperands operands, constant MatmulArguments& args, long matrix, long row, long index,
                         float sum) {
  float result = NAN;
  if (matrix >= 0 && matrix < args.matrices) {
    const float bias = load_or(operands.bias, args.bias.type, offset_of(args.bias, matrix, row, 0), 0.0f);
    result = operands.scale * activate(args.activation, sum + bias);
  }
  if (args.combination == kAdd) result += load(operands.out, args.out.type, index);
  if (args.combination == kMultiply) result *= load(operands.out, args.out.type, index);
  store(operands.out, args.out.type, index, result);
}
