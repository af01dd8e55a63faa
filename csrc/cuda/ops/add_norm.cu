// This kernel does an AddNorm that no GEMV could take over.
#include "cuda/ops/add_norm.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"

namespace gllm::cuda {

template <class = void>
__global__ void __launch_bounds__(kMaxAddNormThreads, 2) add_norm_kernel(const __grid_constant__ AddNorm call) {
  if (const uint32_t byte = 128 * threadIdx.x;
      call.norm.data != nullptr && byte < call.columns * bytes_of(call.norm.type)) {
    ptx::prefetch_to_l2(static_cast<const uint8_t*>(call.norm.data) + byte);
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  add_and_normalize(call, blockIdx.x);
}

}  // namespace gllm::cuda
