// GEMMs on CuTe's wgmma atoms, dense and sparse, with A in registers.
#include <cutlass/arch/barrier.h>

#include <cute/atom/mma_traits_sm90_gmma_sparse.hpp>

#include "cute_gemm.cuh"

template <class Op>
__global__ void gemm(Problem p) {
  using Mma = Atom<Op>;
  using Traits = MMA_Traits<Op>;
  using A = typename Op::ARegisters;
  using C = typename Op::CRegisters;
  using Element = typename Traits::ValTypeB;
  constexpr int kTileDepth = 128 / sizeof(Element), kSteps = kTileDepth / Mma::kK;
  __shared__ alignas(1024) uint8_t storage[Mma::kN * 128];
  const auto layout = tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Shape<Int<Mma::kN>, Int<kTileDepth>>{});
  Tensor b = tiled_divide(make_tensor(make_smem_ptr<Element>(storage), layout), Shape<Int<Mma::kN>, Int<Mma::kK>>{});
  Tensor b_descriptors = MMA_Atom<Op>::make_fragment_B(b);

  C sums;
  for (int step = 0; step < p.k / Mma::kK; ++step) {
    if (step % kSteps == 0) {
      __syncthreads();
      fill_tile(b, p.b, blockIdx.y * Mma::kN, step / kSteps);
      cutlass::arch::fence_view_async_shared();
      __syncthreads();
    }
    const auto a = Mma::template like_a<A, typename Traits::ALayout>(p.a, step);
    const uint64_t descriptor = b_descriptors(0, 0, step % kSteps);
    const auto keeps_sums = step == 0 ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
    if constexpr (is_sparse<typename Traits::ValTypeA>::value) {
      const auto metadata = Mma::template like_a<typename Op::ERegisters, typename Traits::ELayout>(p.metadata, step);
      warpgroup_arrive();
      detail::explode(Op::fma, a.registers, Each<A>{}, &descriptor, seq<0>{}, sums, Each<C>{}, metadata.registers,
                      seq<0>{}, &keeps_sums, seq<0>{});
    } else {
      warpgroup_arrive();
      detail::explode(Op::fma, a.registers, Each<A>{}, &descriptor, seq<0>{}, sums, Each<C>{}, &keeps_sums, seq<0>{});
    }
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    for (auto& sum : sums) warpgroup_fence_operand(sum);
  }
  Mma::store(sums, p);
}

#define GEMM(name, ...) \
  extern "C" int name(const Problem* p) { return Atom<__VA_ARGS__>::launch(gemm<__VA_ARGS__>, *p); }

GEMM(s8_s8, SM90_64x32x32_S32S8S8_RS_TN)
GEMM(e4m3_e4m3, SM90_64x32x32_F32E4M3E4M3_RS_TN<>)
GEMM(e4m3_e5m2, SM90_64x32x32_F32E4M3E5M2_RS_TN<>)
GEMM(e5m2_e4m3, SM90_64x32x32_F32E5M2E4M3_RS_TN<>)
GEMM(e5m2_e5m2, SM90_64x32x32_F32E5M2E5M2_RS_TN<>)
GEMM(sparse_f16_f16, GMMA::SPARSE::GMMA_64x32x32_F32F16F16_RS<GMMA::Major::K, GMMA::Major::K>)
GEMM(sparse_bf16_bf16, GMMA::SPARSE::GMMA_64x32x32_F32BF16BF16_RS<GMMA::Major::K, GMMA::Major::K>)
GEMM(sparse_e4m3_e4m3, GMMA::SPARSE::GMMA_64x32x64_F32E4M3E4M3_RS_TN<>)
GEMM(sparse_e5m2_e5m2, GMMA::SPARSE::GMMA_64x32x64_F32E5M2E5M2_RS_TN<>)
