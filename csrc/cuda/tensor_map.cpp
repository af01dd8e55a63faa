#include "cuda/tensor_map.h"

#include "cuda/launch.h"

namespace gllm::cuda {
namespace {

constexpr const char* kAction = "describing a tensor to TMA";

// Through the runtime, so that the module loads on a machine without a driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr const char* kName = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault, nullptr), kAction);
#else
  check(cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault, nullptr), kAction);
#endif
  if (function == nullptr) throw Failure(cudaErrorCallRequiresNewerDriver, kAction);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, uint32_t box_rows) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(row_bytes), static_cast<cuuint64_t>(rows)};
  const cuuint32_t box[] = {128, box_rows};
  const cuuint32_t element_strides[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(data), sizes,
             /*strides=*/sizes, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  // The runtime's codes have the values of the driver's.
  if (status != CUDA_SUCCESS) throw Failure(static_cast<cudaError_t>(status), kAction);
  return map;
}

}  // namespace gllm::cuda
