// Attention for many queries in f16 or bf16, on mma.sync, after FlashAttention-2.
//
// A block keeps a tile of one head's queries in shared memory, and walks through the tiles of keys that they see. There
// is one buffer for keys and one for values, and each fills while the other is multiplied:
//
//     tensor cores   | q k^T        | softmax, weights * v | q k^T ...
//     copies         | these values | the next keys        | their values ...
#include <initializer_list>

#include "cuda/attention/kernels.h"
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

constexpr bool has_mma(Real type, int sm) { return (type == Real::f16 && sm >= 75) || (type == Real::bf16 && sm >= 80); }

struct Tiling {
  int dim;
  int bands;  // of a warp
  int keys;

  constexpr int queries() const { return kWarps * bands * kBand; }
  constexpr int shared_bytes() const { return (queries() + 2 * keys) * pitch_of(dim); }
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

// Keeps what follows from `value` in the branch that needs it. Hoisted out of the main loop, it would spill.
__device__ inline int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A tile of keys.
struct Step {
  int first_key;
  bool is_masked;  // whether the mask does anything to it
};

// The tile of queries that a block has.
template <Tiling T>
class Block {
 public:
  __device__ explicit Block(const Attention& call) : call_(call) {}

  // The first step from `key` on that the mask does not hide altogether. All threads must ask together.
  __device__ Step find_step(int key) const {
    if (call_.mask.data == nullptr) return {key, false};
    for (; key < seen_.end; key += T.keys) {
      bool shows_any = false, changes_any = false;
      if (const int own_key = key + threadIdx.x % T.keys; own_key < seen_.end) {
        const int64_t start = mask_start() + own_key * call_.mask.key_stride;
        const int distinct_rows = call_.mask.query_stride == 0 ? 1 : queries();
        with_mask(call_.mask, [&](auto bias_at) {
#pragma unroll 4
          for (int query = unhoisted(threadIdx.x) / T.keys; query < distinct_rows; query += kThreads / T.keys) {
            const float bias = bias_at(start + query * call_.mask.query_stride);
            shows_any |= bias != kHidden;
            changes_any |= bias != 0;
          }
        });
      }
      if (__syncthreads_or(shows_any)) return {key, __syncthreads_or(changes_any) != 0};
    }
    return {key, false};
  }

  __device__ Step first_step() const { return find_step(seen_.begin); }
  __device__ bool has(Step step) const { return step.first_key < seen_.end; }
  __device__ bool is_valid() const { return sequence_.is_valid(); }

  // Whether every query sees every key as it is, which is so for most steps.
  __device__ bool is_plain(Step step) const {
    const KeyRange common = sequence_.seen_by_all(first_query_, first_query_ + queries() - 1);
    return !step.is_masked && common.begin <= step.first_key && step.first_key + T.keys <= common.end;
  }

  __device__ void fetch_queries(const Tile<T.queries(), T.dim>& tile) const {
    tile.fetch(call_.q, call_.q.offset(batch_, head_, first_query_), queries(), call_.head_dim);
  }
  __device__ void store_results(const Tile<T.queries(), T.dim>& tile) const {
    tile.store(call_.out, call_.out.offset(batch_, head_, first_query_), queries(), call_.head_dim);
  }
  __device__ void fetch(const Heads& cache, Step step, const Tile<T.keys, T.dim>& tile) const {
    tile.fetch(cache, cache.offset(batch_, key_head_, step.first_key), seen_.end - step.first_key, call_.head_dim);
  }

  // Hides and biases the scores. A query that sees a value which was cleared gets NaN through its score instead.
  template <class Warp>
  __device__ void restrict(Warp& warp, Step step, const Tile<T.keys, T.dim>& values) const {
#pragma unroll
    for (int row = 0; row < Warp::kRows; ++row) {
      const KeyRange range = sequence_.seen_by(first_query_ + unhoisted(warp.query_of(0)) + 8 * row);
#pragma unroll
      for (int i = 0; i < Warp::kScores; ++i) {
        float& score = warp.scores[row][i];
        score = range.holds(step.first_key + warp.key_of(i)) ? score + values.taint(warp.key_of(i)) : kHidden;
      }
    }
    if (!step.is_masked) return;
    with_mask(call_.mask, [&](auto bias_at) {
#pragma unroll
      for (int row = 0; row < Warp::kRows; ++row) {
        const int64_t start = mask_start() + min(unhoisted(warp.query_of(0)) + 8 * row, queries() - 1) * call_.mask.query_stride;
#pragma unroll
        for (int i = 0; i < Warp::kScores; ++i) {
          const int key = min(step.first_key + warp.key_of(i), seen_.end - 1);
          float& score = warp.scores[row][i];
          if (score != kHidden) score = add_bias(score, bias_at(start + key * call_.mask.key_stride));
        }
      }
    });
  }

 private:
  __device__ uint32_t tiles() const { return (static_cast<uint32_t>(call_.queries) + T.queries() - 1) / T.queries(); }
  __device__ int queries() const { return min(T.queries(), static_cast<int>(call_.queries) - first_query_); }
  __device__ int64_t mask_start() const { return mask_offset(call_.mask, batch_, head_, first_query_); }

  const Attention& call_;
  // A head's last queries go first: when attention is causal they have the most keys.
  const int first_query_ = (tiles() - 1 - blockIdx.x % tiles()) * T.queries();
  const uint32_t head_ = blockIdx.x / tiles() % static_cast<uint32_t>(call_.heads);
  const uint32_t batch_ = blockIdx.x / tiles() / static_cast<uint32_t>(call_.heads);
  const uint32_t key_head_ = head_ / (static_cast<uint32_t>(call_.heads) / static_cast<uint32_t>(call_.key_heads));
  const Sequence sequence_{call_, batch_};
  const KeyRange seen_ = sequence_.seen_by_any(first_query_, first_query_ + queries() - 1);
};

template <Real Type, Tiling T>
__device__ inline void attend(const Attention& call) {
  using Warp = Warp<Type, T.dim, T.bands, T.keys>;
  const typename Warp::QueryTile queries(memory);
  const typename Warp::KeyTile keys(memory + queries.kBytes), values(memory + queries.kBytes + keys.kBytes);
  const Block<T> block(call);
  Warp warp;

  // Mostly the products can stand for the scores, with the scale left to the exponential's own factor.
  const bool needs_scores = call.softcap != 0 || call.mask.type != Real::none || call.scale <= 0;
  const float slope = needs_scores ? kLog2E : kLog2E * call.scale;

  Step step = block.first_step();
  block.fetch_queries(queries);
  if (block.has(step)) block.fetch(call.k, step, keys);
  while (block.has(step)) {
    const Step next = block.find_step(step.first_key + T.keys);
    const bool is_plain = block.is_plain(step);
    wait_for_tiles();
    __syncthreads();
    block.fetch(call.v, step, values);
    warp.multiply_keys(queries, keys);

    wait_for_tiles();
    if (!is_plain) values.template clear_non_finite<Type>();
    __syncthreads();
    if (block.has(next)) block.fetch(call.k, next, keys);
    if (needs_scores) {
      const Scoring scoring(call);
#pragma unroll
      for (auto& row : warp.scores) scoring.apply(row);
    }
    if (!is_plain) block.restrict(warp, step, values);
    warp.weigh(slope);
    warp.add_values(values);
    step = next;
  }

  wait_for_tiles();  // If there was no step, the queries are still on their way.
  __syncthreads();
  warp.write_results(queries, block.is_valid());
  __syncthreads();
  block.store_results(queries);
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
  const auto kernel = call.q.type == Real::f16 ? kernel_with<Real::f16>(tiling.dim) : kernel_with<Real::bf16>(tiling.dim);
  queue.allow_all_shared_memory(reinterpret_cast<const void*>(kernel));
  const int64_t blocks = call.batch * call.heads * ceil_div(call.queries, tiling.queries());
  queue.launch(kernel, {blocks, kThreads, tiling.shared_bytes()}, call);
}

}  // namespace gllm::cuda
