// This is the epilogue of split-K within a cluster, whose blocks each have one split of the same output tile. Each
// block leaves its sums in its own smem, and then finishes its share of the tokens:
//
//     acc of block 0 ---> smem of block 0 --+--> added in the order of the splits ---> y[tokens 0, 2, ...]   block 0
//     acc of block 1 ---> smem of block 1 --+--> added in the order of the splits ---> y[tokens 1, 3, ...]   block 1
#pragma once

#include <cstdint>

#include "cuda/gemm/epilogue.cuh"
#include "gllm/sync/cluster.cuh"

namespace gllm::cuda {

template <TileConfig Config>
struct alignas(16) ClusterReduction {
  float sums[Config.tokens][Config.epilogue_pitch()];

  static_assert(sizeof sums == Config.cluster_reduction_bytes());

  // Takes a row tile's accumulators, as mma.sync, wgmma and promotion leave them.
  __device__ void put(uint32_t tile, const float4 (&acc)[Config.tokens / 8]) {
    static_for<Config.tokens / 8>(
        [&]<int I>() { transpose_fragment(acc[I], tile, threadIdx.x % kLanes, sums + 8 * I); });
  }

  // The cluster's barrier counts every thread, so the warps that are no consumers call this. Any sums that they have
  // must be written first.
  __device__ static void stand_by() {
    __syncwarp();
    sync::cluster_sync();
    sync::cluster_sync();
  }

  // All consumer warps of the cluster call this once. `fill()` must write a thread's sums. It runs after a wait for the
  // block's consumers, so the sums may lie over the stages of their pipeline.
  template <class Fill>
  __device__ void store(const GemmParams& params, const WorkTile& work, Fill fill) {
    using Rows = OutputRows<Config>;
    constexpr int kThreads = kConsumerWarps * kLanes;
    sync::NamedBarrier(sync::ReservedBarrier::epilogue, kThreads).sync();
    fill();
    sync::cluster_arrive();
    const Rows rows(params, work, threadIdx.x);
    sync::cluster_wait();

    const uint32_t tokens = rows.is_empty() ? 0 : work.tokens(params);
    const uint32_t own = threadIdx.x / Rows::kThreads * params.cluster_splits + work.split;
    const uint32_t stride = kThreads / Rows::kThreads * params.cluster_splits;
#pragma unroll 1
    for (uint32_t first = own; first < tokens; first += kTokensAtOnce * stride) {
      float4 totals[kTokensAtOnce] = {};
#pragma unroll 1
      for (uint32_t split = 0; split < params.cluster_splits; split += kSplitsAtOnce) {
        float4 terms[kSplitsAtOnce][kTokensAtOnce] = {};
        static_for<kSplitsAtOnce * kTokensAtOnce>([&]<int I>() {
          const uint32_t rank = split + I / kTokensAtOnce, token = first + I % kTokensAtOnce * stride;
          if (rank < params.cluster_splits && token < tokens) {
            terms[I / kTokensAtOnce][I % kTokensAtOnce] =
                ptx::load_from_cluster(sync::shared_address(&sums[token][Rows::first(threadIdx.x)], rank));
          }
        });
        static_for<kSplitsAtOnce * kTokensAtOnce>([&]<int I>() {
          float4& total = totals[I % kTokensAtOnce];
          const float4 term = terms[I / kTokensAtOnce][I % kTokensAtOnce];
          total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
        });
      }
      static_for<kTokensAtOnce>([&]<int I>() {
        if (first + I * stride < tokens) rows.store(params, 0, work.first_token + first + I * stride, totals[I]);
      });
    }
    // A block must not exit while others read its smem. Their loads have ended, since they have stored the results.
    __syncwarp();
    sync::cluster_arrive_relaxed();
    sync::cluster_wait();
  }

 private:
  // A load from another block takes hundreds of cycles, so several are in flight.
  static constexpr int kTokensAtOnce = Config.tokens <= 16 ? 1 : Config.tokens <= 64 ? 2 : 4;
  static constexpr int kSplitsAtOnce = 4;
};

}  // namespace gllm::cuda
