// These kernels quantize activations, as activations.h describes.
//
// A block takes one token, and a thread one sub-block at a time, so that reordering a sub-block only renames registers.
// A group that is longer than a sub-block is reduced across neighbouring lanes.
#include "cuda/gemm/activations.h"

#include "cuda/common/convert.cuh"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

constexpr int kThreads = kActivationThreads;
constexpr int kHalfSubBlock = kSubBlockK / 2;  // No group is shorter.

struct SubBlock {
  float values[kSubBlockVecs][kVecElems] = {};
  // These are the largest magnitudes of the two halves. As bits, magnitudes are in order with NaN on top.
  uint32_t largest[2] = {};

  __device__ SubBlock(const Activations& from, uint32_t index) {
#pragma unroll
    for (int vec = 0; vec < kSubBlockVecs; ++vec) {
      const uint32_t column = index * kSubBlockK + vec * kVecElems;
      if (blockIdx.x < from.tokens && column < from.columns) {
        load_floats(from.x, from.type, int64_t{blockIdx.x} * from.columns + column, values[vec]);
      }
    }
#pragma unroll
    for (int i = 0; i < kSubBlockK; ++i)
      largest[i / kHalfSubBlock] = max(largest[i / kHalfSubBlock], __float_as_uint(fabsf((*this)[i])));
  }

  __device__ float operator[](int i) const { return values[i / kVecElems][i % kVecElems]; }
};

// Reduces over the neighbouring lanes whose sub-blocks make up `columns`.
template <class T, class Combine>
__device__ inline T across(uint32_t columns, T value, Combine combine) {
#pragma unroll 1
  for (uint32_t lanes = 1; lanes * kSubBlockK < columns; lanes *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, lanes));
  return value;
}

__device__ inline uint32_t largest_across(uint32_t columns, uint32_t bits) {
  return across(columns, bits, [](uint32_t a, uint32_t b) { return max(a, b); });
}

__device__ inline float scale_of_token(const Activations& from) {
  __shared__ uint32_t of_warp[kThreads / kLanes];
  if (from.precision != Precision::nvfp4) return 1;
  uint32_t largest = 0;
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index * kSubBlockK < from.columns; index += kThreads) {
    const SubBlock sub_block(from, index);
    largest = max(largest, max(sub_block.largest[0], sub_block.largest[1]));
  }
  largest = largest_across(kLanes * kSubBlockK, largest);
  if (threadIdx.x % kLanes == 0) of_warp[threadIdx.x / kLanes] = largest;
  __syncthreads();
#pragma unroll
  for (const uint32_t other : of_warp) largest = max(largest, other);
  return token_scale(from.precision, __uint_as_float(largest));
}

// Calls visit(index, sub-block, the scales of its halves). Whole warps make each call, so some indices are past the
// last.
template <class Visit>
__device__ inline void for_each_sub_block(const Activations& from, uint32_t columns, float of_token, Visit visit) {
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index / kLanes * kLanes * kSubBlockK < columns; index += kThreads) {
    const SubBlock sub_block(from, index);
    const uint32_t group_max = largest_across(from.group_size, max(sub_block.largest[0], sub_block.largest[1]));
    GroupScale scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] =
          group_scale(from.precision,
                      __uint_as_float(from.group_size < kSubBlockK ? sub_block.largest[half] : group_max), of_token);
    }
    visit(index, sub_block, scales);
  }
}

template <class = void>
__global__ void __launch_bounds__(kThreads, 1)
    quantize_activations_kernel(const Activations from, const Grid grid, void* out, DType type) {
  const float of_token = scale_of_token(from);
  for_each_sub_block(from, from.columns, of_token,
                     [&](uint32_t index, const SubBlock& sub_block, const GroupScale(&scales)[2]) {
#pragma unroll
                       for (int vec = 0; vec < kSubBlockVecs; ++vec) {
                         const GroupScale& scale = scales[vec * kVecElems / kHalfSubBlock];
                         const uint32_t column = index * kSubBlockK + vec * kVecElems;
                         float values[kVecElems];
#pragma unroll
                         for (int i = 0; i < kVecElems; ++i)
                           values[i] = grid.nearest(scale.in_units(sub_block.values[vec][i])) * scale.value * of_token;
                         if (column < from.columns)
                           store_floats(out, type, int64_t{blockIdx.x} * from.columns + column, values);
                       }
                     });
}

template <Order O, int Bits>
__device__ inline void store_in_order(const uint32_t (&codes)[kSubBlockK], uint8_t* all, uint64_t sub_block) {
  uint32_t words[Bits] = {};
#pragma unroll
  for (int place = 0; place < kSubBlockK; ++place)
    words[place * Bits / 32] |= codes[column_at(O, place)] << place * Bits % 32;
#pragma unroll
  for (int i = 0; i < Bits; i += 4) {
    reinterpret_cast<uint4*>(all)[(sub_block * Bits + i) / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
}

template <class = void>
__global__ void __launch_bounds__(kThreads, 1)
    pack_activations_kernel(const Activations from, const PackingShape shape, const PackedActivations to) {
  ptx::pdl_launch_dependents();
  const uint32_t sub_blocks = to.columns / kSubBlockK, tile = blockIdx.x / shape.tile_tokens;
  uint32_t place = blockIdx.x % shape.tile_tokens;
  if (shape.is_for_tmem) place = place % kLanes * 4 + place / kLanes;
  // Returns where one of the token's `count` scales goes.
  const auto scale_index = [&](uint32_t index, uint32_t count) {
    return (uint64_t{tile} * count + index) * shape.stage_tokens + place;
  };

  const float of_token = scale_of_token(from);
  if (threadIdx.x == 0)
    to.token_scales[blockIdx.x] = to.weight_scale != nullptr ? of_token * *to.weight_scale : of_token;
  for_each_sub_block(
      from, to.columns, of_token, [&](uint32_t index, const SubBlock& sub_block, const GroupScale(&scales)[2]) {
        uint32_t codes[kSubBlockK];
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kSubBlockK; ++i) {
          const float units = scales[i / kHalfSubBlock].in_units(sub_block[i]);
          codes[i] = shape.grid.code(units);
          sum += shape.grid.nearest(units);
        }
        if (shape.has_sums) sum = across(from.group_size, sum, [](float a, float b) { return a + b; });
        if (index >= sub_blocks) return;

        if (shape.sub_block_scales > 0) {
          const uint32_t byte = index * shape.sub_block_scales;
          uint8_t* own = to.x_scales + 4 * scale_index(byte / 4, sub_blocks * shape.sub_block_scales / 4) + byte % 4;
          own[0] = scales[0].byte;
          if (shape.sub_block_scales == 2) own[1] = scales[1].byte;
        } else if (index * kSubBlockK % from.group_size == 0) {
          const uint64_t own = scale_index(index * kSubBlockK / from.group_size, to.columns / from.group_size);
          if (shape.has_sums) {
            reinterpret_cast<float2*>(to.x_scales)[own] = {scales[0].value, sum};
          } else {
            reinterpret_cast<float*>(to.x_scales)[own] = scales[0].value;
          }
        }

        const uint64_t own = uint64_t{blockIdx.x} * sub_blocks + index;
        if (blockIdx.x >= from.tokens) return;
        if (shape.order == Order::natural) store_in_order<Order::natural, 8>(codes, to.codes, own);
        if (shape.order == Order::bytes) store_in_order<Order::bytes, 8>(codes, to.codes, own);
        if (shape.order == Order::fours) store_in_order<Order::fours, 8>(codes, to.codes, own);
        if (shape.order == Order::nibbles) store_in_order<Order::nibbles, 4>(codes, to.codes, own);
        if (shape.order == Order::nibbles_by_group) store_in_order<Order::nibbles_by_group, 4>(codes, to.codes, own);
      });
}

}  // namespace gllm::cuda
