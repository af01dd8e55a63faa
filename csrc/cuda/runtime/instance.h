// An Instance names a kernel: a source file, and an instance of a template in it. The module holds no device code; the
// loader in gllm_ext/_kernels finds or compiles the code of an instance for the GPU at hand.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <typeinfo>

namespace gllm::cuda {

struct Instance {
  // Every template parameter of a kernel is an integer, a bool or an enumerator.
  struct Argument {
    Argument() = default;
    template <class Value>
    Argument(Value given) : type(&typeid(Value)), value(static_cast<int>(given)) {}

    const std::type_info* type = nullptr;
    int value = 0;
  };
  using Arguments = std::array<Argument, 6>;

  // Spells the instance as C++, such as "gemv_single_token_kernel<12, (gllm::DType)3>".
  std::string expression() const;
  // Spells the type of a pointer to the kernel. The kernel is compiled with an assertion that it has this type.
  std::string signature() const;

  std::string_view source;  // The path is relative to csrc/cuda.
  std::string_view name;
  Arguments arguments;
  const std::type_info* pointer_type;
  bool uses_max_smem = false;  // Otherwise the kernel gets at most 48 KiB.
  int static_smem_bytes = 0;   // They count against the maximum.
};

template <class... Parameters>
struct Kernel : Instance {
  Kernel(std::string_view source, std::string_view name, const Arguments& arguments = {})
      : Instance{source, name, arguments, &typeid(void (*)(Parameters...))} {}

  Kernel with_max_smem(int static_bytes = 0) const {
    Kernel copy = *this;
    copy.uses_max_smem = true;
    copy.static_smem_bytes = static_bytes;
    return copy;
  }
};

}  // namespace gllm::cuda
