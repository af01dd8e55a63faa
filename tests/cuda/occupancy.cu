// The toolkit's own occupancy calculator, which needs no GPU.
#include <cuda_occupancy.h>

extern "C" int resident_blocks(int sm, int warps_per_sm, int shared_per_sm, int threads, int registers, int shared) {
  cudaOccDeviceProp gpu;
  gpu.computeMajor = sm / 10;
  gpu.computeMinor = sm % 10;
  gpu.warpSize = 32;
  gpu.numSms = 1;
  gpu.maxThreadsPerBlock = 1024;
  gpu.maxThreadsPerMultiprocessor = 32 * warps_per_sm;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
  gpu.reservedSharedMemPerBlock = sm >= 80 ? 1024 : 0;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.sharedMemPerMultiprocessor = shared_per_sm;
  gpu.sharedMemPerBlockOptin = shared_per_sm - gpu.reservedSharedMemPerBlock;

  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = 1024;
  kernel.numRegs = registers;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  kernel.maxDynamicSharedSizeBytes = gpu.sharedMemPerBlockOptin;

  const cudaOccDeviceState state;
  cudaOccResult result;
  const cudaOccError status = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, shared);
  return status == CUDA_OCC_SUCCESS ? result.activeBlocksPerMultiprocessor : -status;
}
