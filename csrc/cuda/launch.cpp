#include "cuda/launch.h"

#include <limits>
#include <string>

namespace gllm::cuda {

Failure::Failure(cudaError_t status, const char* action)
    : std::runtime_error(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status) + " (" +
                         cudaGetErrorName(status) + ")"),
      status(status) {}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or torch, which may share this runtime, would report it again from its own next launch
  throw Failure(status, action);
}

int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "describing the device");
  return value;
}

Queue::Queue(int device, cudaStream_t stream) : device_(device), stream_(stream) {
  check(cudaGetDevice(&outer_device_), "looking for a device");
  if (outer_device_ != device_) check(cudaSetDevice(device_), "selecting the tensors' device");
}

Queue::~Queue() {
  // It was current a moment ago. Should it be gone now, the runtime keeps the error for the next call to report.
  if (outer_device_ != device_) cudaSetDevice(outer_device_);
}

void Queue::allow_all_shared_memory(const void* kernel) const {
  const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device_);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "launching a kernel");
}

void Queue::launch_untyped(const void* kernel, Shape shape, void** arguments) const {
  if (shape.blocks == 0) return;
  if (shape.blocks > std::numeric_limits<int32_t>::max()) throw std::length_error("the tensor is too large to launch");
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.is_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const dim3 grid(static_cast<unsigned>(shape.blocks));
  const cudaLaunchConfig_t config = {grid,    dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
                                     stream_, attributes,          count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace gllm::cuda
