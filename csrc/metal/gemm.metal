// Multiplies many tokens by a packed matrix, with simdgroup matrices.
//
// A threadgroup of four simdgroups has a tile of 32 tokens by 64 rows. In a step each thread dequantizes one slice into
// threadgroup memory. Tiles are f32, so no weight or activation can overflow.
//
// With ids, the threadgroups at z serve matrix z, and `ids` is what sort_by_expert has written.

constant constexpr int kTileTokens = 32;
constant constexpr int kTileRows = 64;
constant constexpr int kTileColumns = 32;
// The padding spreads a column over the banks of threadgroup memory.
constant constexpr int kWeightPitch = kTileRows + 4;
constant constexpr int kInputPitch = kTileColumns + 4;

kernel void gemm(const device uchar* x [[buffer(0)]], const device uchar* packed [[buffer(1)]],
                 const device uchar* bias [[buffer(2)]], const device long* ids [[buffer(3)]],
                 device uchar* out [[buffer(4)]], constant MatmulArguments& args [[buffer(5)]],
                 constant float& scale [[buffer(6)]], uint3 group [[threadgroup_position_in_grid]],
                 uint3 groups [[threadgroups_per_grid]], uint index [[thread_index_in_threadgroup]],
                 uint simdgroup [[simdgroup_index_in_threadgroup]]) {
  threadgroup float weights[kTileColumns * kWeightPitch];  // It is [column][row], and at the end [token][row].
  threadgroup float inputs[kTileTokens * kInputPitch];

  const MatmulOperands operands = {x, packed, bias, ids, out, scale};
  const long matrix = group.z, first_row = long(group.x) * kTileRows;
  const bool is_sorted = args.has_ids != 0;
  const long tokens = is_sorted ? ids[matrix + 1] - ids[matrix] : args.tokens;
  const uint columns = matrix < args.matrices ? uint(args.matrix.columns) : 0;
  const Row row = weight_row(operands, args, columns != 0 ? matrix : 0, first_row + index / 2);
  const uint own_tokens = simdgroup / 2 * 16, own_rows = simdgroup % 2 * 32;

  for (long first_token = long(group.y) * kTileTokens; first_token < tokens; first_token += groups.y * kTileTokens) {
    const long place = min(first_token + index / 4, tokens - 1);
    const long item = is_sorted ? ids[ids[matrix] + place] : matrix, token = is_sorted ? 0 : place;
    const long first_x = offset_of(args.x, uint(item) / uint(args.repeats), token, 0);
    simdgroup_float8x8 acc[8];
    GLLM_UNROLL
    for (int i = 0; i < 8; ++i) acc[i] = make_filled_simdgroup_matrix<float, 8>(0.0f);

    for (uint column = 0; column < columns; column += kTileColumns) {
      const uint weight_column = index % 2 * kSlice, input_column = index % 4 * 8;
      Slice slice = {};
      float run[8] = {};
      if (column + weight_column < columns) slice = read_slice(row, column + weight_column, false);
      if (column + input_column < columns) {
        load_run<8>(x, args.x.type, first_x + column + input_column, columns - column - input_column, run);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      GLLM_UNROLL
      for (uint i = 0; i < kSlice; ++i) {
        weights[(weight_column + i) * kWeightPitch + index / 2] = weight_at(slice, i);
      }
      GLLM_UNROLL
      for (uint i = 0; i < 8; ++i) inputs[index / 4 * kInputPitch + input_column + i] = run[i];
      threadgroup_barrier(mem_flags::mem_threadgroup);

      GLLM_UNROLL
      for (uint k = 0; k < kTileColumns; k += 8) {
        simdgroup_float8x8 a[2], b[4];
        GLLM_UNROLL
        for (uint i = 0; i < 2; ++i) simdgroup_load(a[i], inputs + (own_tokens + 8 * i) * kInputPitch + k, kInputPitch);
        GLLM_UNROLL
        for (uint i = 0; i < 4; ++i) simdgroup_load(b[i], weights + k * kWeightPitch + own_rows + 8 * i, kWeightPitch);
        GLLM_UNROLL
        for (uint i = 0; i < 8; ++i) simdgroup_multiply_accumulate(acc[i], a[i / 4], b[i % 4], acc[i]);
      }
    }

    threadgroup_barrier(mem_flags::mem_threadgroup);
    GLLM_UNROLL
    for (uint i = 0; i < 8; ++i) {
      simdgroup_store(acc[i], weights + (own_tokens + i / 4 * 8) * kWeightPitch + own_rows + i % 4 * 8, kWeightPitch);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (first_token + index / 4 >= tokens) continue;
    for (uint i = index % 4; i < kTileRows && first_row + i < args.rows; i += 4) {
      const long at = offset_of(args.out, item, token, first_row + i);
      write_result(operands, args, matrix, first_row + i, at, weights[index / 4 * kWeightPitch + i]);
    }
  }
}
