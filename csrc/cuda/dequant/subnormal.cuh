// This turns integer codes into bf16 with fewer instructions than dequant.cuh, for kernels that scale every weight.
//
// A bf16 whose upper byte is zero is its lower byte times 2^-133, on both sides of the least normal number. So a code
// needs only a mask wherever it lies in a byte, and one exact FMA then brings it into range and subtracts its zero.
#pragma once

#include <cstdint>

#include "cuda/dequant/dequant.cuh"

namespace gllm::cuda {

template <FormatId Id>
inline constexpr bool kHasIntegerCodes =
    kEncoding<Id>.code == Code::biased || kEncoding<Id>.code == Code::twos_complement;

// No bf16 is large enough to take 2^-133 to 1, so codes come out divided by this.
inline constexpr int kSubnormalUnitBits = 8;
inline constexpr float kSubnormalUnit = 1 << kSubnormalUnitBits;

namespace detail {

template <FormatId Id>
inline constexpr int kCodeFlip =
    kEncoding<Id>.code == Code::twos_complement ? 1 << (kEncoding<Id>[Field::code].bits - 1) : 0;

constexpr uint32_t bf16_power_pair(int exponent) { return twice((exponent + kExponentBias<DType::bf16>) << 7); }

// Returns the zero points of both of the lane's rows as one pair, over -kSubnormalUnit. Where they lie alike within
// their bytes, one permutation and one mask find both.
template <int Block, FormatId Id>
__device__ inline uint32_t negated_zero_points(const PackedTile<Id>& tile) {
  constexpr int kBits = kEncoding<Id>[Field::code].bits;
  constexpr int kUpper = kLayout<Id>.quad_position(Field::zero, 0, Block);
  constexpr int kLower = kLayout<Id>.quad_position(Field::zero, 1, Block);
  constexpr bool kLieAlike = kUpper % 8 == kLower % 8 && kUpper % 8 + kBits <= 8;
  constexpr int kAt = kLieAlike ? kUpper % 8 : 0;
  constexpr uint32_t kFactor = bf16_power_pair(133 - kSubnormalUnitBits - kAt) | twice(0x8000);
  uint32_t zeros;
  if constexpr (kLieAlike) {
    constexpr uint32_t kSelector = kUpper / 8 % 4 | (4 + kLower / 8 % 4) << 8, kMask = twice(((1 << kBits) - 1) << kAt);
    zeros = ptx::permute<kSelector>(tile.template quad_word<kUpper>(), tile.template quad_word<kLower>()) & kMask;
  } else {
    zeros = tile.template quad_bits<kUpper, kBits>() | tile.template quad_bits<kLower, kBits>() << 16;
  }
  return ptx::multiply_pairs<DType::bf16>(zeros, kFactor);
}

}  // namespace detail

// Returns a pair of the format's own zero or zero point, over -kSubnormalUnit.
template <int Half, int Vec, FormatId Id>
__device__ inline uint32_t negated_zero_pair(const PackedTile<Id>& tile) {
  if constexpr (kEncoding<Id>.has(Field::zero)) {
    return ptx::broadcast<Half>(detail::negated_zero_points<Vec * kVecElems / kEncoding<Id>.block>(tile));
  } else {
    constexpr int kZero = kEncoding<Id>.zero + detail::kCodeFlip<Id>;
    constexpr uint32_t kPair = kZero == 0 ? 0 : twice(bits_of<DType::bf16>(-kZero) - (kSubnormalUnitBits << 7));
    return kPair;
  }
}

// Returns a pair of unsigned codes over kSubnormalUnit, plus `addend`.
template <int Half, int Vec, FormatId Id>
__device__ inline uint32_t code_pair_plus(const PackedTile<Id>& tile, uint32_t addend) {
  using namespace detail;
  constexpr int kBits = kEncoding<Id>[Field::code].bits, kLowBits = kLayout<Id>.plane_of(Field::code, 0).bits;
  constexpr int kLow = kPairPosition<Id, Field::code, Half, Vec>;
  constexpr int kAt = kLow % 8 + kBits <= 8 ? kLow % 8 : 0;
  uint32_t pair = ptx::mask_and_flip<twice(((1 << kLowBits) - 1) << kAt), twice(kCodeFlip<Id> << kAt)>(
      word_with_pair_at<kLow, kAt>(tile));
  if constexpr (kLowBits < kBits) {
    constexpr int kHigh = kPairPosition<Id, Field::code, Half, Vec, kLowBits>;
    constexpr uint32_t kMask = twice(((1 << kBits) - (1 << kLowBits)) << kAt);
    pair = ptx::mask_and_flip<kMask>(word_with_pair_at<kHigh, kAt + kLowBits>(tile), pair);
  }
  constexpr uint32_t kFactor = bf16_power_pair(133 - kSubnormalUnitBits - kAt);
  return ptx::fma_pairs<DType::bf16>(pair, kFactor, addend);
}

}  // namespace gllm::cuda
