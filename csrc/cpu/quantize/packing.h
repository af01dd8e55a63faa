// Lays fields out as a format's pieces say. With a block in each lane, a bit's position is the same in all of them, so
// any layout costs a shift and an OR for a vector of values.
#pragma once

#include <utility>

#include "cpu/quantize/lanes.h"
#include "gllm/quantize/methods.h"

namespace gllm::cpu::GLLM_ISA::rounding {

// Gathers five base-3 digits into each of the first bytes, as a fraction of 256 that is rounded up.
inline void pack_trits(Words* codes) {
  constexpr int kWeights = 256, kBytes = 52;
  struct Places {
    int index[kWeights];
    uint32_t worth[kWeights];
  };
  static constexpr Places kPlaces = [] {
    Places places{};
    for (int i = 0; i < kWeights; ++i) {
      places.index[i] = trit_of(i).index;
      places.worth[i] = 81 / trit_of(i).power;
    }
    return places;
  }();
  Words sums[kBytes] = {};
  for (int i = 0; i < kWeights; ++i) sums[kPlaces.index[i]] += codes[i] * kPlaces.worth[i];
  for (int i = 0; i < kBytes; ++i) codes[i] = (sums[i] * 256 + 242) / 243;
}

template <FormatId Id, int Index>
inline void place(const Words* __restrict values, Words* __restrict words) {
  constexpr Piece piece = kFormats[Id].pieces[Index];
  constexpr Mode inner = piece.walk[0], middle = piece.walk[1], outer = piece.walk[2];
  constexpr int skipped = bits_before(kFormats[Id], Index);
  constexpr auto mask = static_cast<uint32_t>((uint64_t{1} << piece.bits) - 1);
  // The values that fill one word are combined in a register.
  constexpr int per_word =
      inner.stride > 0 && 32 % inner.stride == 0 && inner.size * inner.stride % 32 == 0 ? 32 / inner.stride : 1;

  values += piece.first_value;
  for (int k = 0; k < outer.size; ++k) {
    for (int j = 0; j < middle.size; ++j) {
      for (int i = 0; i < inner.size; i += per_word, values += per_word) {
        Words word = {};
        GLLM_UNROLL
        for (int n = 0; n < per_word; ++n) word |= (values[n] >> skipped & mask) << n * inner.stride;
        const unsigned at = piece.start + k * outer.stride + j * middle.stride + i * inner.stride;
        words[at / 32] |= word << at % 32;
        if (at % 32 + (per_word - 1) * inner.stride + piece.bits > 32) words[at / 32 + 1] |= word >> (32 - at % 32);
      }
    }
  }
}

// Returns the lanes whose f16 fields are all finite.
template <FormatId Id>
Ints pack(Fields& fields, const Codes* signs, Words* words) {
  constexpr Encoding E = kEncoding<Id>;
  Ints fits = ~Ints{};
  const auto narrow = [&fits](Floats x) {
    const Words bits = f16_bits(x);
    fits &= (bits & 0x7c00) != 0x7c00;
    return bits;
  };

  Words scale, min, spare[2 * kMaxGroups];
  if constexpr (E.dtype == DType::f16) scale = narrow(fields.scale);
  if constexpr (E.dtype == DType::f32) scale = as<Words>(fields.scale);
  if constexpr (E.dtype == DType::e8m0) scale = fields.sub_scales[0];
  if constexpr (E.has(Field::min)) min = narrow(fields.min);
  if constexpr (E[Field::spare].count == 1) spare[0] = narrow(fields.sum);
  if constexpr (E[Field::spare].count > 1) {  // q8_k stores its sums byte by byte.
    for (int i = 0; i < 2 * kMaxGroups; ++i) spare[i] = fields.sub_scales[i / 2] >> i % 2 * 8;
  }
  if constexpr (E.code == Code::trits) pack_trits(fields.codes);

  GLLM_UNROLL
  // memset would take too long to start.
  for (int i = 0; 4 * i < kFormats[Id].block_bytes; ++i) words[i] = in_register(Words{});
  const auto place_piece = [&]<int Index>(std::integral_constant<int, Index> /*index*/) {
    constexpr Piece piece = kFormats[Id].pieces[Index];
    if constexpr (piece.bits > 0) {
      place<Id, Index>(piece.field == Field::code        ? fields.codes
                       : piece.field == Field::sign      ? signs
                       : piece.field == Field::sub_scale ? fields.sub_scales
                       : piece.field == Field::sub_min   ? fields.sub_mins
                       : piece.field == Field::scale     ? &scale
                       : piece.field == Field::min       ? &min
                                                         : spare,
                       words);
    }
  };
  [&]<int... Index>(std::integer_sequence<int, Index...>) {
    (place_piece(std::integral_constant<int, Index>()), ...);
  }(std::make_integer_sequence<int, Format::kMaxPieces>());
  return fits;
}

// Packs codes that belong to no block format, four to a word.
inline void pack_bytes(const Words* codes, int64_t count, Words* words) {
  for (int64_t i = 0; 4 * i < count; ++i) {
    const Words* four = codes + 4 * i;
    words[i] = (four[0] & 0xff) | (four[1] & 0xff) << 8 | (four[2] & 0xff) << 16 | four[3] << 24;
  }
}

}  // namespace gllm::cpu::GLLM_ISA::rounding
