// These ways to dequantize suit only the GEMV. It loads x itself, so a lane's values may be any of a sub-block's, in
// any order.
#pragma once

#include <cstdint>

#include "cuda/dequant/dequant.cuh"
#include "cuda/gemv/activation_fragment.cuh"
#include "cuda/ptx/warp.cuh"

namespace gllm::cuda {
namespace detail {

template <DType Type, Codebook Book>
alignas(8) __device__ const GridPairs<Type, Book> kGridFours{};

// This is one instruction, outside the logic unit that dequantizing keeps busy. ptxas would make two shifts of a stride
// that it knew for a power of two, and it cannot know that blockDim.z is 1.
template <uint32_t Stride>
__device__ inline const uint2* entry_at(const uint2* first, uint32_t index) {
  const uint2* entry;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(entry) : "r"(index), "r"(Stride * blockDim.z), "l"(first));
  return entry;
}

// The layout gives each lane its signs in pairs, with two sub-blocks in a word. Here a lane needs those of two lanes,
// in vec t / 2 of a k-step.
template <int FirstSubBlock, FormatId Id>
__device__ inline uint2 gather_signs(const PackedTile<Id>& tile, uint32_t t) {
  constexpr int kPosition = kPairPosition<Id, Field::sign, 0, FirstSubBlock * kSubBlockVecs>;
  static_assert(kPosition % 32 == 0);
  const uint32_t own = tile.template lane_word<kPosition>();
  return {ptx::value_in_quad(own, t % 2 * 2) >> t / 2, ptx::value_in_quad(own, t % 2 * 2 + 1) >> t / 2};
}

// The result is in FragmentOrder::fours, so that one lookup brings four weights. `signs` is what gather_signs gave for
// this k-step.
template <DType Type, int Half, int Step, FormatId Id>
__device__ inline uint2 grid_four(const PackedTile<Id>& tile, uint32_t t, uint2 signs) {
  constexpr int kBits = kEncoding<Id>[Field::code].bits;
  constexpr int kCodes = kLayout<Id>.count(Field::code) * 2 * kVecElems / kPackedTileColumns;  // per k-step
  constexpr int kLanesPerCode = 4 / kCodes;
  constexpr int kFirst = kLayout<Id>.quad_position(Field::code, Half, Step * kCodes);
  const uint32_t codes = tile.template quad_bits<kFirst, 32>(), skipped = t / kLanesPerCode * kBits;
  uint32_t code = codes >> skipped;
  if constexpr (kCodes * kBits > 32) code = __funnelshift_r(codes, tile.template quad_bits<kFirst + 32, 32>(), skipped);
  const auto* column =
      reinterpret_cast<const uint2*>(kGridFours<Type, kEncoding<Id>.codebook>.pairs) + t % kLanesPerCode;
  const uint2 entry = __ldg(entry_at<kLanesPerCode * sizeof(uint2)>(column, code & ((1 << kBits) - 1)));

  if constexpr (kEncoding<Id>.code == Code::signed_grid) {
    constexpr int kShift = 15 - kPairPosition<Id, Field::sign, Half, 2 * Step> % 32;
    return {ptx::mask_and_flip<twice(0x8000)>(signs.x << kShift, entry.x),
            ptx::mask_and_flip<twice(0x8000)>(signs.y << kShift, entry.y)};
  } else {
    constexpr int kCount = kLayout<Id>.count(Field::sign);
    constexpr uint32_t kOne = twice(bits_of<Type>(1)), kMinusOne = twice(bits_of<Type>(-1));
    const uint32_t all = tile.template quad_bits<kLayout<Id>.quad_position(Field::sign, Half, 0), kCount>();
    const uint32_t own = kCount * kVecElems == kPackedTileColumns ? all >> t / 2 : all;
    const uint32_t shift = (own & 1U << Step * 2 * kVecElems * kCount / kPackedTileColumns) != 0 ? kOne : kMinusOne;
    return {ptx::subtract_pairs<Type>(entry.x, shift), ptx::subtract_pairs<Type>(entry.y, shift)};
  }
}

// This does what ptx::look_up does. Half of the table must be in a register, and ptxas would copy a constant into one
// before every lookup. It cannot know that threadIdx.z is 0.
template <uint64_t Table>
__device__ inline uint32_t look_up_held(uint32_t nibbles) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(bytes)
      : "r"(uint32_t(Table) ^ threadIdx.z), "n"(uint32_t(Table >> 32)), "r"(nibbles));
  return bytes;
}

// This has the lookups of dequantize_iq4, but does not reorder the values or remove their bias. So they are in
// FragmentOrder::even_odd, and larger by kIq4Bias.
__device__ inline void dequantize_biased_iq4(uint32_t word, uint32_t (&pairs)[kSubBlockVecs]) {
  constexpr uint64_t kNegative = magnitudes(kIq4, -1), kPositive = magnitudes(kIq4 + 8, 1);
  constexpr uint32_t kTops = twice(bits_of<DType::f16>(kPower<DType::f16>));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t codes = word >> 16 * i;
    const uint32_t bytes = 0x80808080 + look_up_held<kPositive>(codes ^ 0x8888) - look_up_held<kNegative>(codes);
    pairs[2 * i] = ptx::permute<0x5150>(bytes, kTops);
    pairs[2 * i + 1] = ptx::permute<0x5352>(bytes, kTops);
  }
}

inline constexpr int kIq4Bias = kPower<DType::f16> + 128;

}  // namespace detail

// `MayBias` lets the values keep a bias, which costs each token two more MMAs and four to ten of the 24 bits of its
// accumulators.
template <FormatId Id, bool MayBias, DType Type = DType::f16>
struct GemvValues {
  // A value of 1 stands for this much.
  static constexpr float kUnit = Type == DType::f16 || kEncoding<Id>.is_fp8() ? kValueUnit<Id> : 1;
  static constexpr int kBias = MayBias && kEncoding<Id>.codebook == Codebook::iq4 ? detail::kIq4Bias : 0;
  static constexpr FragmentOrder kOrder = kEncoding<Id>.is_grid() ? FragmentOrder::fours
                                          : kBias != 0            ? FragmentOrder::even_odd
                                                                  : FragmentOrder::pairs;

  // Calls visit(sub_block, its values) for each sub-block in turn.
  template <class Visit>
  __device__ static void dequantize(const PackedTile<Id>& tile, uint32_t t, Visit visit) {
    using namespace detail;
    [[maybe_unused]] uint2 signs = {};
    static_for<kSubBlocksPerTile>([&]<int SubBlock>() {
      SubBlockValues values;
      if constexpr (kOrder == FragmentOrder::fours) {
        if constexpr (kEncoding<Id>.code == Code::signed_grid && SubBlock % 2 == 0)
          signs = gather_signs<SubBlock>(tile, t);
        static_for<4>([&]<int I>() {
          const uint2 four = grid_four<Type, I / 2, 2 * SubBlock + I % 2>(tile, t, signs);
          values.pairs[I / 2][I % 2 * 2] = four.x;
          values.pairs[I / 2][I % 2 * 2 + 1] = four.y;
        });
      } else if constexpr (kOrder == FragmentOrder::even_odd) {
        static_for<2>([&]<int Half>() {
          constexpr int kPosition = kPairPosition<Id, Field::code, Half, SubBlock * kSubBlockVecs>;
          dequantize_biased_iq4(tile.template lane_word<kPosition>(), values.pairs[Half]);
        });
      } else if constexpr (Type == DType::bf16) {
        values = in_bf16<SubBlock>(tile, t);
      } else {
        values = dequantize_sub_block<SubBlock>(tile, t);
        if constexpr (kEncoding<Id>.code == Code::e5m2) {  // It is so cheap that nvcc would repeat it for each token.
#pragma unroll
          for (int i = 0; i < 2 * kSubBlockVecs; ++i) asm volatile("" : "+r"(values.pairs[i % 2][i / 2]));
        }
      }
      visit(SubBlock, values);
    });
  }

 private:
  template <int SubBlock>
  __device__ static SubBlockValues in_bf16(const PackedTile<Id>& tile, uint32_t t) {
    // These bytes are dequantized only to f16, but their values fit a bf16 too.
    constexpr bool kIsByWayOfF16 = kEncoding<Id>[Field::code].bits == 8 &&
                                   kEncoding<Id>.code != Code::twos_complement && kEncoding<Id>.code != Code::trits;
    SubBlockValues values = dequantize_sub_block<SubBlock, (kIsByWayOfF16 ? DType::f16 : Type)>(tile, t);
#pragma unroll
    for (int i = 0; i < 2 * kSubBlockVecs; ++i) {
      uint32_t& pair = values.pairs[i % 2][i / 2];
      if constexpr (kIsByWayOfF16) {
        const float2 wide = ptx::unpack_f16(pair);
        pair = ptx::pack<Type>(wide.x, wide.y);
      } else if constexpr (kEncoding<Id>.codebook == Codebook::fp4) {  // Their products with x would underflow.
        pair = ptx::multiply_pairs<Type>(pair, twice(std::bit_cast<uint32_t>(kValueUnit<Id, Type>) >> 16));
      } else if constexpr (kValueOrigin<Id, Type> != 0) {
        pair = detail::remove_bias<Type, 0, 0>(pair);
      }
    }
    return values;
  }
};

}  // namespace gllm::cuda
