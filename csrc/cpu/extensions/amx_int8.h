// Multiplies a dequantized int8 panel on AMX. A tile cannot apply scales, so each group's integer sums pass through
// memory to the ordinary main loop. That gives the bits of the AVX-512 kernels, which still take the few tokens.
//
//     activations [token][32 or 16 columns] x bytes [quad][row] ---> sums [token][row] ---> Int8Mainloop
//
// Tiles are not renamed, so successive groups take turns in two sets. The tiles run a packed tile ahead of the vectors,
// and the two units work at once.
#pragma once

#include "cpu/extensions/amx_tiles.h"

namespace gllm::cpu::GLLM_ISA {

template <IntegerForm F>
struct AmxInt8 {
  static constexpr int kGroups = F.scale_steps * F.groups;  // A packed tile has this many.
  static constexpr int kGroupColumns = kStep / F.groups;
  static constexpr int kVectorTokens = 4;  // The vector registers take this many tokens at a time.
  using Step = Int8PanelStep<F>;
  static_assert(F.dot == DotKind::narrow);

  template <int Tokens>
  class Kernel {
   public:
    [[gnu::flatten]] static void run(const MicrokernelArgs& args) {
      static constexpr TileShapes kShapes = TileShapes()
                                                .with(0, 4, Tokens, sizeof(Ints))
                                                .with(4, 6, Tokens, kGroupColumns)
                                                .with(6, 8, kGroupColumns / 4, sizeof(Words));
      Tiles tiles(&kShapes);
      Kernel kernel(args);
      SummedPanel weights{Int8Panel<F>(args.weights), nullptr};
      for (int64_t step = 0, tile = 0; step < args.steps; step += F.scale_steps, ++tile) {
        kernel.sum_until((tile + 2) * kGroups);
        weights.next();
        for (int i = 0; i < F.scale_steps; ++i) weights.prefetch(i, 0);
#pragma GCC unroll 1
        for (int token = 0; token < Tokens; token += kVectorTokens) {
          weights.sums = &kernel.sums_[tile % 2 * kGroups][token];
          Accumulators<kVectorTokens, kPanelVectors, Mainloop::kPartials> acc(
              args.acc + token * kTileRows, args.acc_stride, args.accumulate || step > 0);
          Mainloop::accumulate_packed_tile(weights, kernel.x_ + step * Tokens + token, acc);
          acc.write_back();
        }
      }
    }

   private:
    struct SummedPanel : Int8Panel<F> {
      const Ints (*sums)[kPanelVectors];  // They begin with the first group's, of the first token at hand.
    };

    struct StoredProducts {
      static constexpr int stride(int /*tokens*/) { return Tokens; }

      static void multiply(const SummedPanel& weights, int step, int group, const Int8Step* x,
                           Dot<F.dot> (&dots)[kVectorTokens][kPanelVectors]) {
        GLLM_UNROLL
        for (int token = 0; token < kVectorTokens; ++token) {
          GLLM_UNROLL
          for (int vector = 0; vector < kPanelVectors; ++vector) {
            const Ints sum = weights.sums[(step * F.groups + group) * Tokens + token][vector];
            dots[token][vector].sum = as<__m512i>(sum + (F.is_biased ? x[token].compensation[group] : 0));
          }
        }
      }
    };
    using Mainloop = Int8Mainloop<F, StoredProducts>;

    explicit Kernel(const MicrokernelArgs& args)
        : panel_(reinterpret_cast<const Step*>(args.weights.data)),
          x_(static_cast<const Int8Step*>(args.activations)),
          groups_(args.steps * F.groups) {
      multiply(0);
    }

    // A group's sums are stored only once the next one's product has been started.
    void sum_until(uint64_t end) {
      for (; summed_ < end && summed_ < groups_; ++summed_) {
        multiply(summed_ + 1);
        Ints* sums = sums_[summed_ % (2 * kGroups)][0];
        if (summed_ % 2 == 0) {
          _tile_stored(0, sums, sizeof(sums_[0][0]));
          _tile_stored(1, sums + 1, sizeof(sums_[0][0]));
        } else {
          _tile_stored(2, sums, sizeof(sums_[0][0]));
          _tile_stored(3, sums + 1, sizeof(sums_[0][0]));
        }
      }
    }

    // The intrinsics take only literals for the numbers of tiles.
    void multiply(uint64_t group) const {
      if (group >= groups_) return;
      const int8_t* values = x_[group / F.groups * Tokens].values + group % F.groups * kGroupColumns;
      const Words* bytes = panel_[group / F.groups].bytes[group % F.groups * (kGroupColumns / 4)];
      _tile_loadd(6, bytes, sizeof(panel_->bytes[0]));
      _tile_loadd(7, bytes + 1, sizeof(panel_->bytes[0]));
      if (group % 2 == 0) {
        _tile_loadd(4, values, sizeof(Int8Step));
        _tile_zero(0);
        _tile_zero(1);
        _tile_dpbsud(0, 4, 6);
        _tile_dpbsud(1, 4, 7);
      } else {
        _tile_loadd(5, values, sizeof(Int8Step));
        _tile_zero(2);
        _tile_zero(3);
        _tile_dpbsud(2, 5, 6);
        _tile_dpbsud(3, 5, 7);
      }
    }

    Ints sums_[2 * kGroups][Tokens][kPanelVectors];
    const Step* panel_;
    const Int8Step* x_;
    uint64_t groups_;
    uint64_t summed_ = 0;
  };
};

}  // namespace gllm::cpu::GLLM_ISA
