// Holds the kernels that give each row a threadgroup: reductions, softmax and norms.

enum Reduction { kSum, kMax, kSumSquares, kDot };

struct RowArguments {
  Layout a, b, out;
  long columns;
  long reduction;
};

// It keeps NaN, and is minus infinity for an empty row.
inline float row_max(Group group, const device uchar* data, long type, long first, long columns) {
  uint largest = key_of(-INFINITY);
  for (long i = group.index; i < columns; i += kGroupThreads)
    largest = max(largest, key_of(load(data, type, first + i)));
  return value_of(group_max(group, largest));
}

kernel void reduce_rows(const device uchar* a [[buffer(0)]], const device uchar* b [[buffer(1)]],
                        device uchar* out [[buffer(2)]], constant RowArguments& args [[buffer(3)]],
                        uint3 position [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint slots[kGroupSimdgroups];
  const Group group = {slots, index};
  const long row = position.y;
  float result = 0.0f;
  if (args.reduction == kMax) {
    result = row_max(group, a, args.a.type, offset_of(args.a, row, 0, 0), args.columns);
  } else {
    for (long i = index; i < args.columns; i += kGroupThreads) {
      const float x = load(a, args.a.type, offset_of(args.a, row, i, 0));
      result += x * (args.reduction == kSumSquares ? x : load_or(b, args.b.type, offset_of(args.b, row, i, 0), 1.0f));
    }
    result = group_sum(group, result);
  }
  if (index == 0) store(out, args.out.type, offset_of(args.out, row, 0, 0), result);
}

// A row that is all minus infinity gives zeros.
kernel void softmax(const device uchar* x [[buffer(0)]], device uchar* out [[buffer(1)]],
                    constant RowArguments& args [[buffer(2)]], uint3 position [[threadgroup_position_in_grid]],
                    uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint slots[kGroupSimdgroups];
  const Group group = {slots, index};
  const long first = offset_of(args.a, position.y, 0, 0);
  const float largest = row_max(group, x, args.a.type, first, args.columns);
  float sum = 0.0f;
  for (long i = index; i < args.columns; i += kGroupThreads) sum += exp(load(x, args.a.type, first + i) - largest);
  sum = group_sum(group, sum);
  for (long i = index; i < args.columns; i += kGroupThreads) {
    const float weight = largest == -INFINITY ? 0.0f : exp(load(x, args.a.type, first + i) - largest) / sum;
    store(out, args.out.type, offset_of(args.out, position.y, i, 0), weight);
  }
}

// The weight and the bias are [groups, columns], and the others [rows, groups, columns].
struct NormArguments {
  Layout x, residual, weight, bias, sum, out;
  long columns;
  long is_centered;
  long rounding;
};

struct NormNumbers {
  float eps;
  float weight_offset;
};

// Each thread keeps to its own columns, so `sum` and `out` may be `x` or `residual` itself.
kernel void norm(const device uchar* x [[buffer(0)]], const device uchar* residual [[buffer(1)]],
                 const device uchar* weight [[buffer(2)]], const device uchar* bias [[buffer(3)]],
                 device uchar* sum [[buffer(4)]], device uchar* out [[buffer(5)]],
                 constant NormArguments& args [[buffer(6)]], constant NormNumbers& numbers [[buffer(7)]],
                 uint3 at [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint slots[kGroupSimdgroups];
  const Group group = {slots, index};
  const device uchar* data = x;
  long type = args.x.type, first = offset_of(args.x, at.z, at.y, 0);
  if (args.residual.type != kAbsent) {
    const long of_residual = offset_of(args.residual, at.z, at.y, 0), of_sum = offset_of(args.sum, at.z, at.y, 0);
    for (long i = index; i < args.columns; i += kGroupThreads) {
      store(sum, args.sum.type, of_sum + i,
            load(x, type, first + i) + load(residual, args.residual.type, of_residual + i));
    }
    data = sum;
    type = args.sum.type;
    first = of_sum;
  }

  // The second mean is the first one's rounding error.
  float means[2] = {0.0f, 0.0f};
  for (int pass = 0; pass < 2 && args.is_centered != 0; ++pass) {
    float total = 0.0f;
    for (long i = index; i < args.columns; i += kGroupThreads) total += load(data, type, first + i) - means[0];
    means[pass] = group_sum(group, total) / float(args.columns);
  }
  float squares = 0.0f;
  for (long i = index; i < args.columns; i += kGroupThreads) {
    const float centered = load(data, type, first + i) - means[0] - means[1];
    squares += centered * centered;
  }
  const float variance = group_sum(group, squares) / float(args.columns) + numbers.eps;
  const float scale = variance == 0.0f ? 0.0f : 1.0f / sqrt(variance);

  for (long i = index; i < args.columns; i += kGroupThreads) {
    const float gain = load_or(weight, args.weight.type, offset_of(args.weight, at.y, i, 0), 1.0f);
    const float shift = load_or(bias, args.bias.type, offset_of(args.bias, at.y, i, 0), 0.0f);
    const float centered = load(data, type, first + i) - means[0] - means[1];
    const float result = centered * scale * (gain + numbers.weight_offset) + shift;
    store(out, args.out.type, offset_of(args.out, at.z, at.y, i), rounded(result, args.rounding));
  }
}
