// A microkernel reads its panel of weights from one of two sources:
//
//     PackedPanel --- dequantized in registers -----------------------------> microkernel      few tokens
//     PackedPanel --- dequantize_panel ---> a DequantizedPanel in L2 -----> microkernel      many tokens
//
// Both are cursors. next() moves to the following kSteps k-steps, `vector` counts kLanes rows along the panel, and
// `group` counts within a k-step.
#pragma once

#include "cpu/matmul/dequant_grid.h"
#include "cpu/matmul/prefetch.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kPanelVectors = kPanelRowTiles * kTileVectors;

template <const Layout& L, int RowTiles>
class PackedPanel {
 public:
  static constexpr int kVectors = RowTiles * kTileVectors;
  static constexpr int kSteps = L.columns / kStep;

  explicit PackedPanel(const PanelStart& start) : next_(start.data), row_tile_stride_(start.row_tile_stride) {}

  // Dequantizes the packed tile's scales, so that the loop over its k-steps needs no variable shifts. What the caller
  // never reads is compiled away.
  void next() {
    packed_tile_ = next_;
    next_ += kPackedTileBytes;
    if constexpr (L.encoding.code != Code::floating) {
      GLLM_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        codes_[vector].expand(dequantizer(vector));
        GLLM_UNROLL
        for (int group = 0; group < kGroups; ++group) {
          scales_[group][vector] = dequantizer(vector).scale(group);
          if constexpr (kHasOffset) offsets_[group][vector] = dequantizer(vector).offset(group);
          if constexpr (kHasZero) offsets_[group][vector] = dequantizer(vector).zero();
          if constexpr (has_integer_sub_scales(L.encoding))
            sub_scales_[group][vector] = dequantizer(vector).paired_sub_scale(group);
        }
      }
    }
  }

  void prefetch(int step, int quad) const {
    constexpr int step_bytes = kPackedTileBytes / kSteps;
    prefetch_stream<step_bytes, RowTiles>(packed_tile_ + step * step_bytes, row_tile_stride_, quad);
  }

  // The int8 main loop reads the integer form, through this function and the next four.
  Words bytes(int step, int quad, int vector) const {
    constexpr WeightOperand operand = operand_of(L.encoding);
    if constexpr (operand.folds_sub_scales) {
      // Two bytes at a time. The results fit their bytes, so whatever carries between them cancels.
      const auto codes = as<Shorts>(values<L.encoding.zero>(step, quad, vector));
      const auto factor = as<Shorts>(sub_scale(step, quad / 4, vector));
      constexpr uint16_t bias = operand.bias * 0x0101, zero = L.encoding.zero * 0x0101;
      return as<Words>(codes * factor + (bias - zero * factor));
    } else {
      return values<operand.bias - operand.center>(step, quad, vector);
    }
  }
  Floats scale(int step, int group, int vector) const { return scales_[group_of(step, 16 * group)][vector]; }
  Floats offset(int step, int group, int vector) const {
    constexpr auto center = static_cast<float>(operand_of(L.encoding).center);
    const Floats plain = offsets_[group_of(step, 16 * group)][vector];
    if constexpr (kHasZero) return scale(step, group, vector) * (center - plain);
    return center == 0 ? plain : fma(scale(step, group, vector), splat(center), plain);
  }
  // These are the two factors of the scale. The integer one fills both halves of its lane.
  Floats block_scale(int vector) const { return dequantizer(vector).block_scale(); }
  Words sub_scale(int step, int group, int vector) const { return sub_scales_[group_of(step, 16 * group)][vector]; }

  // The f32 main loop reads the weights themselves, as the reference dequantizes them.
  Floats weight(int step, int column, int vector) const {
    if constexpr (kScalesSums) {
      return unscaled(step, column, vector) * kUnit * sum_scale(step, vector);
    } else if constexpr (L.encoding.code == Code::floating) {
      return unscaled(step, column, vector);
    } else {
      const int place = L.place_of(column);
      const Floats value = Dequantizer<L>::value(values<0>(step, place / 4, vector), place % 4);
      const int group = group_of(step, column);
      if constexpr (kHasZero) return scales_[group][vector] * (value - offsets_[group][vector]);
      return kHasOffset ? fma(scales_[group][vector], value, offsets_[group][vector]) : scales_[group][vector] * value;
    }
  }

  // Of FP8 it reads the codes alone, and multiplies a k-step's sum by kUnit and the scale.
  static constexpr bool kScalesSums = !L.encoding.is_integer() && L.encoding[Field::code].bits == 8;
  static constexpr float kUnit = Dequantizer<L>::kElementUnit;
  Floats unscaled(int step, int column, int vector) const { return dequantizer(vector).element(step, column); }
  Floats sum_scale(int step, int vector) const { return L.encoding.is_fp8() ? scale(step, 0, vector) : splat(1.0f); }

  // The bf16 main loops read two columns in each lane.
  const void* pair_at(int pair, int vector) const { return dequantizer(vector).word_at(pair); }

 private:
  static constexpr int kPackedTileBytes = L.packed_tile_bytes();
  static constexpr int kGroups = L.encoding.block / L.encoding.group();
  static constexpr bool kHasOffset = L.encoding.has(Field::min);
  static constexpr bool kHasZero = L.encoding.has(Field::zero);

  template <int Bias>
  Words values(int step, int quad, int vector) const {
    return codes_[vector].template values<Bias>(dequantizer(vector), step, quad);
  }

  static int group_of(int step, int column) {
    constexpr int group = L.columns / kGroups;
    if constexpr (group <= kStep) return step * (kStep / group) + column / group;
    return 0;  // One group covers the whole packed tile.
  }

  Dequantizer<L> dequantizer(int vector) const {
    return {packed_tile_ + vector * kLanes / kTileRows * row_tile_stride_, vector * kLanes % kTileRows};
  }

  const uint8_t* packed_tile_ = nullptr;
  const uint8_t* next_;
  int64_t row_tile_stride_;
  Floats scales_[kGroups][kVectors];
  Floats offsets_[kGroups][kVectors];  // A format with zero points keeps those here.
  Words sub_scales_[kGroups][kVectors];
  Codes<L> codes_[kVectors];
};

// It prefetches once for every PrefetchQuads quads.
template <class PanelStep, int Steps, int PrefetchQuads>
class DequantizedPanel {
 public:
  using Step = PanelStep;
  static constexpr int kVectors = kPanelVectors;
  static constexpr int kSteps = Steps;

  explicit DequantizedPanel(const PanelStart& start)
      : next_(reinterpret_cast<const Step*>(start.data)), prefetcher_(start.later, kStepQuads / PrefetchQuads) {}
  void next() { next_ += kSteps; }
  void prefetch(int /*step*/, int quad) const {
    if (quad % PrefetchQuads == 0) prefetcher_.next();
  }

 protected:
  const Step& at(int step) const { return next_[step - kSteps]; }

 private:
  const Step* next_;
  mutable PanelPrefetcher prefetcher_;
};

template <IntegerForm F>
struct Int8PanelStep {
  static constexpr int kOffsets = F.scale_steps == 1 || F.has_sub_scales ? F.groups : 0;
  static constexpr int kBlockScale = kOffsets + F.offsets;

  Words bytes[kStepQuads][kPanelVectors];
  // These are the groups' scales, then their offsets, and then the block's scale.
  Words factors[kBlockScale + (F.scale_steps > 1 ? 1 : 0)][kPanelVectors];

  template <class Source>
  void fill(const Source& source, int step) {
    GLLM_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      GLLM_UNROLL
      for (int quad = 0; quad < kStepQuads; ++quad) bytes[quad][vector] = source.bytes(step, quad, vector);
      GLLM_UNROLL
      for (int group = 0; group < F.groups; ++group) {
        if constexpr (F.has_sub_scales) factors[group][vector] = source.sub_scale(step, group, vector);
        if constexpr (F.scale_steps == 1) factors[group][vector] = as<Words>(source.scale(step, group, vector));
      }
      if constexpr (F.offsets > 0) {
        GLLM_UNROLL
        for (int group = 0; group < F.offsets; ++group) {
          factors[kOffsets + group][vector] = as<Words>(source.offset(step, group, vector));
        }
      }
      if constexpr (F.scale_steps > 1) factors[kBlockScale][vector] = as<Words>(source.block_scale(vector));
    }
  }
};

template <IntegerForm F>
struct Int8Panel : DequantizedPanel<Int8PanelStep<F>, F.scale_steps, kStepQuads> {
  using Step = Int8PanelStep<F>;
  using DequantizedPanel<Step, F.scale_steps, kStepQuads>::DequantizedPanel;

  Words bytes(int step, int quad, int vector) const { return this->at(step).bytes[quad][vector]; }
  Words sub_scale(int step, int group, int vector) const { return this->at(step).factors[group][vector]; }
  Floats scale(int step, int group, int vector) const { return factor(step, group, vector); }
  Floats offset(int step, int group, int vector) const { return factor(step, Step::kOffsets + group, vector); }
  Floats block_scale(int vector) const { return factor(0, Step::kBlockScale, vector); }

 private:
  Floats factor(int step, int index, int vector) const { return as<Floats>(this->at(step).factors[index][vector]); }
};

struct FloatPanelStep {
  Floats weights[kStep][kPanelVectors];

  template <class Source>
  void fill(const Source& source, int step) {
    GLLM_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      GLLM_UNROLL
      for (int column = 0; column < kStep; ++column) weights[column][vector] = source.weight(step, column, vector);
    }
  }
};

struct FloatPanel : DequantizedPanel<FloatPanelStep, 1, 1> {
  using DequantizedPanel::DequantizedPanel;
  static constexpr bool kScalesSums = false;

  Floats weight(int step, int column, int vector) const { return at(step).weights[column][vector]; }
};

struct Fp8PanelStep {
  Floats values[kStep][kPanelVectors];
  Floats scales[kPanelVectors];

  template <class Source>
  void fill(const Source& source, int step) {
    GLLM_UNROLL
    for (int column = 0; column < kStep; ++column) {
      GLLM_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        values[column][vector] = source.unscaled(step, column, vector);
      }
    }
    GLLM_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) scales[vector] = source.sum_scale(step, vector);
  }
};

template <int Unit>
struct Fp8Panel : DequantizedPanel<Fp8PanelStep, 1, 1> {
  using DequantizedPanel::DequantizedPanel;
  static constexpr bool kScalesSums = true;
  static constexpr float kUnit = Unit;

  Floats unscaled(int step, int column, int vector) const { return at(step).values[column][vector]; }
  Floats sum_scale(int step, int vector) const { return at(step).scales[vector]; }
};

template <class Source, class Step>
[[gnu::flatten]] void dequantize_panel(const PanelStart& start, int64_t steps, uint8_t* __restrict panel) {
  Source source(start);
  auto* out = reinterpret_cast<Step*>(panel);
  for (; steps > 0; steps -= Source::kSteps) {
    source.next();
#pragma GCC unroll 1
    for (int step = 0; step < Source::kSteps; ++step) {
      GLLM_UNROLL
      for (int quad = 0; quad < kStepQuads; ++quad) source.prefetch(step, quad);
      out++->fill(source, step);
    }
  }
}

}  // namespace gllm::cpu::GLLM_ISA
