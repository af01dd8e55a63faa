// Attends for a few queries, with split-KV: a simdgroup has one query, one head and one split of the keys. The
// simdgroups of a threadgroup are heads that share their keys, which so come from memory once.
//
// With several splits, each leaves its Softmax in `partials`, as [sequences * queries, heads, splits, 2 + value_dim].

kernel void decode(const device uchar* q [[buffer(0)]], const device uchar* k [[buffer(1)]],
                   const device uchar* v [[buffer(2)]], const device uchar* mask [[buffer(3)]],
                   const device uchar* sinks [[buffer(4)]], const device long* table [[buffer(5)]],
                   const device long* lengths [[buffer(6)]], const device long* starts [[buffer(7)]],
                   device float* partials [[buffer(8)]], device uchar* out [[buffer(9)]],
                   constant AttentionArguments& args [[buffer(10)]], constant AttentionNumbers& numbers [[buffer(11)]],
                   uint3 at [[thread_position_in_grid]], uint3 groups [[threadgroups_per_grid]]) {
  const AttentionOperands operands = {q, k, v, mask, sinks, table, out, numbers.scale, numbers.softcap};
  const uint head = at.x / kSimdSize, lane = at.x % kSimdSize, splits = uint(args.splits), split = at.y % splits;
  const Sequence sequence = sequence_of(args, table, lengths, starts, at.z, lane);
  for (long query = at.y / splits; query < sequence.queries; query += groups.y / splits) {
    const Softmax state = attend(operands, args, sequence, head, query, split, splits, lane);
    const long token = sequence.first_query + query;
    if (splits == 1) {
      write_row(operands, args, head, offset_of(args.out, sequence.index, head, token), state, lane);
      continue;
    }
    const long row = args.has_starts != 0 ? token : sequence.index * args.queries + token;
    device float* own = partials + ((row * args.heads + head) * splits + split) * (2 + args.value_dim);
    if (lane < 2) own[lane] = lane == 0 ? state.row_max : state.row_sum;
    GLLM_UNROLL
    for (uint i = 0; i < kLaneValues; ++i) {
      if (i * kSimdSize + lane < args.value_dim) own[2 + i * kSimdSize + lane] = state.acc[i];
    }
  }
}

// Adds the splits up, in a fixed order. A thread has one number of the result.
kernel void merge_splits(const device float* partials [[buffer(0)]], const device uchar* sinks [[buffer(1)]],
                         device uchar* out [[buffer(2)]], constant AttentionArguments& args [[buffer(3)]],
                         uint3 at [[thread_position_in_grid]]) {
  const long pitch = 2 + args.value_dim;
  const device float* first = partials + (at.z * args.heads + at.y) * args.splits * pitch;
  float row_max = -INFINITY, row_sum = 0.0f, acc = 0.0f;
  for (long split = 0; split < args.splits; ++split) row_max = max(row_max, first[split * pitch]);
  for (long split = 0; split < args.splits; ++split) {
    const device float* own = first + split * pitch;
    if (own[1] == 0.0f) continue;
    const float rescale = exp(own[0] - row_max);
    row_sum += rescale * own[1];
    acc += rescale * own[2 + at.x];
  }
  AttentionOperands operands = {};
  operands.sinks = sinks;
  const long row = offset_of(args.out, at.z / uint(args.queries), at.y, at.z % uint(args.queries));
  store(out, args.out.type, row + at.x, acc * normalizer_of(operands, args, at.y, row_max, row_sum));
}
