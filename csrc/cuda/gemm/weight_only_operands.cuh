// This dequantizes a weight k-block, scales included, into the A operands of 16-bit or TF32 MMAs.
//
// A lane has columns 2t and 2t + 1 of a vec, but a TF32 MMA gives it t and t + 4. The activations are reordered to
// match.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/common/convert.cuh"
#include "cuda/dequant/dequant.cuh"
#include "cuda/dequant/scales.cuh"
#include "cuda/dequant/subnormal.cuh"
#include "cuda/gemm/operands.cuh"
#include "cuda/ptx/loads.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/reciprocal.cuh"
#include "cuda/ptx/warp.cuh"

namespace gllm::cuda {

template <DType Type>
struct WeightOnlyOperands : Operands {
  static constexpr int kVecs = kBoxBytes / bytes_of(Type) / kVecElems;

  __device__ void set(int vec, int half, uint32_t pair) { steps[vec / 2][vec % 2 * 2 + half] = pair; }

  __device__ void set(int vec, int half, float2 weights) {
    if constexpr (Type == DType::f32) {
      steps[vec][half] = ptx::round_to_tf32(weights.x);
      steps[vec][2 + half] = ptx::round_to_tf32(weights.y);
    } else {
      set(vec, half, ptx::pack<Type>(weights.x, weights.y));
    }
  }
};

// The f32 scale of a byte may be too small for 16 bits where its weights are not.
template <FormatId Id>
inline constexpr bool kHasTinyScales = kEncoding<Id>.dtype != DType::f16 && kEncoding<Id>[Field::code].bits == 8;

// Scales are combined in f32. In f16 they are then rounded, and one instruction scales a pair of exact integers. A bf16
// has too few bits to be rounded twice, so its scale comes in two pieces, unless its mantissa is deferred.
template <FormatId Id, DType Type, bool DefersMantissa>
class WeightOnlyPacked {
 public:
  Mantissas mantissas;

  __device__ WeightOnlyPacked(ptx::SmemAddress w_block, uint32_t lane) : packed_tile_(w_block, lane), t_(lane % 4) {
    const Scales<Id, DefersMantissa> own(packed_tile_, t_);
    mantissas = own.mantissas;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float upper = own.scales[0][group], lower = own.scales[1][group];
      scales_[group] = keep(upper, lower);
      if constexpr (kHasOffsets) {
        constexpr float kSign = Scales<Id>::kOffsetSign;
        seconds_[group] = keep(kSign * own.offsets[0][group], kSign * own.offsets[1][group]);
      } else if constexpr (kSplitsScales) {
        const float2 rounded = ptx::unpack_bf16(scales_[group]);
        seconds_[group] = keep(upper - rounded.x, lower - rounded.y);
      }
    }
  }

  template <int XBlock>
  __device__ Operands dequantize() const {
    constexpr int kSubBlocks = WeightOnlyOperands<Type>::kVecs / kSubBlockVecs;
    WeightOnlyOperands<Type> operands;
    static_for<kSubBlocks>([&]<int I>() {
      constexpr int kIndex = XBlock * kSubBlocks + I;
      const SubBlockValues values = dequantize_sub_block<kIndex, kValueType>(packed_tile_, t_);
#pragma unroll
      for (int first = 0; first < kSubBlockVecs; first += kGroupVecs) {
        const int group = (kIndex * kSubBlockVecs + first) / kGroupVecs;
        const Halves scale = fetch(scales_, group);
        const Halves second = kHasOffsets || kSplitsScales ? fetch(seconds_, group) : Halves{};
#pragma unroll
        for (int vec = first; vec < first + kGroupVecs; ++vec) {
          operands.set(I * kSubBlockVecs + vec, 0, weights_of<0>(values.pairs[0][vec], scale, second));
          operands.set(I * kSubBlockVecs + vec, 1, weights_of<1>(values.pairs[1][vec], scale, second));
        }
      }
    });
    return operands;
  }

 private:
  static constexpr int kGroups = Scales<Id>::kGroups;
  static constexpr int kGroupVecs = Scales<Id>::kGroup / kVecElems;
  static constexpr bool kHasOffsets = Scales<Id>::kHasOffsets;
  static constexpr bool kScalesInF32 = Type == DType::f32 || kHasTinyScales<Id>;
  static constexpr DType kValueType = kScalesInF32 ? DType::f16 : Type;
  static_assert(kValueType == DType::f16 || !kHasOffsets, "only WeightOnlyIntegers takes an offset in bf16");
  // Other kinds of scale are exact in bf16.
  static constexpr bool kSplitsScales = Type == DType::bf16 && !kScalesInF32 && !DefersMantissa &&
                                        (kEncoding<Id>.dtype == DType::f16 || kEncoding<Id>.dtype == DType::f32);

  // This holds a number for each of the lane's two rows.
  using Halves = std::conditional_t<kScalesInF32, float2, uint32_t>;

  __device__ static Halves keep(float upper, float lower) {
    if constexpr (kScalesInF32) {
      return {upper, lower};
    } else {
      return ptx::pack<Type>(upper, lower);
    }
  }

  // Fetches a group's numbers from the lane whose quarter it is in.
  __device__ static Halves fetch(const Halves (&own)[kGroups], int group) {
    const Halves halves = own[group % kGroups];
    if constexpr (kScalesInF32) {
      return {ptx::value_in_quad(halves.x, group / kGroups), ptx::value_in_quad(halves.y, group / kGroups)};
    } else {
      return ptx::value_in_quad(halves, group / kGroups);
    }
  }

  template <int Half>
  __device__ static Halves weights_of(uint32_t pair, Halves scale, Halves second) {
    if constexpr (kValueUnit<Id, kValueType> != 1) {
      constexpr int kExponent = (std::bit_cast<int>(kValueUnit<Id, kValueType>) >> 23) - 127;
      constexpr uint32_t kUnit = twice((kExponent + kExponentBias<kValueType>) << kMantissaBits<kValueType>);
      pair = ptx::multiply_pairs<kValueType>(pair, kUnit);
    }
    if constexpr (kScalesInF32) {
      const float factor = Half == 0 ? scale.x : scale.y, offset = Half == 0 ? second.x : second.y;
      const float2 values = ptx::unpack_f16(pair);
      return {fmaf(values.x, factor, offset), fmaf(values.y, factor, offset)};
    } else if constexpr (kHasOffsets) {
      return ptx::fma_pairs<Type>(pair, ptx::broadcast<Half>(scale), ptx::broadcast<Half>(second));
    } else if constexpr (kSplitsScales) {
      const uint32_t rest = ptx::multiply_pairs<Type>(pair, ptx::broadcast<Half>(second));
      return ptx::fma_pairs<Type>(pair, ptx::broadcast<Half>(scale), rest);
    } else {
      return ptx::multiply_pairs<Type>(pair, ptx::broadcast<Half>(scale));
    }
  }

  PackedTile<Id> packed_tile_;
  uint32_t t_;
  Halves scales_[kGroups];
  Halves seconds_[kGroups];  // These are the offsets, or else what rounding took from the scales.
};

// This dequantizes integer codes to bf16 with three FMAs for a pair, of which only the last has a rounding that counts:
//
//     value = code - zero        rest = value * low + residue        weight = value * high + rest
//
// The scale is high + low. An offset is split into a whole number of scales, which is the zero, and a residue of at
// most half a scale. So the value is exact, and the rest is small beside the group's weights. If the scale's
// mantissa is deferred, low is zero, and two FMAs do.
template <FormatId Id, bool DefersMantissa>
class WeightOnlyIntegers {
 public:
  Mantissas mantissas;

  __device__ WeightOnlyIntegers(ptx::SmemAddress w_block, uint32_t lane) : packed_tile_(w_block, lane) {
    const Scales<Id, DefersMantissa> own(packed_tile_, lane % 4, kSubnormalUnit);
    mantissas = own.mantissas;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float upper = own.scales[0][group], lower = own.scales[1][group];
      Group& to = groups_[group];
      to.high = ptx::pack<kType>(upper, lower);
      const float2 high = ptx::unpack_bf16(to.high);
      to.low = ptx::pack<kType>(upper - high.x, lower - high.y);
      if constexpr (kHasOffsets) {
        float2 first = split_offset(upper, own.offsets[0][group]), second = split_offset(lower, own.offsets[1][group]);
        to.residue = ptx::pack<kType>(first.y, second.y);
        // A nearly constant group of q4_1 or q5_1 has a large residue, whose rounding error is added to the zero.
        if constexpr (!kEncoding<Id>.has(Field::sub_min)) {
          const float2 residue = ptx::unpack_bf16(to.residue);
          constexpr float kReach = 256;  // The values need not stay exact, since they are small beside such a residue.
          first.x = fmaf(place_of((first.y - residue.x) / kReach, upper) - 0.5f, kReach, first.x);
          second.x = fmaf(place_of((second.y - residue.y) / kReach, lower) - 0.5f, kReach, second.x);
        }
        to.negated_zero = ptx::pack<kType>(first.x, second.x);
      }
    }
  }

  template <int XBlock>
  __device__ Operands dequantize() const {
    constexpr int kVecs = WeightOnlyOperands<kType>::kVecs;
    WeightOnlyOperands<kType> operands;
    static_for<kVecs / kGroupVecs>([&]<int I>() {
      const Group group = fetch((XBlock * kVecs + I * kGroupVecs) * kVecElems / Scales<Id>::kGroup);
      static_for<2 * kGroupVecs>([&]<int J>() {
        constexpr int kVec = I * kGroupVecs + J / 2;
        operands.set(kVec, J % 2, weights_of<J % 2, XBlock * kVecs + kVec>(group));
      });
    });
    return operands;
  }

 private:
  static constexpr DType kType = DType::bf16;
  static constexpr int kGroups = Scales<Id>::kGroups;
  // A group that is longer than a sub-block is fetched only once for each activation k-block.
  static constexpr int kGroupVecs = std::min(kEncoding<Id>.group() / kVecElems, WeightOnlyOperands<kType>::kVecs);
  static constexpr bool kHasOffsets = Scales<Id>::kHasOffsets;
  static_assert(kValueUnit<Id> == 1);
  static_assert(!kHasOffsets || (kEncoding<Id>.code == Code::biased && kEncoding<Id>.zero == 0 &&
                                 kEncoding<Id>[Field::code].bits < 8 && !kEncoding<Id>.has(Field::zero)));

  // Each word holds a number for both of the lane's rows. Values are in units of kSubnormalUnit.
  struct Group {
    uint32_t high;
    uint32_t low;
    uint32_t negated_zero = 0;
    uint32_t residue = twice(0x8000);
  };

  // Returns offset / scale + 0.5, from 0 to 1. Saturating also takes care of a scale of 0.
  __device__ static float place_of(float offset, float scale) {
    static_assert(kSubnormalUnit == 256, "so that saturating leaves 128 on each side");
    return __saturatef(fmaf(offset, ptx::approximate_reciprocal(scale), 0.5f));
  }

  // Returns the negated zero and the residue. The zero stays within 128, so that a bf16 holds every value.
  __device__ static float2 split_offset(float scale, float stored) {
    constexpr float kRounder = 0x1.8p23f / kSubnormalUnit;
    const float offset = Scales<Id>::kOffsetSign < 0 ? -stored : stored;
    const float negated_zero = (place_of(offset, scale) + (kRounder - 0.5f)) - kRounder;
    return {negated_zero, fmaf(scale, -negated_zero, offset)};
  }

  // Fetches a group's numbers from the lane whose quarter it is in.
  __device__ Group fetch(int index) const {
    Group group = groups_[index % kGroups];
    group.high = ptx::value_in_quad(group.high, index / kGroups);
    if constexpr (!DefersMantissa) group.low = ptx::value_in_quad(group.low, index / kGroups);
    if constexpr (kHasOffsets) {
      group.negated_zero = ptx::value_in_quad(group.negated_zero, index / kGroups);
      group.residue = ptx::value_in_quad(group.residue, index / kGroups);
    }
    return group;
  }

  template <int Half, int Vec>
  __device__ uint32_t weights_of(const Group& group) const {
    const uint32_t values =
        code_pair_plus<Half, Vec>(packed_tile_, kHasOffsets ? ptx::broadcast<Half>(group.negated_zero)
                                                            : negated_zero_pair<Half, Vec>(packed_tile_));
    uint32_t rest = ptx::broadcast<Half>(group.residue);
    if constexpr (!DefersMantissa) rest = ptx::fma_pairs<kType>(values, ptx::broadcast<Half>(group.low), rest);
    return ptx::fma_pairs<kType>(values, ptx::broadcast<Half>(group.high), rest);
  }

  PackedTile<Id> packed_tile_;
  Group groups_[kGroups];
};

template <FormatId Id, DType Type>
class WeightOnlyDense {
 public:
  __device__ WeightOnlyDense(ptx::SmemAddress w_block, uint32_t lane) {
    // A vec of f32 is two of the swizzle's 16-byte units, so neighbouring rows would have a bank conflict. Odd rows
    // therefore load another vec first.
    const bool is_swapped = kStored == DType::f32 && lane / 4 % 2 == 1;
    const ptx::SmemAddress own =
        (w_block + dense_w_block_offset(lane / 4, lane % 4 * kPairBytes)) ^ (is_swapped ? 64 : 0);
    uint32_t loaded[2][kVecs][kPairWords];
    static_for<2 * kVecs>([&]<int I>() {
      constexpr int kByte = I / 2 * 4 * kPairBytes,
                    kBox = dense_w_block_offset(I % 2 * 8, kByte / kBoxBytes * kBoxBytes);
      ptx::load<kPairBytes, kBox>(own ^ kByte % kBoxBytes, loaded[I % 2][I / 2]);
    });
#pragma unroll
    for (int i = 0; i < 2 * kVecs * kPairWords; ++i) {
      const int half = i % 2, vec = i / 2 % kVecs, word = i / 2 / kVecs;
      pairs_[half][vec][word] = is_swapped ? loaded[half][vec ^ 2][word] : loaded[half][vec][word];
    }
  }

  template <int XBlock>
  __device__ Operands dequantize() const {
    WeightOnlyOperands<Type> operands;
#pragma unroll
    for (int i = 0; i < 2 * WeightOnlyOperands<Type>::kVecs; ++i) {
      const int half = i % 2, vec = i / 2;
      const uint32_t* words = pairs_[half][XBlock * WeightOnlyOperands<Type>::kVecs + vec];
      if constexpr (kStored == DType::f32) {
        operands.set(vec, half, float2{__uint_as_float(words[0]), __uint_as_float(words[1])});
      } else {
        const uint32_t pair = kStored == DType::e4m3 ? ptx::widen_e4m3(words[0]) : words[0];
        if constexpr (Type == (kStored == DType::bf16 ? DType::bf16 : DType::f16)) {
          operands.set(vec, half, pair);
        } else {
          operands.set(vec, half, kStored == DType::bf16 ? ptx::unpack_bf16(pair) : ptx::unpack_f16(pair));
        }
      }
    }
    return operands;
  }

 private:
  static constexpr DType kStored = kEncoding<Id>.dtype;
  static constexpr int kVecs = kDenseWBlockRowBytes / bytes_of(kStored) / kVecElems;
  static constexpr int kPairBytes = 2 * bytes_of(kStored);
  static constexpr int kPairWords = (kPairBytes + 3) / 4;

  uint32_t pairs_[2][kVecs][kPairWords];
};

}  // namespace gllm::cuda
