// Rounds a block's columns in order, and moves the later ones so that they make up for each error, as GPTQ does.
//
// With V the unit upper triangular feedback matrix, rounding column i with an error e subtracts e * V[i][j] from each
// later column j. The squared error of the layer's outputs is then the sum of importance[i] * e^2. Since feedback
// changes the weights under a scale while they are rounded, a candidate scale is judged by rounding a copy of its
// group.
#pragma once

#include "cpu/quantize/lanes.h"
#include "gllm/quantize/methods.h"

namespace gllm::cpu::GLLM_ISA::rounding {

// Feedback is the part of the matrix from some column on.
struct Feedback {
  const float* corner;  // It points to the diagonal, or is null if there is no feedback.
  int64_t pitch;
  Floats* x;      // These are the weights from that column on, which feedback changes.
  int64_t count;  // This counts them, and may reach beyond the block.

  Feedback from(int64_t column) const {
    return {corner == nullptr ? nullptr : corner + column * (pitch + 1), pitch, x + column, count - column};
  }
};

// A rounder turns kWidth weights at a time into the values that they will have, and writes their codes.
template <class Levels>
struct ScalarRounder {
  static constexpr int kWidth = 1;
  Levels levels;
  Floats scale, offset;
  Floats inverse = inverse_of(scale);
  Codes* codes = nullptr;  // A trial writes none.

  void round(int64_t at, const Floats* x, const Floats* /*importance*/, Floats* values) const {
    const Floats t = (x[0] - offset) * inverse;
    values[0] = levels.nearest(t) * scale + offset;
    if (codes == nullptr) return;
    codes[at] = levels.code(t);
    // IQ4's `nearest` is approximate, and the feedback must be that of the code that is stored.
    if constexpr (requires { levels.table; }) values[0] = levels.value(codes[at]) * scale;
  }
};

// Rounds the first `size` of the feedback's weights, and returns their error.
template <class Rounder>
Floats round_in_order(Rounder& rounder, const Floats* importance, int64_t size, const Feedback feedback) {
  constexpr int kWidth = Rounder::kWidth;
  Floats error = {}, *x = feedback.x;
  for (int64_t at = 0; at < size; at += kWidth) {
    Floats values[kWidth];
    rounder.round(at, x + at, importance + at, values);
    for (int i = 0; i < kWidth; ++i) {
      const Floats miss = x[at + i] - values[i];
      error += importance[at + i] * miss * miss;
      if (feedback.corner == nullptr) continue;
      const float* row = feedback.corner + (at + i) * feedback.pitch;
      GLLM_UNROLL_A_LITTLE
      for (int64_t j = at + kWidth; j < feedback.count; ++j) x[j] -= miss * row[j];
    }
  }
  return error;
}

// Returns the error that round_in_order would, and changes no weight.
template <class Rounder>
Floats trial_error(Rounder rounder, Group group, const Feedback feedback) {
  Floats copy[kMaxFeedback];
  for (int64_t i = 0; i < group.size; ++i) copy[i] = group.x[i];
  return round_in_order(rounder, group.importance, group.size, {feedback.corner, feedback.pitch, copy, group.size});
}

// A Choice keeps the two numbers of the candidate with the least error so far.
struct Choice {
  Floats first = {}, second = {};
  Floats error = splat(INFINITY);

  void offer(Floats its_error, Floats its_first, Floats its_second = Floats{}) {
    const Ints is_better = its_error < error;
    *this = {is_better ? its_first : first, is_better ? its_second : second, is_better ? its_error : error};
  }
};

template <class Levels>
void feed_back_scale(Group block, const Levels& levels, Floats mean_level, const Feedback feedback, Fields& out) {
  constexpr int kReach = 5;
  constexpr float kStep = 0.015f;
  Choice best{out.scale, out.min};
  for (int step = -kReach; step <= kReach; ++step) {
    const Floats scale = rounded_to_f16(out.scale * (1 + kStep * static_cast<float>(step)));
    const Floats min = rounded_to_f16(out.min + (out.scale - scale) * mean_level);
    best.offer(trial_error(ScalarRounder<Levels>{levels, scale, min}, block, feedback), scale, min);
  }
  out.scale = best.first;
  out.min = best.second;
  ScalarRounder<Levels> rounder{.levels = levels, .scale = out.scale, .offset = out.min, .codes = out.codes};
  round_in_order(rounder, block.importance, block.size, feedback);
}

// The levels are not symmetric about zero, so a sub-scale of the other sign is a candidate too.
template <class Levels>
void feed_back_sub_scales(Group block, const Levels& levels, const Recipe& recipe, const Feedback feedback,
                          Fields& out) {
  const Uniform subs(recipe.sub_scales, recipe.meaning.sub_zero);
  for (int64_t g = 0; g < recipe.block / recipe.group; ++g) {
    const Group group = block.part(g, recipe.group);
    const Feedback rest = feedback.from(g * recipe.group);
    const Floats ideal = fit_scale(group, levels, recipe.values, recipe.search).scale * inverse_of(out.scale);
    Choice best;
    const auto try_around = [&](Floats centre, int reach) {
      for (int step = -reach; step <= reach; ++step) {
        const Floats sub = subs.nearest(subs.nearest(centre) + static_cast<float>(step));
        best.offer(trial_error(ScalarRounder<Levels>{levels, out.scale * sub, Floats{}}, group, rest), sub);
      }
    };
    try_around(ideal, 4);
    try_around(-ideal, 3);
    out.sub_scales[g] = subs.code(best.first);
    ScalarRounder<Levels> rounder{
        .levels = levels, .scale = out.scale * best.first, .offset = {}, .codes = out.codes + g * recipe.group};
    round_in_order(rounder, group.importance, group.size, rest);
  }
}

inline void feed_back_sub_scales_and_mins(Group block, const Recipe& recipe, const Feedback feedback, Fields& out) {
  constexpr int kReach = 2;
  const Uniform levels(recipe.values), subs(recipe.sub_scales);
  const Floats per_scale = inverse_of(out.scale), per_min = inverse_of(out.min);
  for (int64_t g = 0; g < recipe.block / recipe.group; ++g) {
    const Group group = block.part(g, recipe.group);
    const Feedback rest = feedback.from(g * recipe.group);
    const Fit fit = fit_scale_and_offset(group, recipe.values.high, true);
    const auto rounder_for = [&](Floats sub, Floats sub_min) {
      return ScalarRounder<Uniform>{levels, out.scale * sub, -(out.min * sub_min)};
    };
    Choice best;
    for (int scale_step = -kReach; scale_step <= kReach; ++scale_step) {
      const Floats sub = subs.nearest(fit.scale * per_scale + static_cast<float>(scale_step));
      const Floats ideal_min = ((out.scale * sub - fit.scale) * fit.mean_level - fit.offset) * per_min;
      for (int min_step = -kReach; min_step <= kReach; ++min_step) {
        const Floats sub_min = subs.nearest(ideal_min + static_cast<float>(min_step));
        best.offer(trial_error(rounder_for(sub, sub_min), group, rest), sub, sub_min);
      }
    }
    out.sub_scales[g] = subs.code(best.first);
    out.sub_mins[g] = subs.code(best.second);
    ScalarRounder<Uniform> rounder = rounder_for(best.first, best.second);
    rounder.codes = out.codes + g * recipe.group;
    round_in_order(rounder, group.importance, group.size, rest);
  }
}

// Chooses the codes and the groups' scales again, after `search` has filled `out`.
inline void feed_back(const Recipe& recipe, Group block, const Feedback feedback, Fields& out) {
  const bool is_iq4 = recipe.meaning.codebook == Codebook::iq4;
  const Uniform uniform(recipe.values, recipe.meaning.zero);
  switch (recipe.method) {
    case Method::scale:
      return is_iq4 ? feed_back_scale(block, Iq4{}, Floats{}, feedback, out)
                    : feed_back_scale(block, uniform, Floats{}, feedback, out);
    case Method::scale_and_min:
      return feed_back_scale(block, uniform, splat(0.5f * static_cast<float>(recipe.values.high)), feedback, out);
    case Method::sub_scales:
      return is_iq4 ? feed_back_sub_scales(block, Iq4{}, recipe, feedback, out)
                    : feed_back_sub_scales(block, uniform, recipe, feedback, out);
    case Method::sub_scales_and_mins:
      return feed_back_sub_scales_and_mins(block, recipe, feedback, out);
    default:
      return;
  }
}

}  // namespace gllm::cpu::GLLM_ISA::rounding
