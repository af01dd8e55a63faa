// Dequantizes and multiplies SqueezeLLM's weights, whose bytes gllm/lut.h describes. A simdgroup has one row.

constant constexpr int kLutEntries = 16;

struct LutArguments {
  Layout x, bias, out;
  long bits;
  long rows;
  long columns;
  long row_words;
  long outlier_count;
  long first_row;
  long has_indices;
  long activation;
};

inline float lut_entry(const device uint* packed, constant LutArguments& args, long row, uint column) {
  const uint bits = uint(args.bits), chunk = 32 / bits * kSimdSize;
  const long words = args.rows * kLutEntries + row * args.row_words;
  const uint word = packed[words + column / chunk * kSimdSize + column % kSimdSize];
  return as_type<float>(packed[row * kLutEntries + (word >> column % chunk / kSimdSize * bits) % kLutEntries]);
}

// Each outlier is a column and a float. The indices come from data, so a reader skips those that are out of range.
struct Outliers {
  const device uint* pairs;
  long begin;
  long end;
};

inline Outliers outliers_of(const device uint* packed, constant LutArguments& args, long row) {
  const device uint* pairs = packed + args.rows * (kLutEntries + args.row_words);
  const device uint* starts = pairs + 2 * args.outlier_count;
  const Outliers outliers = {pairs, long(starts[row]), min(long(starts[row + 1]), args.outlier_count)};
  return outliers;
}

kernel void dequantize_lut(const device uint* packed [[buffer(0)]], const device long* indices [[buffer(1)]],
                           device uchar* out [[buffer(2)]], constant LutArguments& args [[buffer(3)]],
                           uint3 group [[threadgroup_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  const long row = args.has_indices != 0 ? indices[group.x] : args.first_row + group.x;
  const bool is_valid = row >= 0 && row < args.rows;
  for (uint column = lane; column < args.columns; column += kSimdSize) {
    const float entry = is_valid ? lut_entry(packed, args, row, column) : NAN;
    store(out, args.out.type, offset_of(args.out, group.x, column, 0), entry);
  }
  if (!is_valid) return;
  // The lane that wrote an outlier's column writes it again, so no barrier is needed.
  const Outliers outliers = outliers_of(packed, args, row);
  for (long i = outliers.begin; i < outliers.end; ++i) {
    const uint column = outliers.pairs[2 * i];
    if (column % kSimdSize != lane || column >= args.columns) continue;
    const float weight = lut_entry(packed, args, row, column) + as_type<float>(outliers.pairs[2 * i + 1]);
    store(out, args.out.type, offset_of(args.out, group.x, column, 0), weight);
  }
}

kernel void lut_gemv(const device uchar* x [[buffer(0)]], const device uint* packed [[buffer(1)]],
                     const device uchar* bias [[buffer(2)]], device uchar* out [[buffer(3)]],
                     constant LutArguments& args [[buffer(4)]], uint3 group [[threadgroup_position_in_grid]],
                     uint lane [[thread_index_in_simdgroup]]) {
  const long row = group.x, first_x = offset_of(args.x, group.y, 0, 0);
  float sum = 0.0f;
  for (uint column = lane; column < args.columns; column += kSimdSize) {
    sum += lut_entry(packed, args, row, column) * load(x, args.x.type, first_x + column);
  }
  const Outliers outliers = outliers_of(packed, args, row);
  for (long i = outliers.begin + lane; i < outliers.end; i += kSimdSize) {
    const uint column = outliers.pairs[2 * i];
    if (column < args.columns)
      sum += as_type<float>(outliers.pairs[2 * i + 1]) * load(x, args.x.type, first_x + column);
  }
  sum = simd_sum(sum) + load_or(bias, args.bias.type, row, 0.0f);
  if (lane == 0) store(out, args.out.type, offset_of(args.out, group.y, row, 0), activate(args.activation, sum));
}
