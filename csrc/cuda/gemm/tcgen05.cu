// The GEMM on tcgen05, for SM100: persistent, with warps that each have one job.
//
//   warp 12       TMA ---> ring of weights
//   warps 0 to 7  decode them ---> ring of operands in tensor memory ---> A --+
//   warp 13       TMA, multicast to the cluster ---> ring of slices ----> B --+
//   warp 14       tcgen05.mma ---> one of two tiles of sums in tensor memory <+
//   warps 8 to 11 the other tile ---> y
//
// Through shared memory, decoded weights would take more of its bandwidth than there is. A slice and its operands share
// one pair of barriers. No thread holds sums, so the number of tokens is only a field of the instruction.
#include "cuda/gemm/instances.cuh"
#include "cuda/gemm/rings.cuh"
#include "cuda/gemm/store.cuh"
#include "cuda/ptx/grids.cuh"
#include "cuda/ptx/tcgen05.cuh"

namespace gllm::cuda {
namespace {

constexpr int kStoringWarps = 4;
constexpr int kWeightWarp = kDecodingWarps + kStoringWarps, kSliceWarp = kWeightWarp + 1, kMmaWarp = kSliceWarp + 1;
constexpr int kSumStages = 2;
constexpr int kOperandColumns = kSliceBytes / 4;

template <FormatId Id, Real Type>
struct Block {
  static constexpr Tiling T = persistent_tiling(Family::sm100, Id, kTcgen05Tokens);
  static_assert(kSumStages * T.tokens + T.stages * kOperandColumns <= ptx::kTensorColumns);
  static_assert(T.threads == (kMmaWarp + 1) * kLanes);
  using OwnRings = Rings<Id, Type, T>;
  using SumCursor = sync::Pipeline<kSumStages>::Cursor;

  OwnRings rings;
  Staging<T> staging;
  sync::Pipeline<kSumStages> sums;
  ptx::Tensor tensor_memory;

  __device__ static uint32_t sum_column(SumCursor at) { return at.stage * T.tokens; }
  __device__ static uint32_t operand_column(OwnRings::SliceCursor at) {
    return kSumStages * T.tokens + at.stage * kOperandColumns;
  }

  __device__ void decode(const Problem& problem, uint32_t warp) {
    const uint32_t tile = warp % 4 * 2 + warp / 4;  // within the rows that this warp can reach
    const ptx::Tensor rows = tensor_memory + tile * kTileRows * ptx::kTensorRow;
    typename OwnRings::WeightCursor weight;
    typename OwnRings::SliceCursor slice;
    for_each_job(problem, [&](const Job& job) {
#pragma unroll 1
      for (uint32_t i = 0; i < job.panels; ++i) {
        const auto panel = rings.take_panel(weight, problem, job, tile);
        static_for<OwnRings::kSlices>([&]<int Slice>() {
          const Operands<Type> a = panel.template decode<Slice>();
          rings.slices.acquire(slice);
          ptx::fence_after_barrier();
          ptx::store_operands(rows + operand_column(slice), a.steps);
          ptx::fence_before_barrier();
          __syncwarp();
          if (threadIdx.x % kLanes == 0) rings.slices.commit(slice);
          ++slice;
        });
      }
    });
  }

  __device__ void multiply(const Problem& problem) {
    const ptx::Tensor base = tensor_memory;
    typename OwnRings::SliceCursor slice;
    SumCursor tile;
    for_each_job(problem, [&](const Job& job) {
      sums.acquire(tile);
#pragma unroll 1
      for (uint32_t i = 0; i < job.panels * OwnRings::kSlices; ++i, ++slice) {
        rings.slices.wait(slice);
        ptx::fence_after_barrier();
        const uint64_t b = ptx::tcgen05_descriptor(rings.slice(slice));
#pragma unroll
        for (int step = 0; step < kSliceSteps; ++step) {
          ptx::tcgen05_mma<Type>(base + sum_column(tile), base + operand_column(slice) + step * kStepBytes / 4,
                                 b + step * kStepBytes / 16, problem.tile_tokens, /*adds=*/i > 0 || step > 0);
        }
        if (problem.cluster == 1) {
          ptx::arrive_after_products(rings.slices.empty_barrier(slice));
        } else {
          ptx::arrive_after_products(rings.slices.empty_barrier(slice), 0b11);
        }
      }
      ptx::arrive_after_products(sums.full_barrier(tile));
      ++tile;
    });
  }

  __device__ void store(const Problem& problem, uint32_t warp) {
    const uint32_t row = threadIdx.x % (kStoringWarps * kLanes);
    const ptx::Tensor rows = tensor_memory + warp % kStoringWarps * kLanes * ptx::kTensorRow;
    SumCursor tile;
    for_each_job(problem, [&](const Job& job) {
      sums.wait(tile);
      ptx::fence_after_barrier();
      staging.template store<kStoringWarps * kLanes>(problem, job, row, [&](uint32_t round) {
        float values[T.staged_tokens];
        ptx::load_rows(rows + sum_column(tile) + round * T.staged_tokens, values);
#pragma unroll
        for (int token = 0; token < T.staged_tokens; ++token) staging.sums[token][row] = values[token];
      });
      ptx::fence_before_barrier();
      __syncwarp();
      if (threadIdx.x % kLanes == 0) sums.release(tile);
      ++tile;
    });
  }
};

extern __shared__ __align__(kSwizzleAlignment) uint8_t bytes[];

template <FormatId Id, Real Type>
__global__ void __launch_bounds__((Block<Id, Type>::T.threads), 1)
    tcgen05_kernel(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
  auto& block = *reinterpret_cast<Block<Id, Type>*>(bytes);
  static_assert(sizeof block <= Block<Id, Type>::T.shared_bytes);
  const uint32_t warp = ptx::warp_index();

  block.rings.warm_up(problem, maps, warp);
  if (warp == kWeightWarp) {
    block.rings.init(problem, /*commits=*/kDecodingWarps, /*releases=*/1);
    block.sums.init(1, kStoringWarps);
    sync::fence_barrier_init();
  }
  if (warp == kMmaWarp) ptx::allocate_tensor_memory(block.tensor_memory);
  ptx::fence_before_barrier();
  sync::cluster_sync();
  ptx::fence_after_barrier();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  if (warp < kDecodingWarps) {
    block.decode(problem, warp);
  } else if (warp < kWeightWarp) {
    block.store(problem, warp);
  } else if (sync::elect_one()) {
    if (warp == kWeightWarp) block.rings.produce_weights(problem, maps.dense_weight);
    if (warp == kSliceWarp) block.rings.produce_slices(problem, maps.x);
    if (warp == kMmaWarp) block.multiply(problem);
  }

  __syncwarp();
  ptx::fence_before_barrier();
  __syncthreads();
  ptx::fence_after_barrier();
  if (warp == kMmaWarp) ptx::free_tensor_memory(block.tensor_memory);
}

}  // namespace

template <>
const void* find_gemm_kernel<kFamily, kType>(FormatId format, int tile_tokens) {
  return kernel_among_instances(format, tile_tokens, [](auto id, auto) { return tcgen05_kernel<id(), kType>; });
}

}  // namespace gllm::cuda
