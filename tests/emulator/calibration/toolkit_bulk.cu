// A GEMM whose operands come by libcu++'s memcpy_async, which is a bulk copy from sm_90 on: d = a b + c.
#include <mma.h>

#include <cuda/barrier>
#include <cuda/ptx>

using namespace nvcuda::wmma;

constexpr int kSide = 16, kLargestSize = 64;

// All matrices are square, and b is stored by columns.
__global__ void gemm_kernel(const half* a, const half* b, const float* c, float* d, int size) {
  __shared__ __align__(32) half rows[kSide * kLargestSize], columns[kSide * kLargestSize];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> full;
  const int row = blockIdx.x * kSide, column = blockIdx.y * kSide, own = row * size + column;
  if (threadIdx.x == 0) {
    init(&full, blockDim.x);
    asm volatile("fence.proxy.async;" ::: "memory");
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    const cuda::aligned_size_t<16> bytes(kSide * size * sizeof(half));
    cuda::memcpy_async(rows, a + row * size, bytes, full);
    cuda::memcpy_async(columns, b + column * size, bytes, full);
  }
  const uint64_t token = full.arrive();  // The barrier's own wait reads a clock, which the emulator lacks.
  while (!cuda::ptx::mbarrier_try_wait(cuda::device::barrier_native_handle(full), token)) {
  }

  fragment<accumulator, kSide, kSide, kSide, float> sums;
  load_matrix_sync(sums, c + own, size, mem_row_major);
  for (int depth = 0; depth < size; depth += kSide) {
    fragment<matrix_a, kSide, kSide, kSide, half, row_major> x;
    fragment<matrix_b, kSide, kSide, kSide, half, col_major> y;
    load_matrix_sync(x, rows + depth, size);
    load_matrix_sync(y, columns + depth, size);
    mma_sync(sums, x, y, sums);
  }
  store_matrix_sync(d + own, sums, size, mem_row_major);
}

extern "C" int bulk_row_col(const half* a, const half* b, const float* c, float* d, int size) {
  gemm_kernel<<<dim3(size / kSide, size / kSide), 32>>>(a, b, c, d, size);
  return cudaGetLastError();
}
