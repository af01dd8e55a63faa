// Defines the terms in which formats.h describes a block format: where its bits lie, and what they mean.
//
// A block is a few arrays of unsigned bit fields, and weight i of a block is
//
//     scale * sub_scale[i / group] * 2^exponent * value(code[i], sign[i])  +  offset
//
// where the offset is 0, min, or -min * sub_min[i / group], by which of those fields exist. A `zero` field is a zero
// point: it is subtracted from every code of its block, and only as many of its bits count as a code has. The scalar
// dequantizer, the quantizers' bit packing and every device's repacking are all derived from this one description.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace gllm {

enum class Field : uint8_t { code, sign, sub_scale, sub_min, scale, min, zero, spare };
inline constexpr Field kFields[] = {Field::code,  Field::sign, Field::sub_scale, Field::sub_min,
                                    Field::scale, Field::min,  Field::zero,      Field::spare};
inline constexpr int kFieldCount = sizeof(kFields) / sizeof(Field);

// Code says how a code becomes the integer (or, for `floating`, the number) that the scales multiply.
enum class Code : uint8_t {
  biased,           // code - zero
  twos_complement,  // a signed byte
  table,            // codebook[code]
  signed_grid,      // A code picks 4 or 8 magnitudes from the codebook, and each weight has a sign bit.
  shifted_grid,     // A code picks 8 values from the codebook, and a shared sign bit moves them by +1 or -1.
  trits,            // A byte holds five base-3 digits as a fraction of 256; see trit_of.
  floating,         // a floating-point element, with no scale
  e4m3,             // a finite E4M3 number, under a scale
  e5m2,             // a finite E5M2 number, under a scale
};

enum class Codebook : uint8_t { none, plus_minus, iq4, fp4, iq1, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s };
enum class DType : uint8_t { none, f32, f16, bf16, e4m3, e8m0 };

enum class SubScale : uint8_t {
  biased,           // field - sub_zero
  twos_complement,  // a signed byte
  odd,              // 2 * field + 1
  unsigned_e4m3,    // ggml ignores the sign bit, and reads 0x7f as zero.
};

struct Meaning {
  Code code = Code::biased;
  int zero = 0;
  Codebook codebook = Codebook::none;
  DType dtype = DType::f16;  // This is the type of `scale` and `min`, or of the codes for Code::floating.
  SubScale sub_scale = SubScale::biased;
  int sub_zero = 0;
  int exponent = 0;
};

// A Mode is one digit of a mixed-radix index, as in CuTe: it has `size` values, `stride` bits apart.
struct Mode {
  int size = 1;
  int stride = 0;
};

// A Piece places some bits of some values of a field. {{16, 8}, {2, 4}} walks 16 bytes' low nibbles, then their high
// nibbles. Pieces that cover the same value stack up in the order given, low bits first.
struct Piece {
  Field field = Field::spare;
  int bits = 0;
  int start = 0;  // in bits from the start of the block
  Mode walk[3] = {};
  int first_value = 0;

  constexpr int count() const { return walk[0].size * walk[1].size * walk[2].size; }
  constexpr bool covers(int value) const { return value >= first_value && value < first_value + count(); }
  constexpr int position(int value) const {
    const auto i = static_cast<unsigned>(value - first_value);
    const auto inner = static_cast<unsigned>(walk[0].size);
    const auto middle = static_cast<unsigned>(walk[1].size);
    return start + static_cast<int>(i % inner) * walk[0].stride +
           static_cast<int>(i / inner % middle) * walk[1].stride +
           static_cast<int>(i / inner / middle) * walk[2].stride;
  }
};

struct FieldShape {
  int count = 0;
  int bits = 0;
};

// An Encoding is a format without its bit positions, which is all that a kernel may know of it.
struct Encoding : Meaning {
  int block = 0;
  FieldShape fields[kFieldCount] = {};

  constexpr FieldShape operator[](Field field) const { return fields[static_cast<int>(field)]; }
  constexpr bool has(Field field) const { return (*this)[field].count > 0; }
  constexpr bool is_fp8() const { return code == Code::e4m3 || code == Code::e5m2; }
  constexpr bool is_integer() const { return code != Code::floating && !is_fp8(); }
  constexpr bool is_grid() const { return code == Code::signed_grid || code == Code::shifted_grid; }
  // Returns the number of consecutive weights that share a scale.
  constexpr int group() const { return has(Field::sub_scale) ? block / (*this)[Field::sub_scale].count : block; }
};

inline constexpr int kNotGgml = -1;

struct Format {
  static constexpr int kMaxPieces = 10;

  const char* name = nullptr;
  int ggml_type = 0;  // It is kNotGgml if ggml lacks the format.
  int block = 0;      // in weights
  int block_bytes = 0;
  Meaning meaning = {};
  Piece pieces[kMaxPieces] = {};
  bool parity_signs = false;  // Every eighth sign is not stored, but makes the number of negative weights even.

  constexpr bool is_parity(Field field, int value) const {
    return parity_signs && field == Field::sign && value % 8 == 7;
  }

  // Returns where one bit of one value lies in the block, or -1 if the field has no such bit.
  constexpr int position(Field field, int value, int bit) const {
    for (const Piece& piece : pieces) {
      if (piece.field != field || !piece.covers(value)) continue;
      if (bit < piece.bits) return piece.position(value) + bit;
      bit -= piece.bits;
    }
    return -1;
  }

  constexpr Encoding encoding() const {
    Encoding result{meaning, block};
    for (const Piece& piece : pieces) {
      if (piece.bits == 0) continue;
      FieldShape& shape = result.fields[static_cast<int>(piece.field)];
      if (piece.first_value + piece.count() > shape.count) shape.count = piece.first_value + piece.count();
      if (piece.first_value == 0) shape.bits += piece.bits;
    }
    return result;
  }

  // Returns whether the pieces claim every bit of the block exactly once, which makes any rearrangement lossless.
  constexpr bool is_partition() const {
    uint8_t claimed[512] = {};
    int total = 0;
    for (const Piece& piece : pieces) {
      for (int value = piece.first_value; piece.covers(value); ++value) {
        if (is_parity(piece.field, value)) continue;
        for (int at = piece.position(value), end = at + piece.bits; at < end; ++at, ++total) {
          if (at >= 8 * block_bytes || (claimed[at / 8] >> at % 8 & 1) != 0) return false;
          claimed[at / 8] |= static_cast<uint8_t>(1 << at % 8);
        }
      }
    }
    return total == 8 * block_bytes;
  }
};

// Weight i of a Code::trits block is the leading base-3 digit of the byte code[index] * power, taken modulo 256.
struct Trit {
  int index;
  int power;
};

constexpr Trit trit_of(int weight) {
  int first_byte = 0;
  for (const int run : {32, 16, 4}) {
    if (weight < 5 * run) {
      int power = 1;
      for (int digit = 0; digit < weight / run; ++digit) power *= 3;
      return {first_byte + weight % run, power};
    }
    weight -= 5 * run;
    first_byte += run;
  }
  return {};
}

}  // namespace gllm
