// These are the forms of wgmma that attention needs: Q K^T has both operands in smem, and P V has a B whose rows run
// along N. Both take 16 elements of K in f16 or bf16, and hold their accumulators as ptx::wgmma does.
#pragma once

#include <cstdint>

#include "cuda/ptx/wgmma.cuh"
#include "gllm/format.h"

namespace gllm::cuda::ptx {

// Describes an MN-major operand, swizzled as TMA leaves it: a box has a row of 128 bytes for each index of K, and the
// next 64 columns are in the next box.
__device__ inline uint64_t wgmma_transposed_descriptor(SmemAddress start, uint32_t box_bytes) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRowsApart = uint64_t{1024 >> 4} << 32;
  return kSwizzle128 | kEightRowsApart | (box_bytes >> 4 << 16) | (start & 0x3ffff) >> 4;
}

#define GLLM_TEXT_48 GLLM_TEXT_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define GLLM_ACC_48(as, i) GLLM_ACC_32(as, i), GLLM_ACC_16(as, i + 8)
#define GLLM_WGMMA_IN(type, n, count, rest, ...)                                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" GLLM_TEXT_##count "}, " rest ";" \
               : GLLM_ACC_##count("+f", 0)                                                                           \
               : __VA_ARGS__                                                                                         \
               : "memory")
#define GLLM_WGMMA_16_BIT(...)          \
  if constexpr (Type == DType::f16) {   \
    GLLM_WGMMA_IN("f16", __VA_ARGS__);  \
  } else {                              \
    GLLM_WGMMA_IN("bf16", __VA_ARGS__); \
  }

// Starts acc = a * b, or += if it `Adds`. Both operands are K-major.
template <DType Type, bool Adds, int Count>
__device__ inline void wgmma_from_smem(float4 (&acc)[Count], uint64_t a, uint64_t b) {
  if constexpr (Count == 8) {
    GLLM_WGMMA_16_BIT(64, 32, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{Adds}))
  } else {
    static_assert(Count == 16);
    GLLM_WGMMA_16_BIT(128, 64, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{Adds}))
  }
}

// Starts acc += a * b, where b is MN-major.
template <DType Type, int Count>
__device__ inline void wgmma_transposed(float4 (&acc)[Count], const uint32_t (&a)[4], uint64_t b) {
#define GLLM_A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  if constexpr (Count == 8) {
    GLLM_WGMMA_16_BIT(64, 32, "{%32,%33,%34,%35}, %36, 1, 1, 1, 1", GLLM_A_AND_B)
  } else if constexpr (Count == 12) {
    GLLM_WGMMA_16_BIT(96, 48, "{%48,%49,%50,%51}, %52, 1, 1, 1, 1", GLLM_A_AND_B)
  } else if constexpr (Count == 16) {
    GLLM_WGMMA_16_BIT(128, 64, "{%64,%65,%66,%67}, %68, 1, 1, 1, 1", GLLM_A_AND_B)
  } else {
    static_assert(Count == 32);
    GLLM_WGMMA_16_BIT(256, 128, "{%128,%129,%130,%131}, %132, 1, 1, 1, 1", GLLM_A_AND_B)
  }
#undef GLLM_A_AND_B
}

}  // namespace gllm::cuda::ptx
