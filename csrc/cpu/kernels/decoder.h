// Decodes one record of layout.h, for the kLanes rows of one vector.
#pragma once

#include "cpu/kernels/bytes.h"
#include "cpu/kernels/form.h"
#include "cpu/kernels/reals.h"

namespace gllm::cpu::GLLM_ISA {

template <const Layout& L>
class Decoder {
  static constexpr Encoding E = L.encoding;

 public:
  Decoder(const uint8_t* record, int first_row) : record_(record), first_row_(first_row) {}

  // The values of columns 4 * quad to 4 * quad + 3 of a step, each plus Bias, modulo 256.
  template <int Bias>
  Words values(int step, int quad) const {
    if constexpr (E.code == Code::table) {
      return shuffle(repeat(kTable<Bias>.entries), per_weight<Field::code>(step, quad));
    } else if constexpr (E.code == Code::signed_grid) {
      const auto negative = as<Bytes>(as<Bytes>(per_weight<Field::sign>(step, quad)) != 0);
      return plus<Bias>(as<Words>((as<Bytes>(grid_entry(step, quad)) ^ negative) - negative));
    } else if constexpr (E.code == Code::shifted_grid) {
      const int sign = (step * kStep + 4 * quad) / (E.block / kShape<Field::sign>.count);
      const Words negative = -unsigned_byte(field<Field::sign>(sign / 4), sign % 4);
      return plus<Bias>(add_bytes(grid_entry(step, quad), negative | in_each_byte(1)));
    } else if constexpr (E.code == Code::trits) {
      return plus<Bias - E.zero>(trits(kTrits.of_quad[step * kStepQuads + quad]));
    } else {
      return plus<Bias - E.zero>(per_weight<Field::code>(step, quad));
    }
  }

  // One column of a floating-point record.
  Floats element(int column) const {
    constexpr int bytes = kShape<Field::code>.bits / 8;
    return load_reals<E.real>(unit(column * bytes, bytes));
  }

  // A group's scale is the block's times its own.
  Floats scale(int group) const {
    if constexpr (has_integer_sub_scales(E)) {
      return block_scale() * to_float(sub_scale(group));
    } else if constexpr (E.has(Field::sub_scale)) {
      const Words bits = unsigned_byte(field<Field::sub_scale>(group / 4), group % 4);
      return block_scale() * (bits == 0x7f ? Floats{} : e4m3_magnitude(bits));
    } else {
      return block_scale();
    }
  }

  Floats block_scale() const {
    constexpr float power_of_two = 1.0f / static_cast<float>(1 << -E.exponent);
    if constexpr (E.real == Real::e8m0) {
      constexpr int offset = L.scalar_offset(Field::scale);
      return half_of_e8m0(widen_u8(unit(offset, 1))) * (2 * power_of_two);
    } else if constexpr (E.has(Field::scale)) {
      return scalar<Field::scale, E.real>() * power_of_two;
    } else {
      return splat(power_of_two);
    }
  }

  Ints sub_scale(int group) const {
    const Words quad = sub_scales(group / 4);
    return kHasSignedSubScales ? signed_byte(quad, group % 4) : as<Ints>(unsigned_byte(quad, group % 4));
  }

  // The same, in both 16-bit halves of each lane.
  Words paired_sub_scale(int group) const {
    const Words quad = sub_scales(group / 4);
    if constexpr (!kHasSignedSubScales) return spread_byte(quad, group % 4, 0x00ff00ff);
    return as<Words>(as<SignedShorts>(spread_byte(quad, group % 4, 0xff00ff00)) >> 8);
  }

  Floats zero() const {
    constexpr int offset = L.scalar_offset(Field::zero);
    return to_float(widen_u8(unit(offset, 1)) & ((1 << kShape<Field::code>.bits) - 1));
  }

  // One column of a step, before its scale. An FP8 number becomes an f32 by a shift, and a power of two.
  Floats value(int step, int column) const {
    const Words quad = values<0>(step, column / 4);
    if constexpr (E.is_fp8()) {
      constexpr int shift = E.code == Code::e4m3 ? 4 : 3;
      const Words bits =
          as<Words>(as<Ints>(quad << (24 - column % 4 * 8)) >> shift) & (0x80000000 | 0x7f000000 >> shift);
      return as<Floats>(bits) * (E.code == Code::e4m3 ? 0x1p120f : 0x1p112f);
    }
    return E.has(Field::zero) ? to_float(unsigned_byte(quad, column % 4)) : to_float(signed_byte(quad, column % 4));
  }

  Floats offset(int group) const {
    const Floats min = scalar<Field::min, Real::f16>();
    if constexpr (E.has(Field::sub_min)) {
      return -min * to_float(unsigned_byte(field<Field::sub_min>(group / 4), group % 4));
    }
    return min;
  }

 private:
  template <Field F>
  static constexpr FieldShape kShape = E[F];

  static constexpr bool kHasSignedSubScales = E.sub_scale == SubScale::twos_complement || E.sub_zero > 0;

  struct Table {
    int8_t entries[16];
  };
  template <int Bias>
  static constexpr Table kTable = [] {
    Table table{};
    const CodebookView codebook = codebook_of(E.codebook);
    for (int i = 0; i < codebook.size; ++i) table.entries[i] = static_cast<int8_t>(codebook.values[i] + Bias);
    return table;
  }();

  struct Trits {
    Trit of_quad[64];
  };
  static constexpr Trits kTrits = [] {
    Trits all{};
    for (int quad = 0; quad < 64; ++quad) all.of_quad[quad] = trit_of(4 * quad);
    return all;
  }();

  template <int Addend>
  static Words plus(Words bytes) {
    return Addend == 0 ? bytes : add_bytes(bytes, splat(in_each_byte(Addend)));
  }

  const uint8_t* unit(ptrdiff_t offset, int bytes) const { return record_ + offset * kTileRows + first_row_ * bytes; }
  Words word(ptrdiff_t index) const { return load<Words>(unit(4 * index, 4)); }

  template <Field F, Real Type>
  Floats scalar() const {
    constexpr int offset = L.scalar_offset(F);
    return load_reals<Type>(unit(offset, kShape<F>.bits / 8));
  }

  // Moves some bits of each byte from one place to another, and clears the rest.
  static Words extract(Words bytes, unsigned from, int bits, unsigned to) {
    const uint32_t mask = in_each_byte((1 << bits) - 1);
    if (!__builtin_constant_p(from)) return (bytes >> from & mask) << to;
    return (from >= to ? bytes >> (from - to) : bytes << (to - from)) & mask << to;
  }

  // A quad of a field with a value for each weight. A step fills whole words, so only the address depends on it.
  template <Field F, int Index = 0>
  Words per_weight(int step, int quad) const {
    constexpr Plane plane = L.plane(F, Index);
    static_assert(plane.first_slot % 8 == 0);
    const int slot = plane.first_slot + quad * plane.bits;
    const Words part = extract(word(slot / 8 + ptrdiff_t{step} * plane.bits), slot % 8, plane.bits, plane.first_bit);
    if constexpr (L.plane(F, Index + 1).bits > 0) return part | per_weight<F, Index + 1>(step, quad);
    return part;
  }

  // A quad of any field: the byte of each value that starts with plane Index.
  template <Field F, int Index = 0>
  Words field(int quad) const {
    constexpr Plane plane = L.plane(F, Index);
    const unsigned slot = plane.first_slot + quad * plane.bits;
    const Words part = extract(word(slot / 8), slot % 8, plane.bits, plane.first_bit % 8);
    if constexpr (plane.bits < 8 && L.plane(F, Index + 1).bits > 0) return part | field<F, Index + 1>(quad);
    return part;
  }

  Words sub_scales(int quad) const {
    const Words fields = field<Field::sub_scale>(quad);
    return E.sub_scale == SubScale::odd ? fields << 1 | in_each_byte(1) : plus<-E.sub_zero>(fields);
  }

  Words grid_entry(int step, int quad) const {
    constexpr int width = E.block / kShape<Field::code>.count;
    constexpr CodebookView grid = codebook_of(E.codebook);
    const int code = 4 * quad / width;  // of this step
    const int holder = step * (kStepQuads / width) + code / 4;
    Words index = unsigned_byte(field<Field::code>(holder), code % 4);
    if constexpr (kShape<Field::code>.bits > 8) index |= unsigned_byte(field<Field::code, 1>(holder), code % 4) << 8;
    return gather<width>(grid.values + 4 * quad % width, index);
  }

  // Bytes are multiplied in the high halves of 16-bit lanes, where they wrap as bytes do.
  Words trits(Trit trit) const {
    const auto pairs = as<Shorts>(word(trit.index / 4));
    const auto power = static_cast<uint16_t>(trit.power);
    const auto fraction = as<Bytes>((pairs & 0xff00) * power | (pairs * power & 0x00ff));
    return as<Words>(-((fraction > 85) + (fraction > 170)));
  }

  const uint8_t* record_;
  int first_row_;
};

}  // namespace gllm::cpu::GLLM_ISA
