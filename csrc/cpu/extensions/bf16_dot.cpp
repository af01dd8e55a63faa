// Extends AVX-512 or NEON by its bf16 dot product, which multiplies two columns in each lane.
#include "cpu/extensions/bf16.h"

namespace gllm::cpu::GLLM_ISA {
namespace {

Floats add_products(Floats sum, Words a, Words b) {
#if GLLM_VECTOR_BYTES == 64
  return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
#else
  return as<Floats>(vbfdotq_f32(as<float32x4_t>(sum), as<bfloat16x8_t>(a), as<bfloat16x8_t>(b)));
#endif
}

struct Bf16Mainloop {
  using Activations = Bf16Step;
  static constexpr int kPartials = 1;

  template <int Tokens, int Vectors, class Weights>
  static void accumulate_packed_tile(const Weights& weights, const Bf16Step* x, Accumulators<Tokens, Vectors>& acc) {
    Floats partial[Tokens][Vectors] = {};
    GLLM_UNROLL
    for (int pair = 0; pair < kStepPairs; ++pair) {
      if (pair % 2 == 0) weights.prefetch(0, pair / 2);
      GLLM_FOR_EACH_ACC (token, vector) {
        partial[token][vector] = add_products(partial[token][vector], load<Words>(weights.pair_at(pair, vector)),
                                              splat(x[token].pairs[pair]));
      }
    }
    GLLM_FOR_EACH_ACC (token, vector) acc.set(token, vector, acc.get(token, vector) + partial[token][vector]);
    acc.end_step();
  }
};

constexpr MatmulKernels kKernels = make_kernels<kLayout<kBf16>, Bf16Mainloop, Bf16Panel, kFloatMr, true>(pack_bf16);

}  // namespace

void extend(FormatKernels* formats) { formats[kBf16].exact_for_bf16 = &kKernels; }

}  // namespace gllm::cpu::GLLM_ISA
