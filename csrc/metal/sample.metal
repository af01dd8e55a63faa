// Picks a token from each row of logits, as csrc/cpu/ops/sample.cpp does. A threadgroup has one row.
//
// Nothing is sorted. Each thread keeps a list of candidates from its own run of ids, and the thresholds of top-k and
// top-p are found bit by bit. Cheap bounds first make the lists short.

enum Flag { kSeen = 1, kSuppressed = 2 };

struct SampleArguments {
  Layout logits;
  long vocabulary;
  long flag_pitch;  // It is 0 if there are no flags.
};

struct SampleSettings {
  float softcap;
  float repetition_penalty;
  float temperature;  // 0 stands for greedy decoding.
  float top_k;
  float top_p;
  float min_p;
};

// Keys are logits at first, and then weights, which are probabilities before their division by the sum.
struct Candidates {
  device uint* keys;
  device uint* ids;
  uint count;
};

inline void keep_from(thread Candidates& own, uint least) {
  uint kept = 0;
  for (uint i = 0; i < own.count; ++i) {
    if (own.keys[i] < least) continue;
    own.keys[kept] = own.keys[i];
    own.ids[kept++] = own.ids[i];
  }
  own.count = kept;
}

inline uint count_from(Candidates own, uint least) {
  uint count = 0;
  for (uint i = 0; i < own.count; ++i) count += own.keys[i] >= least ? 1 : 0;
  return count;
}

inline float mass_from(Candidates own, uint least) {
  float mass = 0.0f;
  for (uint i = 0; i < own.count; ++i) mass += own.keys[i] >= least ? value_of(own.keys[i]) : 0.0f;
  return mass;
}

// Tokens that tie with the kth stay. `largest` is the thread's own largest key.
inline void keep_top_k(Group group, thread Candidates& own, uint largest, uint k) {
  uint least = 0;
  // At least k logits reach the kth largest of the threads' maxima.
  for (uint bit = 1u << 31; bit != 0 && k <= kGroupThreads; bit >>= 1) {
    if (group_sum(group, largest >= (least | bit) ? 1u : 0u) >= k) least |= bit;
  }
  keep_from(own, least);
  least = 0;
  for (uint bit = 1u << 31; bit != 0; bit >>= 1) {
    if (group_sum(group, count_from(own, least | bit)) < k) continue;
    least |= bit;
    keep_from(own, least);
  }
}

// A token stays if the likelier ones add up to less than `wanted`. Among equals, the higher id counts as likelier.
inline void keep_top_p(Group group, thread Candidates& own, float wanted) {
  uint least = 1u << 31;
  for (uint bit = 1u << 30; bit != 0; bit >>= 1) {
    const float mass = group_sum(group, mass_from(own, least | bit));
    if (mass == 0.0f || mass < wanted) continue;
    least |= bit;
    keep_from(own, least);
  }
  const float likelier = group_sum(group, mass_from(own, least + 1));
  const uint ties = own.count - count_from(own, least + 1), all_ties = group_sum(group, ties);
  uint later_ties = all_ties - group_sum_before(group, ties);
  for (uint i = 0; i < own.count; ++i) {
    if (own.keys[i] != least) continue;
    --later_ties;
    if (later_ties != 0 && likelier + float(later_ties) * value_of(least) >= wanted) own.keys[i] = 0;
  }
  keep_from(own, least);
}

// Picks from the cumulative distribution, in the order of the ids.
inline uint draw(Group group, Candidates own, float random) {
  const float mass = mass_from(own, 0), target = random * group_sum(group, mass),
              before = group_sum_before(group, mass);
  float rest = target - before;
  const bool is_reached = own.count != 0 && rest >= 0.0f;
  uint i = 0;
  for (; i + 1 < own.count && rest >= value_of(own.keys[i]); ++i) rest -= value_of(own.keys[i]);
  return group_max(group, is_reached ? own.ids[i] : 0u);
}

// A row without a distribution gets -1. The token is also noted in `flags`, for the next repetition penalty.
kernel void sample_tokens(const device uchar* logits [[buffer(0)]], const device SampleSettings& settings [[buffer(1)]],
                          const device float* randoms [[buffer(2)]], device uchar* flags [[buffer(3)]],
                          device uint* scratch [[buffer(4)]], device long* next_ids [[buffer(5)]],
                          device long* picked [[buffer(6)]], constant SampleArguments& args [[buffer(7)]],
                          uint3 position [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint slots[kGroupSimdgroups];
  const Group group = {slots, index};
  const long row = position.y;
  const uint vocabulary = uint(args.vocabulary), run = (vocabulary + kGroupThreads - 1) / kGroupThreads;
  const uint first = min(index * run, vocabulary);
  device uint* keys = scratch + 2 * row * vocabulary + first;
  Candidates own = {keys, keys + vocabulary, min(run, vocabulary - first)};

  uint largest = 0, argmax = 0;
  for (uint i = 0; i < own.count; ++i) {
    float logit = load(logits, args.logits.type, offset_of(args.logits, row, first + i, 0));
    if (settings.softcap != 0.0f) logit = settings.softcap * precise::tanh(logit / settings.softcap);
    const uint flag = args.flag_pitch != 0 ? flags[row * args.flag_pitch + first + i] : 0;
    if ((flag & kSeen) != 0)
      logit = logit < 0.0f ? logit * settings.repetition_penalty : logit / settings.repetition_penalty;
    const uint key = key_of((flag & kSuppressed) != 0 ? -INFINITY : logit);
    own.keys[i] = key;
    own.ids[i] = first + i;
    argmax = key > largest ? first + i : argmax;
    largest = max(largest, key);
  }
  const uint peak = group_max(group, largest);

  long token = -1;
  if (settings.temperature == 0.0f) {
    token = ~group_max(group, largest == peak ? ~argmax : 0u);
  } else if (isfinite(value_of(peak))) {
    if (settings.top_k > 0.0f && settings.top_k < float(vocabulary))
      keep_top_k(group, own, largest, uint(settings.top_k));
    for (uint i = 0; i < own.count; ++i) {
      own.keys[i] = key_of(exp((value_of(own.keys[i]) - value_of(peak)) / settings.temperature));
    }
    // All the tokens below an even share of 1 - top_p add up to less than that, so none of them can stay.
    const float total = group_sum(group, mass_from(own, 0));
    const float even = (1.0f - settings.top_p) * total / float(group_sum(group, own.count));
    keep_from(own, key_of(clamp(max(even, settings.min_p), 1e-37f, 1.0f)));
    if (settings.top_p < 1.0f) keep_top_p(group, own, settings.top_p * total);
    token = draw(group, own, randoms[row]);
  }

  if (index == 0) next_ids[row] = token;
  if (index == 0) picked[row] = token;
  if (args.flag_pitch != 0 && token >= first && token < first + run) flags[row * args.flag_pitch + token] |= kSeen;
}
