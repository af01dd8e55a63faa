// The GEMM on WMMA, for SM70.
//
// It is laid out as the one on mma.sync. But only WMMA's own loads know which lane holds what, so each warp writes its
// decoded slice to a piece of shared memory of its own, and reads it back.
#include <mma.h>

#include "cuda/gemm/feed.cuh"
#include "cuda/gemm/instances.cuh"
#include "cuda/gemm/store.cuh"

namespace gllm::cuda {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int kSide = 16;
constexpr int kPitch = (kBoxBytes + kVectorBytes) / sizeof(half);
template <class Use, class Element, class Order = void>
using Fragment = wmma::fragment<Use, kSide, kSide, kSide, Element, Order>;

extern __shared__ __align__(128) uint8_t memory[];

__device__ inline half* halves_at(ptx::Shared address) { return static_cast<half*>(__cvta_shared_to_generic(address)); }

__device__ inline void write_rows(half* tile, uint32_t lane, const Operands& operands) {
  auto* own = reinterpret_cast<uint32_t*>(tile + lane / 4 * kPitch) + lane % 4;
#pragma unroll
  for (int i = 0; i < 4 * kSliceSteps; ++i) own[(i % 2 * 8 * kPitch + i / 2 * kRun) / 2] = operands.steps[i / 4][i % 4];
}

template <FormatId Id, int Tokens>
__global__ void __maxnreg__((kTiling<Id, Input::f16, false, Tokens>.registers))
    wmma_kernel(const __grid_constant__ Problem problem) {
  constexpr Tiling T = kTiling<Id, Input::f16, false, Tokens>;
  constexpr int kTiles = T.warp_tiles();
  const uint32_t warp = ptx::warp_index(), lane = threadIdx.x % kLanes;

  const Job job(problem, blockIdx.x, T.rows);
  if (job.is_idle(problem)) return;
  Feed<T> feed(problem, job, sync::shared_address(memory), warp);
  half* decoded = halves_at(feed.end()) + warp * kTiles * kSide * kPitch;
  Fragment<wmma::accumulator, float> sums[kTiles][Tokens / kSide] = {};
#pragma unroll 1
  for (uint32_t left = job.panels; left > 0; --left) {
    const auto panels = feed.next_panels();
    static_for<feed.kSlices>([&]<int Slice>() {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        write_rows(decoded + tile * kSide * kPitch, lane, panels[tile].template decode<Slice>());
      }
      const half* x = halves_at(feed.next_slice());  // Its barrier publishes the decoded rows too.
#pragma unroll 1
      for (int column = 0; column < kSliceSteps * kSide; column += kSide) {
        Fragment<wmma::matrix_a, half, wmma::row_major> a[kTiles];
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          load_matrix_sync(a[tile], decoded + tile * kSide * kPitch + column, kPitch);
        }
#pragma unroll
        for (int i = 0; i < Tokens / kSide; ++i) {
          Fragment<wmma::matrix_b, half, wmma::col_major> b;
          load_matrix_sync(b, x + i * kSide * kPitch + column, kPitch);
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) mma_sync(sums[tile][i], a[tile], b, sums[tile][i]);
        }
      }
      __syncwarp();
    });
  }

  auto& staging = *reinterpret_cast<Staging<T>*>(memory);
  staging.template store<T.threads>(problem, job, threadIdx.x, [&](uint32_t round) {
    static_for<kTiles * Tokens / kSide>([&]<int I>() {
      if (round != I / kTiles) return;
      store_matrix_sync(staging.sums[0] + (warp * kTiles + I % kTiles) * kSide, sums[I % kTiles][I / kTiles],
                        T.staging_pitch(), wmma::mem_col_major);
    });
  });
}

}  // namespace

template <>
const void* find_gemm_kernel<kFamily, kShard>(const Tiling& tiling) {
  return kernel_among_instances(tiling, [&]<Mode M, int Tokens>() { return wmma_kernel<M.format, Tokens>; });
}

}  // namespace gllm::cuda
