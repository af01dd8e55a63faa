// These main loops multiply a few tokens by a row tile of packed weights, at the speed at which that can be read.
//
// An H100's SM receives a 4-bit packed tile every 160 cycles, and issues 640 instructions in that time: 5 for each
// weight of a lane. Converting, scaling and multiplying each weight on its own takes about that many. So the tensor
// cores multiply, and they take only the integer values; scales are applied to each group's accumulator, in f32.
//
// A token alone would leave seven of an MMA's eight columns idle. Here column n holds the token's sub-block n, of the
// eight that lie under a packed tile, so the same B operand serves all k-steps, and comes straight from global memory:
//
//            sub-blocks 0 to 7
//          +--------+--------+---+--------+       +----+----+---+----+
//  16 rows |  A_0   |  A_1   |...|  A_7   |    32 | x_0| x_1|...| x_7|     column n of A_n B is the wanted sum
//          +--------+--------+---+--------+       +----+----+---+----+
//
// The MMA leaves columns 2t and 2t + 1 with lane t of each quad, which is the lane that holds their scales.
//
// A block's warps take turns at the packed tiles. Their results are reduced in a fixed order.
#pragma once

#include "cuda/dequant/scales.cuh"
#include "cuda/gemv/activation_fragment.cuh"
#include "cuda/gemv/dequant.cuh"
#include "cuda/gemv/launch_shape.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/warp.cuh"

namespace gllm::cuda {

#if __CUDA_ARCH__ < 750
constexpr bool kIsVolta = true;
#else
constexpr bool kIsVolta = false;
#endif

#if __CUDA_ARCH__ >= 750

// Adds one k-step of a sub-block to `acc`, in which only that sub-block's column has a meaning.
__device__ inline float4 mma_step(const uint32_t (&a)[4], const uint32_t (&b)[2], float4 acc, int /*sub_block*/,
                                  uint32_t /*t*/) {
  return ptx::mma<DType::f16>(a, b, acc);
}

// The MMA has added up the lanes' products already.
__device__ inline float4 reduce_quad(float4 acc) { return acc; }

// Adds up one k-step of every sub-block of x, times a factor.
template <int Factor>
__device__ inline float4 add_activations(const uint32_t (&b)[2], float4 acc, uint32_t /*t*/) {
  constexpr uint32_t kPair = twice(bits_of<DType::f16>(Factor));
  return ptx::mma<DType::f16>({kPair, kPair, kPair, kPair}, b, acc);
}

#else  // Volta's MMA has other fragments. Here each lane multiplies its own pairs, and its quad adds them up.

__device__ inline float4 mma_step(const uint32_t (&a)[4], const uint32_t (&b)[2], float4 acc, int sub_block,
                                  uint32_t t) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float2 x = ptx::unpack_f16(ptx::value_of_lane(b[i], 4 * sub_block + t));
    const float2 upper = ptx::unpack_f16(a[2 * i]), lower = ptx::unpack_f16(a[2 * i + 1]);
    acc.x = fmaf(upper.x, x.x, fmaf(upper.y, x.y, acc.x));
    acc.z = fmaf(lower.x, x.x, fmaf(lower.y, x.y, acc.z));
  }
  return acc;
}

__device__ inline float4 reduce_quad(float4 acc) {
  const float upper = ptx::sum_over_lanes<4>(acc.x), lower = ptx::sum_over_lanes<4>(acc.z);
  return {upper, upper, lower, lower};
}

template <int Factor>
__device__ inline float4 add_activations(const uint32_t (&b)[2], float4 acc, uint32_t t) {
  const float2 first = ptx::unpack_f16(b[0]), second = ptx::unpack_f16(b[1]);
  const float sum = Factor * ptx::sum_over_lanes<4>(first.x + first.y + second.x + second.y);
  return {acc.x + ptx::value_of_lane(sum, 8 * t), acc.y + ptx::value_of_lane(sum, 8 * t + 4), 0, 0};
}

#endif

// These are the dot products of x with a lane's quarter of a packed tile, before the scales. There is one for each
// group of sub-blocks 2t and 2t + 1, in both rows.
template <FormatId Id, DType Type, class Values>
class DotProducts {
 public:
  __device__ DotProducts(const ActivationFragment<Type, Values::kOrder>& x, uint32_t t) : x_(x), t_(t) {
    if constexpr (Values::kBias != 0) {
      static_assert(kSubBlockGroups == 1 && !kIsVolta, "one MMA's result must start every sub-block's accumulator");
      start_ = sum_of_x<-Values::kBias>(0);
    }
  }

  __device__ void add(int sub_block, const SubBlockValues& values) {
#pragma unroll
    for (int group = 0; group < kSubBlockGroups; ++group) {
      const auto add_step = [&](int vec, const uint32_t (&b)[2], float4 before) {
        const auto& [upper, lower] = values.pairs;
        return mma_step({upper[vec], lower[vec], upper[vec + 1], lower[vec + 1]}, b, before, sub_block, t_);
      };
      const float4 acc = reduce_quad(sum_over(group, start_, add_step));
      if (sub_block < 2 || sub_block / 2 == t_) {
        dots_[sub_block % 2][group][0] = sub_block % 2 == 0 ? acc.x : acc.y;
        dots_[sub_block % 2][group][1] = sub_block % 2 == 0 ? acc.z : acc.w;
      }
    }
  }

  __device__ void scale_into(const Scales<Id>& scales, float (&row_acc)[2]) const {
#pragma unroll
    for (int group = 0; group < kSubBlockGroups; ++group) {
      float4 x_sums = {};
      if constexpr (Scales<Id>::kHasOffsets) x_sums = sum_of_x<static_cast<int>(Scales<Id>::kOffsetSign)>(group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int sub_block = i / 2, half = i % 2, own = sub_block * kSubBlockGroups + group;
        const float scale = scales.scales[half][own], dot = dots_[sub_block][group][half];
        const float unit = x_.units[sub_block] * kValueUnit<Id>;
        if constexpr (Scales<Id>::kHasOffsets && kHasWideScales) {
          const float x_sum = sub_block == 0 ? x_sums.x : x_sums.y;
          row_acc[half] += fmaf(scale, dot * unit, scales.offsets[half][own] * (x_sum * unit));
        } else if constexpr (Scales<Id>::kHasOffsets) {
          const float offset = scales.offsets[half][own] * (sub_block == 0 ? x_sums.x : x_sums.y);
          row_acc[half] = fmaf(fmaf(scale, dot, offset), unit, row_acc[half]);
        } else if constexpr (kHasWideScales || Type == DType::f16) {
          row_acc[half] = fmaf(scale, dot * unit, row_acc[half]);
        } else {
          row_acc[half] = fmaf(scale * dot, unit, row_acc[half]);
        }
      }
    }
  }

 private:
  static constexpr int kSubBlockGroups = kSubBlockK / Scales<Id>::kGroup;
  static constexpr int kGroupVecs = Scales<Id>::kGroup / kVecElems;
  // These scales cover all of f32's range, as do the units of any x but f16. The wider factor goes last, so that no
  // intermediate overflows.
  static constexpr bool kHasWideScales = kEncoding<Id>.dtype == DType::f32 || kEncoding<Id>.dtype == DType::e8m0;

  template <class AddStep>
  __device__ float4 sum_over(int group, float4 acc, AddStep add_step) const {
#pragma unroll
    for (int vec = group * kGroupVecs; vec < (group + 1) * kGroupVecs; vec += 2) {
#pragma unroll
      for (const auto& piece : x_.pieces) acc = add_step(vec, {piece[vec], piece[vec + 1]}, acc);
    }
    return acc;
  }

  template <int Factor>
  __device__ float4 sum_of_x(int group) const {
    return sum_over(group, {},
                    [&](int, const uint32_t (&b)[2], float4 before) { return add_activations<Factor>(b, before, t_); });
  }

  const ActivationFragment<Type, Values::kOrder> x_;
  const uint32_t t_;
  float4 start_ = {};  // Starting from this removes the values' bias.
  float dots_[2][kSubBlockGroups][2];
};

// This is a thread's position along its block's row tile.
template <FormatId Id, FragmentOrder Order>
struct Cursor {
  const uint32_t lane = threadIdx.x % kLanes;
  const uint32_t t = lane % 4;
  const uint32_t warp = ptx::warp_index();
  const uint32_t columns;
  uint32_t column = warp * kPackedTileColumns;
  const uint32_t own_pair = lane / 4 * kSubBlockK + first_column(Order, t);  // in columns of a packed tile
  const uint8_t* packed_tile;

  __device__ Cursor(const PackedMatrix& weight, uint32_t k_tiles, uint32_t row_tile)
      : columns(weight.columns),
        packed_tile(weight.data + uint64_t{row_tile * k_tiles + warp} * PackedTile<Id>::kBytes) {}

  __device__ bool advance() {
    packed_tile += blockDim.x / kLanes * PackedTile<Id>::kBytes;
    column += blockDim.x / kLanes * kPackedTileColumns;
    return column < columns;
  }

  // Past the end of a row the weights are zero, so any sub-block of x will do.
  __device__ uint64_t x_column() const {
    const uint32_t last = columns - kSubBlockK + first_column(Order, t);
    return kEncoding<Id>.block < kPackedTileColumns ? min(column + own_pair, last) : column + own_pair;
  }
};

// [token][warp][row][t]
extern __shared__ float4 partial_sums[];

// A lane's two partial sums for a token are kLanes apart.
__device__ inline float* own_partial_sums(uint32_t token = 0) {
  return reinterpret_cast<float*>(partial_sums) + token * 2 * blockDim.x + threadIdx.x / kLanes * kLanes + threadIdx.x;
}

__device__ inline float sum_of_warps(uint32_t token, uint32_t row_in_tile) {
  const uint32_t warps = blockDim.x / kLanes;
  float sum = 0;
#pragma unroll 1
  for (uint32_t warp = 0; warp < warps; ++warp) {
    const float4 quad = partial_sums[(token * warps + warp) * kTileRows + row_in_tile];
    sum += (quad.x + quad.y) + (quad.z + quad.w);
  }
  return sum;
}

// Each fragment is used as soon as it is dequantized. That takes few registers, so many warps are resident, and they
// keep memory busy. Both loops need at least one packed tile for the warp.
template <FormatId Id, DType Type>
__device__ inline float2 multiply_single_token(const PackedMatrix& weight, uint32_t k_tiles, uint32_t row_tile,
                                               const void* const& activations) {
  using Values = GemvValues<Id, /*MayBias=*/Type != DType::f32 && !kIsVolta>;
  Cursor<Id, Values::kOrder> at(weight, k_tiles, row_tile);
  float row_acc[2] = {};
#pragma unroll 1
  do {
    const PackedTile<Id> packed_tile(at.packed_tile, at.lane);
    const LoadedActivations<Type, Values::kOrder> x(static_cast<const uint8_t*>(activations) +
                                                    at.x_column() * bytes_of(Type));
    ptx::scheduling_barrier();
    DotProducts<Id, Type, Values> dots({x, at.t}, at.t);
    Values::dequantize(packed_tile, at.t,
                       [&](int sub_block, const SubBlockValues& values) { dots.add(sub_block, values); });
    ptx::scheduling_barrier();  // Otherwise ptxas unpacks the scales early, and spills them.
    dots.scale_into({packed_tile, at.t}, row_acc);
  } while (at.advance());
  return {row_acc[0], row_acc[1]};
}

// A packed tile is dequantized once and held for all the tokens, while the next is in flight. The accumulators stay in
// smem, so that one loop serves any number of tokens. `with_x_type(body)` calls body.operator()<the type of x>().
template <FormatId Id, class WithType>
__device__ inline void multiply_tokens(const PackedMatrix& weight, uint32_t k_tiles, uint32_t row_tile,
                                       const void* activations, uint32_t first_token, uint32_t tokens,
                                       WithType with_x_type, float* sums) {
  using Values = GemvValues<Id, /*MayBias=*/false>;
  Cursor<Id, Values::kOrder> at(weight, k_tiles, row_tile);
  PackedTile<Id> packed_tile(at.packed_tile, at.lane);
#pragma unroll 1
  for (bool is_first = true, has_more = true; has_more; is_first = false) {
    SubBlockValues values[kSubBlocksPerTile];
    Values::dequantize(packed_tile, at.t,
                       [&](int sub_block, const SubBlockValues& dequantized) { values[sub_block] = dequantized; });
    const Scales<Id> scales(packed_tile, at.t);
    const uint64_t x_column = uint64_t{first_token} * at.columns + at.x_column();
    has_more = at.advance();
    if (has_more) packed_tile = PackedTile<Id>(at.packed_tile, at.lane);

    with_x_type([&]<DType Type>() {
      const uint8_t* x = static_cast<const uint8_t*>(activations) + x_column * bytes_of(Type);
      float* acc = sums;
#pragma unroll 1
      for (uint32_t token = 0; token < tokens; ++token, x += at.columns * bytes_of(Type), acc += 2 * blockDim.x) {
        DotProducts<Id, Type, Values> dots({LoadedActivations<Type, Values::kOrder>(x), at.t}, at.t);
#pragma unroll
        for (int sub_block = 0; sub_block < kSubBlocksPerTile; ++sub_block) dots.add(sub_block, values[sub_block]);
        float row_acc[2] = {is_first ? 0 : acc[0], is_first ? 0 : acc[kLanes]};
        dots.scale_into(scales, row_acc);
        acc[0] = row_acc[0];
        acc[kLanes] = row_acc[1];
      }
    });
  }
}

}  // namespace gllm::cuda
