// Reads the fields of a block in its format's own bytes, and defines the reference dequantizer.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <utility>

#include "gllm/codebooks.h"
#include "gllm/convert.h"
#include "gllm/formats.h"

namespace gllm {
namespace detail {

// Calls visit(position in the block, bits, bytes touched, position in the value) for each piece of one value.
template <FormatId Id, Field F, int Index = 0, class Visit>
[[gnu::always_inline]] inline void for_each_piece(int value, Visit visit, int first_bit = 0) {
  static_assert(Index > 0 || F != Field::code || kFormats[Id].is_partition(), "pieces overlap or leave a gap");
  if constexpr (Index < Format::kMaxPieces) {
    constexpr Piece piece = kFormats[Id].pieces[Index];
    if constexpr (piece.field == F && piece.bits > 0) {
      if (piece.count() == kEncoding<Id>[F].count || piece.covers(value)) {
        // A piece whose width divides 8 or is whole bytes never spills into a further byte.
        constexpr bool may_spill = 8 % piece.bits != 0 && piece.bits % 8 != 0;
        const int at = piece.position(value);
        visit(at, piece.bits, ((may_spill ? at % 8 : 0) + piece.bits + 7) / 8, first_bit);
        first_bit += piece.bits;
      }
    }
    for_each_piece<Id, F, Index + 1>(value, visit, first_bit);
  }
}

constexpr uint32_t low_bits(int count) { return static_cast<uint32_t>((uint64_t{1} << count) - 1); }

}  // namespace detail

template <FormatId Id, Field F>
[[gnu::always_inline]] inline uint32_t read_field(const uint8_t* block, int value = 0) {
  uint32_t result = 0;
  detail::for_each_piece<Id, F>(value, [&](int at, int bits, int bytes, int first_bit) {
    uint32_t window = 0;
    for (int i = 0; i < bytes; ++i) window |= uint32_t{block[at / 8 + i]} << 8 * i;
    result |= (window >> at % 8 & detail::low_bits(bits)) << first_bit;
  });
  return result;
}

template <FormatId Id>
inline bool is_negative(const uint8_t* block, int weight) {
  constexpr Encoding E = kEncoding<Id>;
  const int index = weight / (E.block / E[Field::sign].count);
  if (!kFormats[Id].is_parity(Field::sign, index)) return read_field<Id, Field::sign>(block, index) != 0;
  uint32_t parity = 0;
  for (int before = index - 7; before < index; ++before) parity ^= read_field<Id, Field::sign>(block, before);
  return parity != 0;
}

// Returns the integer that the scales of this weight multiply.
template <FormatId Id>
[[gnu::always_inline]] inline int dequantize_value(const uint8_t* block, int weight) {
  constexpr Encoding E = kEncoding<Id>;
  const auto code = [block](int index) { return static_cast<int>(read_field<Id, Field::code>(block, index)); };
  if constexpr (E.has(Field::zero)) {
    return code(weight) - static_cast<int>(read_field<Id, Field::zero>(block) & detail::low_bits(E[Field::code].bits));
  } else if constexpr (E.code == Code::biased) {
    return code(weight) - E.zero;
  } else if constexpr (E.code == Code::twos_complement) {
    return static_cast<int8_t>(code(weight));
  } else if constexpr (E.code == Code::trits) {
    const Trit trit = trit_of(weight);
    return code(trit.index) * trit.power % 256 * 3 / 256 - E.zero;
  } else {
    constexpr int width = E.block / E[Field::code].count;
    constexpr CodebookView codebook = codebook_of(E.codebook);
    const int entry{codebook.values[code(weight / width) * width + weight % width]};
    if constexpr (E.code == Code::signed_grid) return is_negative<Id>(block, weight) ? -entry : entry;
    if constexpr (E.code == Code::shifted_grid) return is_negative<Id>(block, weight) ? entry - 1 : entry + 1;
    return entry;
  }
}

template <FormatId Id>
inline float dequantize_scale(const uint8_t* block, int group) {
  constexpr Encoding E = kEncoding<Id>;
  constexpr float power_of_two = 1.0f / static_cast<float>(1 << -E.exponent);
  float scale = power_of_two;
  if constexpr (E.dtype == DType::e8m0) {
    scale = std::ldexp(power_of_two, static_cast<int>(read_field<Id, Field::scale>(block)) - 127);
  } else if constexpr (E.has(Field::scale)) {
    scale *= bits_to_float(E.dtype, read_field<Id, Field::scale>(block));
  }
  if constexpr (E.has(Field::sub_scale)) {
    const auto sub = static_cast<int>(read_field<Id, Field::sub_scale>(block, group));
    if constexpr (E.sub_scale == SubScale::biased) scale *= static_cast<float>(sub - E.sub_zero);
    if constexpr (E.sub_scale == SubScale::twos_complement) scale *= static_cast<int8_t>(sub);
    if constexpr (E.sub_scale == SubScale::odd) scale *= static_cast<float>(2 * sub + 1);
    if constexpr (E.sub_scale == SubScale::unsigned_e4m3) scale *= sub == 0x7f ? 0.0f : e4m3_magnitude(sub);
  }
  return scale;
}

template <FormatId Id>
inline float dequantize_offset(const uint8_t* block, int group) {
  const float min = bits_to_float(kEncoding<Id>.dtype, read_field<Id, Field::min>(block));
  if constexpr (!kEncoding<Id>.has(Field::sub_min)) return min;
  return -(min * static_cast<float>(read_field<Id, Field::sub_min>(block, group)));
}

template <FormatId Id>
void dequantize_block(const uint8_t* block, float* weights) {
  constexpr Encoding E = kEncoding<Id>;
  if constexpr (E.code == Code::floating) {
    weights[0] = bits_to_float(E.dtype, read_field<Id, Field::code>(block));
  } else if constexpr (E.is_fp8()) {
    const float scale = dequantize_scale<Id>(block, 0);
    for (int i = 0; i < E.block; ++i) {
      const uint32_t code = read_field<Id, Field::code>(block, i);
      const float size = E.code == Code::e4m3 ? e4m3_magnitude(code) : from_f16((code & 0x7f) << 8);
      weights[i] = scale * (code < 0x80 ? size : -size);
    }
  } else {
    for (int group = 0; group < E.block / E.group(); ++group) {
      const float scale = dequantize_scale<Id>(block, group);
      // Without a minimum nothing is added, not even zero, which would turn -0 into +0.
      const float offset = E.has(Field::min) ? dequantize_offset<Id>(block, group) : -0.0f;
      for (int i = group * E.group(); i < (group + 1) * E.group(); ++i) {
        const auto value = static_cast<float>(dequantize_value<Id>(block, i));
        // Only an f32 scale's product can be inexact, and the kernels round it together with the sum.
        constexpr bool is_fused = E.has(Field::min) && E.dtype == DType::f32;
        weights[i] = is_fused ? std::fma(scale, value, offset) : scale * value + offset;
      }
    }
  }
}

}  // namespace gllm
