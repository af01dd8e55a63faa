// These main loops multiply a 2:4 weight by a few tokens. Lanes are rows, and each row keeps different columns. So the
// four activations of a group are broadcast, and each lane selects its own by its metadata.
//
//     x0 x1 x2 x3 --- permute by metadata ---> | x2 | x0 | x1 | ... |  *  | w of row 0 | w of row 1 | w of row 2 | ...
//     |
//
// Terms are added in the order of matmul/microkernel.h, less the zeros, so a token has the same result in any batch.
#pragma once

#include "cpu/matmul/activations.h"
#include "cpu/matmul/microkernel.h"
#include "cpu/sparse/weights.h"

namespace gllm::cpu::GLLM_ISA {

struct SparseFloatMainloop {
  using Activations = FloatStep;
  static constexpr int kPartials = 1;

  template <int Tokens, int Vectors, class Weights>
  static void accumulate_packed_tile(const Weights& weights, const FloatStep* x, Accumulators<Tokens, Vectors>& acc) {
#pragma GCC unroll 1
    for (int step = 0; step < Weights::kSteps; ++step, x += Tokens) {
      Floats partial[Tokens][Vectors] = {};
      GLLM_UNROLL
      for (int index = 0; index < kStepValues; ++index) {
        if (index % 2 == 0) weights.prefetch(step, index / 2);
        Floats w[Vectors];
        Words indices[Vectors];
        GLLM_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          w[vector] = in_register(weights.compressed_value(step, index, vector));
          indices[vector] = in_register(weights.metadata(step, vector) >> metadata_shift(index));
        }
        const int group = index / 2 * 4;
        GLLM_FOR_EACH_ACC (token, vector) {
          partial[token][vector] =
              fma(w[vector], lut4(x[token].values + group, indices[vector]), partial[token][vector]);
        }
      }
      GLLM_FOR_EACH_ACC (token, vector) acc.set(token, vector, acc.get(token, vector) + partial[token][vector]);
      acc.end_step();
    }
  }
};

// The dense kernels make weights unsigned with a bias, whose product with the activations is the same for all rows.
// Here it would not be. So the weights are magnitudes, and FP4's sign bit picks among negated activations.
struct SignedActivationStep {
  int8_t of_quad[kStepValueQuads][16];  // Each holds the eight activations of two groups, and then their negatives.
  float scale;
};

[[gnu::flatten]] inline void pack_signed_activations(const void* x, DType type, int64_t columns, void* steps,
                                                     int stride) {
  using Eight [[gnu::vector_size(8)]] = int8_t;
  auto* step = static_cast<SignedActivationStep*>(steps);
  for (int64_t first = 0; first < columns; first += kStep, step += stride) {
    int8_t values[kStep];
    Floats inputs[kStepVectors];
    step->scale = scale_of_group<kStep>(x, type, first, kStep, inputs);
    quantize_step(inputs, step->scale, values);
    GLLM_UNROLL
    for (ptrdiff_t quad = 0; quad < kStepValueQuads; ++quad) {
      const auto eight = load<Eight>(values + 8 * quad);
      store(step->of_quad[quad], eight);
      store(step->of_quad[quad] + 8, -eight);
    }
  }
}

struct SparseFp4Mainloop {
  using Activations = SignedActivationStep;
  static constexpr int kPartials = 1;

  template <int Tokens, int Vectors, class Weights>
  static void accumulate_packed_tile(const Weights& weights, const SignedActivationStep* x,
                                     Accumulators<Tokens, Vectors>& acc) {
#pragma GCC unroll 1
    for (int step = 0; step < Weights::kSteps; ++step, x += Tokens) {
      Dot<DotKind::narrow> dots[Tokens][Vectors];
      GLLM_FOR_EACH_ACC (token, vector) dots[token][vector].start(0);
      GLLM_UNROLL
      for (int pair = 0; pair < kStepValueQuads / 2; ++pair) {
        GLLM_UNROLL
        for (int quad = 0; quad < 4; ++quad) weights.prefetch(step, 4 * pair + quad);
        GLLM_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          const Words codes = weights.code_pair(step, pair, vector);
          const Words indices = weights.metadata(step, vector) >> metadata_shift(8 * pair) & repeat_byte(0x33);
          const Words choices = in_register(indices | kSecondGroup | (codes & repeat_byte(0x88)));
          GLLM_UNROLL
          for (int half = 0; half < 2; ++half) {
            const Words picks = in_register(choices >> 4 * half & repeat_byte(15));
            const Words magnitudes =
                in_register(shuffle(repeat(kMagnitudes.entries), codes >> 4 * half & repeat_byte(15)));
            GLLM_UNROLL
            for (int token = 0; token < Tokens; ++token) {
              dots[token][vector].add(magnitudes, shuffle(repeat(x[token].of_quad[2 * pair + half]), picks));
            }
          }
        }
      }
      GLLM_FOR_EACH_ACC (token, vector) {
        const Floats scaled = to_float(dots[token][vector].total()) * weights.scale(step, 0, vector);
        acc.add_product(token, vector, scaled, splat(x[token].scale));
      }
      acc.end_step();
    }
  }

 private:
  static constexpr uint32_t kSecondGroup = 0x44440000;  // A quad's last two values belong to the second group.

  static constexpr ByteTable kMagnitudes = [] {
    ByteTable table{};
    for (int code = 0; code < 16; ++code) table.entries[code] = codebook_of(Codebook::fp4).values[code % 8];
    return table;
  }();
};

}  // namespace gllm::cpu::GLLM_ISA
