#include "cuda/runtime/launch.h"

#include <limits>
#include <map>
#include <mutex>

#include "cuda/runtime/loader.h"

namespace gllm::cuda {
namespace {

constexpr const char* kSelecting = "selecting the tensors' device";

int attribute_of(int device, driver::DeviceAttribute attribute) {
  int value = 0;
  check(driver::api().cuDeviceGetAttribute(&value, attribute, device), "describing the device");
  return value;
}

// This is the context that torch uses. It is retained once, and for good.
driver::Context primary_context(int device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, driver::Context>;
  const std::scoped_lock lock(mutex);
  driver::Context& context = contexts[device];
  if (context == nullptr) check(driver::api().cuDevicePrimaryCtxRetain(&context, device), kSelecting);
  return context;
}

}  // namespace

Gpu::Gpu(int index) { check(driver::api().cuDeviceGet(&device_, index), "looking for a device"); }

int Gpu::sm() const {
  return 10 * attribute_of(device_, driver::DeviceAttribute::major) +
         attribute_of(device_, driver::DeviceAttribute::minor);
}

int Gpu::sm_count() const { return attribute_of(device_, driver::DeviceAttribute::sm_count); }

int Gpu::max_smem_bytes() const { return attribute_of(device_, driver::DeviceAttribute::max_smem_bytes); }

Stream::Stream(int index, driver::StreamHandle handle) : Gpu(index), stream_(handle) {
  // The query fails in a thread that has no context yet.
  if (int current = 0; api_.cuCtxGetDevice(&current) == driver::Status::success && current == device_) return;
  check(api_.cuCtxPushCurrent_v2(primary_context(device_)), kSelecting);
  has_pushed_context_ = true;
}

Stream::~Stream() {
  if (driver::Context popped = nullptr; has_pushed_context_) api_.cuCtxPopCurrent_v2(&popped);
}

driver::Kernel Stream::load(const Instance& instance) const { return cuda::load(instance, device_, sm(), stream_); }

void Stream::launch_untyped(const Instance& instance, Shape shape, void** arguments) const {
  using driver::LaunchAttribute;
  if (shape.blocks == 0) return;
  if (shape.blocks > std::numeric_limits<int32_t>::max()) throw std::length_error("the tensor is too large to launch");
  LaunchAttribute attributes[2] = {};
  driver::LaunchConfig config = {
      .grid = {static_cast<unsigned>(shape.blocks), 1, 1},
      .block = {static_cast<unsigned>(shape.threads), static_cast<unsigned>(shape.block_y), 1},
      .smem_bytes = static_cast<unsigned>(shape.smem_bytes),
      .stream = stream_,
      .attributes = attributes,
      .attribute_count = 0};
  if (shape.cluster > 1) {
    attributes[config.attribute_count++] = {LaunchAttribute::cluster_dimension,
                                            {static_cast<unsigned>(shape.cluster), 1, 1}};
  }
  if (shape.use_pdl) attributes[config.attribute_count++] = {LaunchAttribute::programmatic_stream_serialization, {1}};
  check(api_.cuLaunchKernelEx(&config, load(instance), arguments, nullptr), "launching a kernel");
}

}  // namespace gllm::cuda
