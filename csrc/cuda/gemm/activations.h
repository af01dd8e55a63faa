// This quantizes activations, as gllm/activation_quant.h specifies. pack_activations writes the operands of a
// low-precision GEMM. quantize_activations writes the same values back as floats, for any other kernel.
#pragma once

#include <cstdint>

#include "cuda/gemm/tile_config.h"

namespace gllm::cuda {

class Stream;

struct Activations {
  const void* x;  // aligned to kVectorBytes
  DType type;
  uint32_t tokens;
  uint32_t columns;  // a multiple of kRun
  Precision precision;
  uint32_t group_size;
};

// Codes are row-major, in the Order of the GemmTraits, and padded with zeros. The scales that one pipeline stage takes
// are consecutive, in one of three layouts:
//
//     [tile of tokens][group][token]                   a scale, and perhaps the sum of the codes, in f32
//     [tile of tokens][word][token]                    four block scales, for mma.sync
//     [tile of tokens][word][token % 32][token / 32]   the same, as tcgen05.cp takes them
struct PackedActivations {
  uint8_t* codes;
  uint8_t* x_scales;
  float* token_scales;
  const float* weight_scale;  // Unless it is null, it is folded into the token scales.
  uint32_t columns;           // This includes the padding.
};

// This is what the packing kernel needs of a TileConfig.
struct PackingShape {
  Grid grid;
  Order order;
  uint32_t tile_tokens;
  uint32_t stage_tokens;  // A tile has room for the scales of this many tokens.
  // A sub-block has this many block scales, which is 0 if the accumulators are promoted.
  uint32_t sub_block_scales;
  bool has_sums;
  bool is_for_tmem;
};

inline constexpr int kActivationThreads = 128;

void quantize_activations(const Activations& from, void* out, DType type, const Stream& stream);
void pack_activations(const Activations& from, const TileConfig& config, const PackedActivations& to,
                      const Stream& stream);

}  // namespace gllm::cuda
