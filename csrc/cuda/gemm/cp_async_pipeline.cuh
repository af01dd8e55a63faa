// This pipeline brings both operands into smem, for kernels in which every warp both copies and multiplies.
//
//     all warps   x ---> the block's ring of activation k-blocks ---> B
//     each warp   W ---> its own ring of weight k-blocks ---> registers ---> A
//
// From SM80, cp.async runs `stages - 1` activation k-blocks ahead. Earlier GPUs lack it, and keep one k-block of each
// operand in flight in registers.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/gemm/scheduler.cuh"
#include "cuda/gemm/weight_fragment.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace gllm::cuda {

template <TileConfig Config>
__device__ inline ptx::SmemAddress x_scales_of(ptx::SmemAddress x_block) {
  return x_block + Config.tokens * Config.padded_pitch();
}

// A loader enumerates a thread's 16-byte copies into one stage: for_each calls visit(index, offset, from, is_inside).
template <TileConfig Config>
class ActivationLoader {
  static constexpr int kXBlockBytes = Config.traits.x_block_bytes(), kXScaleBytes = Config.x_scale_bytes();
  static constexpr int kRowThreads = kXBlockBytes / kVectorBytes,
                       kTurns = ceil_div(Config.tokens * kRowThreads, Config.threads);
  static_assert(kXScaleBytes <= Config.threads * kVectorBytes);

 public:
  static constexpr int kStageBytes = Config.tokens * Config.padded_pitch() + kXScaleBytes;
  static constexpr int kVectors = kTurns + (kXScaleBytes > 0);

  __device__ ActivationLoader(const GemmParams& params, const WorkTile& work)
      : row_bytes_(params.x_row_bytes),
        byte_(work.first_w_block * Config.traits.x_blocks_per_w_block() * kXBlockBytes +
              threadIdx.x % kRowThreads * kVectorBytes),
        tokens_(params.call.tokens - work.first_token),
        row_(static_cast<const uint8_t*>(params.call.x) +
             uint64_t{work.first_token + threadIdx.x / kRowThreads} * row_bytes_),
        x_scales_(work.x_scales<Config>(params) + threadIdx.x * kVectorBytes) {}

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const uint32_t further = i * Config.threads / kRowThreads, token = threadIdx.x / kRowThreads + further;
      if (Config.tokens % (Config.threads / kRowThreads) != 0 && token >= Config.tokens) break;
      visit(i, token * Config.padded_pitch() + threadIdx.x % kRowThreads * kVectorBytes,
            row_ + uint64_t{further} * row_bytes_ + byte_, token < tokens_ && byte_ < row_bytes_);
    }
    if constexpr (kXScaleBytes > 0) {
      const uint32_t byte = threadIdx.x * kVectorBytes;
      if (byte < kXScaleBytes) visit(kTurns, x_scales_of<Config>(byte), x_scales_, true);
    }
  }

  __device__ void advance() {
    byte_ += kXBlockBytes;
    x_scales_ += kXScaleBytes;
  }

 private:
  uint32_t row_bytes_;
  uint32_t byte_;
  uint32_t tokens_;
  const uint8_t* row_;
  const uint8_t* x_scales_;
};

template <TileConfig Config>
class PackedWeightLoader {
  static constexpr int kBytes = Config.traits.w_block_bytes(), kTurns = ceil_div(kBytes, kLanes* kVectorBytes);

 public:
  static constexpr int kStageBytes = Config.warp_tiles() * kBytes;
  static constexpr int kVectors = Config.warp_tiles() * kTurns;

  __device__ PackedWeightLoader(const GemmParams& params, const WorkTile& work, uint32_t first_row_tile)
      : row_tiles_(params.row_tiles - first_row_tile),
        tile_bytes_(uint64_t{params.w_blocks} * kBytes),
        from_(params.call.weight.data + work.global_row_tile(params, first_row_tile) * tile_bytes_ +
              uint64_t{work.first_w_block} * kBytes + own_byte()) {}

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int tile = i / kTurns, byte = i % kTurns * kLanes * kVectorBytes;
      if (byte + kLanes * kVectorBytes > kBytes && byte + own_byte() >= kBytes) continue;
      visit(i, tile * kBytes + byte + own_byte(), from_ + tile * tile_bytes_ + byte, tile < row_tiles_);
    }
  }

  __device__ void advance() { from_ += kBytes; }

 private:
  __device__ static uint32_t own_byte() { return threadIdx.x % kLanes * kVectorBytes; }

  // This counts from the warp's first row tile to the matrix's last. It is 0 or less for a warp past the edge.
  int row_tiles_;
  uint64_t tile_bytes_;
  const uint8_t* from_;
};

template <TileConfig Config>
class DenseWeightLoader {
 public:
  static constexpr int kStageBytes = Config.traits.w_block_bytes();
  static constexpr int kVectors = kStageBytes / (kLanes * kVectorBytes);
  static_assert(Config.warp_tiles() == 1);

  __device__ DenseWeightLoader(const GemmParams& params, const WorkTile& work, uint32_t tile)
      : rows_(params.call.weight.rows - tile * kTileRows),
        row_bytes_(params.pitch * kElementBytes),
        byte_(work.first_w_block * kDenseWBlockRowBytes + own_byte()),
        row_(params.call.weight.data +
             uint64_t{work.global_row_tile(params, tile) * kTileRows + own_row()} * row_bytes_) {}

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int further = i * kLanes / kRowLanes, row = own_row() + further;
      visit(i, dense_w_block_offset(row, own_byte()), row_ + uint64_t{row_bytes_} * further + byte_,
            row < rows_ && byte_ < row_bytes_);
    }
  }

  __device__ void advance() { byte_ += kDenseWBlockRowBytes; }

 private:
  static constexpr int kElementBytes = bytes_of(kEncoding<Config.traits.format>.dtype);
  static constexpr int kRowLanes = kDenseWBlockRowBytes / kVectorBytes;

  __device__ static uint32_t own_row() { return threadIdx.x % kLanes / kRowLanes; }
  __device__ static uint32_t own_byte() { return threadIdx.x % kRowLanes * kVectorBytes; }

  int rows_;
  uint32_t row_bytes_;
  uint32_t byte_;
  const uint8_t* row_;
};

// In a stage, the metadata of a 2:4 weight follows its compressed values.
template <class Compressed, TileConfig Config>
class SparseWeightLoader {
  static constexpr int kBytes = Config.traits.metadata_bytes(), kTurns = kBytes / (kLanes * kVectorBytes);
  static_assert(Config.warp_tiles() == 1);

 public:
  static constexpr int kStageBytes = Compressed::kStageBytes + kBytes;
  static constexpr int kVectors = Compressed::kVectors + kTurns;

  // Zeros are not valid metadata, so a warp past the edge takes that of the last row tile.
  __device__ SparseWeightLoader(const GemmParams& params, const WorkTile& work, uint32_t tile)
      : compressed_(params, work, tile), from_(work.metadata<Config.traits>(params, min(tile, params.row_tiles - 1))) {}

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    compressed_.for_each(visit);
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const uint32_t byte = (i * kLanes + threadIdx.x % kLanes) * kVectorBytes;
      visit(Compressed::kVectors + i, Compressed::kStageBytes + byte, from_ + byte, true);
    }
  }

  __device__ void advance() {
    compressed_.advance();
    from_ += kBytes;
  }

 private:
  Compressed compressed_;
  const uint8_t* from_;
};

template <class Loader, bool IsAsync>
class RingBuffer {
 public:
  __device__ RingBuffer(const Loader& loader, uint32_t count, ptx::SmemAddress begin, uint32_t stages)
      : loader_(loader), left_(count), begin_(begin), end_(begin + stages * Loader::kStageBytes) {}

  __device__ ptx::SmemAddress end() const { return end_; }

  // Starts to fill the next stage, if there is one.
  __device__ void fetch() {
    if (left_ == 0) return;
    loader_.for_each([&](int i, uint32_t offset, const uint8_t* from, bool is_inside) {
      if constexpr (IsAsync) {
        ptx::copy_async(filled_ + offset, from, is_inside);
      } else {
        held_[i][0] = held_[i][1] = held_[i][2] = held_[i][3] = 0;
        if (is_inside) ptx::load<kVectorBytes>(from, held_[i]);
      }
    });
    loader_.advance();
    step(filled_);
    --left_;
  }

  // Returns the oldest stage. Other threads see this thread's part of it after a barrier, which with cp.async must
  // follow a wait.
  __device__ ptx::SmemAddress take() {
    if constexpr (!IsAsync) {
      loader_.for_each([&](int i, uint32_t offset, const uint8_t*, bool) { ptx::store(taken_ + offset, held_[i]); });
    }
    return step(taken_);
  }

 private:
  __device__ ptx::SmemAddress step(ptx::SmemAddress& stage) const {
    const ptx::SmemAddress before = stage;
    stage = stage + Loader::kStageBytes == end_ ? begin_ : stage + Loader::kStageBytes;
    return before;
  }

  Loader loader_;
  uint32_t left_;
  ptx::SmemAddress begin_, end_;
  ptx::SmemAddress filled_ = begin_, taken_ = begin_;
  uint32_t held_[Loader::kVectors][4];
};

// For each weight k-block of the work tile, call next_w_blocks once and then next_x_block kXBlocks times.
template <TileConfig Config>
class CpAsyncPipeline {
 public:
  static constexpr int kXBlocks = Config.traits.x_blocks_per_w_block();
  using Fragment = WeightFragment<Config.traits, Config.defers_mantissas()>;
  using WeightFragments = std::array<Fragment, Config.warp_tiles()>;

  __device__ CpAsyncPipeline(const GemmParams& params, const WorkTile& work, ptx::SmemAddress smem, uint32_t warp)
      : stages_(kIsAsync ? params.stages : Config.stages),
        weight_stages_(kIsAsync ? params.weight_stages : Config.weight_stages),
        activations_({params, work}, work.w_blocks * kXBlocks, smem, stages_),
        weights_({params, work, work.first_row / kTileRows + warp * Config.warp_tiles()}, work.w_blocks,
                 activations_.end() + warp * weight_stages_ * Weights::kStageBytes, weight_stages_) {
#pragma unroll 1
    for (uint32_t x_block = 0; x_block + 1 < stages_; ++x_block) {
      if (x_block % kXBlocks == 0) weights_.fetch();
      fetch_x_block();
    }
  }

  // Returns the end of the smem that the pipeline uses.
  __device__ ptx::SmemAddress end() const {
    return activations_.end() + kConsumerWarps * weight_stages_ * Weights::kStageBytes;
  }

  __device__ WeightFragments next_w_blocks() {
    wait();
    const ptx::SmemAddress stage = weights_.take();
    __syncwarp();
    const WeightFragments w_blocks = [&]<int... Tile>(std::integer_sequence<int, Tile...>) {
      return WeightFragments{Fragment(stage + Tile * kWBlockBytes, stage + kWBlockBytes, threadIdx.x % kLanes)...};
    }(std::make_integer_sequence<int, Config.warp_tiles()>());
    __syncwarp();
    weights_.fetch();  // These copies join the cp.async commit group of the next activation k-block.
    return w_blocks;
  }

  // The one barrier both publishes this k-block and frees the one before.
  __device__ ptx::SmemAddress next_x_block() {
    wait();
    const ptx::SmemAddress stage = activations_.take();
    __syncthreads();
    fetch_x_block();
    return stage;
  }

 private:
  static constexpr bool kIsAsync = has_async_copies(Config.family);
  static constexpr uint32_t kWBlockBytes = Config.traits.w_block_bytes();
  using Values =
      std::conditional_t<is_dense(Config.traits.format), DenseWeightLoader<Config>, PackedWeightLoader<Config>>;
  using Weights = std::conditional_t<Config.traits.is_sparse, SparseWeightLoader<Values, Config>, Values>;

  // Past the end of K the commit groups are empty, which keeps the waits' counts right.
  __device__ void fetch_x_block() {
    activations_.fetch();
    if constexpr (kIsAsync) ptx::commit_copies();
  }

  // cp.async.wait_group takes only a constant, so this tries each number of stages. Each wait is stricter than the one
  // before.
  __device__ void wait() const {
    if constexpr (kIsAsync) {
      constexpr int kCounts = std::size(kAsyncStageCounts);
      static_for<kCounts>([&]<int I>() {
        constexpr int kStages = kAsyncStageCounts[kCounts - 1 - I];
        if (I == 0 || stages_ == kStages) ptx::wait_for_copies<kStages - 2>();
      });
    }
  }

  uint32_t stages_, weight_stages_;
  RingBuffer<ActivationLoader<Config>, kIsAsync> activations_;
  RingBuffer<Weights, kIsAsync> weights_;
};

}  // namespace gllm::cuda
