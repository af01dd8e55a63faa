// These loads and stores have an exact width. Left to itself, the compiler would narrow them, or move them down to
// their use.
#pragma once

#include <cstdint>

namespace gllm::cuda::ptx {

using SmemAddress = uint32_t;

// ptxas moves a load down towards its first use, even past the wait for an earlier one, which costs a second trip to
// memory. It moves nothing across this instruction, whose only effect is an event that a profiler may count.
__device__ inline void scheduling_barrier() { asm volatile("pmevent 0;" ::: "memory"); }

// Fills (Bytes + 3) / 4 words with data that is read once. It goes around L1, and leaves that to the activations and
// the codebooks.
template <int Bytes, int Offset = 0>
__device__ inline void load(const uint8_t* from, uint32_t* to) {
  if constexpr (Bytes == 16) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4+%5];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from), "n"(Offset));
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2+%3];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "l"(from), "n"(Offset));
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1+%2];" : "=r"(to[0]) : "l"(from), "n"(Offset));
  } else {
    static_assert(Bytes == 2);
    asm volatile("ld.global.nc.L1::no_allocate.u16 %0, [%1+%2];" : "=r"(to[0]) : "l"(from), "n"(Offset));
  }
}

struct EvictFirst {
  uint64_t bits;

  __device__ EvictFirst() { asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits)); }
};

// This points to data that L2 should give up before any other.
struct Streamed {
  const uint8_t* address;
  EvictFirst policy;

  __device__ Streamed operator+(uint32_t bytes) const { return {address + bytes, policy}; }
};

template <int Bytes, int Offset = 0>
__device__ inline void load(Streamed from, uint32_t* to) {
#define GLLM_LOAD "ld.global.nc.L1::no_allocate.L2::cache_hint"
#define GLLM_FROM "l"(from.address), "n"(Offset), "l"(from.policy.bits)
  if constexpr (Bytes == 16) {
    asm volatile(GLLM_LOAD ".v4.u32 {%0, %1, %2, %3}, [%4+%5], %6;"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : GLLM_FROM);
  } else if constexpr (Bytes == 8) {
    asm volatile(GLLM_LOAD ".v2.u32 {%0, %1}, [%2+%3], %4;" : "=r"(to[0]), "=r"(to[1]) : GLLM_FROM);
  } else if constexpr (Bytes == 4) {
    asm volatile(GLLM_LOAD ".u32 %0, [%1+%2], %3;" : "=r"(to[0]) : GLLM_FROM);
  } else {
    static_assert(Bytes == 2);
    asm volatile(GLLM_LOAD ".u16 %0, [%1+%2], %3;" : "=r"(to[0]) : GLLM_FROM);
  }
#undef GLLM_FROM
#undef GLLM_LOAD
}

template <int Bytes, int Offset = 0>
__device__ inline void load(SmemAddress from, uint32_t* to) {
  if constexpr (Bytes == 16) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4+%5];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from), "n"(Offset)
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2+%3];" : "=r"(to[0]), "=r"(to[1]) : "r"(from), "n"(Offset) : "memory");
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.shared.u32 %0, [%1+%2];" : "=r"(to[0]) : "r"(from), "n"(Offset) : "memory");
  } else {
    static_assert(Bytes == 2);
    asm volatile("ld.shared.u16 %0, [%1+%2];" : "=r"(to[0]) : "r"(from), "n"(Offset) : "memory");
  }
}

// The address may be in any block of the cluster. It needs SM90.
__device__ inline float4 load_from_cluster(SmemAddress from) {
  float4 four;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(from)
               : "memory");
  return four;
}

__device__ inline void store(SmemAddress to, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3])
               : "memory");
}

// Loads four matrices of 8 rows of 16 bytes. Lane 8i + g names row g of matrix i, and lane 4g + t gets word t of row g.
// It needs SM75.
__device__ inline void load_matrices(SmemAddress row, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

}  // namespace gllm::cuda::ptx
