// The GEMM on wgmma, for SM90: persistent, with warps that each have one job.
//
//   warp 8   TMA ---> ring of weights ---> registers --- decode ---> A --+
//                                                                        +-- wgmma ---> sums ---> y     warps 0 to 7
//   warp 9   TMA, multicast to the cluster ---> ring of slices ----> B --+
//
// Decoded weights never touch shared memory. A warp decodes one slice while the tensor cores multiply the one before.
#include "cuda/gemm/instances.cuh"
#include "cuda/gemm/rings.cuh"
#include "cuda/gemm/store.cuh"
#include "cuda/ptx/grids.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace gllm::cuda {
namespace {

constexpr int kWeightWarp = kDecodingWarps, kSliceWarp = kDecodingWarps + 1;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

template <FormatId Id, Real Type, int Tokens>
struct Memory {
  static constexpr Tiling T = persistent_tiling(Family::sm90, Id, Tokens);
  static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 3 * T.registers, "or the consumers would wait for ever");

  Rings<Id, Type, T> rings;
  Staging<T> staging;
};

extern __shared__ __align__(kSwizzleAlignment) uint8_t bytes[];

template <FormatId Id, Real Type, int Tokens>
__device__ inline void consume(const Problem& problem, Memory<Id, Type, Tokens>& memory, uint32_t warp) {
  auto& rings = memory.rings;
  using OwnRings = decltype(memory.rings);
  // A short panel may be the operands themselves, and the next would be loaded over them while they are still in use.
  constexpr int kOverlap = OwnRings::kSlices >= 4 ? 1 : 0;
  const uint32_t lane = threadIdx.x % kLanes;
  typename OwnRings::WeightCursor weight;
  typename OwnRings::SliceCursor slice, finished;
  const auto release_slice = [&] {
    if (lane < problem.cluster) rings.slices.release(finished, lane);
    ++finished;
  };

  for_each_job(problem, [&](const Job& job) {
    float4 sums[Tokens / 8] = {};
    ptx::pin(sums);
#pragma unroll 1
    for (uint32_t i = 0; i < job.panels; ++i) {
      const auto panel = rings.take_panel(weight, problem, job, warp);
      static_for<OwnRings::kSlices>([&]<int Slice>() {
        Operands<Type> a = panel.template decode<Slice>();
        ptx::pin(a.steps);
        rings.slices.wait(slice);
        const uint64_t b = ptx::wgmma_descriptor(rings.slice(slice));
        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < kSliceSteps; ++step)
          ptx::wgmma<Type>(sums, a.steps[step], b + step * kStepBytes / 16);
        ptx::wgmma_commit();
        ++slice;
        ptx::wgmma_wait<kOverlap>();
        if (Slice >= kOverlap || i > 0) release_slice();
      });
    }
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    if constexpr (kOverlap > 0) release_slice();

    memory.staging.template store<kDecodingWarps * kLanes>(
        problem, job, threadIdx.x, [&](uint32_t round) { memory.staging.put(round, warp, lane, sums); });
  });
}

template <FormatId Id, Real Type, int Tokens>
__global__ void __launch_bounds__((Memory<Id, Type, Tokens>::T.threads), 1)
    wgmma_kernel(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
  auto& memory = *reinterpret_cast<Memory<Id, Type, Tokens>*>(bytes);
  static_assert(sizeof memory <= Memory<Id, Type, Tokens>::T.shared_bytes);
  const uint32_t warp = ptx::warp_index();

  memory.rings.warm_up(problem, maps, warp);
  if (warp == kWeightWarp) {
    memory.rings.init(problem, /*commits=*/0, /*releases=*/kDecodingWarps);
    sync::fence_barrier_init();
  }
  sync::cluster_sync();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  if (warp >= kDecodingWarps) {
    ptx::shrink_to_registers<kProducerRegisters>();
    if (warp == kWeightWarp && sync::elect_one()) memory.rings.produce_weights(problem, maps.dense_weight);
    if (warp == kSliceWarp && sync::elect_one()) memory.rings.produce_slices(problem, maps.x);
  } else {
    ptx::grow_to_registers<kConsumerRegisters>();
    consume(problem, memory, warp);
  }
}

}  // namespace

template <>
const void* find_gemm_kernel<kFamily, kType>(FormatId format, int tile_tokens) {
  return kernel_among_instances(format, tile_tokens,
                                [](auto id, auto tokens) { return wgmma_kernel<id(), kType, tokens()>; });
}

}  // namespace gllm::cuda
