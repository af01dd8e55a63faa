// This is the epilogue on SM90 for a 16-bit y without an activation. A warpgroup rounds its 64 rows in registers, and
// TMA stores them while the warps go on to the next tokens, or to the next work tile:
//
//     acc[row][token] ---> bias, rounding ---> stmatrix ---> one of two boxes[token][row] ---> TMA ---> y[token][row]
#pragma once

#include <cstdint>

#include "cuda/common/convert.cuh"
#include "cuda/common/packed_tile.cuh"
#include "cuda/gemm/scheduler.cuh"
#include "cuda/ptx/tma_store.cuh"
#include "gllm/sync/named_barrier.cuh"
#include "gllm/sync/ordering.cuh"

namespace gllm::cuda {

template <TileConfig Config>
struct alignas(kSwizzleAlignment) TmaEpilogue {
  static constexpr int kGroupWarps = 4, kGroupThreads = kGroupWarps * kLanes;
  static constexpr int kRoundFragments = Config.epilogue_tokens / 8, kRounds = Config.tokens / Config.epilogue_tokens;
  static_assert(kGroupWarps * kTileRows * 2 == kBoxBytes && !Config.traits.has_token_scales());

  uint8_t boxes[kConsumerWarps / kGroupWarps][2][Config.epilogue_tokens][kBoxBytes];

  __device__ void store(const GemmParams& params, const TensorMap& y, const WorkTile& work, uint32_t warp,
                        const float4 (&acc)[Config.tokens / 8]) {
    const Linear& call = params.call;
    const uint32_t lane = threadIdx.x % kLanes, group = warp / kGroupWarps;
    float2 bias = {};
    if (call.bias != nullptr) {
      const uint32_t row = work.first_row + warp * kTileRows + lane / 4, last = call.weight.rows - 1;
      bias = {load_float(call.bias, call.bias_type, min(row, last)),
              load_float(call.bias, call.bias_type, min(row + 8, last))};
    }
    const bool is_f16 = Config.traits.is_low_precision() ? call.type == DType::f16 : Config.traits.input == Input::f16;
    const auto pack = [&](float first, float second) {
      return is_f16 ? ptx::pack<DType::f16>(first, second) : ptx::pack<DType::bf16>(first, second);
    };
    // The four matrices of a store are the two halves of the row tile, for two fragments.
    const uint32_t token = lane / 16 * 8 + lane % 8, vector = warp % kGroupWarps * 2 + lane / 8 % 2;
    const uint32_t own = token * kBoxBytes + (vector ^ lane % 8) * kVectorBytes;
    const sync::NamedBarrier barrier(group, kGroupThreads);

    // Before each barrier the last store is awaited, which frees the box that the next round fills.
    if (is_issuer()) ptx::wait_for_store_reads();
    barrier.sync();
    static_for<kRounds>([&]<int Round>() {
      const ptx::SmemAddress box = sync::shared_address(boxes[group][Round % 2]);
      static_for<kRoundFragments / 2>([&]<int I>() {
        const float4 a = acc[Round * kRoundFragments + 2 * I], b = acc[Round * kRoundFragments + 2 * I + 1];
        ptx::store_transposed_matrices(box + own + 16 * I * kBoxBytes,
                                       {pack(a.x + bias.x, a.y + bias.x), pack(a.z + bias.y, a.w + bias.y),
                                        pack(b.x + bias.x, b.y + bias.x), pack(b.z + bias.y, b.w + bias.y)});
      });
      sync::fence_async_proxy();
      if (Round > 0 && Round + 1 < kRounds && is_issuer()) ptx::wait_for_store_reads();
      barrier.sync();
      if (is_issuer()) {
        ptx::store_box(y, 2 * work.first_row + group * kBoxBytes, work.first_token + Round * Config.epilogue_tokens,
                       box);
      }
    });
  }

  // Each consumer calls this before it exits.
  __device__ static void drain() {
    if (is_issuer()) ptx::wait_for_store_reads();
  }

 private:
  __device__ static bool is_issuer() { return threadIdx.x % kGroupThreads == 0; }
};

}  // namespace gllm::cuda
