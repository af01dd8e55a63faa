// Dequantizes rows of a packed matrix, or looks them up by index. A thread writes one slice.

struct DequantizeArguments {
  Matrix matrix;
  Layout out;
  long rows;
  long has_indices;
};

kernel void dequantize(const device uchar* packed [[buffer(0)]], const device long* indices [[buffer(1)]],
                       device uchar* out [[buffer(2)]], constant DequantizeArguments& args [[buffer(3)]],
                       uint3 position [[thread_position_in_grid]]) {
  const uint first = position.x * kSlice;
  const long index = args.has_indices != 0 ? indices[position.y] : long(position.y);
  const bool is_valid = index >= 0 && index < args.rows;
  Slice slice = {};
  if (is_valid) slice = read_slice(row_of(packed, args.matrix, index), first, false);
  GLLM_UNROLL
  for (uint i = 0; i < kSlice; ++i) {
    const float weight = is_valid ? weight_at(slice, i) : NAN;
    if (first + i < args.matrix.columns)
      store(out, args.out.type, offset_of(args.out, position.y, first + i, 0), weight);
  }
}
