// The two kernels of attention, for the code that chooses between them.
#pragma once

#include <cstdint>

#include "cuda/launch.h"
#include "cuda/layout.h"
#include "gllm/operators.h"

namespace gllm::cuda {

// Whether every row is made of whole, aligned runs of kRun elements.
inline bool has_aligned_runs(const Heads& heads, int64_t head_dim) {
  return reinterpret_cast<uintptr_t>(heads.data) % kVectorBytes == 0 &&
         (heads.batch_stride | heads.head_stride | heads.token_stride | head_dim) % kRun == 0;
}

// On the current device.
bool prompt_kernel_supports(const Attention& call);
void prompt_attention(const Attention& call, const Queue& queue);

// These take any call.
int64_t decode_workspace(const Attention& call, const Queue& queue);
void decode_attention(const Attention& call, float* workspace, const Queue& queue);

}  // namespace gllm::cuda
