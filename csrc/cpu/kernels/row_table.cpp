// Instantiates the row operators. The build compiles this file once for each ISA header.
#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/lookup.h"
#include "cpu/kernels/reductions.h"
#include "cpu/kernels/rope.h"
#include "cpu/row_kernels.h"

namespace gllm::cpu::GLLM_ISA {

extern const RowKernels kRowKernels;
constinit const RowKernels kRowKernels = {elementwise<>, reduce, softmax, norm, rope, lookup_dot};

}  // namespace gllm::cpu::GLLM_ISA
