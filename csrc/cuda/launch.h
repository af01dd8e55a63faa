// The host's side of a launch. Nothing here allocates, synchronizes or remembers, so a graph can capture any launch.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <type_traits>

namespace gllm::cuda {

// A call to the CUDA runtime failed.
class Failure : public std::runtime_error {
 public:
  Failure(cudaError_t status, const char* action);

  cudaError_t status;
};

// `action` completes "failed while ...".
void check(cudaError_t status, const char* action);

int device_attribute(cudaDeviceAttr attribute, int device);

// A stream, whose device is current for as long as this lives.
class Queue {
 public:
  Queue(int device, cudaStream_t stream);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  int sm_count() const { return device_attribute(cudaDevAttrMultiProcessorCount, device_); }

  // The most, and not what one launch needs, since another thread may be about to launch the same kernel.
  void allow_all_shared_memory(const void* kernel) const;

  struct Shape {
    int64_t blocks;  // none is allowed, and launches nothing
    int threads;
    int shared_bytes = 0;
    int cluster = 1;
    bool is_early = false;  // only for code that has ptx::wait_for_previous_kernel compiled in
  };

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), Shape shape, std::type_identity_t<Parameters>... arguments) const {
    void* pointers[] = {&arguments...};
    launch_untyped(reinterpret_cast<const void*>(kernel), shape, pointers);
  }

  void launch_untyped(const void* kernel, Shape shape, void** arguments) const;

 private:
  int device_;
  int outer_device_ = 0;
  cudaStream_t stream_;
};

}  // namespace gllm::cuda
