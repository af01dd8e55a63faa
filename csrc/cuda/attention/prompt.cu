// Attention for many queries in f16 or bf16, on mma.sync, after FlashAttention-2.
//
// A block keeps a tile of one head's queries in shared memory, and walks through the tiles of keys that they see. There
// is one buffer for keys and one for values, and each fills while the other is multiplied:
//
//     tensor cores   | q k^T        | softmax, weights * v | q k^T ...
//     copies         | these values | the next keys        | their values ...
#include <initializer_list>

#include "cuda/attention/kernels.h"
#include "cuda/attention/prompt_block.cuh"
#include "cuda/attention/prompt_warp.cuh"

namespace gllm::cuda {
namespace {

using namespace prompt;

extern __shared__ __align__(128) uint8_t memory[];

#ifdef __CUDA_ARCH__
constexpr int kCompiledSm = __CUDA_ARCH__ / 10;
#else
constexpr int kCompiledSm = 0;
#endif

constexpr bool has_mma(Real type, int sm) {
  return (type == Real::f16 && sm >= 75) || (type == Real::bf16 && sm >= 80);
}

struct Tiling {
  int dim;
  int bands;  // of a warp
  int keys;

  constexpr int queries() const { return kWarps * bands * kBand; }
  constexpr int tile_bytes() const { return (queries() + 2 * keys) * pitch_of(dim); }
  constexpr int shared_bytes() const { return tile_bytes() + sizeof(Job); }
};

// With one band, loading keys and values would keep shared memory as busy as the tensor cores. So a warp has two
// wherever their sums fit 128 registers, and as many keys as the rest have room for.
constexpr Tiling tiling_of(int64_t head_dim, int sm) {
  if (head_dim <= 64) return {64, 2, 64};
  if (head_dim <= 96) return {96, 2, 32};
  if (head_dim <= 128) return {128, 2, 32};
  return {256, 1, sm >= 80 ? 32 : 16};
}
static_assert(tiling_of(256, 75).shared_bytes() <= 64 * 1024 && tiling_of(256, 80).shared_bytes() <= 99 * 1024);

template <Real Type, Tiling T>
__device__ inline void attend(const Attention& call) {
  using Warp = Warp<Type, T.dim, T.bands, T.keys>;
  const typename Warp::QueryTile queries(memory);
  const typename Warp::KeyTile keys(memory + queries.kBytes), values(memory + queries.kBytes + keys.kBytes);
  auto* job = reinterpret_cast<Job*>(memory + T.tile_bytes());
  if (threadIdx.x == 0) *job = job_of_block<T.queries()>(call);
  __syncthreads();
  const Block<T.dim, T.keys> block(call, *job);
  Warp warp;

  // Mostly the products can stand for the scores, with the scale left to the exponential's own factor.
  const bool needs_scores = call.softcap != 0 || call.mask.type != Real::none || call.scale <= 0;
  const float slope = needs_scores ? kLog2E : kLog2E * call.scale;

  Step step = block.find_step(job->seen.begin);
  queries.fetch(call.q, job->q_start, job->queries, call.head_dim);
  if (block.has(step)) block.fetch_keys(step, keys);
  while (block.has(step)) {
    const Step next = block.find_step(step.first_key + T.keys);
    const bool is_plain = block.is_plain(step);
    wait_for_tiles();
    __syncthreads();
    block.fetch_values(step, values);
    warp.multiply_keys(queries, keys);

    wait_for_tiles();
    if (!is_plain) values.template clear_non_finite<Type>();
    __syncthreads();
    if (block.has(next)) block.fetch_keys(next, keys);
    if (needs_scores) {
#pragma unroll
      for (auto& row : warp.scores) scale_and_cap(call, row);
    }
    if (!is_plain) block.hide_and_bias(warp, step, values);
    warp.weigh(slope);
    warp.add_values(values);
    step = next;
  }

  wait_for_tiles();  // If there was no step, the queries are still on their way.
  __syncthreads();
  warp.write_results(queries, job->sequence.is_valid());
  __syncthreads();
  queries.store(call.out, job->out_start, job->queries, call.head_dim);
}

template <Real Type, int Dim>
__global__ void __launch_bounds__(kThreads, 1) prompt_attention_kernel(const __grid_constant__ Attention call) {
  if constexpr (has_mma(Type, kCompiledSm)) {
    attend<Type, tiling_of(Dim, kCompiledSm)>(call);
  } else {
    __trap();
  }
}

template <Real Type>
auto kernel_with(int dim) {
  if (dim == 64) return prompt_attention_kernel<Type, 64>;
  if (dim == 96) return prompt_attention_kernel<Type, 96>;
  return dim == 128 ? prompt_attention_kernel<Type, 128> : prompt_attention_kernel<Type, 256>;
}

// That of the code which the current device runs. It is older than the device, if the driver compiled it from PTX.
int compiled_sm() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, prompt_attention_kernel<Real::f16, 64>), "launching a kernel");
  return attributes.ptxVersion;
}

}  // namespace

bool prompt_kernel_supports(const Attention& call) {
  for (const Heads& heads : {call.q, call.k, call.v, call.out}) {
    if (!has_aligned_runs(heads, call.head_dim)) return false;
  }
  return has_mma(call.q.type, compiled_sm());
}

void prompt_attention(const Attention& call, const Queue& queue) {
  const Tiling tiling = tiling_of(call.head_dim, compiled_sm());
  const auto kernel =
      call.q.type == Real::f16 ? kernel_with<Real::f16>(tiling.dim) : kernel_with<Real::bf16>(tiling.dim);
  queue.allow_all_shared_memory(reinterpret_cast<const void*>(kernel));
  const int64_t blocks = call.batch * call.heads * ceil_div(call.queries, tiling.queries());
  queue.launch(kernel, {blocks, kThreads, tiling.shared_bytes()}, call);
}

}  // namespace gllm::cuda
