// Chooses each token's experts, sorts the choices for the GEMM, and adds the experts' outputs up.

struct RoutingArguments {
  Layout logits, bias, expert_scales;
  long experts;
  long top_k;
  long groups;
  long top_groups;
  long is_sigmoid;
  long renormalizes;
};

struct RoutingNumbers {
  float eps;
  float scale;
};

// `keys` has each expert's rank, and then room for each group's. The experts of a group that is dropped get the key 0.
inline void drop_groups(device uint* keys, constant RoutingArguments& args, uint lane) {
  const uint groups = uint(args.groups), size = uint(args.experts) / groups;
  device uint* of_groups = keys + args.experts;
  for (uint group = lane; group < groups; group += kSimdSize) {
    uint best = 0, second = 0;
    for (uint i = 0; i < size; ++i) {
      second = max(second, min(best, keys[group * size + i]));
      best = max(best, keys[group * size + i]);
    }
    of_groups[group] = key_of(value_of(best) + value_of(second));
  }
  simdgroup_barrier(mem_flags::mem_device);
  for (uint group = lane; group < groups; group += kSimdSize) {
    uint better = 0;
    for (uint other = 0; other < groups; ++other) {
      better += of_groups[other] > of_groups[group] || (of_groups[other] == of_groups[group] && other < group) ? 1 : 0;
    }
    for (uint i = 0; i < size && better >= args.top_groups; ++i) keys[group * size + i] = 0;
  }
}

// A simdgroup has one token. Among equals the lowest id wins, and NaN counts as the largest.
kernel void route_experts(const device uchar* logits [[buffer(0)]], const device uchar* bias [[buffer(1)]],
                          const device uchar* expert_scales [[buffer(2)]], device uint* scratch [[buffer(3)]],
                          device long* ids [[buffer(4)]], device float* weights [[buffer(5)]],
                          constant RoutingArguments& args [[buffer(6)]], constant RoutingNumbers& numbers [[buffer(7)]],
                          uint3 at [[thread_position_in_grid]]) {
  const uint lane = at.x, experts = uint(args.experts);
  const long first = offset_of(args.logits, at.y, 0, 0), type = args.logits.type;
  device uint* keys = scratch + at.y * (args.experts + args.groups);
  uint largest = 0;
  for (uint i = lane; i < experts; i += kSimdSize) largest = max(largest, key_of(load(logits, type, first + i)));
  const float row_max = value_of(simd_max(largest));
  float row_sum = 0.0f;
  for (uint i = lane; i < experts; i += kSimdSize) row_sum += exp(load(logits, type, first + i) - row_max);
  row_sum = simd_sum(row_sum);

  // Logits rank as their scores do, and still differ where those have underflowed.
  const bool has_groups = args.top_groups < args.groups, ranks_by_logits = !has_groups && args.bias.type == kAbsent;
  for (uint i = lane; i < experts; i += kSimdSize) {
    const float logit = load(logits, type, first + i);
    const float score = args.is_sigmoid != 0 ? sigmoid(logit) : exp(logit - row_max) / row_sum;
    keys[i] = key_of(ranks_by_logits ? logit : score + load_or(bias, args.bias.type, i, 0.0f));
  }
  if (has_groups) {
    simdgroup_barrier(mem_flags::mem_device);
    drop_groups(keys, args, lane);
    simdgroup_barrier(mem_flags::mem_device);
  }

  device long* own_ids = ids + at.y * args.top_k;
  device float* own_weights = weights + at.y * args.top_k;
  float total = 0.0f;
  for (long choice = 0; choice < args.top_k; ++choice) {
    uint best = 0, id = 0;
    for (uint i = lane; i < experts; i += kSimdSize) {
      id = keys[i] > best ? i : id;
      best = max(best, keys[i]);
    }
    const uint winning = simd_max(best);
    id = simd_min(best == winning ? id : experts);
    if (id % kSimdSize == lane) keys[id] = 0;
    const float logit = load(logits, type, first + id);
    const float score = args.is_sigmoid != 0 ? sigmoid(logit) : exp(logit - row_max) / row_sum;
    total += score;
    if (choice % kSimdSize != lane) continue;
    own_ids[choice] = id;
    own_weights[choice] = score;
  }
  for (long choice = lane; choice < args.top_k; choice += kSimdSize) {
    const float weight = args.renormalizes != 0 ? own_weights[choice] / (total + numbers.eps) : own_weights[choice];
    own_weights[choice] =
        numbers.scale * weight * load_or(expert_scales, args.expert_scales.type, own_ids[choice], 1.0f);
  }
}

struct SortArguments {
  long count;
  long experts;
};

inline long bucket_of(long id, long experts) { return id >= 0 && id < experts ? id : experts; }

// Lists the places in `ids` by expert, and last those that name none. The list of expert e lies from sorted[sorted[e]]
// up to sorted[sorted[e + 1]]. A simdgroup has one expert.
kernel void sort_by_expert(const device long* ids [[buffer(0)]], device long* sorted [[buffer(1)]],
                           constant SortArguments& args [[buffer(2)]], uint3 at [[thread_position_in_grid]]) {
  const long expert = at.y;
  uint earlier = 0, own = 0;
  for (long i = at.x; i < args.count; i += kSimdSize) {
    earlier += bucket_of(ids[i], args.experts) < expert ? 1 : 0;
    own += bucket_of(ids[i], args.experts) == expert ? 1 : 0;
  }
  const long start = args.experts + 2 + simd_sum(earlier);
  long next = start + simd_prefix_exclusive_sum(own);
  for (long i = at.x; i < args.count; i += kSimdSize) {
    if (bucket_of(ids[i], args.experts) == expert) sorted[next++] = i;
  }
  if (at.x == 0) sorted[expert] = start;
  if (at.x == 0 && expert == args.experts) sorted[expert + 1] = args.experts + 2 + args.count;
}

struct MixArguments {
  Layout products, out;  // They are [tokens, top_k, columns] and [tokens, columns].
  long top_k;
};

kernel void mix_experts(const device uchar* products [[buffer(0)]], const device float* weights [[buffer(1)]],
                        device uchar* out [[buffer(2)]], constant MixArguments& args [[buffer(3)]],
                        uint3 at [[thread_position_in_grid]]) {
  float sum = 0.0f;
  for (long i = 0; i < args.top_k; ++i) {
    sum += weights[at.y * args.top_k + i] * load(products, args.products.type, offset_of(args.products, at.y, i, at.x));
  }
  store(out, args.out.type, offset_of(args.out, at.y, at.x, 0), sum);
}
