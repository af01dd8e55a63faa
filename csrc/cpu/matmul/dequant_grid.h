// Dequantizes the codes that stand for several weights each: IQ grids and ternary weights.
//
// Gathers cost up to two cycles a lane. So a grid's entries are packed into 16 bits, which each ISA looks up in its own
// best way, for a whole packed tile at once. Each weight's field of an entry then joins its sign in a nibble, which
// indexes a 16-byte LUT.
//
//     code --- look_up ---> 4 or 8 level indices --+
//                                                  +--- lut16 ---> a byte for each weight
//     signs ---------------------------------------+
#pragma once

#include <type_traits>

#include "cpu/matmul/dequant.h"

namespace gllm::cpu::GLLM_ISA {

// Levels collects the few distinct numbers that a grid's entries are made of.
struct Levels {
  int8_t values[8] = {};
  int count = 0;

  constexpr int index_of(int8_t value) {
    int place = 0;
    while (place < count && values[place] != value) ++place;
    if (place == count) values[count++] = value;
    return place;
  }
};

// An entry holds each column's index among the levels, where GridOrder puts it.
template <Codebook Book, GridOrder Order>
struct PackedGrid {
  static constexpr int kSize = codebook_of(Book).size / Order.width;

  alignas(kCacheLine) uint16_t entries[kSize] = {};
  uint8_t low_bytes[kSize] = {};
  uint8_t high_bytes[kSize] = {};
  Levels levels;

  constexpr PackedGrid() {
    const int8_t* values = codebook_of(Book).values;
    for (int code = 0; code < kSize; ++code) {
      for (int column = 0; column < Order.width; ++column) {
        const int quad = Order.place_of(column) / 4, byte = Order.place_of(column) % 4;
        entries[code] |= levels.index_of(*values++) << (8 * byte + quad % 2 * 4 + Order.level_bit(quad));
      }
      low_bytes[code] = entries[code] & 0xff;
      high_bytes[code] = entries[code] >> 8;
    }
  }
};

template <Codebook Book, GridOrder Order>
inline constexpr PackedGrid<Book, Order> kPackedGrid;

// A Grid holds the entries of one packed tile, for the kLanes rows of one vector.
template <const Layout& L>
class Grid {
  static constexpr Encoding E = L.encoding;
  static constexpr GridOrder kOrder = L.grid_order();
  static constexpr int kCodeQuads = E[Field::code].count / 4;
  static constexpr const auto& kGrid = kPackedGrid<E.codebook, kOrder>;

 public:
  // It is not inlined, so that all of a format's microkernels share it.
  [[gnu::noinline, gnu::flatten]] void expand(Dequantizer<L> dequantizer) {
    GLLM_UNROLL
    for (int index = 0; index < kCodeQuads; ++index) {
      Words low = dequantizer.template field<Field::code>(index), high{};
      if constexpr (E[Field::code].bits > 8) high = dequantizer.template field<Field::code, 1>(index);
#ifdef GLLM_AVX512_VBMI
      const Words codes = low;
      low = gather_u8<kGrid.kSize>(kGrid.low_bytes, codes, high);
      high = gather_u8<kGrid.kSize>(kGrid.high_bytes, codes, high);
#endif
      pairs_[index][0] = (as<Shorts>(low) & 0x00ff) | as<Shorts>(high) << 8;
      pairs_[index][1] = as<Shorts>(low) >> 8 | (as<Shorts>(high) & 0xff00);
    }
#ifndef GLLM_AVX512_VBMI
    gather_u16<kGrid.kSize>(kGrid.entries, pairs_, kCodeQuads);
#endif
  }

  // Returns a quad's values plus Bias, modulo 256.
  template <int Bias>
  Words values(const Dequantizer<L>& dequantizer, int step, int quad) const {
    const int pair = quad / kOrder.entry_quads(), even = quad / 2 * 2;
    const auto entries = as<Words>(pairs_[step * (kStepQuads / kOrder.width) + pair / 2][pair % 2]);
    const Words own_signs = signs(dequantizer, step, even);
    const Words nibbles = kOrder.width == 4             ? select_bits<0x77777777>(entries, own_signs)
                          : kOrder.level_bit(even) == 0 ? select_bits<0x33333333>(entries, own_signs)
                                                        : select_bits<0xcccccccc>(entries, own_signs);
    return lut16(kTables<Bias>.of_quad[even].entries, quad == even ? nibbles : nibbles >> 4);
  }

 private:
  static constexpr int sign_bit(int even_quad) { return kOrder.width == 4 ? 3 : kOrder.sign_slot(even_quad); }

  // Returns the signs of an even quad and the next, at sign_bit() of each nibble.
  static Words signs(const Dequantizer<L>& dequantizer, int step, int quad) {
    if constexpr (E.code == Code::signed_grid) {
      constexpr Plane plane = L.plane(Field::sign, 0);
      static_assert(plane.first_slot % 8 == 0 && plane.step_slots == 8);
      return dequantizer.word(plane.first_slot / 8 + step) << (sign_bit(quad) - kOrder.sign_slot(quad));
    } else {
      // Each code has a sign, or else each k-step has.
      constexpr bool is_of_code = E[Field::sign].count == E[Field::code].count;
      const auto flags = as<Bytes>(dequantizer.template field<Field::sign>(is_of_code ? step : step / 4));
      const uint32_t bytes = is_of_code ? 0x01010000 + repeat_byte(quad / 4 * 2) : repeat_byte(step % 4);
      return shuffle(as<Words>(-flags), lane_starts() + bytes);
    }
  }

  struct Tables {
    ByteTable of_quad[kStepQuads];
  };

  template <int Bias>
  static constexpr Tables kTables = [] {
    Tables tables{};
    for (int quad = 0; quad < kStepQuads; quad += 2) {
      for (int nibble = 0; nibble < 16; ++nibble) {
        const int level = int{kGrid.levels.values[nibble >> kOrder.level_bit(quad) & (kOrder.width == 4 ? 7 : 3)]};
        const int sign = (nibble >> sign_bit(quad) & 1) != 0 ? -1 : 1;
        const int value = E.code == Code::signed_grid ? sign * level : level + sign;
        tables.of_quad[quad].entries[nibble] = static_cast<int8_t>(Bias + value);
      }
    }
    return tables;
  }();

  Shorts pairs_[kCodeQuads][2];
};

// Trits holds the digits of one packed tile of ternary weights, for the kLanes rows of one vector.
template <const Layout& L>
class Trits {
 public:
  // Multiplying a byte by 3 carries out its leading base-3 digit and keeps the others. The three sections of bytes are
  // those of trit_of.
  [[gnu::noinline, gnu::flatten]] void expand(Dequantizer<L> dequantizer) {
    Words* __restrict quads = digits_;
    int word = 0;
    GLLM_UNROLL
    for (const int section_words : {8, 4, 1}) {
      const int digits = section_words == 1 ? 4 : 5;
#pragma GCC unroll 1
      for (int index = 0; index < section_words; ++index) {
        const auto pairs = as<Shorts>(dequantizer.template field<Field::code>(word++));
        Shorts low = pairs, high = pairs >> 8;
        GLLM_UNROLL
        for (int digit = 0; digit < digits; ++digit) {
          low = (low & 0xff) * 3, high = (high & 0xff) * 3;
          quads[digit * section_words + index] = as<Words>(low >> 8 | (high & 0xff00));
        }
      }
      quads += ptrdiff_t{5} * section_words;
    }
  }

  template <int Bias>
  Words values(const Dequantizer<L>& /*dequantizer*/, int step, int quad) const {
    return plus<Bias - L.encoding.zero>(digits_[step * kStepQuads + quad]);
  }

 private:
  Words digits_[L.columns / 4];
};

// Any other code is dequantized where it is used.
template <const Layout& L>
struct PlainCodes {
  void expand(Dequantizer<L> /*dequantizer*/) {}

  template <int Bias>
  Words values(const Dequantizer<L>& dequantizer, int step, int quad) const {
    return dequantizer.template values<Bias>(step, quad);
  }
};

template <const Layout& L>
using Codes = std::conditional_t<L.encoding.is_grid(), Grid<L>,
                                 std::conditional_t<L.encoding.code == Code::trits, Trits<L>, PlainCodes<L>>>;

}  // namespace gllm::cpu::GLLM_ISA
