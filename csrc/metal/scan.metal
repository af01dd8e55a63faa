// Runs the gated delta rule and Mamba-2's scan, token by token, with the state in registers. kMaxKeyDim, which is a
// multiple of 32, comes before this file.
//
// The columns of a head's state do not depend on each other. A simdgroup has four of them, and eight lanes share each.

constant constexpr int kColumnLanes = 8;
constant constexpr int kSimdgroupColumns = kSimdSize / kColumnLanes;
constant constexpr int kLaneRows = kMaxKeyDim / kColumnLanes;

// With kDeltaRuleOfLogits, g is -exp(rate) * softplus(g + bias), and beta is its sigmoid. With kSsm, g is rate * g, and
// bias times the input is added to the output.
enum Recurrence { kDeltaRule, kDeltaRuleOfLogits, kSsm };

// The states are [batch, heads, key_dim, value_dim], rate and bias [heads], and the rest [batch, tokens, heads, size].
struct ScanArguments {
  Layout q, k, v, g, beta, rate, bias, state, final_state, out;
  long tokens;
  long group_size;  // This many neighbouring heads share their queries and keys.
  long key_dim;
  long value_dim;
  long recurrence;
  long normalizes;
};

inline float column_sum(float value) {
  GLLM_UNROLL
  for (int mask = kSimdgroupColumns; mask < kSimdSize; mask *= 2) value += simd_shuffle_xor(value, ushort(mask));
  return value;
}

// Metal has no log1p. The quotient makes up for the rounding of the sum. Above 20, torch takes the result to be x.
inline float softplus(float x) {
  const float power = exp(x), sum = 1.0f + power;
  return x > 20.0f ? x : sum == 1.0f ? power : log(sum) * power / (sum - 1.0f);
}

inline void load_key(const device uchar* data, long type, long first, constant ScanArguments& args, uint first_row,
                     thread float* values) {
  float squares = 0.0f;
  GLLM_UNROLL
  for (uint i = 0; i < kLaneRows; ++i) {
    const uint row = first_row + i * kColumnLanes;
    values[i] = row < args.key_dim ? load(data, type, first + row) : 0.0f;
    squares += values[i] * values[i];
  }
  if (args.normalizes == 0) return;
  const float scale = 1.0f / sqrt(column_sum(squares) + 1e-6f);
  GLLM_UNROLL
  for (uint i = 0; i < kLaneRows; ++i) values[i] *= scale;
}

// A thread reads and writes only its own part of the state, so `final_state` may be `state` itself.
kernel void scan(const device uchar* q [[buffer(0)]], const device uchar* k [[buffer(1)]],
                 const device uchar* v [[buffer(2)]], const device uchar* g [[buffer(3)]],
                 const device uchar* beta [[buffer(4)]], const device uchar* rates [[buffer(5)]],
                 const device uchar* biases [[buffer(6)]], const device uchar* state [[buffer(7)]],
                 device uchar* final_state [[buffer(8)]], device uchar* out [[buffer(9)]],
                 constant ScanArguments& args [[buffer(10)]], constant float& scale [[buffer(11)]],
                 uint3 at [[thread_position_in_grid]]) {
  const uint lane = at.x % kSimdSize, first_row = lane / kSimdgroupColumns;
  const uint column = at.x / kSimdSize * kSimdgroupColumns + lane % kSimdgroupColumns;
  const uint head = at.y, key_head = head / uint(args.group_size), item = at.z;
  const bool has_column = column < args.value_dim;  // A lane without one still takes part in the shuffles.
  const float rate = load_or(rates, args.rate.type, head, 1.0f), bias = load_or(biases, args.bias.type, head, 0.0f);
  float own[kLaneRows] = {};
  GLLM_UNROLL
  for (uint i = 0; i < kLaneRows; ++i) {
    const uint row = first_row + i * kColumnLanes;
    if (!has_column || row >= args.key_dim) continue;
    own[i] =
        load_or(state, args.state.type, offset_of(args.state, item, head, row) + column * args.state.stride[3], 0.0f);
  }

  for (long token = 0; token < args.tokens; ++token) {
    float query[kLaneRows], key[kLaneRows];
    load_key(q, args.q.type, offset_of(args.q, item, token, key_head), args, first_row, query);
    load_key(k, args.k.type, offset_of(args.k, item, token, key_head), args, first_row, key);
    const float value = has_column ? load(v, args.v.type, offset_of(args.v, item, token, head) + column) : 0.0f;
    const float gate = load(g, args.g.type, offset_of(args.g, item, token, head));
    const float step = load(beta, args.beta.type, offset_of(args.beta, item, token, head));
    const bool are_logits = args.recurrence == kDeltaRuleOfLogits;
    const float decay = exp(are_logits ? -exp(rate) * softplus(gate + bias) : rate * gate);
    float predicted = 0.0f, result = 0.0f;
    GLLM_UNROLL
    for (uint i = 0; i < kLaneRows; ++i) {
      own[i] *= decay;
      predicted += own[i] * key[i];
    }
    const float error = args.recurrence == kSsm ? value : value - column_sum(predicted);
    const float update = error * (are_logits ? sigmoid(step) : step);
    GLLM_UNROLL
    for (uint i = 0; i < kLaneRows; ++i) {
      if (first_row + i * kColumnLanes < args.key_dim) own[i] += key[i] * update;
      result += own[i] * query[i];
    }
    result = scale * column_sum(result) + (args.recurrence == kSsm && args.bias.type != kAbsent ? bias * value : 0.0f);
    if (has_column && first_row == 0)
      store(out, args.out.type, offset_of(args.out, item, token, head) + column, result);
  }

  GLLM_UNROLL
  for (uint i = 0; i < kLaneRows; ++i) {
    const uint row = first_row + i * kColumnLanes;
    if (!has_column || row >= args.key_dim) continue;
    store(final_state, kF32, offset_of(args.final_state, item, head, row) + column * args.final_state.stride[3],
          own[i]);
  }
}
