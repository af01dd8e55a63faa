// The main loops: a strip of rows times a tile of tokens. A vector of weights, one row to a lane, meets one token's
// broadcast activations.
//
// An output's operations and their order do not depend on where the weights come from, on the tile, or on the thread,
// so a token's result has the same bits in any batch.
#pragma once

#include <utility>

#include "cpu/kernels/weights.h"

namespace gllm::cpu::GLLM_ISA {

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names to declare
#define GLLM_FOR_EACH_SUM(token, vector)                    \
  GLLM_UNROLL for (int token = 0; token < Tokens; ++token)  \
  GLLM_UNROLL for (int vector = 0; vector < Vectors; ++vector)
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on

// A tile of float sums that is updated once a step. The step's own partial sums change with every instruction, so when
// the registers cannot hold both, these stay in `memory`.
template <int Tokens, int Vectors>
class Sums {
 public:
  Sums(float* memory, int64_t tile_stride, bool resume) : memory_(memory), tile_stride_(tile_stride) {
    if (resume && !kInRegisters) return;
    GLLM_FOR_EACH_SUM (token, vector) set(token, vector, resume ? load<Floats>(address(token, vector)) : Floats{});
  }

  Floats get(int token, int vector) const {
    return kInRegisters ? held_[token][vector] : load<Floats>(address(token, vector));
  }
  void set(int token, int vector, Floats sum) {
    if constexpr (kInRegisters) {
      held_[token][vector] = sum;
    } else {
      store(address(token, vector), sum);
    }
  }
  void add_product(int token, int vector, Floats a, Floats b) { set(token, vector, fma(a, b, get(token, vector))); }

  // Without this GCC carries a second copy of the sums from step to step, and spills it.
  void end_step() const {
    if constexpr (!kInRegisters) asm volatile("" : : "r"(memory_) : "memory");
  }

  void write_back() const {
    if constexpr (kInRegisters) {
      GLLM_FOR_EACH_SUM (token, vector) store(address(token, vector), held_[token][vector]);
    }
  }

 private:
  static constexpr bool kInRegisters = (2 * Tokens + 1) * Vectors + 4 <= kRegisters;
  float* address(int token, int vector) const {
    return memory_ + vector / kTileVectors * tile_stride_ + (token * kTileRows + vector % kTileVectors * kLanes);
  }

  float* memory_;
  int64_t tile_stride_;
  Floats held_[Tokens][Vectors];
};

// For each group, sum(w * x) = scale * x.scale * sum(value * x.value) + offset * sum(x).
template <Form F>
struct Int8Arithmetic {
  using Activations = Int8Step;
  template <int Tokens, int Vectors>
  using Dots = Dot<F.is_narrow>[Tokens][Vectors];

  template <int Tokens, int Vectors, class Weights>
  static void dot_group(const Weights& weights, int step, int group, const Int8Step* x, Dots<Tokens, Vectors>& dots) {
    constexpr int kGroupQuads = kStepQuads / F.groups;
    GLLM_FOR_EACH_SUM (token, vector) dots[token][vector].start(F.is_biased ? x[token].seeds[group] : 0);
    GLLM_UNROLL
    for (int index = 0; index < kGroupQuads; ++index) {
      const int quad = group * kGroupQuads + index;
      if (quad % 4 == 0) weights.prefetch(step, quad / 4);
      Words bytes[Vectors];
      GLLM_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) bytes[vector] = pinned(weights.bytes(step, quad, vector));
      GLLM_FOR_EACH_SUM (token, vector) {
        dots[token][vector].add(bytes[vector], x[token].values, quad);
      }
    }
  }

  template <int Tokens, int Vectors, class Weights>
  static void add_record(const Weights& weights, const Int8Step* x, Sums<Tokens, Vectors>& sums)
    requires(!F.splits_scale)
  {
#pragma GCC unroll 1
    for (int step = 0; step < Weights::kSteps; ++step, x += Tokens) {
      GLLM_UNROLL
      for (int group = 0; group < F.groups; ++group) {
        Dots<Tokens, Vectors> dots;
        dot_group(weights, step, group, x, dots);
        Floats scales[Vectors];
        GLLM_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) scales[vector] = weights.scale(step, group, vector);
        GLLM_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          const Floats x_scale = splat(x[token].scale);
          const Floats x_sum = splat(x[token].sums[group]);
          GLLM_UNROLL
          for (int vector = 0; vector < Vectors; ++vector) {
            Floats sum = sums.get(token, vector);
            if constexpr (F.has_offset) sum = fma(weights.offset(step, group, vector), x_sum, sum);
            sums.set(token, vector, fma(to_float(dots[token][vector].total()) * scales[vector], x_scale, sum));
          }
        }
        sums.end_step();
      }
    }
  }

  // Where widening a dot product takes a multiply anyway, the integer sub-scale rides on it for free. The block's scale
  // and the offsets then wait until the end of the record, when all the registers are free for them.
  template <int Tokens, int Vectors, class Weights>
  static void add_record(const Weights& weights, const Int8Step* x, Sums<Tokens, Vectors>& sums)
    requires(F.splits_scale)
  {
    alignas(Floats) float memory[Tokens * Vectors * kLanes];
    Sums<Tokens, Vectors> unscaled(memory, Tokens * kTileRows, false);
    unscaled.end_step();
#pragma GCC unroll 1
    for (int step = 0; step < Weights::kSteps; ++step) {
      const Int8Step* step_x = x + step * Tokens;
      Ints totals[Tokens][Vectors] = {};
      GLLM_UNROLL
      for (int group = 0; group < F.groups; ++group) {
        Dots<Tokens, Vectors> dots;
        dot_group(weights, step, group, step_x, dots);
        Words sub_scales[Vectors];
        GLLM_UNROLL
        for (int vector = 0; vector < Vectors; ++vector)
          sub_scales[vector] = pinned(weights.sub_scale(step, group, vector));
        GLLM_FOR_EACH_SUM (token, vector) totals[token][vector] += dots[token][vector].total(sub_scales[vector]);
      }
      GLLM_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const Floats x_scale = splat(step_x[token].scale);
        GLLM_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          unscaled.add_product(token, vector, to_float(totals[token][vector]), x_scale);
        }
      }
      unscaled.end_step();
    }

    Floats record[Tokens][Vectors];
    GLLM_FOR_EACH_SUM (token, vector) {
      record[token][vector] = fma(unscaled.get(token, vector), weights.block_scale(vector), sums.get(token, vector));
    }
    if constexpr (F.has_offset) {
#pragma GCC unroll 1
      for (int step = 0; step < Weights::kSteps; ++step, x += Tokens) {
        GLLM_UNROLL
        for (int group = 0; group < F.groups; ++group) {
          GLLM_FOR_EACH_SUM (token, vector) {
            record[token][vector] =
                fma(weights.offset(step, group, vector), splat(x[token].sums[group]), record[token][vector]);
          }
        }
      }
    }
    GLLM_FOR_EACH_SUM (token, vector) sums.set(token, vector, record[token][vector]);
  }
};

struct FloatArithmetic {
  using Activations = FloatStep;

  // Each step starts from zero: its chain of FMAs then overlaps the next step's, and rounding errors grow more slowly.
  template <int Tokens, int Vectors, class Weights>
  static void add_record(const Weights& weights, const FloatStep* x, Sums<Tokens, Vectors>& sums) {
#pragma GCC unroll 1
    for (int step = 0; step < Weights::kSteps; ++step, x += Tokens) {
      Floats partial[Tokens][Vectors] = {};
      GLLM_UNROLL
      for (int column = 0; column < kStep; ++column) {
        if (column % 16 == 0) weights.prefetch(step, column / 16);
        Floats w[Vectors];
        GLLM_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) w[vector] = pinned(weights.weight(step, column, vector));
        GLLM_FOR_EACH_SUM (token, vector) {
          partial[token][vector] = fma(w[vector], splat(x[token].values[column]), partial[token][vector]);
        }
      }
      GLLM_FOR_EACH_SUM (token, vector) sums.set(token, vector, sums.get(token, vector) + partial[token][vector]);
      sums.end_step();
    }
  }
};

template <class Arithmetic, class Weights, int Tokens>
[[gnu::flatten]] void multiply(const Product& product) {
  Weights weights(product.weights);
  const auto* x = static_cast<const typename Arithmetic::Activations*>(product.activations);
  Sums<Tokens, Weights::kVectors> sums(product.sums, product.sums_stride, product.accumulate);
  for (int64_t left = product.steps; left > 0; left -= Weights::kSteps, x += Weights::kSteps * Tokens) {
    weights.next();
    Arithmetic::add_record(weights, x, sums);
  }
  sums.write_back();
}

template <class Arithmetic, class Weights, int Tokens>
constexpr Multipliers multipliers() {
  static_assert(Tokens <= kMaxTokens && kChunkSteps % Weights::kSteps == 0);
  return []<int... Index>(std::integer_sequence<int, Index...>) {
    return Multipliers{Weights::kVectors / kTileVectors, Tokens, {multiply<Arithmetic, Weights, Index + 1>...}};
  }(std::make_integer_sequence<int, Tokens>());
}

}  // namespace gllm::cpu::GLLM_ISA
