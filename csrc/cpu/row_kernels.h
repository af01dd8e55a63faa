// What each ISA, and the reference, provides for rows.h. A kernel does the whole of its call on the calling thread.
#pragma once

#include "gllm/operators.h"

namespace gllm::cpu {

struct RowKernels {
  void (*elementwise)(const Elementwise&);
  void (*reduce)(const Reduce&);
  void (*softmax)(const Softmax&);
  void (*norm)(const Norm&);
  void (*rope)(const Rope&);
};

namespace reference {
extern const RowKernels kRowKernels;
}

}  // namespace gllm::cpu
