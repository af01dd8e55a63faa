// This is the host's side of a launch. Once its kernel is loaded, nothing here allocates or synchronizes, so a graph
// can capture it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/runtime/driver.h"
#include "cuda/runtime/instance.h"

namespace gllm::cuda {

// This is a GPU, by its index among the visible ones. Describing it makes no context on it.
class Gpu {
 public:
  explicit Gpu(int index);

  int sm() const;  // Returns the compute capability, such as 90.
  int sm_count() const;
  int max_smem_bytes() const;  // A block can have this much.

 protected:
  int device_ = 0;  // This is the driver's handle.
};

// The stream's device is current for as long as this object lives.
class Stream : public Gpu {
 public:
  Stream(int index, driver::StreamHandle handle);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  struct Shape {
    int64_t blocks;  // With 0, nothing is launched.
    int threads;
    int smem_bytes = 0;
    int cluster = 1;
    bool use_pdl = false;  // Only a kernel that has ptx::pdl_wait compiled in may set this.
    int block_y = 1;       // A block has `threads` threads for each value of threadIdx.y.
  };

  template <class... Parameters>
  void launch(const Kernel<Parameters...>& kernel, Shape shape, std::type_identity_t<Parameters>... arguments) const {
    void* pointers[] = {static_cast<void*>(&arguments)...};
    launch_untyped(kernel, shape, pointers);
  }

  // A launch loads its kernel by itself, so this is only for loading ahead.
  driver::Kernel load(const Instance& instance) const;

 private:
  void launch_untyped(const Instance& instance, Shape shape, void** arguments) const;

  const driver::Functions& api_ = driver::api();
  driver::StreamHandle stream_;
  bool has_pushed_context_ = false;
};

}  // namespace gllm::cuda
