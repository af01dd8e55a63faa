// This launches attention on a GPU. The choice of kernel depends on sizes, strides and alignment, and never on what the
// tensors hold.
#pragma once

#include <cstdint>

#include "cuda/attention/paged.h"
#include "cuda/runtime/launch.h"
#include "gllm/operators.h"

namespace gllm::cuda {

// Returns the size of the workspace in floats. Only split-KV needs one.
int64_t attention_workspace(const Attention& call, const Stream& stream);

// A key length that is out of range gives rows of NaN, and no key is read for them.
void attention(const Attention& call, float* workspace, bool use_pdl, const Stream& stream);

// Tells whether the prefill kernel suits segments of up to so many queries, if they and the pages both have this type.
bool has_paged_prefill(DType type, int64_t head_dim, int64_t queries, int sm);

// `call` is as in a PagedAttention, but its k and v are the halves of a pool, or both its keys, with the pages laid end
// to end, and `keys` counts their slots. The segments have `tokens` tokens in all.
void paged_prefill_attention(const Attention& call, const Paging& paging, int64_t tokens, bool use_pdl,
                             const Stream& stream);

// This takes segments of any length, though it is made for short ones. If the call has keys and values to append, each
// segment must be one token, of a sequence of its own.
void paged_decode_attention(const PagedAttention& call, SplitKvWorkspace workspace, bool use_pdl, const Stream& stream);

// Normalizes and rotates the queries in place, and appends the keys and values. It does not attend.
void rope_append(const PagedAttention& call, int64_t tokens, bool use_pdl, const Stream& stream);

}  // namespace gllm::cuda
