// This is the epilogue that any GEMM can take. The accumulators lie by weight row and y lies by token, so they are
// transposed through smem, a few tokens in each round:
//
//     acc[row][token] ---> smem[token][row] ---> token scale, bias, activation ---> y[token][row]
#pragma once

#include <cstdint>

#include "cuda/common/epilogue.cuh"
#include "cuda/common/packed_tile.cuh"
#include "cuda/gemm/scheduler.cuh"
#include "gllm/sync/named_barrier.cuh"

namespace gllm::cuda {

// This finishes a thread's four rows of a work tile, for one token after another.
template <TileConfig Config>
class OutputRows {
 public:
  static constexpr int kWidth = 4;
  static constexpr int kThreads = Config.rows / kWidth;  // This many cover a token.

  __device__ OutputRows(const GemmParams& params, const WorkTile& work, uint32_t thread)
      : row_(work.first_row + first(thread)), rows_left_(static_cast<int>(params.call.weight.rows - row_)) {
    const Linear& call = params.call;
    if (call.bias == nullptr || is_empty()) return;
    with_type(call.bias_type, [&]<DType Type>() {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) bias_[i] = load_float(call.bias, Type, row_ + min(i, rows_left_ - 1));
    });
  }

  __device__ static uint32_t first(uint32_t thread) { return thread % kThreads * kWidth; }
  __device__ bool is_empty() const { return rows_left_ <= 0; }

  __device__ void store(const GemmParams& params, uint32_t split, uint32_t token, float4 sums) const {
    const Linear& call = params.call;
    if constexpr (Config.traits.has_token_scales()) {
      const float scale = params.token_scales[token];
      sums = {sums.x * scale, sums.y * scale, sums.z * scale, sums.w * scale};
    }
    float values[] = {sums.x + bias_[0], sums.y + bias_[1], sums.z + bias_[2], sums.w + bias_[3]};
    activate(call.activation, values);
    const int64_t index = (split * call.tokens + token) * call.weight.rows + row_;
    if (call.weight.rows % kWidth == 0) return store_floats(call.y, call.type, index, values);
#pragma unroll 1
    for (int i = 0; i < min(rows_left_, kWidth); ++i) {
      store_float(call.y, call.type, index + i, values[0]);
      values[0] = values[1], values[1] = values[2], values[2] = values[3];
    }
  }

 private:
  uint32_t row_;
  int rows_left_;
  float bias_[kWidth] = {};
};

// Writes the accumulators that mma.sync or wgmma has for 8 tokens of a row tile.
template <int Pitch>
__device__ inline void transpose_fragment(const float4& fragment, uint32_t tile, uint32_t lane, float (*to)[Pitch]) {
  const uint32_t row = tile * kTileRows + lane / 4, token = 2 * (lane % 4);
  to[token][row] = fragment.x;
  to[token + 1][row] = fragment.y;
  to[token][row + 8] = fragment.z;
  to[token + 1][row + 8] = fragment.w;
}

template <TileConfig Config>
struct alignas(32) Epilogue {
  float acc[Config.epilogue_tokens][Config.epilogue_pitch()];

  // Takes one round's accumulators of mma.sync or wgmma. Registers have no run-time index, hence the chain of branches.
  template <int Count>
  __device__ void put(uint32_t round, uint32_t tile, uint32_t lane, const float4 (&fragments)[Count]) {
    constexpr int kPerRound = Config.epilogue_tokens / 8;
    static_for<Count / kPerRound>([&]<int Round>() {
      if (round != Round) return;
      static_for<kPerRound>(
          [&]<int I>() { transpose_fragment(fragments[Round * kPerRound + I], tile, lane, acc + 8 * I); });
    });
  }

  // `Threads` threads call this. `fill(round)` must put a thread's accumulators for that round's tokens into `acc`.
  template <int Threads, class Fill>
  __device__ void store(const GemmParams& params, const WorkTile& work, uint32_t thread, Fill fill) {
    using Rows = OutputRows<Config>;
    const sync::NamedBarrier barrier(sync::ReservedBarrier::epilogue, Threads);
    const uint32_t tokens = work.tokens(params);
    const Rows rows(params, work, thread);
#pragma unroll 1
    for (uint32_t done = 0; done < tokens; done += Config.epilogue_tokens) {
      barrier.sync();
      fill(done / Config.epilogue_tokens);
      barrier.sync();
      const uint32_t count = rows.is_empty() ? 0 : min(tokens - done, Config.epilogue_tokens);
#pragma unroll 1
      for (uint32_t token = thread / Rows::kThreads; token < count; token += Threads / Rows::kThreads) {
        rows.store(params, work.split, work.first_token + done + token,
                   reinterpret_cast<const float4&>(acc[token][Rows::first(thread)]));
      }
    }
  }
};

}  // namespace gllm::cuda
