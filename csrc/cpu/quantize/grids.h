// Quantizes a block into IQ1, IQ2 or IQ3, whose codes are points of a grid. Each lane holds one block.
//
// The scales are searched at two levels, as in methods.h. For each candidate, every vector of weights takes the point
// with the least weighted error in the whole grid.
#pragma once

#include "cpu/quantize/feedback.h"
#include "cpu/quantize/grid_index.h"

namespace gllm::cpu::GLLM_ISA::rounding {

// Tabulates the error of each combination of levels for `Count` coordinates, with the first as the leading digit.
template <int Count, int Levels>
inline void tabulate(const GridIndex& grid, const Floats* t, const Floats* importance, Floats* errors) {
  if constexpr (Count == 1) {
    for (int i = 0; i < Levels; ++i) {
      const Floats miss = t[0] - grid.levels[i];
      errors[i] = importance[0] * miss * miss + 0x1p-100f;  // A subnormal number could be flushed, with its label.
    }
  } else {
    constexpr int kSize = Count == 2 ? Levels : Levels * Levels;
    Floats high[kSize], low[kSize];
    tabulate<Count / 2, Levels>(grid, t, importance, high);
    tabulate<Count / 2, Levels>(grid, t + Count / 2, importance + Count / 2, low);
    for (int i = 0; i < kSize; ++i) {
      GLLM_UNROLL
      for (int j = 0; j < kSize; ++j) errors[i * kSize + j] = high[i] + low[j];
    }
  }
}

struct GridPoint {
  Words code;
  Words bytes[2];
  Floats error;

  Floats operator[](int i) const { return to_float(as<Ints>(bytes[i / 4] << (24 - i % 4 * 8)) >> 24); }
};

template <int Width>
[[gnu::noinline]] GridPoint nearest_point(const GridIndex& grid, const Floats* t, const Floats* importance) {
  constexpr int kLevels = Width == 8 ? 3 : 8, kHalves = Width == 8 ? 81 : 64;
  constexpr uint32_t kLabel = 127;
  Floats firsts[kHalves], seconds[kHalves];
  tabulate<Width / 2, kLevels>(grid, t, importance, firsts);
  tabulate<Width / 2, kLevels>(grid, t + Width / 2, importance + Width / 2, seconds);
  // Each second half carries its number in its error's lowest bits, so that a minimum tells where it came from.
  for (uint32_t i = 0; i < kHalves; ++i) seconds[i] = as<Floats>((as<Words>(seconds[i]) & ~kLabel) | i);

  GridPoint point{.code = {}, .bytes = {}, .error = splat(INFINITY)};
  Words first = {}, second = {};
  for (int r = 0; r < grid.run_count; ++r) {
    const GridIndex::Run& run = grid.runs[r];
    const auto at = [&](int i) { return load<Floats>(reinterpret_cast<const char*>(seconds) + run.seconds[i]); };
    const auto pair = [&](int i) { return min(at(i), at(i + 1)); };
    const Floats least = min(min(pair(0), pair(2)), min(pair(4), pair(6)));
    const Floats error = firsts[run.first] + least;
    const Ints is_better = error < point.error;
    first = is_better ? splat(run.first) : first;
    second = is_better ? as<Words>(least) : second;
    point.error = min(error, point.error);
  }
  uint32_t words[3][kLanes] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t code = grid.codes[first[lane]][second[lane] & kLabel];
    words[0][lane] = static_cast<uint32_t>(code);
    for (int64_t i = 0; i < Width / 4; ++i) words[1 + i][lane] = load<uint32_t>(grid.points + code * Width + 4 * i);
  }
  return {load<Words>(words[0]), {load<Words>(words[1]), load<Words>(words[2])}, point.error};
}

// A GridFormat is what the search needs to know of a format. It is data, so that all formats share one copy of the
// code.
struct GridFormat {
  const GridIndex* grid;
  bool has_parity;
  int shift_group;  // In IQ1, this many weights share the sign of their shift. Otherwise it is 0.
};

// GridCodes is one way to round a group.
struct GridCodes {
  static constexpr int kWidth = 8, kMaxGroup = 32;
  Floats sub_scale;
  Floats qq, qx;  // These weighted sums give the least-squares scale for the codes.
  Codes codes[kMaxGroup / 4], signs[kMaxGroup];
  Floats values[kMaxGroup];

  void take(const GridCodes& other, Ints lanes) {
    const auto blend = [&](auto& kept, auto offered) { kept = lanes ? offered : kept; };
    blend(sub_scale, other.sub_scale);
    blend(qq, other.qq);
    blend(qx, other.qx);
    for (int i = 0; i < kMaxGroup / 4; ++i) blend(codes[i], other.codes[i]);
    for (int i = 0; i < kMaxGroup; ++i) blend(signs[i], other.signs[i]);
    for (int i = 0; i < kMaxGroup; ++i) blend(values[i], other.values[i]);
  }

  // As a rounder it repeats its choice, which saves searching the grid again.
  void round(int64_t at, const Floats* /*x*/, const Floats* /*importance*/, Floats* repeated) const {
    for (int i = 0; i < kWidth; ++i) repeated[i] = values[at + i];
  }
};

struct GridRounder {
  static constexpr int kWidth = GridCodes::kWidth;
  const GridFormat& format;
  Floats scale;
  Floats shift;  // This is IQ1's +1 or -1, unless each vector chooses its own.
  bool chooses_shifts;
  GridCodes& out;

  void round(int64_t at, const Floats* x, const Floats* importance, Floats* values) const {
    if (at == 0) out.qq = out.qx = Floats{};
    const Floats inverse = inverse_of(scale);
    Floats t[kWidth];
    for (int i = 0; i < kWidth; ++i) t[i] = x[i] * inverse;
    // Without a floor, a weight's error could vanish in the rounding of the sum, and it could get any level at all.
    Floats floor = {}, floored[kWidth];
    for (int i = 0; i < kWidth; ++i) floor = max(floor, importance[i] * 0x1p-14f);
    for (int i = 0; i < kWidth; ++i) floored[i] = max(floor, importance[i]);
    if (format.shift_group > 0) {
      round_shifted(at, t, floored, values);
    } else {
      round_signed(at, t, floored, values);
    }
    for (int i = 0; i < kWidth; ++i) {
      const Floats weighted = importance[i] * values[i];
      out.qq += weighted * values[i];
      out.qx += weighted * x[i];
      out.values[at + i] = values[i] *= scale;
    }
  }

 private:
  void round_shifted(int64_t at, const Floats* t, const Floats* importance, Floats* levels) const {
    const auto nearest = [&](Floats by) {
      Floats moved[kWidth];
      for (int i = 0; i < kWidth; ++i) moved[i] = t[i] - by;
      return nearest_point<8>(*format.grid, moved, importance);
    };
    Floats by = chooses_shifts ? splat(1.0f) : shift;
    GridPoint point = nearest(by);
    if (chooses_shifts) {
      const GridPoint other = nearest(-by);
      const Ints is_better = other.error < point.error;
      point.code = is_better ? other.code : point.code;
      for (int i = 0; i < 2; ++i) point.bytes[i] = is_better ? other.bytes[i] : point.bytes[i];
      by = is_better ? -by : by;
    }
    for (int i = 0; i < kWidth; ++i) levels[i] = point[i] + by;
    out.codes[at / kWidth] = point.code;
    out.signs[at / format.shift_group] = sign_bit(by) >> 31;
  }

  void round_signed(int64_t at, Floats* t, const Floats* importance, Floats* levels) const {
    Words sign[kWidth], odd = {};
    for (int i = 0; i < kWidth; ++i) odd ^= sign[i] = sign_bit(t[i]);
    if (format.has_parity) {
      // The number of negative weights must be even. A wrong sign costs in proportion to importance times magnitude.
      Choice cheapest;
      for (int i = 0; i < kWidth; ++i) cheapest.offer(importance[i] * abs(t[i]), splat(static_cast<float>(i)));
      for (int i = 0; i < kWidth; ++i) sign[i] ^= odd & as<Words>(cheapest.first == static_cast<float>(i));
    }
    for (int i = 0; i < kWidth; ++i) t[i] = as<Floats>(as<Words>(t[i]) ^ sign[i]);

    const int width = format.grid->width;
    for (int start = 0; start < kWidth; start += width) {
      const GridPoint point = width == 8 ? nearest_point<8>(*format.grid, t, importance)
                                         : nearest_point<4>(*format.grid, t + start, importance + start);
      for (int i = 0; i < width; ++i) levels[start + i] = as<Floats>(as<Words>(point[i]) ^ sign[start + i]);
      out.codes[(at + start) / width] = point.code;
    }
    for (int i = 0; i < kWidth; ++i) out.signs[at + i] = sign[i] >> 31;
    if (format.has_parity) out.signs[at + kWidth - 1] = Words{};  // Its place in the block belongs to another field.
  }
};

// The sub-scales of grid formats are the odd numbers.
struct Odd {
  Uniform halves;

  Floats nearest(Floats t) const { return 2 * halves.nearest((t - 1) * 0.5f) + 1; }
};

// The points of a grid have much the same length, so the candidates lie around the scale that matches the group's RMS.
inline Fit fit_grid_scale(const GridFormat& format, Group group, GridCodes& trial) {
  Floats weighted = {}, plain = {};
  for (int64_t i = 0; i < group.size; ++i) {
    weighted += group.importance[i] * group.x[i] * group.x[i];
    plain += group.x[i] * group.x[i];
  }
  const Floats mean_square = 0.5f * (weighted / total_importance(group) + plain / static_cast<float>(group.size));
  Floats usual = mean_square / format.grid->mean_square;
  for (int lane = 0; lane < kLanes; ++lane) usual[lane] = __builtin_sqrtf(usual[lane]);

  Choice best;
  const auto offer = [&](Floats qq, Floats qx) {
    const Floats fitted = max(qx / qq, Floats{});
    best.offer(-fitted * qx, fitted, qq);
  };
  const auto attempt = [&](Floats scale) {
    const GridRounder rounder{format, scale, Floats{}, false, trial};
    for (int64_t at = 0; at < group.size; at += GridRounder::kWidth) {
      Floats values[GridRounder::kWidth];
      rounder.round(at, group.x + at, group.importance + at, values);
    }
    offer(trial.qq, trial.qx);
  };
  if (format.shift_group > 0) {
    // IQ1's grid is slow to search, and holds a third of all ternary vectors. So the candidates may use any of those.
    constexpr float kFactors[] = {0.35f, 0.5f, 0.65f, 0.8f, 0.9f, 1.0f, 1.12f, 1.25f, 1.45f, 1.7f, 2.1f},
                    kShifts[] = {-1, 1};
    for (const float factor : kFactors) {
      const Floats inverse = inverse_of(usual * factor);
      for (const float shift : kShifts) {
        const Uniform trits({-1, 1});
        Floats qq = {}, qx = {};
        for (int64_t i = 0; i < group.size; ++i) {
          const Floats level = 8 * trits.nearest((group.x[i] * inverse - shift) * 0.125f) + shift;
          qq += group.importance[i] * level * level;
          qx += group.importance[i] * level * group.x[i];
        }
        offer(qq, qx);
      }
    }
  } else {
    // The error has more local minima with IQ3's eight levels than with IQ2's three.
    constexpr float kFactors[] = {0.84f, 1.0f, 1.2f, 0.7f, 0.92f, 1.1f, 1.4f};
    for (int i = 0; i < (format.grid->width == 4 ? 7 : 3); ++i) attempt(usual * kFactors[i]);
    if (format.grid->width == 4) attempt(best.first);
  }
  return {best.first, Floats{}, best.second, Floats{}};
}

[[gnu::noinline]] inline void search_grid(const GridFormat& format, const Recipe& recipe, Group block,
                                          const Feedback feedback, Fields& out, Codes* signs) {
  const int64_t groups = recipe.block / recipe.group;
  GridCodes trial{}, best{};
  Floats *scales = out.group_fits.scales, *curvatures = out.group_fits.curvatures;
  for (int64_t g = 0; g < groups; ++g) {
    const Fit fit = fit_grid_scale(format, block.part(g, recipe.group), trial);
    scales[g] = fit.scale;
    curvatures[g] = fit.curvature;
  }
  const Odd subs{Uniform(recipe.sub_scales)};
  const int top = 2 * recipe.sub_scales.high + 1;
  const Search sweep{{{0.7f * static_cast<float>(top), 1.1f * static_cast<float>(top), 25}}};
  const auto power = static_cast<float>(1 << -recipe.meaning.exponent);
  out.scale = rounded_to_f16(power * fit_scale({scales, curvatures, groups}, subs, {1, top}, sweep).scale);

  const bool is_shifted = format.shift_group > 0, shares_shift = format.shift_group == recipe.group;
  // Feedback moves the weights from where the scales were fitted, which makes more candidates worth their time.
  const int candidates = (is_shifted ? 2 : 3) + (feedback.corner == nullptr ? 0 : is_shifted ? 1 : 3);
  const int64_t group_codes = recipe.group / format.grid->width;
  const int64_t group_signs = recipe.group / (is_shifted ? format.shift_group : 1);
  const Floats unit = out.scale / power;
  Floats qq = {}, qx = {};
  for (int64_t g = 0; g < groups; ++g) {
    const Group group = block.part(g, recipe.group);
    const Feedback rest = feedback.from(g * recipe.group);
    Floats least = splat(INFINITY);
    const auto attempt = [&](float shift) {
      const GridRounder rounder{format, unit * trial.sub_scale, splat(shift), !shares_shift, trial};
      const Floats error = trial_error(rounder, group, rest);
      best.take(trial, ~(error >= least));  // Even a lane with NaN, which is refused later, gets valid codes.
      least = min(error, least);
    };
    for (int i = 0; i < candidates; ++i) {
      trial.sub_scale = subs.nearest(scales[g] * inverse_of(unit) + static_cast<float>(2 * i + 1 - candidates));
      attempt(1);
      if (shares_shift) attempt(-1);
    }
    if (feedback.corner != nullptr) round_in_order(best, group.importance, group.size, rest);

    out.sub_scales[g] = subs.halves.code((best.sub_scale - 1) * 0.5f);
    for (int64_t i = 0; i < group_codes; ++i) out.codes[g * group_codes + i] = best.codes[i];
    for (int64_t i = 0; i < group_signs; ++i) signs[g * group_signs + i] = best.signs[i];
    qq += best.sub_scale * best.sub_scale * best.qq;
    qx += best.sub_scale * best.qx;
  }
  // With feedback, the later columns have made up for the errors under the scale as it is.
  if (feedback.corner == nullptr) out.scale = ((qx > 0) & (out.scale < INFINITY)) ? power * qx / qq : out.scale;
}

}  // namespace gllm::cpu::GLLM_ISA::rounding
