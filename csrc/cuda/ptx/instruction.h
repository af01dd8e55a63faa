// Names a tensor-core instruction, whichever unit has it.
#pragma once

#include <cstdint>

namespace gllm::cuda {

// The last three carry a scale byte for each block, which the instruction applies.
enum class Input : uint8_t { f16, bf16, tf32, int8, int4, fp8_e4m3, fp8_e5m2, mxfp8, mxfp4, nvfp4 };
inline constexpr const char* kInputNames[] = {"f16",      "bf16",     "tf32",  "int8",  "int4",
                                              "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4", "nvfp4"};
inline constexpr int kInputCount = sizeof(kInputNames) / sizeof(kInputNames[0]);

// It takes 32 bytes of each row of A. A sparse one takes 64 of B, and a nibble says which two of each four of those
// elements are met; for FP4, which two of four pairs.
struct Instruction {
  Input a;
  Input b;  // the same, but among the two kinds of FP8
  bool is_sparse;

  constexpr bool is_dense(Input of_a, Input of_b) const { return !is_sparse && a == of_a && b == of_b; }
  constexpr bool is_dense(Input both) const { return is_dense(both, both); }
  constexpr bool is_sparse_in(Input both) const { return is_sparse && a == both && b == both; }
};

}  // namespace gllm::cuda
