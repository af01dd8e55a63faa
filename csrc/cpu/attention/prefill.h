// The prefill kernel is FlashAttention for a block of query rows, and is bound by arithmetic. Lanes are queries, so the
// online softmax reduces nothing across a vector, keys and values need no transposing, and both matmuls use one
// microkernel: it multiplies broadcasts from a tile of keys or values by vectors of queries.
//
//     scores[key][query] = keys[key][d] * queries[d][query]         acc[d][query] += values[key][d] * p[key][query]
//
// A tile of keys and values is converted to f32 once, for all the panels of queries in the block.
#pragma once

#include "cpu/attention/scores.h"

namespace gllm::cpu::GLLM_ISA {

class PrefillKernel {
  static constexpr int kTileKeys = kPageTokens;
  static constexpr int kBroadcasts = kLanes == 16 ? 8 : 4;
  static constexpr int kVectors = kRegisters == 16 || kLanes == 16 ? 3 : 6;  // This makes 12 or 24 accumulators.
  static constexpr int kPanelRows = kVectors * kLanes;
  static constexpr int kPanels = kLanes == 16 ? 4 : 6;
  static constexpr int kChunkDim = 128;  // So much of a panel's queries stays in L1 while a tile's keys pass.

 public:
  static constexpr int kBlockRows = kPanels * kPanelRows;

  static int64_t scratch_floats(const Attention& call) {
    return (kBlockRows + kTileKeys) * (pitch_of(call.head_dim) + pitch_of(call.value_dim)) + kTileKeys * kPanelRows;
  }

  [[gnu::flatten]] static void run(const Attention& call, const AttentionTask& task, float* scratch) {
    PrefillKernel block(call, task, scratch);
    for (int64_t first = task.first_key; first < task.end_key; first = end_of_tile(first, kTileKeys, task)) {
      block.is_tile_loaded_ = false;
      for (int panel = 0; panel * kPanelRows < task.rows; ++panel) block.attend(panel, first);
    }
    block.write_out();
  }

 private:
  using PanelVector = Floats[kVectors];  // It holds one number for each row of a panel.
  using AccTile = Floats[kBroadcasts][kVectors];

  static int64_t padded(int64_t head_dim) { return (head_dim + kLanes - 1) / kLanes * kLanes; }

  // The rows of a tile lie an odd number of cache lines apart, or a large head's columns would crowd a few sets of L1.
  static int64_t pitch_of(int64_t head_dim) { return padded(head_dim) | (head_dim > 128 ? kCacheLine / 4 : 0); }

  // In MLA a value is the start of its key, so one converted tile serves as both.
  static bool are_values_in_keys(const Attention& call) {
    const Heads &k = call.k, &v = call.v;
    return v.data == k.data && v.batch_stride == k.batch_stride && v.head_stride == k.head_stride &&
           v.token_stride == k.token_stride && call.value_dim <= call.head_dim;
  }

  PrefillKernel(const Attention& call, const AttentionTask& task, float* scratch)
      : call_(call),
        task_(task),
        padded_dim_(padded(call.head_dim)),
        padded_value_dim_(padded(call.value_dim)),
        key_pitch_(pitch_of(call.head_dim)),
        value_pitch_(are_values_in_keys(call) ? key_pitch_ : pitch_of(call.value_dim)),
        queries_(reinterpret_cast<PanelVector*>(scratch)),
        acc_(queries_ + kPanels * padded_dim_),
        scores_(acc_ + kPanels * padded_value_dim_),
        keys_(reinterpret_cast<float*>(scores_ + kTileKeys)),
        values_(are_values_in_keys(call) ? keys_ : keys_ + kTileKeys * key_pitch_) {
    for (int panel = 0; panel * kPanelRows < task.rows; ++panel) {
      __builtin_memset(queries_ + panel * padded_dim_, 0, padded_dim_ * sizeof(PanelVector));
      __builtin_memset(acc_ + panel * padded_value_dim_, 0, padded_value_dim_ * sizeof(PanelVector));
      for (int v = 0; v < kVectors; ++v) row_max_[panel][v] = splat(kLowest), row_sum_[panel][v] = Floats{};
    }
    for (int row = 0; row < task.rows; ++row) {
      rows_[row] = Query(call, task, row);
      const Row<kAnyType> query(call.q.data, call.q.type, rows_[row].in_q);
      float* own = column(queries_, padded_dim_, row);
      for_each_vector(call.head_dim, [&, scale = call.scale](Slice slice) {
        const Floats q = query[slice] * scale;
        GLLM_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) own[(slice.first + lane) * kPanelRows] = q[lane];
      });
    }
  }

  static float* column(PanelVector* panels, int64_t dim, int row) {
    return reinterpret_cast<float*>(panels + row / kPanelRows * dim) + row % kPanelRows;
  }

  // Converts `count` keys or values to f32, and returns whether all of them are finite.
  template <DType Type>
  [[gnu::noinline, gnu::flatten]] bool widen(const Heads heads, int64_t head_dim, int64_t first, int64_t count,
                                             float* to) const {
    const KvRows<Type> cache(heads, task_);
    const uint8_t* row = cache.row(first);
    Words nan_bits{};
    for (int64_t key = 0; key < count; ++key, to += pitch_of(head_dim), row += cache.row_bytes()) {
      for_each_vector(head_dim, [&](Slice slice) {
        const Floats x = cache.load(row, slice);
        store(to + slice.first, x);
        nan_bits |= as<Words>(x * 0.0f);
      });
    }
    return reduce_max(as<Ints>(nan_bits & 0x7fffffff)) == 0;
  }

  void load_tile(int64_t first) {
    const int64_t count = end_of_tile(first, kTileKeys, task_) - first;
    with_kv_type(call_.k.type, [&]<DType Type>() {
      are_values_finite_ = widen<Type>(call_.k, call_.head_dim, first, count, keys_);
      if (values_ != keys_) are_values_finite_ = widen<Type>(call_.v, call_.value_dim, first, count, values_);
    });
    // compute_qk reads kBroadcasts keys at a time, so the tile is padded with zeros.
    if (count < kTileKeys)
      __builtin_memset(keys_ + count * key_pitch_, 0, (-count & (kBroadcasts - 1)) * key_pitch_ * sizeof(float));
    is_tile_loaded_ = true;
  }

  // Computes acc[i] += a[i * row_stride + step * k_stride] * panel_vectors[step]. With SkipsZeros, a zero in a panel
  // vector adds nothing even if it meets a NaN.
  template <bool SkipsZeros>
  static void microkernel(const float* a, int64_t row_stride, int64_t k_stride, const PanelVector* panel_vectors,
                          int64_t steps, AccTile& acc) {
#pragma GCC unroll 2
    for (int64_t step = 0; step < steps; ++step, a += k_stride) {
      PanelVector b;
      GLLM_UNROLL
      for (int v = 0; v < kVectors; ++v) b[v] = in_register(panel_vectors[step][v]);
      GLLM_UNROLL
      for (int i = 0; i < kBroadcasts; ++i) {
        const Floats factor = in_register(splat(a[i * row_stride]));
        GLLM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats sum = fma(factor, b[v], acc[i][v]);
          acc[i][v] = SkipsZeros ? (b[v] == 0.0f ? acc[i][v] : sum) : sum;
        }
      }
    }
  }

  void attend(int panel, int64_t first) {
    const Query* rows = rows_ + panel * kPanelRows;
    const auto count = static_cast<int>(min(kPanelRows, task_.rows - panel * kPanelRows));
    const int64_t end = min(end_of_tile(first, kTileKeys, task_), rows[count - 1].end_key);
    Query::Visibility visibilities[kPanelRows];
    bool sees_any = false;
    for (int row = 0; row < count; ++row) {
      visibilities[row] = rows[row].visibility(first, end);
      sees_any |= visibilities[row] != Query::Visibility::none;
    }
    if (!sees_any) return;
    if (!is_tile_loaded_) load_tile(first);

    compute_qk(panel, end - first);
    for (int row = 0; row < count; ++row) {
      if (visibilities[row] == Query::Visibility::all) continue;
      rows[row].apply_masks(first, end, reinterpret_cast<float*>(scores_) + row, kPanelRows);
    }
    PanelVector rescale;
    online_softmax(panel, end - first, rescale);
    are_values_finite_ ? accumulate_pv<false>(panel, end - first, rescale)
                       : accumulate_pv<true>(panel, end - first, rescale);
  }

  // Sums the products of one chunk of the head, from element `d` on. The later chunks add to the first's scores.
  template <bool IsFirst>
  void compute_qk_chunk(int panel, int64_t keys, int64_t d) const {
    const int64_t steps = min(kChunkDim, padded_dim_ - d);
    for (int64_t key = 0; key < keys; key += kBroadcasts) {
      AccTile acc;
      GLLM_UNROLL
      for (int i = 0; i < kBroadcasts * kVectors; ++i)
        acc[i / kVectors][i % kVectors] = IsFirst ? Floats{} : scores_[key + i / kVectors][i % kVectors];
      microkernel<false>(keys_ + key * key_pitch_ + d, key_pitch_, 1, queries_ + panel * padded_dim_ + d, steps, acc);
      GLLM_UNROLL
      for (int i = 0; i < kBroadcasts * kVectors; ++i)
        scores_[key + i / kVectors][i % kVectors] = acc[i / kVectors][i % kVectors];
    }
  }

  [[gnu::noinline, gnu::flatten]] void compute_qk(int panel, int64_t keys) const {
    compute_qk_chunk<true>(panel, keys, 0);
    for (int64_t d = kChunkDim; d < padded_dim_; d += kChunkDim) compute_qk_chunk<false>(panel, keys, d);
    for (int64_t key = 0; key < keys && call_.softcap != 0; ++key) {
      for (Floats& scores : scores_[key]) scores = soft_cap(scores, call_.softcap);
    }
  }

  // Turns scores into probabilities and updates row_max and row_sum. `rescale` receives the accumulators' factor.
  [[gnu::noinline]] void online_softmax(int panel, int64_t keys, PanelVector& rescale) {
    PanelVector row_max, row_sum = {};
    GLLM_UNROLL
    for (int v = 0; v < kVectors; ++v) row_max[v] = row_max_[panel][v];
    for (int64_t key = 0; key < keys; ++key) {
      GLLM_UNROLL
      for (int v = 0; v < kVectors; ++v) row_max[v] = update_max(row_max[v], scores_[key][v]);
    }
    PanelVector* const scores = scores_;
    for (int64_t key = 0; key < keys; ++key) {
      GLLM_UNROLL
      for (int v = 0; v < kVectors; ++v) row_sum[v] += scores[key][v] = fast_exp(scores[key][v] - row_max[v]);
    }
    for (int v = 0; v < kVectors; ++v) {
      rescale[v] = exp_nonpositive(row_max_[panel][v] - row_max[v]);
      row_sum_[panel][v] = fma(row_sum_[panel][v], rescale[v], row_sum[v]);
      row_max_[panel][v] = row_max[v];
    }
  }

  template <bool SkipsZeros>
  [[gnu::noinline]] void accumulate_pv(int panel, int64_t keys, const PanelVector& rescale) const {
    PanelVector* panel_vectors = acc_ + panel * padded_value_dim_;
    for (int64_t d = 0; d < padded_value_dim_; d += kBroadcasts) {
      AccTile acc;
      GLLM_UNROLL
      for (int i = 0; i < kBroadcasts * kVectors; ++i)
        acc[i / kVectors][i % kVectors] = panel_vectors[d + i / kVectors][i % kVectors] * rescale[i % kVectors];
      microkernel<SkipsZeros>(values_ + d, 1, value_pitch_, scores_, keys, acc);
      GLLM_UNROLL
      for (int i = 0; i < kBroadcasts * kVectors; ++i)
        panel_vectors[d + i / kVectors][i % kVectors] = acc[i / kVectors][i % kVectors];
    }
  }

  float sink_weight(int row) const {
    if (call_.sinks.data == nullptr) return 0;
    const float sink = load_floats(call_.sinks.data, call_.sinks.type, rows_[row].head, 1)[0];
    return exponential(sink - row_max_[row / kPanelRows][row % kPanelRows / kLanes])[row % kLanes];
  }

  void write_out() const {
    for (int row = 0; row < task_.rows; ++row) {
      const float row_sum = row_sum_[row / kPanelRows][row % kPanelRows / kLanes][row % kLanes];
      const float factor = row_sum == 0 ? 0 : 1 / (row_sum + sink_weight(row));
      const Row<kAnyType> out(call_.out.data, call_.out.type, rows_[row].in_out);
      const float* own = column(acc_, padded_value_dim_, row);
      for_each_vector(call_.value_dim, [&](Slice slice) {
        Floats acc{};
        GLLM_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) acc[lane] = own[(slice.first + lane) * kPanelRows];
        out.set(slice, acc * factor);
      });
    }
  }

  PanelVector row_max_[kPanels];
  PanelVector row_sum_[kPanels];
  const Attention& call_;
  const AttentionTask& task_;
  int64_t padded_dim_;
  int64_t padded_value_dim_;
  int64_t key_pitch_;
  int64_t value_pitch_;
  PanelVector* queries_;  // [panel][d]
  PanelVector* acc_;      // [panel][d]
  PanelVector* scores_;   // [key]
  float* keys_;           // [key][d]
  float* values_;
  Query rows_[kBlockRows];
  bool is_tile_loaded_ = false;
  bool are_values_finite_ = true;
};

}  // namespace gllm::cpu::GLLM_ISA
