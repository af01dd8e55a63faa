// This unpacks a packed tile's scales and offsets to f32. In 16 bits their products would round, and MXFP4's would
// overflow.
#pragma once

#include <cstdint>

#include "cuda/common/packed_tile.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/pairs.cuh"
#include "cuda/ptx/reciprocal.cuh"

namespace gllm::cuda {

// These are the factors that Scales has left out of a lane's two rows, for the accumulators to take.
struct Mantissas {
  float values[2];
  float reciprocals[2];
};

// A weight is scale * value + kOffsetSign * offset. A lane holds these for the groups in its quarter of the packed
// tile, in its two rows.
//
// With `DefersMantissa`, both lack a factor, which is the mantissa of the row's one block scale. What is
// left of a scale is a small integer times a power of two, so a bf16 holds it exactly.
template <FormatId Id, bool DefersMantissa = false>
class Scales {
 public:
  static constexpr int kGroup = kEncoding<Id>.group() < kSubBlockK ? kEncoding<Id>.group() : kSubBlockK;
  static constexpr int kGroups = kPackedTileColumns / 4 / kGroup;
  static constexpr bool kHasOffsets = kEncoding<Id>.has(Field::min);
  static constexpr float kOffsetSign = kEncoding<Id>.has(Field::sub_min) ? -1 : 1;

  float scales[2][kGroups];
  float offsets[2][kGroups];
  Mantissas mantissas = {};

  // A value of 1 stands for `unit`, which is a power of two. A deferred mantissa takes that factor at no cost.
  __device__ Scales(const PackedTile<Id>& tile, uint32_t t, float unit = 1) {
    static_for<2>([&]<int Half>() {
      float scale = 0, min = 0;
      static_for<kGroups>([&]<int Group>() {
        if constexpr (Group * kGroup % kEncoding<Id>.block == 0) {
          scale = (DefersMantissa ? 1 : unit) * block_scale<Half, Group>(tile, t);
          if constexpr (kHasOffsets) {
            const uint32_t bits = read<Field::min, Half, Group>(tile, t);
            min = kEncoding<Id>.dtype == DType::f32 ? __uint_as_float(bits) : ptx::widen_f16(bits);
          }
          if constexpr (DefersMantissa) {
            const uint32_t bits = ptx::mask_and_flip<0x007fffff>(__float_as_uint(scale), __float_as_uint(unit));
            mantissas.values[Half] = __uint_as_float(bits);
            mantissas.reciprocals[Half] = ptx::approximate_reciprocal(mantissas.values[Half]);
            scale = __uint_as_float(__float_as_uint(scale) & 0xff800000);
            min *= mantissas.reciprocals[Half];
          }
        }
        scales[Half][Group] = scale;
        offsets[Half][Group] = min;
        if constexpr (kEncoding<Id>.has(Field::sub_scale)) {
          scales[Half][Group] *= sub_scale(read<Field::sub_scale, Half, Group>(tile, t));
        }
        if constexpr (kEncoding<Id>.has(Field::sub_min)) {
          offsets[Half][Group] = min * static_cast<float>(read<Field::sub_min, Half, Group>(tile, t));
        }
      });
    });
  }

 private:
  template <Field F, int Half, int Group>
  __device__ static uint32_t read(const PackedTile<Id>& tile, uint32_t t) {
    constexpr int kBits = kEncoding<Id>[F].bits;
    constexpr int kCount = kLayout<Id>.count(F);
    if constexpr (kCount >= 4) {
      constexpr int kValue = Group * kGroup * kCount / kPackedTileColumns;
      return tile.template lane_bits<kLayout<Id>.quarter_position(F, Half, kValue), kBits>();
    } else if constexpr (kCount * kBits > 32) {
      return t < 2 ? tile.template quad_bits<kLayout<Id>.quad_position(F, Half, 0), kBits>()
                   : tile.template quad_bits<kLayout<Id>.quad_position(F, Half, 1), kBits>();
    } else {
      const uint32_t all = tile.template quad_bits<kLayout<Id>.quad_position(F, Half, 0), kCount * kBits>();
      return kCount == 1 ? all : all >> (t / 2 * kBits) & ((uint64_t{1} << kBits) - 1);
    }
  }

  template <int Half, int Group>
  __device__ static float block_scale(const PackedTile<Id>& tile, uint32_t t) {
    constexpr DType kType = kEncoding<Id>.dtype;
    constexpr int kExponent = kEncoding<Id>.exponent;
    // An E4M3 number is read as the f16 with the same bits, which is 256 times smaller.
    constexpr bool kHasE4m3 = kEncoding<Id>.sub_scale == SubScale::unsigned_e4m3 || kEncoding<Id>.code == Code::e4m3;
    float scale = (kHasE4m3 ? 256.0f : 1.0f) / (1 << -kExponent);
    if constexpr (kType != DType::none) {
      const uint32_t bits = read<Field::scale, Half, Group>(tile, t);
      if constexpr (kType == DType::f16) scale *= ptx::widen_f16(bits);
      if constexpr (kType == DType::f32) scale *= __uint_as_float(bits);
      if constexpr (kType == DType::e8m0) {
        static_assert(kExponent == 0 || kExponent == -1, "so that at most the lowest two codes are subnormal");
        constexpr uint32_t kLeast = 1 << (22 + kExponent);
        const int normal = ptx::multiply_add<1 << 23>(bits, static_cast<uint32_t>(kExponent) << 23);
        const int subnormal = ptx::multiply_add<kLeast>(bits, kLeast);
        scale = __int_as_float(max(normal, subnormal));
      }
    }
    return scale;
  }

  __device__ static float sub_scale(uint32_t bits) {
    constexpr SubScale kKind = kEncoding<Id>.sub_scale;
    constexpr int kZero = kEncoding<Id>.sub_zero;
    if (kKind == SubScale::biased) return static_cast<float>(static_cast<int>(bits) - kZero);
    if (kKind == SubScale::twos_complement) return static_cast<int8_t>(bits);
    if (kKind == SubScale::odd) return static_cast<float>(2 * bits + 1);
    return ptx::widen_f16((bits == 0x7f ? 0 : bits << 7) & 0x3f80);
  }
};

}  // namespace gllm::cuda
