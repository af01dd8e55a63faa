// Multiplies a few tokens by a packed matrix, and reads each weight once.
//
// A threadgroup is two simdgroups, and each has a few rows. In a step its lanes take consecutive slices of those rows,
// and keep the slices' activations in registers. No threadgroup memory and no barrier is needed.

constant constexpr int kGemvSimdgroups = 2;

template <int Rows, int Tokens>
inline void multiply_rows(MatmulOperands operands, constant MatmulArguments& args, uint3 group, uint simdgroup,
                          uint lane) {
  const long first_row = (long(group.x) * kGemvSimdgroups + simdgroup) * Rows;
  if (first_row >= args.rows) return;
  const long matrix = args.has_ids != 0 ? operands.ids[group.z] : long(group.z);
  const uint columns = matrix >= 0 && matrix < args.matrices ? uint(args.matrix.columns) : 0;
  const long first_x = offset_of(args.x, group.z / uint(args.repeats), 0, 0);
  Row rows[Rows];
  GLLM_UNROLL
  for (int row = 0; row < Rows; ++row)
    rows[row] = weight_row(operands, args, columns != 0 ? matrix : 0, first_row + row);

  float acc[Rows][Tokens] = {};
  for (uint column = lane * kSlice; column < columns; column += kSimdSize * kSlice) {
    Slice slices[Rows];
    GLLM_UNROLL
    for (int row = 0; row < Rows; ++row) slices[row] = read_slice(rows[row], column, kCanSkipShifts);
    GLLM_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      if (token >= args.tokens) continue;
      float x[kSlice], sum = 0.0f;
      load_run<kSlice>(operands.x, args.x.type, first_x + token * args.x.stride[1] + column, columns - column, x);
      GLLM_UNROLL
      for (int i = 0; i < kSlice; ++i) {
        sum += x[i];
        if (kCanSkipShifts) x[i] *= 1.0f / float(1 << i * kCodeBits % 16);
      }
      GLLM_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float product = 0.0f;
        GLLM_UNROLL
        for (int i = 0; i < kSlice; ++i) product += slices[row].values[i] * x[i];
        acc[row][token] += slices[row].scale * product + (kHasOffset ? slices[row].offset * sum : 0.0f);
      }
    }
  }

  // Each result goes to a lane of its own, so that the epilogues run side by side.
  float own = 0.0f;
  GLLM_UNROLL
  for (uint i = 0; i < Rows * Tokens; ++i) {
    if (i / Rows >= args.tokens) continue;
    const float total = simd_sum(acc[i % Rows][i / Rows]);
    if (lane == i) own = total;
  }
  const long row = first_row + lane % Rows, token = lane / Rows;
  if (row < args.rows && token < args.tokens) {
    write_result(operands, args, matrix, row, offset_of(args.out, group.z, token, row), own);
  }
}

kernel void gemv(const device uchar* x [[buffer(0)]], const device uchar* packed [[buffer(1)]],
                 const device uchar* bias [[buffer(2)]], const device long* ids [[buffer(3)]],
                 device uchar* out [[buffer(4)]], constant MatmulArguments& args [[buffer(5)]],
                 constant float& scale [[buffer(6)]], uint3 group [[threadgroup_position_in_grid]],
                 uint simdgroup [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  const MatmulOperands operands = {x, packed, bias, ids, out, scale};
  multiply_rows<4, 1>(operands, args, group, simdgroup, lane);
}

// With up to eight tokens, only two rows fit in the registers.
kernel void batched_gemv(const device uchar* x [[buffer(0)]], const device uchar* packed [[buffer(1)]],
                         const device uchar* bias [[buffer(2)]], const device long* ids [[buffer(3)]],
                         device uchar* out [[buffer(4)]], constant MatmulArguments& args [[buffer(5)]],
                         constant float& scale [[buffer(6)]], uint3 group [[threadgroup_position_in_grid]],
                         uint simdgroup [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  const MatmulOperands operands = {x, packed, bias, ids, out, scale};
  multiply_rows<2, 8>(operands, args, group, simdgroup, lane);
}
