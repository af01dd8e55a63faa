// This is a consumer warp's work in SM90's prefill kernel: 16 queries, whose scores, probabilities and accumulators
// never leave its registers.
//
// Lane 4g + t has a float4 for every 8 columns, with columns 2t and 2t + 1 of row g and then those of row g + 8. Two of
// them side by side, once rounded, are a wgmma's A operand.
#pragma once

#include <cstdint>

#include "cuda/attention/wgmma_scheduler.cuh"
#include "cuda/ptx/wgmma_attention.cuh"

namespace gllm::cuda::wgmma_prefill {

template <DType Type, TileConfig Config>
class Warp {
 public:
  static constexpr int kRows = 2;  // per lane

  __device__ explicit Warp(uint32_t warp) : first_query_(16 * warp + threadIdx.x % kLanes / 4) {}

  // Returns the keys that one of the lane's rows sees, counted from `key`.
  __device__ KeyRange seen_by(const WorkTile& work, int row, int key) const {
    const KeyRange range = work.sequence.seen_by(work.first_query + first_query_ + 8 * row);
    return {range.begin - key, max(range.end, 0) - key};
  }

  // The queries are the warpgroup's.
  __device__ void start_qk(ptx::SmemAddress queries, ptx::SmemAddress keys) {
    const uint64_t a = ptx::wgmma_descriptor(queries), b = ptx::wgmma_descriptor(keys);
    ptx::pin(scores_);
    ptx::wgmma_fence();
    ptx::wgmma_from_smem<Type, false>(scores_, a, b);
#pragma unroll
    for (int step = 1; step < Config.dim / kMmaK; ++step) {
      const int box = 2 * kMmaK * step / kBoxRowBytes, byte = 2 * kMmaK * step % kBoxRowBytes;
      ptx::wgmma_from_smem<Type, true>(scores_, a + (box * kQueries * kBoxRowBytes + byte) / 16,
                                       b + (box * Config.keys * kBoxRowBytes + byte) / 16);
    }
    ptx::wgmma_commit();
  }

  __device__ void start_pv(ptx::SmemAddress values) {
    const uint64_t b = ptx::wgmma_transposed_descriptor(values, Config.keys * kBoxRowBytes);
    ptx::pin(acc_);
    ptx::pin(probs_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Config.keys / kMmaK; ++step) {
      ptx::wgmma_transposed<Type>(acc_, probs_[step], b + step * kMmaK * kBoxRowBytes / 16);
    }
    ptx::wgmma_commit();
  }

  // `Pending` is 1 if a P V was started since.
  template <int Pending>
  __device__ void finish_qk() {
    ptx::wgmma_wait<Pending>();
    ptx::pin(scores_);
  }

  // Left to itself, ptxas would move this wait above the exponentials, which are to run beside the P V.
  __device__ void finish_pv() {
#pragma unroll
    for (int i = 0; i < kScoreFragments; ++i) ptx::pin(scores_[i]);
    ptx::scheduling_barrier();
    ptx::wgmma_wait<0>();
    ptx::pin(acc_);
    ptx::pin(probs_);
  }

  // There are registers for the tanh of only a few scores at a time.
  __device__ void scale_and_softcap(const Attention& call) {
    constexpr int kAtOnce = 16;
#pragma unroll
    for (int first = 0; first < 4 * kScoreFragments; first += kAtOnce) {
      float some[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) some[i] = element(scores_, i % 2, (first + i) / 2);
      cuda::scale_and_softcap(call, some);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) element(scores_, i % 2, (first + i) / 2) = some[i];
      ptx::scheduling_barrier();
    }
  }

  // With a bit for each score, masking takes a third of the instructions that comparing each key would.
  __device__ void apply_mask(const WorkTile& work, int key) {
    const auto scores_before = [](int column) { return (column >> 3) * 2 + min(column & 7, 2); };
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const KeyRange range = seen_by(work, row, key + threadIdx.x % 4 * 2);
      const uint32_t visible = bits_between(scores_before(range.begin), scores_before(range.end));
#pragma unroll
      for (int i = 0; i < 2 * kScoreFragments; ++i) {
        if ((visible & 1u << i) == 0) element(scores_, row, i) = kMasked;
      }
    }
  }

  // Turns the scores into probabilities, which are not yet normalized. It leaves the accumulators alone, since a P V
  // may be adding to them.
  __device__ void update_softmax(float scale_log2) {
    float maxima[kRows];
    bool is_stale = has_huge_;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float halves[2] = {element(scores_, row, 0), element(scores_, row, 1)};
#pragma unroll
      for (int i = 2; i < 2 * kScoreFragments; ++i) halves[i % 2] = fmaxf(halves[i % 2], element(scores_, row, i));
      maxima[row] = fmaxf(halves[0], halves[1]);
      is_stale |= exceeds(maxima[row], row, scale_log2);
    }
    must_rescale_ = __any_sync(~0u, is_stale);
    if (must_rescale_) update_maxima(maxima, scale_log2);
#pragma unroll
    for (int i = 0; i < 2 * kScoreFragments; ++i) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        float& score = element(scores_, row, i);
        score = ptx::exp2(fmaf(score, scale_log2, offsets_[row]));
        softmax_[row].row_sum += score;
      }
    }
  }

  __device__ void rescale() {
    if (!must_rescale_) return;
#pragma unroll
    for (int i = 0; i < 4 * kAccFragments; ++i) element(acc_, i % 2, i / 2) *= rescales_[i % 2];
  }

  __device__ void round_probabilities() {
#pragma unroll
    for (int i = 0; i < kScoreFragments; ++i) {
      probs_[i / 2][i % 2 * 2] = ptx::pack<Type>(scores_[i].x, scores_[i].y);
      probs_[i / 2][i % 2 * 2 + 1] = ptx::pack<Type>(scores_[i].z, scores_[i].w);
    }
  }

  __device__ void make_nan(int row) { softmax_[row].row_sum = NAN; }

  // The lanes of a quad exchange their results, so that each can store 16 bytes.
  __device__ void store_results(const Attention& call, const WorkTile& work, float scale) {
    const float sink = sink_of(call, work.head);
    const int own_column = threadIdx.x % 4 * kVecElems, columns = call.value_size();
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      OnlineSoftmax softmax = {softmax_[row].row_max, ptx::sum_over_lanes<4>(softmax_[row].row_sum)};
      softmax.add_sink(sink, scale);
      const float factor = work.sequence.is_valid() ? softmax.normalizer() : NAN;
      const int query = first_query_ + 8 * row, end = query < work.queries ? columns - own_column : 0;
      uint16_t* out =
          static_cast<uint16_t*>(call.out.data) + work.out_start + query * call.out.token_stride + own_column;
#pragma unroll
      for (int first = 0; first < kAccFragments; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words[i] = ptx::pack<Type>(element(acc_, row, 2 * (first + i)) * factor,
                                     element(acc_, row, 2 * (first + i) + 1) * factor);
        }
        transpose_in_quad(words);
        if (8 * first < end) *reinterpret_cast<uint4*>(out + 8 * first) = {words[0], words[1], words[2], words[3]};
      }
    }
  }

 private:
  static constexpr int kMmaK = 16, kScoreFragments = Config.keys / 8, kAccFragments = Config.value_dim / 8;

  // A row's maximum follows its scores only once a probability would pass 2^8, which f16 holds with room to spare. So
  // after the first KV tile, the accumulators seldom need rescaling.
  __device__ bool exceeds(float score, int row, float scale_log2) const {
    return (score - softmax_[row].row_max) * scale_log2 > 8;
  }

  // One FMA scales a score and subtracts the scaled maximum. If that is so huge that its rounding would show, the
  // subtraction is done here instead.
  __device__ void update_maxima(const float (&maxima)[kRows], float scale_log2) {
    float huge[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float tile_max = max_over_lanes<4>(maxima[row]);
      rescales_[row] = softmax_[row].update_max(exceeds(tile_max, row, scale_log2) ? tile_max : kMasked, scale_log2);
      const float row_max = softmax_[row].row_max == kMasked ? 0 : softmax_[row].row_max;
      const bool is_huge = fabsf(row_max * scale_log2) > 256;
      offsets_[row] = is_huge ? 0 : -row_max * scale_log2;
      huge[row] = is_huge ? row_max : 0;
    }
    has_huge_ = __any_sync(~0u, huge[0] != 0 || huge[1] != 0);
    if (!has_huge_) return;
#pragma unroll
    for (int i = 0; i < 4 * kScoreFragments; ++i) element(scores_, i % 2, i / 2) -= huge[i % 2];
  }

  template <int Count>
  __device__ static float& element(float4 (&fragments)[Count], int row, int i) {
    float4& four = fragments[i / 2];
    return row == 0 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
  }

  // Word i of lane t changes places with word t of lane i.
  __device__ static void transpose_in_quad(uint32_t (&words)[4]) {
    swap_with_lane<1>(words[0], words[1]);
    swap_with_lane<1>(words[2], words[3]);
    swap_with_lane<2>(words[0], words[2]);
    swap_with_lane<2>(words[1], words[3]);
  }

  template <int Distance>
  __device__ static void swap_with_lane(uint32_t& low, uint32_t& high) {
    const bool is_upper = (threadIdx.x & Distance) != 0;
    const uint32_t received = ptx::exchange<Distance>(is_upper ? low : high);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  }

  const int first_query_;  // It counts from the start of the work tile.
  float4 scores_[kScoreFragments];
  uint32_t probs_[Config.keys / kMmaK][4];
  float4 acc_[kAccFragments] = {};
  OnlineSoftmax softmax_[kRows];  // Each row_sum covers only this lane's keys.
  float offsets_[kRows] = {};
  float rescales_[kRows] = {};
  bool must_rescale_ = false;
  bool has_huge_ = false;
};

}  // namespace gllm::cuda::wgmma_prefill
