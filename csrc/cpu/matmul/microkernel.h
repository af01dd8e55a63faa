// The microkernels multiply a panel of nr weight rows by mr tokens. Each vector of weights, with one row in each lane,
// meets one token's broadcast activations.
//
//                                  <----- nr rows, in lanes ----->
//                                  | w[0..][k]  | w[kLanes..][k] |      from weights.h
//     broadcast x[token 0][k] ---> |    acc     |      acc       |
//     broadcast x[token 1][k] ---> |    acc     |      acc       |      mr x nr accumulators
//
// In the f32 main loop k is one column, and in the int8 main loop it is a quad of four.
//
// An output's operations and their order do not depend on where the weights come from, on mr and nr, or on the thread,
// so a token's result has the same bits in any batch.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "cpu/matmul/weights.h"

namespace gllm::cpu::GLLM_ISA {

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names to declare
#define GLLM_FOR_EACH_ACC(token, vector)                    \
  GLLM_UNROLL for (int token = 0; token < Tokens; ++token)  \
  GLLM_UNROLL for (int vector = 0; vector < Vectors; ++vector)
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on

// These float accumulators live beside `Partials` sets of partial ones, which change more often. When the registers
// cannot hold them all, these stay in `memory`.
template <int Tokens, int Vectors, int Partials = 1>
class Accumulators {
 public:
  Accumulators(float* memory, int64_t row_tile_stride, bool resume)
      : memory_(memory), row_tile_stride_(row_tile_stride) {
    if (resume && !kInRegisters) return;
    GLLM_FOR_EACH_ACC (token, vector) set(token, vector, resume ? load<Floats>(address(token, vector)) : Floats{});
  }

  Floats get(int token, int vector) const {
    return kInRegisters ? registers_[token][vector] : load<Floats>(address(token, vector));
  }
  void set(int token, int vector, Floats sum) {
    if constexpr (kInRegisters) {
      registers_[token][vector] = sum;
    } else {
      store(address(token, vector), sum);
    }
  }
  void add_product(int token, int vector, Floats a, Floats b) { set(token, vector, fma(a, b, get(token, vector))); }

  // Without this barrier GCC carries a second copy of the accumulators from step to step, and spills it.
  void end_step() const {
    if constexpr (!kInRegisters) asm volatile("" : : "r"(memory_) : "memory");
  }

  void write_back() const {
    if constexpr (kInRegisters) {
      GLLM_FOR_EACH_ACC (token, vector) store(address(token, vector), registers_[token][vector]);
    }
  }

 private:
  static constexpr bool kInRegisters = ((Partials + 1) * Tokens + 1) * Vectors + 4 <= kRegisters;
  float* address(int token, int vector) const {
    return memory_ + vector / kTileVectors * row_tile_stride_ + (token * kTileRows + vector % kTileVectors * kLanes);
  }

  float* memory_;
  int64_t row_tile_stride_;
  Floats registers_[Tokens][Vectors];
};

// Multiplies one group of a k-step by the ISA's byte dot product.
template <IntegerForm F>
struct QuadProducts {
  // A token's next k-step lies this many Int8Steps later.
  static constexpr int stride(int tokens) { return tokens; }

  template <int Tokens, int Vectors, class Weights>
  static void multiply(const Weights& weights, int step, int group, const Int8Step* x,
                       Dot<F.dot> (&dots)[Tokens][Vectors]) {
    constexpr int kGroupQuads = kStepQuads / F.groups;
    GLLM_FOR_EACH_ACC (token, vector) dots[token][vector].start(F.is_biased ? x[token].compensation[group] : 0);
    GLLM_UNROLL
    for (int index = 0; index < kGroupQuads; ++index) {
      const int quad = group * kGroupQuads + index;
      weights.prefetch(step, quad);
      Words bytes[Vectors];
      GLLM_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) bytes[vector] = in_register(weights.bytes(step, quad, vector));
      GLLM_FOR_EACH_ACC (token, vector) {
        dots[token][vector].add(bytes[vector], x[token].values, quad);
      }
    }
  }
};

// For each group, sum(w * x) = scale * x.scale * sum(value * x.value) + offset * sum(x). The integer sums are exact, so
// an ISA may get them from other Products for many tokens than for few.
template <IntegerForm F, class Products = QuadProducts<F>>
struct Int8Mainloop {
  using Activations = Int8Step;
  static constexpr int kPartials = F.scale_steps > 1 ? 2 : 1;

  template <int Tokens, int Vectors, class Weights>
  static void accumulate_packed_tile(const Weights& weights, const Int8Step* x,
                                     Accumulators<Tokens, Vectors, kPartials>& acc)
    requires(F.scale_steps == 1)
  {
#pragma GCC unroll 1
    for (int step = 0; step < Weights::kSteps; ++step, x += Products::stride(Tokens)) {
      GLLM_UNROLL
      for (int group = 0; group < F.groups; ++group) {
        Dot<F.dot> dots[Tokens][Vectors];
        Products::multiply(weights, step, group, x, dots);
        GLLM_FOR_EACH_ACC (token, vector) {
          const Floats scaled = to_float(dots[token][vector].total()) * weights.scale(step, group, vector);
          Floats sum = acc.get(token, vector);
          if (group == 0) sum = with_offsets(sum, weights, step, vector, x[token]);
          acc.set(token, vector, fma(scaled, splat(x[token].scale), sum));
        }
        acc.end_step();
      }
    }
  }

  // A shared scale and the offsets are applied at the end of the packed tile, when all registers are free for them.
  template <int Tokens, int Vectors, class Weights>
  static void accumulate_packed_tile(const Weights& weights, const Int8Step* x,
                                     Accumulators<Tokens, Vectors, kPartials>& acc)
    requires(F.scale_steps > 1)
  {
    static_assert(F.scale_steps == Weights::kSteps);
    alignas(Floats) float memory[Tokens * Vectors * kLanes];
    Accumulators<Tokens, Vectors> unscaled(memory, Tokens * kTileRows, false);
    unscaled.end_step();
#pragma GCC unroll 1
    for (int step = 0; step < Weights::kSteps; ++step) {
      const Int8Step* step_x = x + step * Products::stride(Tokens);
      Ints totals[Tokens][Vectors] = {};
      GLLM_UNROLL
      for (int group = 0; group < F.groups; ++group) {
        Dot<F.dot> dots[Tokens][Vectors];
        Products::multiply(weights, step, group, step_x, dots);
        if constexpr (F.has_sub_scales) {
          Words sub_scales[Vectors];
          GLLM_UNROLL
          for (int vector = 0; vector < Vectors; ++vector)
            sub_scales[vector] = in_register(weights.sub_scale(step, group, vector));
          GLLM_FOR_EACH_ACC (token, vector) totals[token][vector] += dots[token][vector].total(sub_scales[vector]);
        } else {
          GLLM_FOR_EACH_ACC (token, vector) totals[token][vector] += dots[token][vector].total();
        }
      }
      GLLM_FOR_EACH_ACC (token, vector) {
        unscaled.add_product(token, vector, to_float(totals[token][vector]), splat(step_x[token].scale));
      }
      unscaled.end_step();
    }

    Floats packed_tile[Tokens][Vectors];
    GLLM_FOR_EACH_ACC (token, vector) {
      packed_tile[token][vector] =
          fma(unscaled.get(token, vector), weights.block_scale(vector), acc.get(token, vector));
    }
    constexpr int kOffsetSteps = F.offsets == 0 ? 0 : F.shares_offset ? 1 : Weights::kSteps;
#pragma GCC unroll 1
    for (int step = 0; step < kOffsetSteps; ++step, x += Products::stride(Tokens)) {
      GLLM_FOR_EACH_ACC (token, vector) {
        packed_tile[token][vector] = with_offsets(packed_tile[token][vector], weights, step, vector, x[token]);
      }
    }
    GLLM_FOR_EACH_ACC (token, vector) acc.set(token, vector, packed_tile[token][vector]);
    acc.end_step();
  }

  template <class Weights>
  static Floats with_offsets(Floats sum, const Weights& weights, int step, int vector, const Int8Step& x) {
    if constexpr (F.offsets > 0) {
      GLLM_UNROLL
      for (int group = 0; group < F.offsets; ++group) {
        sum = fma(weights.offset(step, group, vector), splat(x.sums[group]), sum);
      }
    }
    return sum;
  }
};

struct FloatMainloop {
  using Activations = FloatStep;
  static constexpr int kPartials = 1;

  // Each k-step starts from zero, so its chain of FMAs overlaps the next one's, and rounding errors grow more slowly.
  template <int Tokens, int Vectors, class Weights>
  static void accumulate_packed_tile(const Weights& weights, const FloatStep* x, Accumulators<Tokens, Vectors>& acc) {
#pragma GCC unroll 1
    for (int step = 0; step < Weights::kSteps; ++step, x += Tokens) {
      Floats partial[Tokens][Vectors] = {};
      GLLM_UNROLL
      for (int column = 0; column < kStep; ++column) {
        if (column % 4 == 0) weights.prefetch(step, column / 4);
        Floats w[Vectors];
        GLLM_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          if constexpr (Weights::kScalesSums) {
            w[vector] = in_register(weights.unscaled(step, column, vector));
          } else {
            w[vector] = in_register(weights.weight(step, column, vector));
          }
        }
        GLLM_FOR_EACH_ACC (token, vector) {
          partial[token][vector] = fma(w[vector], splat(x[token].values[column]), partial[token][vector]);
        }
      }
      GLLM_FOR_EACH_ACC (token, vector) {
        if constexpr (Weights::kScalesSums) {
          acc.add_product(token, vector, partial[token][vector] * Weights::kUnit, weights.sum_scale(step, vector));
        } else {
          acc.set(token, vector, acc.get(token, vector) + partial[token][vector]);
        }
      }
      acc.end_step();
    }
  }
};

template <class Mainloop, class Weights, int Tokens>
[[gnu::flatten]] void microkernel(const MicrokernelArgs& args) {
  Weights weights(args.weights);
  const auto* x = static_cast<const typename Mainloop::Activations*>(args.activations);
  Accumulators<Tokens, Weights::kVectors, Mainloop::kPartials> acc(args.acc, args.acc_stride, args.accumulate);
  for (int64_t left = args.steps; left > 0; left -= Weights::kSteps, x += Weights::kSteps * Tokens) {
    weights.next();
    Mainloop::accumulate_packed_tile(weights, x, acc);
  }
  acc.write_back();
}

// Microkernels exist only for 1, 2, 4, 8... tokens and for mr, which keeps the build short.
consteval int padded(unsigned last_token, int fewest, int mr) {
  return std::clamp(static_cast<int>(std::bit_ceil(last_token + 1)), fewest, mr);
}

template <class Mainloop, class Weights, int Mr, int Fewest = 1>
constexpr MicrokernelSet make_microkernels() {
  static_assert(Mr <= kMaxMr && kChunkSteps % Weights::kSteps == 0);
  return []<unsigned... Index>(std::integer_sequence<unsigned, Index...>) {
    return MicrokernelSet{
        Weights::kVectors / kTileVectors,
        Mr,
        {Microkernel{microkernel<Mainloop, Weights, padded(Index, Fewest, Mr)>, padded(Index, Fewest, Mr)}...}};
  }(std::make_integer_sequence<unsigned, Mr>());
}

}  // namespace gllm::cpu::GLLM_ISA
