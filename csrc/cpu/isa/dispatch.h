// Detects which of the ISAs in this binary the processor can run.
#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "cpu/isa/isa.h"

namespace gllm::cpu {

// An ExtendedIsa is an ISA with some of its matmul kernels replaced, by the functions of cpu/extensions.
class ExtendedIsa {
 public:
  using Extension = void (*)(FormatKernels* formats);

  // Null stands for an extension that the processor lacks. If all are null, no code of the ISA runs here.
  ExtendedIsa(const char* name, const Isa& base, std::initializer_list<Extension> extensions) : isa_(base) {
    isa_.name = name;
    for (const Extension extend : extensions) {
      if (extend == nullptr) continue;
      for (auto id = static_cast<FormatId>(formats_.size()); id < kFormatCount; ++id)
        formats_.push_back(base.kernels(id));
      extend(formats_.data());
      isa_.extended = formats_.data();
    }
  }
  ExtendedIsa(const ExtendedIsa&) = delete;
  ExtendedIsa& operator=(const ExtendedIsa&) = delete;

  const Isa& isa() const { return isa_; }

 private:
  Isa isa_;
  std::vector<FormatKernels> formats_;
};

struct IsaChoice {
  const Isa* isa;
  bool is_supported;
};

// Returns every ISA that was built in, the fastest first.
std::span<const IsaChoice> built_isas();

}  // namespace gllm::cpu
