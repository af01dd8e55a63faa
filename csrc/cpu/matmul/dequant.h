// Dequantizes one packed tile of layout.h, for the kLanes rows of one vector.
#pragma once

#include "cpu/isa/bytes.h"
#include "cpu/isa/convert.h"
#include "cpu/matmul/integer_form.h"

namespace gllm::cpu::GLLM_ISA {

template <const Layout& L>
class Dequantizer {
  static constexpr Encoding E = L.encoding;

 public:
  // An E4M3 code has the bits of an f16 that is this many times smaller.
  static constexpr float kElementUnit = E.code == Code::e4m3 || E.dtype == DType::e4m3 ? 256 : 1;

  Dequantizer(const uint8_t* packed_tile, int first_row) : packed_tile_(packed_tile), first_row_(first_row) {}

  // Returns the values of columns 4 * quad to 4 * quad + 3 of a k-step, each plus Bias, modulo 256. IQ grids and
  // ternary weights are left to dequant_grid.h.
  template <int Bias>
  Words values(int step, int quad) const {
    if constexpr (E.code == Code::table) {
      return shuffle(repeat(kTable<Bias>.entries), per_weight<Field::code>(step, quad));
    } else {
      return plus<Bias - E.zero>(per_weight<Field::code>(step, quad));
    }
  }

  // Returns one column of floating-point codes, before their scale, and divided by kElementUnit.
  Floats element(int step, int column) const {
    constexpr int bytes = kShape<Field::code>.bits / 8, start = L.unit_start(0);
    const uint8_t* codes = packed_tile_ + start + ptrdiff_t{step} * (kStep * kTileRows * bytes);
    if constexpr (bytes == 1) {
      // One vector of f16 serves two of f32.
      const int index = column * kTileRows + first_row_, in_pair = index % (2 * kLanes);
      const Shorts halves = fp8_as_f16(extend_i8(codes + (index - in_pair)));
      return load_f16(reinterpret_cast<const uint16_t*>(&halves) + in_pair);
    } else if constexpr (E.dtype == DType::bf16) {
      return as<Floats>(column % 2 == 0 ? word(column / 2) << 16 : word(column / 2) & 0xffff0000);
    } else {
      return load_floats<E.dtype>(codes + (column * kTileRows + first_row_) * bytes);
    }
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
    if constexpr (E.dtype == DType::e8m0) {
      return half_of_e8m0(widen_u8(scalar_at<Field::scale>())) * (2 * power_of_two);
    } else if constexpr (E.has(Field::scale)) {
      return load_floats<E.dtype>(scalar_at<Field::scale>()) * power_of_two;
    } else {
      return splat(power_of_two);
    }
  }

  Ints sub_scale(int group) const {
    const Words quad = sub_scales(group / 4);
    return kHasSignedSubScales ? signed_byte(quad, group % 4) : as<Ints>(unsigned_byte(quad, group % 4));
  }

  // Returns the sub-scale in both 16-bit halves of each lane.
  Words paired_sub_scale(int group) const {
    const Words quad = sub_scales(group / 4);
    if constexpr (!kHasSignedSubScales) return broadcast_byte(quad, group % 4, 0x00ff00ff);
    return as<Words>(as<SignedShorts>(broadcast_byte(quad, group % 4, 0xff00ff00)) >> 8);
  }

  Floats zero() const { return to_float(widen_u8(scalar_at<Field::zero>()) & ((1 << kShape<Field::code>.bits) - 1)); }

  // Returns one byte of a quad of values, before its scale.
  static Floats value(Words quad, int byte) {
    constexpr bool is_unsigned = E.has(Field::zero) || (E.has(Field::min) && kShape<Field::code>.bits == 8);
    return is_unsigned ? to_float(unsigned_byte(quad, byte)) : to_float(signed_byte(quad, byte));
  }

  Floats offset(int group) const {
    const Floats min = load_floats<E.dtype>(scalar_at<Field::min>());
    if constexpr (E.has(Field::sub_min)) {
      return -min * to_float(unsigned_byte(field<Field::sub_min>(group / 4), group % 4));
    }
    return min;
  }

  const uint8_t* word_at(ptrdiff_t index) const {
    constexpr int start = L.unit_start(0);
    return packed_tile_ + start + (index * kTileRows + first_row_) * 4;
  }
  Words word(ptrdiff_t index) const { return load<Words>(word_at(index)); }

  // Returns a quad of a field that has a value for each weight. A k-step fills whole words, so only the address depends
  // on `step`.
  template <Field F, int Index = 0>
  Words per_weight(int step, int quad, int first_bit = 0) const {
    constexpr Plane plane = L.plane(F, Index);
    static_assert(plane.first_slot % 8 == 0);
    const int slot = plane.first_slot + quad * plane.bits;
    const Words part =
        extract(word(slot / 8 + ptrdiff_t{step} * (plane.step_slots / 8)), slot % 8, plane.bits, first_bit);
    if constexpr (L.plane(F, Index + 1).bits > 0)
      return part | per_weight<F, Index + 1>(step, quad, first_bit + plane.bits);
    return part;
  }

  // Returns a quad of any field. Of each value, it gives the byte that starts with plane Index.
  template <Field F, int Index = 0>
  Words field(int quad) const {
    constexpr Plane plane = L.plane(F, Index);
    const unsigned slot = plane.first_slot + quad * plane.bits;
    const Words part = extract(word(slot / 8), slot % 8, plane.bits, plane.first_bit % 8);
    if constexpr (plane.bits < 8 && L.plane(F, Index + 1).bits > 0) return part | field<F, Index + 1>(quad);
    return part;
  }

 private:
  template <Field F>
  static constexpr FieldShape kShape = E[F];

  static constexpr bool kHasSignedSubScales = E.sub_scale == SubScale::twos_complement || E.sub_zero > 0;

  template <int Bias>
  static constexpr ByteTable kTable = [] {
    ByteTable table{};
    const CodebookView codebook = codebook_of(E.codebook);
    for (int i = 0; i < codebook.size; ++i) table.entries[i] = static_cast<int8_t>(codebook.values[i] + Bias);
    return table;
  }();

  template <Field F>
  const uint8_t* scalar_at() const {
    constexpr int start = L.unit_start(L.scalar_offset(F));
    return packed_tile_ + start + first_row_ * (kShape<F>.bits / 8);
  }

  // Takes codes whose signs have been extended. Going through f16 converts subnormals at full speed, where a multiply
  // would take Intel's cores some 150 cycles.
  static Shorts fp8_as_f16(Shorts codes) {
    if constexpr (E.code == Code::e5m2) return codes << 8;
    // Bit 14 holds a copy of the sign. Plain E4M3 may be NaN, which alone gives a carry into that bit.
    const Shorts shifted = codes << 7;
    return E.code == Code::e4m3 ? shifted & 0xbfff : shifted ^ ((shifted + 0x80) & 0x4000);
  }

  // Moves `bits` bits of each byte from one position to another, and clears the rest.
  static Words extract(Words bytes, unsigned from, int bits, unsigned to) {
    const uint32_t mask = repeat_byte((1 << bits) - 1);
    if (!__builtin_constant_p(from)) return (bytes >> from & mask) << to;
    return (from >= to ? bytes >> (from - to) : bytes << (to - from)) & mask << to;
  }

  Words sub_scales(int quad) const {
    const Words fields = field<Field::sub_scale>(quad);
    return E.sub_scale == SubScale::odd ? fields << 1 | repeat_byte(1) : plus<-E.sub_zero>(fields);
  }

  const uint8_t* packed_tile_;
  int first_row_;
};

}  // namespace gllm::cpu::GLLM_ISA
