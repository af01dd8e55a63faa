#include "cuda/runtime/loader.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

namespace gllm::cuda {
namespace {

constexpr const char* kLoading = "loading a kernel";

using Values = std::array<int, std::tuple_size_v<Instance::Arguments>>;
using Key = std::tuple<Values, std::string_view, int, int>;

struct Loaded {
  CodeSource source;
  std::mutex mutex;
  std::map<Key, driver::Kernel> kernels;
};

// It is never destroyed, since another thread may still be launching while the process exits.
Loaded& loaded() {
  static auto* state = new Loaded;
  return *state;
}

// Loading allocates, which a capture in any thread forbids unless this thread says that it knows.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(exchange_(&mode_), kLoading); }
  ~RelaxedCapture() { exchange_(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  driver::Status (*exchange_)(driver::CaptureMode*) = driver::api().cuThreadExchangeStreamCaptureMode;
  driver::CaptureMode mode_ = driver::CaptureMode::relaxed;
};

driver::Kernel load_anew(const Instance& instance, int device, int sm, driver::StreamHandle stream) {
  const driver::Functions& api = driver::api();
  auto capture = driver::CaptureStatus::none;
  check(api.cuStreamIsCapturing(stream, &capture), kLoading);
  const CodeObject code = loaded().source(instance, sm, capture != driver::CaptureStatus::none);

  const RelaxedCapture relaxed;
  driver::Library library = nullptr;
  driver::Kernel kernel = nullptr;
  check(api.cuLibraryLoadData(&library, code.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0), kLoading);
  check(api.cuLibraryGetKernel(&kernel, library, code.symbol.c_str()), kLoading);
  void* function = nullptr;  // Asking for it makes the driver load the code now, and not at the first launch.
  check(api.cuKernelGetFunction(&function, kernel), kLoading);
  if (instance.uses_max_smem) {
    int most = 0;
    check(api.cuDeviceGetAttribute(&most, driver::DeviceAttribute::max_smem_bytes, device), kLoading);
    most -= instance.static_smem_bytes;
    check(api.cuKernelSetAttribute(driver::KernelAttribute::max_dynamic_smem_bytes, most, kernel, device), kLoading);
  }
  return kernel;
}

}  // namespace

void set_code_source(CodeSource source) { loaded().source = std::move(source); }

driver::Kernel load(const Instance& instance, int device, int sm, driver::StreamHandle stream) {
  Key key = {{}, instance.name, device, sm};
  std::ranges::transform(instance.arguments, std::get<Values>(key).begin(), &Instance::Argument::value);
  Loaded& state = loaded();
  {
    const std::scoped_lock lock(state.mutex);
    if (const auto found = state.kernels.find(key); found != state.kernels.end()) return found->second;
  }
  // The source takes the GIL and may take seconds, so no lock is held. At worst two threads both load a kernel.
  const driver::Kernel kernel = load_anew(instance, device, sm, stream);
  const std::scoped_lock lock(state.mutex);
  return state.kernels.try_emplace(key, kernel).first->second;
}

}  // namespace gllm::cuda
