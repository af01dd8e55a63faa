// CUTLASS's GEMMs on warp-level instructions: d[m, n] = a[m, k] b[n, k]^T. A macro chooses the kernel.
#include <cutlass/gemm/device/gemm.h>
#include <cutlass/gemm/device/gemm_sparse.h>
#include <cutlass/util/host_reorder.h>

using cutlass::gemm::GemmShape;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;
using Half = cutlass::half_t;

template <class Input, class Sum, class Unit, int kDepth, class Instruction, class LayoutB = Columns>
using Dense = cutlass::gemm::device::Gemm<Input, Rows, Input, LayoutB, Sum, Rows, Sum, Unit, cutlass::arch::Sm75,
                                          GemmShape<64, 64, kDepth>, GemmShape<32, 32, kDepth>, Instruction,
                                          cutlass::epilogue::thread::LinearCombination<Sum, 4, Sum, Sum>>;

template <class Input, class Architecture, int kStep = 64 / sizeof(Input)>
using Sparse =
    cutlass::gemm::device::SparseGemm<Input, Rows, Input, Columns, float, Rows, float, cutlass::arch::OpClassTensorOp,
                                      Architecture, GemmShape<64, 64, 2 * kStep>, GemmShape<32, 32, 2 * kStep>,
                                      GemmShape<16, 8, kStep>,
                                      cutlass::epilogue::thread::LinearCombination<float, 4, float, float>,
                                      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>;

#if defined(MMA_F16)
using Gemm = Dense<Half, float, cutlass::arch::OpClassTensorOp, 32, GemmShape<16, 8, 8>>;
#elif defined(MMA_S8)
using Gemm = Dense<int8_t, int32_t, cutlass::arch::OpClassTensorOp, 64, GemmShape<8, 8, 16>>;
#elif defined(MMA_S4)
using Gemm = Dense<cutlass::int4b_t, int32_t, cutlass::arch::OpClassTensorOp, 128, GemmShape<8, 8, 32>>;
#elif defined(WMMA)
using Gemm = Dense<Half, float, cutlass::arch::OpClassWmmaTensorOp, 32, GemmShape<16, 16, 16>>;
#elif defined(SPARSE_F16)
using Gemm = Sparse<Half, cutlass::arch::Sm80>;
#elif defined(SPARSE_BF16)
using Gemm = Sparse<cutlass::bfloat16_t, cutlass::arch::Sm80>;
#elif defined(SPARSE_E4M3)
using Gemm = Sparse<cutlass::float_e4m3_t, cutlass::arch::Sm89>;
#elif defined(SPARSE_E5M2)
using Gemm = Sparse<cutlass::float_e5m2_t, cutlass::arch::Sm89>;
#endif

#if defined(SPARSE_F16) || defined(SPARSE_BF16) || defined(SPARSE_E4M3) || defined(SPARSE_E5M2)
using Word = Gemm::ElementE;

// `positions` has a nibble for each four columns of a, row by row; `reordered` is device memory of the same size.
extern "C" int gemm(Gemm::ElementA* a, Gemm::ElementB* b, float* d, int m, int n, int k, Word* positions,
                    Word* reordered) {
  const int words = k / (8 * sizeof(Word));
  const cutlass::TensorRef<Word, Gemm::LayoutE> metadata(reordered, Gemm::LayoutE::packed({m, words}));
  cutlass::reorder_meta(metadata, cutlass::TensorRef<Word, Rows>(positions, words), {m, n, words});
  return static_cast<int>(Gemm()({{m, n, k}, {a, k / 2}, {b, k}, {d, n}, {d, n}, metadata, {1, 0}}));
}
#else
extern "C" int gemm(Gemm::ElementA* a, Gemm::ElementB* b, Gemm::ElementC* d, int m, int n, int k) {
  return static_cast<int>(Gemm()({{m, n, k}, {a, k}, {b, k}, {d, n}, {d, n}, {1, 0}}));
}
#endif
