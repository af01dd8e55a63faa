// Lays fields out as a format's pieces say. With a block in each lane, a bit's position is the same in all of them, so
// walking the description at run time costs a shift and an OR for a vector of values.
#pragma once

#include "cpu/quantize/methods.h"

namespace gllm::cpu::GLLM_ISA::rounding {

inline constexpr int kMaxBlockWords = 80;  // q8_k's 73, in whole squares

// Gathers five base-3 digits into each of the first bytes, as a fraction of 256 that is rounded up.
inline void fold_trits(Words* codes) {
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

// No value of a piece straddles two words. Each value loses the bits that are placed, ready for its next piece.
inline void place(const Piece piece, Words* values, Words* words) {
  const auto mask = static_cast<uint32_t>((uint64_t{1} << piece.bits) - 1);
  const auto [inner, middle, outer] = piece.walk;
  values += piece.first_value;
  for (int k = 0; k < outer.size; ++k) {
    for (int j = 0; j < middle.size; ++j) {
      unsigned at = piece.start + k * outer.stride + j * middle.stride;
      for (int i = 0; i < inner.size; ++i, ++values, at += inner.stride) {
        words[at / 32] |= (*values & mask) << at % 32;
        *values >>= piece.bits % 32;
      }
    }
  }
}

// Consumes the fields. Returns the lanes whose f16 fields are all finite.
inline Ints pack(const Format& format, Fields& fields, Words* words) {
  const Real real = format.meaning.real;
  Words scale = real == Real::f16 ? f16_bits(fields.scale) : as<Words>(fields.scale);
  if (real == Real::e8m0) scale = fields.sub_scales[0];
  Words min = f16_bits(fields.min), spare[2 * kMaxGroups];
  spare[0] = f16_bits(fields.sum);
  const auto is_finite = [](Words half) { return (half & 0x7c00) != 0x7c00; };
  const Ints fits = real == Real::f16 ? is_finite(scale) & is_finite(min) & is_finite(spare[0]) : ~Ints{};

  if (real == Real::f32) {  // q8_k's sums, byte by byte
    for (int i = 0; i < 2 * kMaxGroups; ++i) spare[i] = fields.sub_scales[i / 2] >> i % 2 * 8;
  }
  if (format.meaning.code == Code::trits) fold_trits(fields.codes);

  for (int i = 0; 4 * i < format.block_bytes; ++i) words[i] = Words{};
  for (const Piece& piece : format.pieces) {
    if (piece.bits == 0) break;
    Words* values = piece.field == Field::code        ? fields.codes
                    : piece.field == Field::sub_scale ? fields.sub_scales
                    : piece.field == Field::sub_min   ? fields.sub_mins
                    : piece.field == Field::scale     ? &scale
                    : piece.field == Field::min       ? &min
                                                      : spare;
    place(piece, values, words);
  }
  return fits;
}

// Bare codes, four to a word, in place.
inline void pack_bytes(Words* codes, int64_t count) {
  for (int64_t i = 0; 4 * i < count; ++i) {
    const Words* four = codes + 4 * i;
    codes[i] = (four[0] & 0xff) | (four[1] & 0xff) << 8 | (four[2] & 0xff) << 16 | four[3] << 24;
  }
}

}  // namespace gllm::cpu::GLLM_ISA::rounding
