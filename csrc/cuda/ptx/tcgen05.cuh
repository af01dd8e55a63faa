// Blackwell's tensor memory, and the products that run in it. Real::f32 stands for TF32.
#pragma once

#include <cstdint>

#include "cuda/ptx/loads.cuh"
#include "gllm/format.h"
#include "gllm/sync/cluster_barrier.cuh"

namespace gllm::cuda::ptx {

// An address in tensor memory, which has 128 rows of 512 words. Warp w can reach only the 32 rows from 32 * (w % 4).
using Tensor = uint32_t;
inline constexpr uint32_t kTensorColumns = 512;
inline constexpr uint32_t kTensorRow = 1 << 16;

// A whole warp takes all of it, and later gives it back.
__device__ inline void allocate_tensor_memory(Tensor& address_in_shared) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                   sync::shared_address(&address_in_shared)),
               "n"(kTensorColumns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
}

__device__ inline void free_tensor_memory(Tensor address) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(kTensorColumns) : "memory");
}

// Barriers order tensor memory only with these on either side.
__device__ inline void fence_before_barrier() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
__device__ inline void fence_after_barrier() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// 16 rows of 32 words, from four A operands of `mma`. It waits for them to arrive.
__device__ inline void store_operands(Tensor to, const uint32_t (&a)[4][4]) {
  asm volatile(
      "tcgen05.st.sync.aligned.16x128b.x8.b32 [%0], {%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16};" ::"r"(
          to),
      "r"(a[0][0]), "r"(a[0][1]), "r"(a[0][2]), "r"(a[0][3]), "r"(a[1][0]), "r"(a[1][1]), "r"(a[1][2]), "r"(a[1][3]),
      "r"(a[2][0]), "r"(a[2][1]), "r"(a[2][2]), "r"(a[2][3]), "r"(a[3][0]), "r"(a[3][1]), "r"(a[3][2]), "r"(a[3][3])
      : "memory");
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}

// 16 words of a row for each lane. The wait is in the same statement, so that no use can be moved before it.
__device__ inline void load_rows(Tensor from, float (&v)[16]) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x16.b32 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, [%16];"
      "tcgen05.wait::ld.sync.aligned;"
      : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]), "=f"(v[4]), "=f"(v[5]), "=f"(v[6]), "=f"(v[7]), "=f"(v[8]),
        "=f"(v[9]), "=f"(v[10]), "=f"(v[11]), "=f"(v[12]), "=f"(v[13]), "=f"(v[14]), "=f"(v[15])
      : "r"(from)
      : "memory");
}

// Describes rows of 128 bytes, swizzled as TMA leaves them. `start` may be moved along the first row.
__device__ inline uint64_t tcgen05_descriptor(Shared start) {
  constexpr uint64_t kSwizzle128 = uint64_t{2} << 61, kVersion = uint64_t{1} << 46;
  constexpr uint64_t kEightRowsApart = uint64_t{1024 >> 4} << 32, kKMajor = 1 << 16;
  return kSwizzle128 | kVersion | kEightRowsApart | kKMajor | (start & 0x3ffff) >> 4;
}

#define GLLM_TCGEN05_MMA(kind)                                                              \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::" kind \
               " [%0], [%1], %2, %3, p; }"                                                  \
               :                                                                            \
               : "r"(sums), "r"(a), "l"(b), "r"(instruction), "r"(uint32_t{adds})           \
               : "memory")

// One thread starts sums[128][columns] = a * b, or += if it `adds`. K is 8 words.
template <Real Type>
__device__ inline void tcgen05_mma(Tensor sums, Tensor a, uint64_t b, uint32_t columns, bool adds) {
  constexpr uint32_t kInputs = Type == Real::f16 ? 0 : Type == Real::bf16 ? 1 : 2, kSumsInF32 = 1 << 4;
  const uint32_t instruction = kSumsInF32 | kInputs << 7 | kInputs << 10 | columns / 8 << 17 | 128 / 16 << 24;
  if constexpr (Type == Real::f32) {
    GLLM_TCGEN05_MMA("tf32");
  } else {
    GLLM_TCGEN05_MMA("f16");
  }
}
#undef GLLM_TCGEN05_MMA

// Arrives once this thread's products so far are complete.
__device__ inline void arrive_after_products(sync::ClusterBarrier& barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// In each block that has a bit in `ranks`.
__device__ inline void arrive_after_products(sync::ClusterBarrier& barrier, uint16_t ranks) {
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
          barrier.address()),
      "h"(ranks)
      : "memory");
}

}  // namespace gllm::cuda::ptx
