// This is what both joined GEMVs do around their main loops. joined.h has the contract.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/last_block.cuh"
#include "cuda/gemv/joined.h"
#include "cuda/ops/add_norm.cuh"
#include "cuda/ptx/warp.cuh"

namespace gllm::cuda {

// This says what a block works on. With a gate it has the same rows of both matrices, and threadIdx.y says which a warp
// multiplies.
struct JoinedCoord {
  uint32_t slot = 0;
  uint32_t first_token = 0;  // of x
  uint32_t index = 0;        // of the matrix
  uint32_t row_block;

  __device__ explicit JoinedCoord(const JoinedGemv& call) {
    // The read is volatile, so that the kernel computes its coordinates again, and need not hold them in registers.
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(row_block));
    if (call.expert_ids != nullptr) {
      slot = row_block / call.blocks_per_slot;
      row_block -= slot * call.blocks_per_slot;
      first_token = slot / call.slots_per_token;
    }
    if (call.gate != Activation::none) {
      index = ptx::value_of_lane(threadIdx.y, 0);
      return;
    }
#pragma unroll
    for (uint32_t i = 1; i < kMaxJoined; ++i) index += i < call.count && row_block >= call.matrices[i].first_block;
    row_block -= call.matrices[index].first_block;
  }
};

__device__ inline uint32_t tiles_of(int64_t size, uint32_t tile) {
  return (static_cast<uint32_t>(size) + tile - 1) / tile;
}

// Calls body.operator()<format>(), which must be one of the three.
template <FormatId First, FormatId Second, FormatId Third, class Body>
__device__ inline void with_format([[maybe_unused]] FormatId format, Body body) {
  if constexpr (First != Second) {
    if (format == First) return body.template operator()<First>();
  }
  if constexpr (Second != Third) {
    if (format == Second) return body.template operator()<Second>();
  }
  body.template operator()<Third>();
}

// This comes before the main loop, so that its trip to L2 overlaps the weights' trip to memory. It takes the last
// warps, since the first ones load addends.
__device__ inline void find_normalizers(const JoinedGemv& call, uint32_t first_token, uint32_t tokens,
                                        float* normalizers) {
  const DeferredNorm& norm = call.deferred;
  if (threadIdx.y != blockDim.y - 1) return;
  if (norm.squares == nullptr) {
    if (threadIdx.x < tokens) normalizers[threadIdx.x] = 1;
    return;
  }
  const uint32_t count = tiles_of(norm.columns, kTileRows), lane = threadIdx.x % kLanes, warps = blockDim.x / kLanes;
#pragma unroll 1
  for (uint32_t token = warps - 1 - ptx::warp_index(); token < tokens; token += warps) {
    const float* squares = norm.squares + int64_t{first_token + token} * count;
    float sum = 0;
#pragma unroll 8
    for (uint32_t i = lane; i < count; i += kLanes) sum += squares[i];
    sum = ptx::sum_over_lanes<kLanes>(sum);
    if (lane == 0) normalizers[token] = rms_normalizer(sum, norm.columns, norm.eps);
  }
}

// This is one element of the result. Half a warp has one token's rows of one row tile.
struct JoinedOutput {
  // These are all that finishing reads from global memory.
  struct alignas(16) Addends {
    float biases[2] = {};
    float before = 0;  // It is what y and the residual held, as far as they are added to.
    float gain = 0;    // of a folded norm
  };

  const JoinedGemv& call;
  uint32_t matrix;
  uint32_t token;  // It counts from the first token of the first slot.
  uint32_t row;
  bool is_inside;

  __device__ JoinedOutput(const JoinedGemv& call, const JoinedCoord& at, uint32_t token, uint32_t row_tile,
                          bool is_wanted)
      : call(call),
        matrix(call.gate != Activation::none ? 0 : at.index),
        token(at.slot + token),
        row(row_tile * kTileRows + threadIdx.x % kTileRows),
        is_inside(is_wanted && row < rows()) {}

  __device__ uint32_t rows() const { return call.matrices[matrix].weight.rows; }
  __device__ int64_t index() const { return int64_t{token} * rows() + row; }

  __device__ Addends load_addends() const {
    Addends addends;
    if (!is_inside) return addends;
    const FoldedNorm& folded = call.folded;
    if (folded.residual != nullptr) {
      addends.before = folded.residual[index()];
      addends.gain = load_float(folded.weight.data, folded.weight.type, row) + folded.weight.offset;
    }
    if (call.accumulates) addends.before += load_float(call.matrices[matrix].y, call.y_type, index());
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      if (half == 1 && call.gate == Activation::none) break;
      const JoinedMatrix& own = call.matrices[matrix + half];
      if (own.bias != nullptr) addends.biases[half] = load_float(own.bias, own.bias_type, row);
    }
    return addends;
  }

  // `product(half)` returns x W^T, of the second matrix of a gate if `half` is 1. Whole warps must call this, since it
  // shuffles.
  template <DType Type, class Product>
  __device__ void finish(const Addends& addends, Product product) const {
    const FoldedNorm& folded = call.folded;
    float value = 0;
    if (is_inside) {
      const bool has_gate = call.gate != Activation::none;
      value = call.matrices[matrix].scale * (product(0) + addends.biases[0]);
      value = activate(has_gate ? call.gate : call.activation, value);
      if (has_gate) value *= call.matrices[1].scale * (product(1) + addends.biases[1]);
      value += addends.before;
      if (folded.residual == nullptr) {
        store_float(call.matrices[matrix].y, call.y_type, index(), value);
      } else {
        folded.residual[index()] = value;
        store_float(folded.out, Type, index(), value * addends.gain);
      }
    }
    if (folded.residual == nullptr) return;
    const float squares = ptx::sum_over_lanes<kTileRows>(value * value);
    if (is_inside && row % kTileRows == 0) {
      folded.squares[token * tiles_of(rows(), kTileRows) + row / kTileRows] = squares;
    }
  }
};

__device__ inline void finish_tail(const JoinedGemv& call, uint32_t tokens) {
  if (!is_last_block(call.counter, gridDim.x)) return;
#pragma unroll 1
  for (uint32_t token = 0; token < tokens; ++token) add_and_normalize(call.tail, token);
}

}  // namespace gllm::cuda
