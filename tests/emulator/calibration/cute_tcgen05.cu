// GEMMs on CuTe's sparse tcgen05 atoms. Metadata and scales take the path that CUTLASS's sparse collectives give them.
#include "cute_gemm.cuh"
// These need CuTe first.
#include <cutlass/arch/barrier.h>
#include <cutlass/layout/matrix.h>

#include <cute/arch/tmem_allocator_sm100.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <cutlass/detail/sm100_tmem_helper.hpp>
#include <cutlass/gemm/collective/builders/sm1xx_sparse_config.inl>

constexpr int kSide = 128, kSteps = 4, kThreads = 128, kColumns = 256;

struct Shared {
  alignas(1024) uint8_t a[kSide * 128], b[kSide * 256], metadata[kSide * 32], a_scales[kSide * 16],
      b_scales[kSide * 16];
  uint64_t done;
  uint32_t first_column;
};

template <class Copy, class From, class To>
__device__ void copy_to_tensor_memory(Copy, From from, To to) {
  const auto tiled = make_utccp_copy(Copy{}, to);
  const auto slice = tiled.get_slice(0);
  if (elect_one_sync()) copy(tiled, get_utccp_smem_desc_tensor<Copy>(slice.partition_S(from)), slice.partition_D(to));
}

// Places a fragment in tensor memory at `column`, and moves that on.
template <class Fragment>
__device__ Fragment placed(Fragment fragment, uint32_t& column) {
  fragment.data() = column;
  column += cutlass::detail::find_tmem_tensor_col_offset(fragment);
  return fragment;
}

// `kSharing` values of k have the same scale, or 0 if there are none.
template <class Op, int kSharing>
__global__ void gemm(Problem p) {
  using Mma = decltype(make_tiled_mma(Op{}));
  using A = typename Mma::ValTypeA;
  using B = typename Mma::ValTypeB;
  using E = typename Mma::ValTypeE;
  using Tile = Shape<Int<kSide>, Int<kSide>, Int<kSteps * Atom<Op>::kK>>;
  using MetadataAtom =
      ComposedLayout<Swizzle<0, 4, 3>, smem_sparse_ptr_flag_bits<E::sparsity, 8>,
                     typename cutlass::Sm1xxGemmSparseConfig<A, cutlass::layout::RowMajor, E>::TensorEAtom>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const bool is_first_warp = threadIdx.x < 32;
  const int row = blockIdx.x * kSide, column = blockIdx.y * kSide;

  Mma mma;
  const auto shape = partition_shape_A(mma, select<0, 2>(Tile{}));
  Tensor a =
      make_tensor(make_smem_ptr(recast_ptr<A>(shared.a)),
                  UMMA::tile_to_mma_shape(UMMA::Layout_K_SW128_SpAtom<typename A::raw_type, A::sparsity>{}, shape));
  Tensor b = make_tensor(make_smem_ptr(recast_ptr<B>(shared.b)),
                         UMMA::tile_to_mma_shape(UMMA::Layout_K_SW128_Atom<B>{}, shape));
  Tensor metadata =
      make_tensor(make_smem_ptr(recast_ptr<E>(shared.metadata)), UMMA::tile_to_mma_shape(MetadataAtom{}, shape));
  Tensor a_descriptors = Mma::make_fragment_A(a);
  Tensor b_descriptors = Mma::make_fragment_B(b);

  TMEM::Allocator1Sm allocator;
  if (is_first_warp) allocator.allocate(kColumns, &shared.first_column);
  if (threadIdx.x == 0) initialize_barrier(shared.done, 1);
  __syncthreads();
  uint32_t next_column = shared.first_column;
  Tensor sums = placed(partition_fragment_C(mma, select<0, 1>(Tile{})), next_column);
  Tensor held_metadata = placed(make_tensor<typename Mma::FrgTypeE>(shape), next_column);

  mma.accumulate_ = UMMA::ScaleOut::Zero;
  for (int tile = 0; tile < p.k / size<2>(Tile{}); ++tile) {
    fill_tile(a, p.a, row, tile);
    fill_tile(b, p.b, column, tile);
    fill_tile(metadata, p.metadata, row, tile);
    const auto publish = [] {
      cutlass::arch::fence_view_async_shared();
      __syncthreads();
    };
    const auto multiply = [&](auto atom_for) {
      copy_to_tensor_memory(SM100_UTCCP_128dp128bit_1cta{}, recast<uint8_t>(metadata), recast<uint8_t>(held_metadata));
      for (int step = 0; step < kSteps; ++step) {
        cute::gemm(atom_for(step), a_descriptors(_, _, step), b_descriptors(_, _, step), sums);
        mma.accumulate_ = UMMA::ScaleOut::One;
      }
      cutlass::arch::umma_arrive(&shared.done);
    };
    if constexpr (kSharing == 0) {
      publish();
      if (is_first_warp) multiply([&](int step) { return mma.with(held_metadata(_, _, step)); });
    } else {
      using Config = cutlass::detail::Sm1xxBlockScaledConfig<kSharing>;
      using Scale = typename Mma::ValTypeSFA;
      Tensor a_scales = make_tensor(make_smem_ptr<Scale>(shared.a_scales), Config::deduce_smem_layoutSFA(mma, Tile{}));
      Tensor b_scales = make_tensor(make_smem_ptr<Scale>(shared.b_scales), Config::deduce_smem_layoutSFB(mma, Tile{}));
      uint32_t scale_column = next_column;
      Tensor held_a_scales = placed(make_tensor<typename Mma::FrgTypeSFA>(a_scales.shape()), scale_column);
      Tensor held_b_scales = placed(make_tensor<typename Mma::FrgTypeSFB>(b_scales.shape()), scale_column);
      fill_tile<kSharing>(a_scales, p.a_scales, row, tile);
      fill_tile<kSharing>(b_scales, p.b_scales, column, tile);
      publish();
      if (is_first_warp) {
        copy_to_tensor_memory(SM100_UTCCP_4x32dp128bit_1cta{}, filter_zeros(a_scales), filter_zeros(held_a_scales));
        copy_to_tensor_memory(SM100_UTCCP_4x32dp128bit_1cta{}, filter_zeros(b_scales), filter_zeros(held_b_scales));
        multiply([&](int step) {
          return mma.with(mma.accumulate_, held_metadata(_, _, step), held_a_scales(_, _, step),
                          held_b_scales(_, _, step));
        });
      }
    }
    wait_barrier(shared.done, tile % 2);
  }

  Tensor d = make_tensor(make_gmem_ptr(reinterpret_cast<float*>(p.d) + row * p.n + column), select<0, 1>(Tile{}),
                         make_stride(p.n, _1{}));
  const auto load = make_tmem_copy(SM100_TMEM_LOAD_16dp256b4x{}, sums);
  const auto slice = load.get_slice(threadIdx.x);
  Tensor own = slice.partition_D(mma.get_slice(0).partition_C(d));
  Tensor registers = make_tensor<float>(own.shape());
  copy(load, slice.partition_S(sums), registers);
  cutlass::arch::fence_view_async_tmem_load();
  copy(registers, own);
  __syncthreads();
  if (is_first_warp) allocator.free(shared.first_column, kColumns);
}

template <class Op, int kSharing = 0>
int launch(const Problem& p) {
  return Atom<Op>::launch(gemm<Op, kSharing>, p, kThreads, sizeof(Shared));
}

template <class T>
using Halves = SM100_MMA_F16BF16_SS_SPARSE<T, T, float, kSide, kSide, UMMA::Major::K, UMMA::Major::K>;
template <class T>
using Bytes = SM100_MMA_F8F6F4_SS_SPARSE<T, T, float, kSide, kSide, UMMA::Major::K, UMMA::Major::K>;
template <class Scale, int kSharing>
using Nibbles = SM100_MMA_MXF4NVF4_SS_SPARSE<float_e2m1_t, float_e2m1_t, float, Scale, kSide, kSide, kSharing,
                                             UMMA::Major::K, UMMA::Major::K>;

extern "C" {
int sparse_f16_f16(const Problem* p) { return launch<Halves<half_t>>(*p); }
int sparse_bf16_bf16(const Problem* p) { return launch<Halves<bfloat16_t>>(*p); }
int sparse_e4m3_e4m3(const Problem* p) { return launch<Bytes<float_e4m3_t>>(*p); }
int sparse_e5m2_e5m2(const Problem* p) { return launch<Bytes<float_e5m2_t>>(*p); }
int sparse_e2m1_e2m1_ue8m0(const Problem* p) { return launch<Nibbles<float_ue8m0_t, 64>, 64>(*p); }
int sparse_e2m1_e2m1_ue4m3(const Problem* p) { return launch<Nibbles<float_ue4m3_t, 32>, 32>(*p); }
}
