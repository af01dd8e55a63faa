// Hopper's warpgroup products, and its sharing of registers between warpgroups. Real::f32 stands for TF32.
#pragma once

#include <cstdint>

#include "cuda/ptx/loads.cuh"
#include "gllm/format.h"

namespace gllm::cuda::ptx {

// Describes rows of 128 bytes, swizzled as TMA leaves them. `start` may be moved along the first row.
__device__ inline uint64_t wgmma_descriptor(Shared start) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRowsApart = uint64_t{1024 >> 4} << 32, kKMajor = 1 << 16;
  return kSwizzle128 | kEightRowsApart | kKMajor | (start & 0x3ffff) >> 4;
}

// clang-format off
#define GLLM_TEXT_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define GLLM_TEXT_32 GLLM_TEXT_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define GLLM_TEXT_64 GLLM_TEXT_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define GLLM_TEXT_128 GLLM_TEXT_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// clang-format on
#define GLLM_SUMS_4(i) "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)
#define GLLM_SUMS_16(i) GLLM_SUMS_4(i), GLLM_SUMS_4(i + 1), GLLM_SUMS_4(i + 2), GLLM_SUMS_4(i + 3)
#define GLLM_SUMS_32(i) GLLM_SUMS_16(i), GLLM_SUMS_16(i + 4)
#define GLLM_SUMS_64(i) GLLM_SUMS_32(i), GLLM_SUMS_32(i + 8)
#define GLLM_SUMS_128(i) GLLM_SUMS_64(i), GLLM_SUMS_64(i + 16)

#define GLLM_WGMMA(form, count, rest)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned." form " {" GLLM_TEXT_##count "}, " rest \
               : GLLM_SUMS_##count(0)                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)                   \
               : "memory")
#define GLLM_WGMMA_OF_TYPE(n, count, inputs)                                                                  \
  if constexpr (Type == Real::f16) GLLM_WGMMA("m64n" #n "k16.f32.f16.f16", count, inputs ", 1, 1, 1, 0;");    \
  if constexpr (Type == Real::bf16) GLLM_WGMMA("m64n" #n "k16.f32.bf16.bf16", count, inputs ", 1, 1, 1, 0;"); \
  if constexpr (Type == Real::f32) GLLM_WGMMA("m64n" #n "k8.f32.tf32.tf32", count, inputs ", 1, 1, 1;")

// Starts sums += a * b. Each warp has 16 rows, and holds them as for `mma`, with a float4 for every 8 columns of b.
template <Real Type, int Count>
__device__ inline void wgmma(float4 (&sums)[Count], const uint32_t (&a)[4], uint64_t b) {
  if constexpr (Count == 4) {
    GLLM_WGMMA_OF_TYPE(32, 16, "{%16,%17,%18,%19}, %20");
  } else if constexpr (Count == 8) {
    GLLM_WGMMA_OF_TYPE(64, 32, "{%32,%33,%34,%35}, %36");
  } else if constexpr (Count == 16) {
    GLLM_WGMMA_OF_TYPE(128, 64, "{%64,%65,%66,%67}, %68");
  } else {
    static_assert(Count == 32);
    GLLM_WGMMA_OF_TYPE(256, 128, "{%128,%129,%130,%131}, %132");
  }
}

// Between writing registers and the first product that uses them.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// For all committed groups but the newest.
template <int Pending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that a product outlasts its instruction. These keep it from moving the making of a
// register past a fence, or its use before a wait.
__device__ inline void pin(uint32_t (&words)[4]) {
  asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])::"memory");
}
__device__ inline void pin(float4& sums) {
  asm volatile("" : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)::"memory");
}
template <class T, int Count>
__device__ inline void pin(T (&array)[Count]) {
#pragma unroll
  for (T& element : array) pin(element);
}

template <int Registers>
__device__ inline void shrink_to_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ inline void grow_to_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace gllm::cuda::ptx
