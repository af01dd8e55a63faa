// Holds what prefill and decode share. They serve both a dense KV cache and a paged one, and gllm/operators.h says what
// they compute. kCacheType and kMaxHeadDim, which is a multiple of 64, come before this file.

constant constexpr int kLaneValues = kMaxHeadDim / kSimdSize;

// q and out are [sequences, heads, queries, size], and k and v [sequences or pages, heads, keys, size]. With `starts`,
// all sequences share one run of queries.
struct AttentionArguments {
  Layout q, k, v, mask, sinks, out;
  long sequences;
  long heads;
  long group_size;  // This many neighbouring heads share a KV head.
  long queries;
  long max_keys;
  long head_dim;
  long value_dim;
  long pages;  // It is 0 for a dense cache.
  long has_lengths;
  long has_starts;
  long is_causal;
  long window;
  long splits;  // Decode splits the keys among this many simdgroups.
};

struct AttentionNumbers {
  float scale;
  float softcap;
};

struct AttentionOperands {
  const device uchar* q;
  const device uchar* k;
  const device uchar* v;
  const device uchar* mask;
  const device uchar* sinks;
  const device long* table;
  device uchar* out;
  float scale;
  float softcap;
};

struct Sequence {
  long index;
  long first_query;
  long queries;
  long length;
  bool is_valid;  // If not, none of its keys is read, and its rows are NaN.
};

inline long position_of(Sequence sequence, long query) { return sequence.length - sequence.queries + query; }

inline long first_key_of(constant AttentionArguments& args, Sequence sequence, long query) {
  return args.window != 0 ? max(position_of(sequence, query) - args.window + 1, long(0)) : 0;
}

inline long end_key_of(constant AttentionArguments& args, Sequence sequence, long query) {
  return args.is_causal != 0 ? position_of(sequence, query) + 1 : sequence.length;
}

// The indices lie on the device, so this is where they are checked. A whole simdgroup calls it.
inline Sequence sequence_of(constant AttentionArguments& args, const device long* table, const device long* lengths,
                            const device long* starts, long index, uint lane) {
  Sequence sequence = {index, 0, args.queries, args.has_lengths != 0 ? lengths[index] : args.max_keys, true};
  if (args.has_starts != 0) {
    uint faults = starts[0] != 0 || starts[args.sequences] != args.queries ? 1 : 0;
    for (long i = lane; i < args.sequences; i += kSimdSize) faults |= starts[i + 1] < starts[i] ? 1 : 0;
    sequence.is_valid = simd_max(faults) == 0;
    sequence.first_query = sequence.is_valid ? starts[index] : 0;
    sequence.queries = sequence.is_valid ? starts[index + 1] - starts[index] : index == 0 ? args.queries : 0;
  }
  sequence.is_valid = sequence.is_valid && sequence.length >= 0 && sequence.length <= args.max_keys;
  if (args.pages != 0 && sequence.is_valid) {
    const device long* own = table + index * (args.max_keys / kPageTokens);
    uint faults = 0;
    for (long i = first_key_of(args, sequence, 0) / kPageTokens + lane; i * kPageTokens < sequence.length;
         i += kSimdSize) {
      faults |= own[i] < 0 || own[i] >= args.pages ? 1 : 0;
    }
    sequence.is_valid = simd_max(faults) == 0;
  }
  if (!sequence.is_valid) sequence.length = 0;
  return sequence;
}

inline long cached_row(AttentionOperands operands, constant AttentionArguments& args, constant Layout& cache,
                       Sequence sequence, uint kv_head, long key) {
  if (args.pages == 0) return offset_of(cache, sequence.index, kv_head, key);
  const long page = operands.table[(sequence.index * args.max_keys + key) / kPageTokens];
  return offset_of(cache, page, kv_head, key % kPageTokens);
}

// Returns what the mask adds to a score.
inline float mask_of(AttentionOperands operands, constant AttentionArguments& args, Sequence sequence, uint head,
                     long query, long key) {
  if (args.mask.type == kAbsent) return 0.0f;
  const long at = offset_of(args.mask, sequence.index, head, query) + key * args.mask.stride[3];
  if (args.mask.type == kBool) return operands.mask[at] != 0 ? 0.0f : -INFINITY;
  return load(operands.mask, args.mask.type, at);
}

inline float score_of(AttentionOperands operands, float product) {
  const float score = operands.scale * product;
  return operands.softcap != 0.0f ? operands.softcap * precise::tanh(score / operands.softcap) : score;
}

// Returns the factor that turns a weighted sum of values into the result. A query that saw no key gives zeros.
inline float normalizer_of(AttentionOperands operands, constant AttentionArguments& args, uint head, float row_max,
                           float row_sum) {
  if (row_sum == 0.0f) return 0.0f;
  return 1.0f / (row_sum + exp(load_or(operands.sinks, args.sinks.type, head, -INFINITY) - row_max));
}

// This is the online softmax of one query. Lane l has the numbers l, l + 32 and so on of the weighted sum.
struct Softmax {
  float row_max;
  float row_sum;
  float acc[kLaneValues];
};

// A simdgroup attends to every `step`th key, one at a time. It never reads a masked key.
inline Softmax attend(AttentionOperands operands, constant AttentionArguments& args, Sequence sequence, uint head,
                      long query, long first, long step, uint lane) {
  Softmax state = {-INFINITY, sequence.is_valid ? 0.0f : NAN, {}};
  const long of_query = offset_of(args.q, sequence.index, head, sequence.first_query + query);
  const uint kv_head = head / uint(args.group_size), head_dim = uint(args.head_dim), value_dim = uint(args.value_dim);
  float q[kLaneValues];
  GLLM_UNROLL
  for (uint i = 0; i < kLaneValues; ++i) {
    q[i] = i * kSimdSize + lane < head_dim ? load(operands.q, args.q.type, of_query + i * kSimdSize + lane) : 0.0f;
  }
  const long end = end_key_of(args, sequence, query);
  for (long key = first_key_of(args, sequence, query) + first; key < end; key += step) {
    const float bias = mask_of(operands, args, sequence, head, query, key);
    if (bias == -INFINITY) continue;
    const long of_key = cached_row(operands, args, args.k, sequence, kv_head, key);
    float product = 0.0f;
    GLLM_UNROLL
    for (uint i = 0; i < kLaneValues; ++i) {
      if (i * kSimdSize + lane < head_dim)
        product += q[i] * load_cached(operands.k, kCacheType, of_key, i * kSimdSize + lane);
    }
    const float score = score_of(operands, simd_sum(product)) + bias;
    if (score == -INFINITY) continue;
    const float row_max = max(state.row_max, score), rescale = exp(state.row_max - row_max),
                weight = exp(score - row_max);
    state.row_max = row_max;
    state.row_sum = state.row_sum * rescale + weight;
    const long of_value = cached_row(operands, args, args.v, sequence, kv_head, key);
    GLLM_UNROLL
    for (uint i = 0; i < kLaneValues; ++i) {
      if (i * kSimdSize + lane >= value_dim) continue;
      state.acc[i] =
          state.acc[i] * rescale + weight * load_cached(operands.v, kCacheType, of_value, i * kSimdSize + lane);
    }
  }
  return state;
}

// `first` is the row's place in `out`.
inline void write_row(AttentionOperands operands, constant AttentionArguments& args, uint head, long first,
                      Softmax state, uint lane) {
  const float normalizer = normalizer_of(operands, args, head, state.row_max, state.row_sum);
  GLLM_UNROLL
  for (uint i = 0; i < kLaneValues; ++i) {
    const uint at = i * kSimdSize + lane;
    if (at < args.value_dim) store(operands.out, args.out.type, first + at, state.acc[i] * normalizer);
  }
}
