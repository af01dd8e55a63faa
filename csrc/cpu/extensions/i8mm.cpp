// Extends NEON by smmla, which multiplies two tokens by two rows over eight columns, and so does the work of two sdot.
// Only the microkernels of dequantized panels take it. With fewer tokens, rearranging the weights would cost as much as
// it saves.
#include "cpu/extensions/extension.h"

namespace gllm::cpu::GLLM_ISA {
namespace {

// Two quads of four rows become eight columns of the first two rows, and then of the other two.
template <class Step>
void pair_quads(uint8_t* panel, int64_t steps) {
  for (auto *step = reinterpret_cast<Step*>(panel), *end = step + steps; step < end; ++step) {
    GLLM_UNROLL
    for (int quad = 0; quad < kStepQuads; quad += 2) {
      GLLM_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Words first = step->bytes[quad][vector], second = step->bytes[quad + 1][vector];
        step->bytes[quad][vector] = __builtin_shufflevector(first, second, 0, 4, 1, 5);
        step->bytes[quad + 1][vector] = __builtin_shufflevector(first, second, 2, 6, 3, 7);
      }
    }
  }
}

template <IntegerForm F>
struct MatrixProducts {
  static constexpr int stride(int tokens) { return tokens; }

  template <int Tokens, int Vectors>
  static void multiply(const Int8Panel<F>& weights, int step, int group, const Int8Step* x,
                       Dot<F.dot> (&dots)[Tokens][Vectors]) {
    constexpr int kGroupQuads = kStepQuads / F.groups;
    // Entry [2 * i + half][vector] has tokens 2 * i and 2 * i + 1, each with that half of the vector's rows.
    int32x4_t sums[Tokens][Vectors];
    GLLM_FOR_EACH_ACC (index, vector) {
      const auto start = [&](int token) { return vdup_n_s32(F.is_biased ? x[token].compensation[group] : 0); };
      sums[index][vector] = vcombine_s32(start(index & ~1), start(index | 1));
    }
    GLLM_UNROLL
    for (int quad = group * kGroupQuads; quad < (group + 1) * kGroupQuads; quad += 2) {
      weights.prefetch(step, quad);
      GLLM_FOR_EACH_ACC (index, vector) {
        const int8x16_t tokens =
            vcombine_s8(vld1_s8(x[index & ~1].values + 4 * quad), vld1_s8(x[index | 1].values + 4 * quad));
        sums[index][vector] =
            vmmlaq_s32(sums[index][vector], tokens, as<int8x16_t>(weights.bytes(step, quad + index % 2, vector)));
      }
    }
    GLLM_FOR_EACH_ACC (token, vector) {
      const auto low = as<int64x2_t>(sums[token & ~1][vector]), high = as<int64x2_t>(sums[token | 1][vector]);
      dots[token][vector].sum = as<int32x4_t>(token % 2 == 0 ? vzip1q_s64(low, high) : vzip2q_s64(low, high));
    }
  }
};

}  // namespace

void extend(FormatKernels* formats) {
  for_each_int8(formats, []<const Layout & L>(MatmulKernels& kernels) {
    constexpr IntegerForm form = operand_of(L.encoding).form;
    static constexpr MicrokernelSet kOwn =
        make_microkernels<Int8Mainloop<form, MatrixProducts<form>>, Int8Panel<form>, 4, 2>();
    kernels.panel = kOwn;
    kernels.arrange_panel = pair_quads<Int8PanelStep<form>>;
  });
}

}  // namespace gllm::cpu::GLLM_ISA
