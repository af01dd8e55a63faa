// Attends for many queries, as FlashAttention does, with simdgroup matrices.
//
// A threadgroup has 32 queries of one head, and each of its four simdgroups keeps 8 of them in registers. Keys and
// values pass through threadgroup memory, 32 at a time and 64 of their numbers at a time. In the softmax, four threads
// share a query.
//
// A matmul spreads NaN even where its weight is 0. So a tile that meets NaN or infinity starts over, one key at a time.

constant constexpr int kTile = 32;
constant constexpr int kChunk = 64;
constant constexpr int kChunks = kMaxHeadDim / kChunk;
constant constexpr int kTilePitch = kTile + 4;
constant constexpr int kChunkPitch = kChunk + 4;

kernel void prefill(const device uchar* q [[buffer(0)]], const device uchar* k [[buffer(1)]],
                    const device uchar* v [[buffer(2)]], const device uchar* mask [[buffer(3)]],
                    const device uchar* sinks [[buffer(4)]], const device long* table [[buffer(5)]],
                    const device long* lengths [[buffer(6)]], const device long* starts [[buffer(7)]],
                    device uchar* out [[buffer(8)]], constant AttentionArguments& args [[buffer(9)]],
                    constant AttentionNumbers& numbers [[buffer(10)]], uint3 group [[threadgroup_position_in_grid]],
                    uint3 groups [[threadgroups_per_grid]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup float stage[kChunk * kTilePitch];
  threadgroup float scores[kTile * kTilePitch];
  threadgroup float diagonals[kTile * 8];
  threadgroup uint flags[4];

  const AttentionOperands operands = {q, k, v, mask, sinks, table, out, numbers.scale, numbers.softcap};
  const uint lane = index % kSimdSize, simdgroup = index / kSimdSize, row = index / 4, quarter = index % 4;
  const uint head = group.y, kv_head = head / uint(args.group_size);
  const uint head_dim = uint(args.head_dim), value_dim = uint(args.value_dim);
  const Sequence sequence = sequence_of(args, table, lengths, starts, group.z, lane);
  const simdgroup_float8x8 zeros = make_filled_simdgroup_matrix<float, 8>(0.0f);
  threadgroup float* own_stage = stage + 8 * simdgroup * kChunkPitch;
  threadgroup float* own_scores = scores + 8 * simdgroup * kTilePitch;

  for (long first_query = long(group.x) * kTile; first_query < sequence.queries; first_query += groups.x * kTile) {
    // Rows after the last query repeat it, and their results are dropped.
    const long end_query = min(first_query + kTile, sequence.queries), query = min(first_query + row, end_query - 1);
    const long of_query = offset_of(args.q, sequence.index, head, sequence.first_query + query);
    simdgroup_float8x8 queries[8 * kChunks], acc[8 * kChunks];
    GLLM_UNROLL
    for (uint chunk = 0; chunk < kChunks; ++chunk) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      for (uint i = quarter; i < kChunk; i += 4) {
        const uint at = chunk * kChunk + i;
        stage[row * kChunkPitch + i] = at < head_dim ? load(q, args.q.type, of_query + at) : 0.0f;
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      GLLM_UNROLL
      for (uint i = 0; i < 8; ++i) {
        simdgroup_load(queries[8 * chunk + i], own_stage + 8 * i, kChunkPitch);
        acc[8 * chunk + i] = zeros;
      }
    }

    float row_max = -INFINITY, row_sum = 0.0f;
    bool is_finite = sequence.is_valid;
    const long own_first = first_key_of(args, sequence, query), own_end = end_key_of(args, sequence, query);
    const long end_key = end_key_of(args, sequence, end_query - 1);
    for (long first_key = first_key_of(args, sequence, first_query); first_key < end_key; first_key += kTile) {
      const long staged_key = min(first_key + row, end_key - 1);
      const long of_key = cached_row(operands, args, args.k, sequence, kv_head, staged_key);
      simdgroup_float8x8 tiles[4] = {zeros, zeros, zeros, zeros};
      GLLM_UNROLL
      for (uint chunk = 0; chunk < kChunks; ++chunk) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint i = quarter; i < kChunk; i += 4) {
          const uint at = chunk * kChunk + i;
          stage[i * kTilePitch + row] = at < head_dim ? load_cached(k, kCacheType, of_key, at) : 0.0f;
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        GLLM_UNROLL
        for (uint i = 0; i < 32; ++i) {
          if (chunk * kChunk + i / 4 * 8 >= head_dim) continue;
          simdgroup_float8x8 keys;
          simdgroup_load(keys, stage + i / 4 * 8 * kTilePitch + i % 4 * 8, kTilePitch);
          simdgroup_multiply_accumulate(tiles[i % 4], queries[8 * chunk + i / 4], keys, tiles[i % 4]);
        }
      }
      GLLM_UNROLL
      for (uint i = 0; i < 4; ++i) simdgroup_store(tiles[i], own_scores + 8 * i, kTilePitch);
      simdgroup_barrier(mem_flags::mem_threadgroup);

      threadgroup float* weights = scores + row * kTilePitch + 8 * quarter;
      float own[8], new_max = row_max, sum = 0.0f;
      GLLM_UNROLL
      for (uint i = 0; i < 8; ++i) {
        const long key = first_key + 8 * quarter + i;
        const float bias =
            key >= own_first && key < own_end ? mask_of(operands, args, sequence, head, query, key) : -INFINITY;
        own[i] = bias == -INFINITY ? bias : score_of(operands, weights[i]) + bias;
        is_finite = is_finite && own[i] < INFINITY;
        new_max = max(new_max, own[i]);
      }
      new_max = max(new_max, simd_shuffle_xor(new_max, ushort(1)));
      new_max = max(new_max, simd_shuffle_xor(new_max, ushort(2)));
      GLLM_UNROLL
      for (uint i = 0; i < 8; ++i) {
        const float weight = own[i] == -INFINITY ? 0.0f : exp(own[i] - new_max);
        weights[i] = weight;
        sum += weight;
      }
      sum += simd_shuffle_xor(sum, ushort(1));
      sum += simd_shuffle_xor(sum, ushort(2));
      const float rescale = row_max == -INFINITY ? 0.0f : exp(row_max - new_max);
      row_max = new_max;
      row_sum = row_sum * rescale + sum;

      // Metal does not say which lane has which element of a matrix, so a diagonal matrix rescales the rows.
      for (uint i = 2 * quarter; i < 2 * quarter + 2; ++i) diagonals[row * 8 + i] = i == row % 8 ? rescale : 0.0f;
      simdgroup_barrier(mem_flags::mem_threadgroup);
      simdgroup_float8x8 diagonal;
      simdgroup_load(diagonal, diagonals + 64 * simdgroup, 8);
      GLLM_UNROLL
      for (uint i = 0; i < 4; ++i) simdgroup_load(tiles[i], own_scores + 8 * i, kTilePitch);

      const long of_value = cached_row(operands, args, args.v, sequence, kv_head, staged_key);
      GLLM_UNROLL
      for (uint chunk = 0; chunk < kChunks; ++chunk) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint i = quarter; i < kChunk; i += 4) {
          const uint at = chunk * kChunk + i;
          const float value = at < value_dim ? load_cached(v, kCacheType, of_value, at) : 0.0f;
          is_finite = is_finite && isfinite(value);
          stage[row * kChunkPitch + i] = value;
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        GLLM_UNROLL
        for (uint i = 0; i < 8; ++i) {
          if (chunk * kChunk + 8 * i >= value_dim) continue;
          simdgroup_float8x8 total;
          simdgroup_multiply_accumulate(total, diagonal, acc[8 * chunk + i], zeros);
          GLLM_UNROLL
          for (uint j = 0; j < 4; ++j) {
            simdgroup_float8x8 values;
            simdgroup_load(values, stage + 8 * j * kChunkPitch + 8 * i, kChunkPitch);
            simdgroup_multiply_accumulate(total, tiles[j], values, total);
          }
          acc[8 * chunk + i] = total;
        }
      }
    }

    const uint flag = simd_max(is_finite ? 0u : 1u);
    if (lane == 0) flags[simdgroup] = flag;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if ((flags[0] | flags[1] | flags[2] | flags[3]) != 0) {
      for (long each = first_query + simdgroup; each < end_query; each += 4) {
        const long first = offset_of(args.out, sequence.index, head, sequence.first_query + each);
        write_row(operands, args, head, first, attend(operands, args, sequence, head, each, 0, 1, lane), lane);
      }
      continue;
    }

    const float normalizer = normalizer_of(operands, args, head, row_max, row_sum);
    const long of_result = offset_of(args.out, sequence.index, head, sequence.first_query + query);
    GLLM_UNROLL
    for (uint chunk = 0; chunk < kChunks; ++chunk) {
      simdgroup_barrier(mem_flags::mem_threadgroup);
      GLLM_UNROLL
      for (uint i = 0; i < 8; ++i) simdgroup_store(acc[8 * chunk + i], own_stage + 8 * i, kChunkPitch);
      simdgroup_barrier(mem_flags::mem_threadgroup);
      for (uint i = quarter; i < kChunk && chunk * kChunk + i < value_dim && first_query + row < end_query; i += 4) {
        store(out, args.out.type, of_result + chunk * kChunk + i, stage[row * kChunkPitch + i] * normalizer);
      }
    }
  }
}
