#include "cuda/attention/attention.h"

#include <limits>
#include <stdexcept>

#include "cuda/attention/kernels.h"

namespace gllm::cuda {
namespace {

// Up to here a call is bound by reading the keys, and the prompt kernel's one block a head would leave most SMs idle.
constexpr int64_t kMaxDecodeQueries = 8;

bool is_prompt(const Attention& call) { return call.queries > kMaxDecodeQueries && prompt_kernel_supports(call); }

}  // namespace

int64_t attention_workspace(const Attention& call, const Queue& queue) {
  return is_prompt(call) ? 0 : decode_workspace(call, queue);
}

void attention(const Attention& call, float* workspace, const Queue& queue) {
  // Kernels count the rows of a sequence in 32 bits.
  if (call.heads * call.queries > std::numeric_limits<int32_t>::max()) {
    throw std::length_error("on CUDA a sequence has fewer than 2^31 pairs of head and query");
  }
  if (is_prompt(call)) return prompt_attention(call, queue);
  decode_attention(call, workspace, queue);
}

}  // namespace gllm::cuda
