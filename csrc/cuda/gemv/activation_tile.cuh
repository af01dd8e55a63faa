// An ActivationTile is up to eight tokens' activations under one packed tile, as the B operands of a warp's MMAs.
// Column n is token n, so eight tokens cost what one does. A warp keeps it in registers for all its row tiles.
//
// The MMA leaves lane 4g + t with rows g and g + 8 of tokens 2t and 2t + 1. It multiplies each group's integer values,
// and the group's scales are applied to that in f32. Offsets stay out of it:
//
//     sum of (scale * value + offset) * x  =  scale * (sum of value * x)  +  offset * (sum of x)
//
// The last terms of all groups are a small matmul of their own.
#pragma once

#include "cuda/dequant/scales.cuh"
#include "cuda/gemv/dequant.cuh"
#include "cuda/gemv/launch_shape.h"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/warp.cuh"

namespace gllm::cuda {

// Two pieces of TF32 keep 21 bits.
struct Tf32Pieces {
  uint32_t high;
  uint32_t low;

  __device__ static Tf32Pieces of(float value) {
    const uint32_t high = __float_as_uint(value) & 0xffffe000;
    return {high, __float_as_uint(value - __uint_as_float(high))};
  }
};

template <FormatId Id, DType Type>
class ActivationTile {
 public:
  // Starts to copy a tile to the warp's own `stage` in smem. Columns past the end become zeros.
  __device__ static void fetch(ptx::SmemAddress stage, const uint8_t* x, uint32_t tokens, uint32_t columns,
                               uint32_t k_tile) {
    const uint32_t lane = ptx::lane_index(), column = k_tile * kPackedTileColumns + lane * kVecElems;
    x += uint64_t{min(column, columns - kVecElems)} * bytes_of(Type);
    stage += lane * kVectorBytes;
#pragma unroll 1
    for (uint32_t token = 0; token < tokens; ++token, stage += kPitch, x += uint64_t{columns} * bytes_of(Type)) {
      ptx::copy_async(stage, x, column < columns);
    }
    ptx::commit_copies();
  }

  // Waits for what was fetched, and leaves the stage free. The columns of missing tokens repeat the last.
  __device__ void take(ptx::SmemAddress stage, uint32_t tokens) {
    const uint32_t lane = ptx::lane_index();
    ptx::wait_for_copies<0>();
    __syncwarp();
    if constexpr (Values::kOrder == FragmentOrder::fours) {
      const ptx::SmemAddress own = stage + min(lane / 4, tokens - 1) * kPitch + lane % 4 * 8;
      static_for<2 * kSubBlocksPerTile>([&]<int I>() { ptx::load<8, 32 * I>(own, pairs_[I / 2] + I % 2 * 2); });
    } else {
      const ptx::SmemAddress own = stage + min(lane % 8, tokens - 1) * kPitch + lane / 8 * kVectorBytes;
#pragma unroll
      for (int i = 0; i < kSubBlocksPerTile; ++i) ptx::load_matrices(own + i * kSubBlockK * bytes_of(Type), pairs_[i]);
    }
    __syncwarp();
    if constexpr (Scales<Id>::kHasOffsets) add_up_groups(lane);
  }

  // Returns acc + W x^T / kUnit.
  __device__ float4 multiply(const PackedTile<Id>& tile, float4 acc) const {
    const uint32_t t = threadIdx.x % 4;
    const Scales<Id> own(tile, t);
    if constexpr (Scales<Id>::kHasOffsets) acc = add_offsets(own, acc);
    Values::dequantize(tile, t, [&](int sub_block, const SubBlockValues& values) {
      const auto& [upper, lower] = values.pairs;
#pragma unroll
      for (int first = 0; first < kSubBlockVecs; first += kGroupVecs) {
        float4 dots = {};
#pragma unroll
        for (int vec = first; vec < first + kGroupVecs; vec += 2) {
          dots = ptx::mma<Type>({upper[vec], lower[vec], upper[vec + 1], lower[vec + 1]},
                                {pairs_[sub_block][vec], pairs_[sub_block][vec + 1]}, dots);
        }
        const int group = (sub_block * kSubBlockVecs + first) / kGroupVecs;
        const float above = ptx::value_in_quad(own.scales[0][group % kGroups], group / kGroups);
        const float below = ptx::value_in_quad(own.scales[1][group % kGroups], group / kGroups);
        acc = {fmaf(above, dots.x, acc.x), fmaf(above, dots.y, acc.y), fmaf(below, dots.z, acc.z),
               fmaf(below, dots.w, acc.w)};
      }
      // Otherwise ptxas dequantizes the larger tiles so far ahead that it spills.
      constexpr int kAtOnce = kEncoding<Id>.is_grid() ? 2 : kEncoding<Id>[Field::code].bits > 4 ? 4 : kSubBlocksPerTile;
      if ((sub_block + 1) % kAtOnce == 0 && sub_block + 1 < kSubBlocksPerTile) ptx::scheduling_barrier();
    });
    return acc;
  }

 private:
  using Values = GemvValues<Id, /*MayBias=*/false, Type>;
  static constexpr int kGroups = Scales<Id>::kGroups;
  static constexpr int kGroupVecs = Scales<Id>::kGroup / kVecElems;
  // The padding puts the tokens that are loaded together in different banks.
  static constexpr int kPitch = kGemvStagePitch - (Values::kOrder == FragmentOrder::fours ? 0 : kVectorBytes);

  // With x as the A operand, column n of the result gets the sums of sub-block n: of its first half in the upper rows,
  // and of its second in the lower. So lane 4g + t gets those of token g, for the groups whose offsets it has.
  __device__ void add_up_groups(uint32_t lane) {
    float4 halves = {};
#pragma unroll
    for (int i = 0; i < kSubBlocksPerTile; ++i) {
      constexpr uint32_t kOnes = twice(bits_of<Type>(1));
      const uint32_t ones = lane / 4 == i ? kOnes : 0;
      halves = ptx::mma<Type>({pairs_[i][0], pairs_[i][2], pairs_[i][1], pairs_[i][3]}, {ones, ones}, halves);
    }
    const float sums[] = {halves.x, halves.z, halves.y, halves.w};
#pragma unroll
    for (int i = 0; i < kGroups; ++i) sums_[i] = Tf32Pieces::of(kGroups == 4 ? sums[i] : sums[2 * i] + sums[2 * i + 1]);
  }

  __device__ float4 add_offsets(const Scales<Id>& own, float4 acc) const {
    static_assert(Values::kUnit == 1);
    float4 sum = {};
#pragma unroll
    for (int first = 0; first < kGroups; first += 2) {
      uint32_t high[4], low[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Tf32Pieces pieces = Tf32Pieces::of(Scales<Id>::kOffsetSign * own.offsets[i % 2][first + i / 2]);
        high[i] = pieces.high, low[i] = pieces.low;
      }
      sum = ptx::mma<DType::f32>(low, {sums_[first].high, sums_[first + 1].high}, sum);
      sum = ptx::mma<DType::f32>(high, {sums_[first].low, sums_[first + 1].low}, sum);
      sum = ptx::mma<DType::f32>(high, {sums_[first].high, sums_[first + 1].high}, sum);
    }
    return {acc.x + sum.x, acc.y + sum.y, acc.z + sum.z, acc.w + sum.w};
  }

  uint32_t pairs_[kSubBlocksPerTile][kSubBlockVecs];
  Tf32Pieces sums_[kGroups];
};

}  // namespace gllm::cuda
