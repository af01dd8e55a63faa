// The GEMM on mma.sync, for SM75 to SM89, SM120, and any later GPU. It is compiled as two families, since SM75 has no
// cp.async.
//
// Eight warps lie side by side along the rows. So no weight is decoded twice, and no warp waits for another's weights;
// in return, every warp reads the whole slice of activations.
#include "cuda/gemm/feed.cuh"
#include "cuda/gemm/instances.cuh"
#include "cuda/gemm/store.cuh"
#include "cuda/ptx/mma.cuh"

namespace gllm::cuda {
namespace {

extern __shared__ __align__(128) uint8_t memory[];

template <Family F, FormatId Id, Real Type, int Tokens>
__global__ void __maxnreg__((warp_tiling(F, Id, Type, Tokens).registers))
    mma_kernel(const __grid_constant__ Problem problem) {
  constexpr Tiling T = warp_tiling(F, Id, Type, Tokens);
  constexpr int kTiles = T.warp_tiles();
  const uint32_t warp = ptx::warp_index(), lane = threadIdx.x % kLanes;
  // One ldmatrix fetches a step of 16 tokens: both halves of the first eight, then those of the second.
  const uint32_t own_row = (lane / 16 * 8 + lane % 8) * kPaddedSliceBytes + lane / 8 % 2 * kVectorBytes;

  const Job job(problem, blockIdx.x, T.rows);
  if (job.is_idle(problem)) return;
  Feed<Id, Type, T> feed(problem, job, sync::shared_address(memory), warp);
  float4 sums[kTiles][Tokens / 8] = {};
#pragma unroll 1
  for (uint32_t left = job.panels; left > 0; --left) {
    const auto panels = feed.next_panels();
    static_for<feed.kSlices>([&]<int Slice>() {
      const ptx::Shared x = feed.next_slice() + own_row;
      Operands<Type> a[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) a[tile] = panels[tile].template decode<Slice>();
#pragma unroll
      for (int step = 0; step < kSliceSteps; ++step) {
#pragma unroll
        for (int i = 0; i < Tokens / 8; i += 2) {
          uint32_t b[4];
          ptx::load_matrices(x + 8 * i * kPaddedSliceBytes + step * kStepBytes, b);
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            sums[tile][i] = ptx::mma<Type>(a[tile].steps[step], {b[0], b[1]}, sums[tile][i]);
            sums[tile][i + 1] = ptx::mma<Type>(a[tile].steps[step], {b[2], b[3]}, sums[tile][i + 1]);
          }
        }
      }
    });
  }

  auto& staging = *reinterpret_cast<Staging<T>*>(memory);
  staging.template store<T.threads>(problem, job, threadIdx.x, [&](uint32_t round) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) staging.put(round, warp * kTiles + tile, lane, sums[tile]);
  });
}

}  // namespace

template <>
const void* find_gemm_kernel<kFamily, kType>(FormatId format, int tile_tokens) {
  return kernel_among_instances(format, tile_tokens,
                                [](auto id, auto tokens) { return mma_kernel<kFamily, id(), kType, tokens()>; });
}

}  // namespace gllm::cuda
