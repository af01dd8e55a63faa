// A JoinedGemv multiplies a few tokens by up to three matrices, which may differ in format, and does the small
// operators around them. With it, a dense layer is five kernels:
//
//     Q, K, V ---> attention ---> O, residual, norm ---> gate, up ---> down, residual, norm
//
// An RMS norm needs a whole row, which no block has. But its normalizer is one number for each token, so it can be
// applied after the next matmul. The first GEMV writes residual * weight, and each block's sum of squares. The second
// adds those up, and scales its results.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/gemv/launch_shape.h"
#include "cuda/ops/add_norm.h"

namespace gllm::cuda {

class Stream;

inline constexpr int kMaxJoined = 3;

// This stands for y = scale * (x W^T + bias). All three are contiguous, but for the pitch of a dense W.
struct JoinedMatrix {
  PackedMatrix weight = {};
  const void* x = nullptr;
  const void* bias = nullptr;  // optional
  void* y = nullptr;
  uint32_t pitch = 0;
  uint32_t first_block = 0;  // The launcher sets it.
  float scale = 1;
  DType bias_type = DType::f32;
};

// If `squares` is set, x still lacks the normalizer of an RMS norm.
struct DeferredNorm {
  const float* squares = nullptr;  // [token][row tile]
  uint32_t columns = 0;
  float eps = 0;
};

// If `residual` is set, the one matrix's result is added to that, and not stored. `out` gets the input of a later call
// that has a DeferredNorm, in the type of x.
struct FoldedNorm {
  float* residual = nullptr;
  RmsWeight weight;
  void* out = nullptr;
  float* squares = nullptr;
};

struct JoinedGemv {
  JoinedMatrix matrices[kMaxJoined];
  uint32_t count = 0;
  uint32_t tokens = 0;
  uint32_t blocks_per_slot = 0;  // The launcher sets these three.
  uint32_t block_row_tiles = 1;
  uint32_t inverse_tokens = 0;  // in units of 2^-16, rounded up
  DType type = DType::f32;      // of x
  DType y_type = DType::f32;
  Activation gate = Activation::none;        // With one, the first y gets gate(first result) * second result.
  Activation activation = Activation::none;  // Without a gate, it is applied to each result.
  bool accumulates = false;                  // If set, a result includes what its y held.

  // With ids, `tokens` is 1, and each slot has an expert of its own and a row of y. Consecutive slots share a row of x.
  const int64_t* expert_ids = nullptr;
  uint32_t experts = 0;
  uint32_t slots_per_token = 1;

  DeferredNorm deferred;
  FoldedNorm folded;
  // If the tail has an `out`, the last block does it. That is for a norm of the result itself, which cannot be
  // deferred.
  AddNorm tail;
  uint32_t* counter = nullptr;
};

// These are the distinct formats in order, and then the last again.
using JoinedFormats = std::array<FormatId, kMaxJoined>;
JoinedFormats joined_formats(const FormatId* first, int64_t count);

// This is what a kernel is compiled for.
struct JoinedVariant {
  JoinedFormats formats;
  DType type;
  bool has_tokens;  // Otherwise a block has one token.
  bool has_tail;

  constexpr bool is_persistent(int sm) const {
    for (int i = 0; i < kMaxJoined; ++i) {
      if (!has_persistent_gemv(formats[i], type, has_tokens ? 2 : 1, sm)) return false;
    }
    return true;
  }

  constexpr int warps_per_sm() const {
    int warps = has_tokens ? 8 : 24;
    for (int i = 0; i < kMaxJoined; ++i) {
      warps = std::min(warps, is_dense(formats[i]) || has_tail ? 16 : 24);
      if (!is_dense(formats[i])) warps = std::min(warps, gemv_warps_per_sm(formats[i], type, 1));
    }
    return warps;
  }
};

void joined_gemv(JoinedGemv call, int64_t slots, bool use_pdl, const Stream& stream);

}  // namespace gllm::cuda
