// Multiplies bf16 weights by bf16 activations on AMX. A k-step of a row tile is a whole tile as it is packed, and the
// sums stay in tiles to the end. Any number of tokens comes here, so that a token has the same bits in any batch.
#pragma once

#include "cpu/extensions/amx_tiles.h"
#include "cpu/extensions/bf16.h"

namespace gllm::cpu::GLLM_ISA {

// A row's pairs of columns lie PairStride bytes apart.
template <class Weights, int PairStride>
struct AmxBf16 {
  template <int Tokens>
  struct Kernel {
    [[gnu::flatten]] static void run(const MicrokernelArgs& args) {
      constexpr int kRowBytes = sizeof(Floats);
      static constexpr TileShapes kShapes =
          TileShapes().with(0, 4, Tokens, kRowBytes).with(4, 8, kStepPairs, kRowBytes);
      Tiles tiles(&kShapes);
      if (args.accumulate) {
        _tile_loadd(0, args.acc, kRowBytes);
        _tile_loadd(1, args.acc + args.acc_stride, kRowBytes);
      } else {
        _tile_zero(0);
        _tile_zero(1);
      }
      Weights weights(args.weights);
      const auto* x = static_cast<const Bf16Step*>(args.activations);
      for (int64_t step = 0; step < args.steps; ++step, x += Tokens) {
        weights.next();
        GLLM_UNROLL
        for (int quad = 0; quad < kStepQuads; ++quad) weights.prefetch(0, quad);
        // Tiles are not renamed, so the operands take turns in two sets. The intrinsics take only literals for them.
        if (step % 2 == 0) {
          _tile_loadd(2, x, sizeof(Bf16Step));
          _tile_loadd(4, weights.pair_at(0, 0), PairStride);
          _tile_dpbf16ps(0, 2, 4);
          _tile_loadd(5, weights.pair_at(0, 1), PairStride);
          _tile_dpbf16ps(1, 2, 5);
        } else {
          _tile_loadd(3, x, sizeof(Bf16Step));
          _tile_loadd(6, weights.pair_at(0, 0), PairStride);
          _tile_dpbf16ps(0, 3, 6);
          _tile_loadd(7, weights.pair_at(0, 1), PairStride);
          _tile_dpbf16ps(1, 3, 7);
        }
      }
      _tile_stored(0, args.acc, kRowBytes);
      _tile_stored(1, args.acc + args.acc_stride, kRowBytes);
    }
  };
};

}  // namespace gllm::cpu::GLLM_ISA
