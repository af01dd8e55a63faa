// This wraps Hopper's warpgroup MMAs, and its reallocation of registers between warpgroups.
#pragma once

#include <cstdint>
#include <utility>

#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/instruction.h"
#include "cuda/ptx/loads.cuh"

namespace gllm::cuda::ptx {

// Describes rows of 128 bytes, swizzled as TMA leaves them, from `offset` units of 16 bytes after `start`. They may
// begin anywhere along the first row. ptxas adds a small constant to a whole descriptor in one instruction, but takes
// three to put one together, so the offset is added last.
__device__ inline uint64_t wgmma_descriptor(SmemAddress start, uint32_t offset = 0) {
  constexpr uint32_t kSwizzle128 = 1 << 30, kEightRowsApart = 1024 >> 4, kKMajor = 1 << 16;
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(bit_field<4, 14>(start)), "n"(kSwizzle128 | kEightRowsApart));
  return descriptor + (kKMajor + offset);
}

// clang-format off
#define GLLM_TEXT_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define GLLM_TEXT_16 GLLM_TEXT_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define GLLM_TEXT_32 GLLM_TEXT_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define GLLM_TEXT_64 GLLM_TEXT_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define GLLM_TEXT_128 GLLM_TEXT_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// clang-format on
#define GLLM_ACC_4(as, i) as(acc[i].x), as(acc[i].y), as(acc[i].z), as(acc[i].w)
#define GLLM_ACC_8(as, i) GLLM_ACC_4(as, i), GLLM_ACC_4(as, i + 1)
#define GLLM_ACC_16(as, i) GLLM_ACC_8(as, i), GLLM_ACC_8(as, i + 2)
#define GLLM_ACC_32(as, i) GLLM_ACC_16(as, i), GLLM_ACC_16(as, i + 4)
#define GLLM_ACC_64(as, i) GLLM_ACC_32(as, i), GLLM_ACC_32(as, i + 8)
#define GLLM_ACC_128(as, i) GLLM_ACC_64(as, i), GLLM_ACC_64(as, i + 16)

#define GLLM_WGMMA(sp, form, as, count, rest)                                                      \
  asm volatile("wgmma.mma_async" sp ".sync.aligned." form " {" GLLM_TEXT_##count "}, " rest ";"    \
               : GLLM_ACC_##count(as, 0)                                                           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(metadata), "n"(int{Adds}) \
               : "memory")
// The operands that follow the accumulators have other numbers for each size.
// clang-format off
#define GLLM_WGMMA_OF_SIZE(n, count, a_and_b, metadata, adds)                                                      \
  GLLM_DENSE(f16, f16,           "m64n" #n "k16.f32.f16.f16",   "+f", count, a_and_b ", " adds ", 1, 1, 0");       \
  GLLM_DENSE(bf16, bf16,         "m64n" #n "k16.f32.bf16.bf16", "+f", count, a_and_b ", " adds ", 1, 1, 0");       \
  GLLM_DENSE(tf32, tf32,         "m64n" #n "k8.f32.tf32.tf32",  "+f", count, a_and_b ", " adds ", 1, 1");          \
  GLLM_DENSE(int8, int8,         "m64n" #n "k32.s32.s8.s8",     "+r", count, a_and_b ", " adds);                   \
  GLLM_DENSE(fp8_e4m3, fp8_e4m3, "m64n" #n "k32.f32.e4m3.e4m3", "+f", count, a_and_b ", " adds ", 1, 1");          \
  GLLM_DENSE(fp8_e4m3, fp8_e5m2, "m64n" #n "k32.f32.e4m3.e5m2", "+f", count, a_and_b ", " adds ", 1, 1");          \
  GLLM_DENSE(fp8_e5m2, fp8_e4m3, "m64n" #n "k32.f32.e5m2.e4m3", "+f", count, a_and_b ", " adds ", 1, 1");          \
  GLLM_DENSE(fp8_e5m2, fp8_e5m2, "m64n" #n "k32.f32.e5m2.e5m2", "+f", count, a_and_b ", " adds ", 1, 1");          \
  GLLM_SPARSE(f16,      "m64n" #n "k32.f32.f16.f16",   count, a_and_b ", " metadata ", 0, " adds ", 1, 1, 0");     \
  GLLM_SPARSE(bf16,     "m64n" #n "k32.f32.bf16.bf16", count, a_and_b ", " metadata ", 0, " adds ", 1, 1, 0");     \
  GLLM_SPARSE(fp8_e4m3, "m64n" #n "k64.f32.e4m3.e4m3", count, a_and_b ", " metadata ", 0, " adds ", 1, 1");        \
  GLLM_SPARSE(fp8_e5m2, "m64n" #n "k64.f32.e5m2.e5m2", count, a_and_b ", " metadata ", 0, " adds ", 1, 1")
// clang-format on
#define GLLM_DENSE(of_a, of_b, form, as, count, rest) \
  if constexpr (I.is_dense(Input::of_a, Input::of_b)) GLLM_WGMMA("", form, as, count, rest)
#define GLLM_SPARSE(both, form, count, rest) \
  if constexpr (I.is_sparse_in(Input::both)) GLLM_WGMMA(".sp", form, "+f", count, rest)

// Starts acc = a * b, or += if it `Adds`. Each warp has 16 rows, and holds them and their 2:4 metadata as for `mma`,
// with a float4 or an int4 for every 8 columns of b.
template <Instruction I, bool Adds = true, class Fragment, int Count>
__device__ inline void wgmma(Fragment (&acc)[Count], const uint32_t (&a)[4], uint64_t b, uint32_t metadata) {
  if constexpr (Count == 2) {
    GLLM_WGMMA_OF_SIZE(16, 8, "{%8,%9,%10,%11}, %12", "%13", "%14");
  } else if constexpr (Count == 4) {
    GLLM_WGMMA_OF_SIZE(32, 16, "{%16,%17,%18,%19}, %20", "%21", "%22");
  } else if constexpr (Count == 8) {
    GLLM_WGMMA_OF_SIZE(64, 32, "{%32,%33,%34,%35}, %36", "%37", "%38");
  } else if constexpr (Count == 16) {
    GLLM_WGMMA_OF_SIZE(128, 64, "{%64,%65,%66,%67}, %68", "%69", "%70");
  } else {
    static_assert(Count == 32);
    GLLM_WGMMA_OF_SIZE(256, 128, "{%128,%129,%130,%131}, %132", "%133", "%134");
  }
}

// This must come between writing registers and the first wgmma that uses them.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all commit groups but the newest `Pending`.
template <int Pending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that a wgmma outlasts its instruction. These keep it from moving a write to a register
// past a fence, or a read before a wait.
__device__ inline void pin(uint32_t (&words)[4]) {
  asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])::"memory");
}
__device__ inline void pin(float4& acc) {
  asm volatile("" : "+f"(acc.x), "+f"(acc.y), "+f"(acc.z), "+f"(acc.w)::"memory");
}
__device__ inline void pin(int4& acc) {
  asm volatile("" : "+r"(acc.x), "+r"(acc.y), "+r"(acc.z), "+r"(acc.w)::"memory");
}
// NVRTC may unroll a loop too late to keep the array in registers, hence the fold.
template <class T, int Count>
__device__ inline void pin(T (&array)[Count]) {
  [&]<int... I>(std::integer_sequence<int, I...>) { (pin(array[I]), ...); }(std::make_integer_sequence<int, Count>());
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
