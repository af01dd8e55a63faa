// GEMMs on CuTe's mma.sync atoms. A macro chooses those of one SM.
#include "cute_gemm.cuh"

template <class Op>
__global__ void dense(Problem p) {
  using Mma = Atom<Op>;
  using Traits = MMA_Traits<Op>;
  using A = typename Op::ARegisters;
  using B = typename Op::BRegisters;
  using C = typename Op::CRegisters;
  C sums = {};
  for (int step = 0; step < p.k / Mma::kK; ++step) {
    const auto a = Mma::template like_a<A, typename Traits::ALayout>(p.a, step);
    const auto b = Mma::template like_b<B, typename Traits::BLayout>(p.b, step);
    detail::explode(Op::fma, sums, Each<C>{}, a.registers, Each<A>{}, b.registers, Each<B>{}, sums, Each<C>{});
  }
  Mma::store(sums, p);
}

template <class Op>
__global__ void sparse_scaled(Problem p) {
  using Mma = Atom<Op>;
  using Traits = MMA_Traits<Op>;
  using A = typename Op::ARegisters;
  using B = typename Op::BRegisters;
  using C = typename Op::CRegisters;
  C sums = {};
  for (int step = 0; step < p.k / Mma::kK; ++step) {
    const auto a = Mma::template like_a<A, typename Traits::ALayout>(p.a, step);
    const auto b = Mma::template like_b<B, typename Traits::BLayout>(p.b, step);
    const auto metadata = Mma::template like_a<typename Op::ERegisters, typename Traits::ELayout>(p.metadata, step);
    const auto a_scales = Mma::template like_a<typename Op::SFARegisters, typename Traits::SFALayout>(p.a_scales, step);
    const auto b_scales = Mma::template like_b<typename Op::SFBRegisters, typename Traits::SFBLayout>(p.b_scales, step);
    detail::explode(Op::fma, sums, Each<C>{}, a.registers, Each<A>{}, b.registers, Each<B>{}, sums, Each<C>{},
                    metadata.registers, seq<0>{}, a_scales.registers, seq<0>{}, b_scales.registers, seq<0>{});
  }
  Mma::store(sums, p);
}

#define GEMM(name, kernel, ...) \
  extern "C" int name(const Problem* p) { return Atom<__VA_ARGS__>::launch(kernel<__VA_ARGS__>, *p); }

#if SM == 80
GEMM(m8_s8_s8, dense, SM80_8x8x16_S32S8S8S32_TN)
GEMM(m8_s4_s4, dense, SM80_8x8x32_S32S4S4S32_TN)
GEMM(s8_s8, dense, SM80_16x8x32_S32S8S8S32_TN)
GEMM(s4_s4, dense, SM80_16x8x64_S32S4S4S32_TN)
#elif SM == 89
GEMM(e4m3_e5m2, dense, SM89_16x8x32_F32E4M3E5M2F32_TN)
GEMM(e5m2_e4m3, dense, SM89_16x8x32_F32E5M2E4M3F32_TN)
#elif SM == 120
template <class Scale, int kSharing>
using SparseFp4 =
    SM120::BLOCKSCALED::SPARSE::SM120_SPARSE_16x8x128_TN_VS<float_e2m1_t, float_e2m1_t, float, Scale, kSharing>;
GEMM(sparse_e2m1_e2m1_ue8m0, sparse_scaled, SparseFp4<float_ue8m0_t, 64>)
GEMM(sparse_e2m1_e2m1_ue4m3, sparse_scaled, SparseFp4<float_ue4m3_t, 32>)
#endif
