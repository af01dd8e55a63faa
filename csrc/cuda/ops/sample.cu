// A block picks one sequence's next token. Greedy decoding takes one pass over the logits. Sampling finds the bounds of
// top-k and top-p, and then the token, by radix selection, in which probabilities are multiples of 2^-31.
#include <cmath>

#include "cuda/ops/choice.h"
#include "cuda/ops/radix_select.cuh"
#include "cuda/ops/ranking.cuh"
#include "cuda/ops/row_group.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

constexpr uint32_t kIdMask = (1 << kTokenIdBits) - 1;
constexpr float kCertain = 0x1p31f;

// Applies the settings that come before the temperature.
__device__ inline Vec scores_at(const Sample& call, const SamplingSettings& settings, VecRange range) {
  const uint64_t flags =
      *reinterpret_cast<const uint64_t*>(call.flags + int64_t{blockIdx.x} * call.pitch + range.first);
  Vec vec = Row(call.logits, blockIdx.x)[range];
  if (settings.softcap != 0) {
    vec = make_vec([&](int i) { return settings.softcap * tanhf(__fdividef(vec[i], settings.softcap)); });
  }
  if (flags == 0 && range.count == kVecElems) return vec;
#pragma unroll
  for (int i = 0; i < kVecElems; ++i) {
    float& score = vec.values[i];
    if (flags >> 8 * i & kSeen) {
      score = score < 0 ? score * settings.repetition_penalty : score / settings.repetition_penalty;
    }
    if (flags >> 8 * i & kSuppressed || i >= range.count) score = -INFINITY;
  }
  return vec;
}

// Returns the rank of the thread's best token. One SM ranks the whole vocabulary, so it ranks whole vecs first.
__device__ inline Rank write_scores(const Sample& call, const SamplingSettings& settings, const RowGroup& group) {
  Rank best_vec, best;
  group.for_each_vec(call.vocabulary, [&](VecRange range) {
    const Vec vec = scores_at(call, settings, range);
    float largest = vec[0];
#pragma unroll
    for (int i = 1; i < kVecElems; ++i) largest = Max::combine(largest, vec[i]);
    best_vec.raise_to(Rank::of(largest, range.first));
    if (settings.temperature != 0) {
      store_floats(call.scores, DType::f32, int64_t{blockIdx.x} * call.pitch + range.first, vec.values);
    }
  });
  if (best_vec.bits == 0) return best;
  const Vec vec = scores_at(call, settings, range_at(best_vec.index(), call.vocabulary));
#pragma unroll
  for (int i = 0; i < kVecElems; ++i) best.raise_to(Rank::of(vec[i], best_vec.index() + i));
  return best;
}

__device__ inline Rank best_of_block(Rank rank) {
  __shared__ uint64_t of_warps[kLanes];
  rank.raise_to_warp();
  if (threadIdx.x % kLanes == 0) of_warps[threadIdx.x / kLanes] = rank.bits;
  __syncthreads();
  rank = {of_warps[threadIdx.x % kLanes]};
  rank.raise_to_warp();
  return rank;
}

// `own_best` is the thread's largest score, and `largest` is the block's, which must be finite.
__device__ inline uint32_t draw(const Sample& call, const SamplingSettings& settings, const RowGroup& group,
                                float own_best, float largest) {
  __shared__ RadixSelect select;
  // Among equal scores the higher id counts as likelier, as on the CPU.
  const auto key_of = [](float score, uint32_t id) { return uint64_t{sort_key(score)} << kTokenIdBits | id; };
  const float* scores = call.scores + int64_t{blockIdx.x} * call.pitch;
  uint64_t least = key_of(-INFINITY, kIdMask) + 1;  // Only tokens from this key up are still in the running.
  const auto for_each_candidate = [&](auto visit) {
    if (key_of(own_best, kIdMask) < least) return;
    group.for_each_vec(call.vocabulary, [&](VecRange range) {
      float vec[kVecElems];
      load_floats<DType::f32>(scores, range.first, vec);
#pragma unroll
      for (int i = 0; i < kVecElems; ++i) {
        if (key_of(vec[i], range.first + i) >= least) visit(vec[i], static_cast<uint32_t>(range.first + i));
      }
    });
  };

  if (const uint32_t top_k = settings.top_k; top_k != 0 && top_k < call.vocabulary) {
    // At least k scores reach the kth largest of the threads' best, so a first round over those rules most threads out.
#pragma unroll 1
    for (int round = top_k <= kSampleThreads ? 0 : 1; round < 2; ++round) {
      const auto items = [&](auto visit) {
        if (round == 0) return visit(sort_key(own_best), 1);
        for_each_candidate([&](float score, uint32_t) { visit(sort_key(score), 1); });
      };
      const uint64_t bound = select.find(32, items, [&](uint32_t) { return top_k - 1; }) << kTokenIdBits;
      least = bound > least ? bound : least;
    }
  }

  const float inverse_temperature = 1 / settings.temperature;
  const auto odds_of = [&](float score) { return expf((score - largest) * inverse_temperature); };
  float own_odds = 0;
  for_each_candidate([&](float score, uint32_t) { own_odds += odds_of(score); });
  const float unit = kCertain / group.combine<Sum>(own_odds);
  const auto mass_of = [&](float score) { return __float2uint_rn(odds_of(score) * unit); };

  if (settings.top_p < 1) {  // A token stays if the likelier ones add up to less than top_p.
    const auto items = [&](auto visit) {
      for_each_candidate([&](float score, uint32_t id) { visit(key_of(score, id), mass_of(score)); });
    };
    const uint32_t position = max(__float2uint_ru(settings.top_p * kCertain), 1u) - 1;
    least = select.find(32 + kTokenIdBits, items, [&](uint32_t) { return position; });
  }

  const auto items = [&](auto visit) {
    for_each_candidate([&](float score, uint32_t id) {
      if (odds_of(score) >= settings.min_p) visit(kIdMask - id, mass_of(score));
    });
  };
  const double uniform = call.uniforms[blockIdx.x];
  return kIdMask - select.find(kTokenIdBits, items, [&](uint32_t total) { return __double2uint_rz(uniform * total); });
}

template <class = void>
__global__ void __launch_bounds__(kSampleThreads, 1) sample_kernel(const __grid_constant__ Sample call) {
#pragma unroll 1
  for (uint32_t byte = 128 * threadIdx.x; byte < call.vocabulary; byte += 128 * kSampleThreads) {
    ptx::prefetch_to_l2(call.flags + int64_t{blockIdx.x} * call.pitch + byte);
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const SamplingSettings settings = *call.settings;
  const RowGroup group(kSampleThreads);
  const Rank own = write_scores(call, settings, group), best = best_of_block(own);
  int64_t id = best.index();
  if (settings.temperature != 0) {
    const bool is_finite = fabsf(best.value()) < INFINITY;
    id = is_finite ? int64_t{draw(call, settings, group, own.bits != 0 ? own.value() : -INFINITY, best.value())} : -1;
  }
  if (threadIdx.x != 0) return;
  call.picked[blockIdx.x] = id;
  call.next_ids[blockIdx.x] = id < 0 ? 0 : id;
  if (id >= 0) call.flags[int64_t{blockIdx.x} * call.pitch + id] |= kSeen;
}

}  // namespace gllm::cuda
