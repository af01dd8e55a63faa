// This joined GEMV takes what the persistent one does not: one token, f32 activations, plain floats, and GPUs before
// SM80. A block has one row tile. joined.h has the contract.
#include "cuda/gemv/joined_epilogue.cuh"
#include "cuda/gemv/main_loops.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

// Memory would idle while the previous kernel ends. All resident blocks together fetch a quarter of an H100's L2.
template <FormatId Id>
__device__ inline void prefetch_row_tile(const PackedMatrix& weight, uint32_t row_tile) {
#if __CUDA_ARCH__ >= 900
  if constexpr (!is_dense(Id)) {
    constexpr uint32_t kLine = 128, kMostLines = 128;
    const uint64_t bytes = uint64_t{tiles_of(weight.columns, kPackedTileColumns)} * PackedTile<Id>::kBytes;
#pragma unroll 1
    for (uint32_t line = threadIdx.x; line < kMostLines && line * kLine < bytes; line += blockDim.x) {
      ptx::prefetch_to_l2(weight.data + row_tile * bytes + line * kLine);
    }
  }
#endif
}

template <DType Type>
__device__ inline float load_weight(const uint8_t* row, uint32_t column) {
  if constexpr (Type == DType::e4m3) {
    return ptx::unpack_f16(ptx::widen_e4m3(row[column])).x;
  } else {
    return load_float(row, Type, column);
  }
}

// As in the packed loops, lane 4g + t has rows g and g + 8. It takes vec t of a sub-block, and the warps take turns at
// those. An ordinary tensor may have any alignment, and is then read one element at a time.
template <DType Stored, DType Type, int MaxTokens>
__device__ inline void multiply_dense(const JoinedMatrix& matrix, int64_t first_row, uint32_t row_tile, const void* x,
                                      uint32_t tokens, float* sums) {
  const uint32_t columns = matrix.weight.columns, own = threadIdx.x / kLanes * 4 + threadIdx.x % 4;
  const uint8_t* rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t row =
        min(int64_t{row_tile} * kTileRows + threadIdx.x % kLanes / 4 + 8 * half, matrix.weight.rows - 1);
    rows[half] = matrix.weight.data + (first_row + row) * matrix.pitch * bytes_of(Stored);
  }
  float acc[MaxTokens][2] = {};
  if ((columns | matrix.pitch) % kVecElems == 0 &&
      reinterpret_cast<uintptr_t>(matrix.weight.data) % kVectorBytes == 0) {
#pragma unroll(MaxTokens == 1 ? 4 : 1)
    for (uint32_t column = own * kVecElems; column < columns; column += blockDim.x) {
      float weights[2][kVecElems], values[kVecElems];
      load_floats<Stored>(rows[0], column, weights[0]);
      load_floats<Stored>(rows[1], column, weights[1]);
#pragma unroll
      for (int token = 0; token < MaxTokens; ++token) {
        if (token > 0 && token >= tokens) break;
        load_floats<Type>(x, token * columns + column, values);
#pragma unroll
        for (int i = 0; i < 2 * kVecElems; ++i)
          acc[token][i % 2] = fmaf(weights[i % 2][i / 2], values[i / 2], acc[token][i % 2]);
      }
    }
  } else {
#pragma unroll 1
    for (uint32_t column = own; column < columns; column += blockDim.x / kVecElems) {
#pragma unroll
      for (int i = 0; i < 2 * MaxTokens; ++i) {
        if (i / 2 >= tokens) break;
        acc[i / 2][i % 2] = fmaf(load_weight<Stored>(rows[i % 2], column),
                                 load_float(x, Type, i / 2 * columns + column), acc[i / 2][i % 2]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * MaxTokens; ++i) {
    if (i / 2 < tokens) sums[i / 2 * 2 * blockDim.x + i % 2 * kLanes] = acc[i / 2][i % 2];
  }
}

template <FormatId Id, DType Type, bool HasTokens>
__device__ inline void multiply(const JoinedGemv& call, const JoinedCoord& at, uint32_t tokens) {
  const JoinedMatrix& matrix = call.matrices[at.index];
  const PackedMatrix& weight = matrix.weight;
  const uint32_t k_tiles = tiles_of(weight.columns, kPackedTileColumns);
  const auto* x = static_cast<const uint8_t*>(matrix.x);
  uint32_t first_tile = 0;
  if (!HasTokens && call.expert_ids != nullptr) {
    const auto expert = static_cast<uint32_t>(call.expert_ids[at.slot]);
    first_tile = min(expert, call.experts - 1) * tiles_of(weight.rows, kTileRows);
    x += at.first_token * weight.columns * bytes_of(Type);
  }
  const auto own_sums = [&] { return own_partial_sums(threadIdx.y * tokens); };
  if constexpr (is_dense(Id)) {
    multiply_dense<kEncoding<Id>.dtype, Type, HasTokens ? kMaxGemvTokens : 1>(matrix, int64_t{first_tile} * kTileRows,
                                                                              at.row_block, x, tokens, own_sums());
  } else if (ptx::warp_index() >= k_tiles) {  // Another matrix has longer rows.
#pragma unroll 1
    for (uint32_t i = 0; i < 2 * tokens; ++i) own_sums()[i / 2 * 2 * blockDim.x + i % 2 * kLanes] = 0;
  } else if constexpr (HasTokens) {
    multiply_tokens<Id>(
        weight, k_tiles, at.row_block, x, 0, tokens, [](auto body) { body.template operator()<Type>(); }, own_sums());
  } else {
    const float2 sums = multiply_single_token<Id, Type>(weight, k_tiles, first_tile + at.row_block, x);
    own_sums()[0] = sums.x;
    own_sums()[kLanes] = sums.y;
  }
}

// Whole warps go round the loop, since they shuffle.
template <DType Type>
__device__ inline void finish_outputs(const JoinedGemv& call, uint32_t tokens, const float* normalizers) {
  const JoinedCoord at(call);
  if (threadIdx.y != 0) return;
#pragma unroll 1
  for (uint32_t token = threadIdx.x / kTileRows; token / 2 * 2 < tokens; token += blockDim.x / kTileRows) {
    const JoinedOutput output(call, at, token, at.row_block, token < tokens);
    output.finish<Type>(output.load_addends(), [&](uint32_t half) {
      return normalizers[token] * sum_of_warps(half * tokens + token, threadIdx.x % kTileRows);
    });
  }
}

// On SM120, ptxas would spill a word of some formats at the usual limit.
constexpr int registers_of(JoinedVariant variant) {
  return std::min(gemv_registers(variant.warps_per_sm(), kIsVolta) + (__CUDA_ARCH__ >= 1200 ? 8 : 0), 255);
}

template <FormatId First, FormatId Second, FormatId Third, DType Type, bool HasTokens, bool HasTail>
__global__ void __maxnreg__((registers_of({{First, Second, Third}, Type, HasTokens, HasTail})))
    joined_gemv_kernel(const __grid_constant__ JoinedGemv call) {
  __shared__ float normalizers[kMaxGemvTokens];
  const uint32_t tokens = HasTokens ? call.tokens : 1;
  const JoinedCoord at(call);
  const auto with_own_format = [&](auto body) {
    with_format<First, Second, Third>(call.matrices[at.index].weight.format, body);
  };

  if (call.expert_ids == nullptr) {
    with_own_format([&]<FormatId Id>() { prefetch_row_tile<Id>(call.matrices[at.index].weight, at.row_block); });
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  find_normalizers(call, at.first_token, tokens, normalizers);
  with_own_format([&]<FormatId Id>() { multiply<Id, Type, HasTokens>(call, at, tokens); });
  __syncthreads();
  finish_outputs<Type>(call, tokens, normalizers);
  if constexpr (HasTail) finish_tail(call, tokens);
}

}  // namespace gllm::cuda
