// Defines how weights lie in CPU memory. The layout is the same for every ISA, and is never saved.
//
// Sixteen rows are interleaved into a row tile, so that a vector's lanes are different outputs: there are no horizontal
// sums, and scales apply as vectors. A row tile is a sequence of packed tiles, one for each block of columns.
//
//                      block 0       block 1
//     rows  0..15  | packed tile | packed tile | ...      row tile 0
//     rows 16..31  | packed tile | packed tile | ...      row tile 1
//
// One row's part of a packed tile is the block's scalars and some 32-bit words. Each of those units lies beside the
// same unit of the other rows:
//
//     | scale of rows 0..15 | min of rows 0..15 | word 0 of rows 0..15 | word 1 of rows 0..15 | ...
//
// The words hold the array fields. A quad is four consecutive values, one in each byte of a word, which is what a byte
// dot product wants. Fields are cut into planes of 8, 4, 2 and 1 bits, so that a quad never straddles two words and
// comes out with one shift and one mask for each plane. A slot is one bit of each byte; a word has eight.
//
// Everything lies in the order in which a kernel reads it, or hardware prefetchers would lose track. The fields that
// serve several weights come first, then all planes of the first k-step's weights, then the second's, and so on.
//
// Floating-point codes need no quads, so the rows interleave them one by one, or in pairs for bf16, which is what a
// bf16 dot product wants. A format of plain floats has packed tiles of 32 columns, and a row's last is padded with
// zeros.
//
// A grid's code stands for several weights, and GridOrder says which of those form a quad.
#pragma once

#include <cstdint>

#include "gllm/operands.h"

namespace gllm::cpu {

inline constexpr int kTileRows = 16;
inline constexpr int kStep = 32;  // A k-step is the columns of one iteration of a microkernel's main loop.

struct Plane {
  int bits = 0;
  int first_bit = 0;   // within the value
  int first_slot = 0;  // within the packed tile
  int step_slots = 0;  // The next k-step's quads lie this many slots later.
};

// A kernel looks up a 16-bit entry for each code of a grid, so a lane holds the entries of two codes, and each of its
// bytes holds several weights. A quad takes one weight from each byte, which needs no moves between bytes. Its columns
// are then not consecutive, so the activations and the signs are put into the same order.
struct GridOrder {
  int width;  // A code stands for this many weights: 4 or 8.

  constexpr int entry_quads() const { return width / 2; }

  // Returns 4 * quad + byte, for a column of a k-step.
  constexpr int place_of(int column) const {
    const int in_pair = column % (2 * width);
    return column - in_pair + in_pair % entry_quads() * 4 + in_pair / entry_quads();
  }

  // An even quad and the next one come from the low and the high nibbles of the same bytes. Their weights begin at this
  // bit of a nibble.
  constexpr int level_bit(int quad) const { return quad % entry_quads() / 2 * 2; }

  // The signs of two such quads lie four slots apart. With a width of 8, they also avoid their own weights' bits, so
  // that the two can be merged without a shift.
  constexpr int sign_slot(int quad) const { return quad % 2 * 4 + quad / 4 + (quad / 2 % 2 == 0 ? 2 : 0); }
};

struct Layout {
  static constexpr int kMaxPlanes = 5;  // There are four widths, and an empty plane ends the list.

  Encoding encoding;
  int columns = 0;    // A packed tile has this many columns.
  int row_bytes = 0;  // A packed tile has this many bytes for each row.
  int words = 0;
  int unit_bytes = 4;  // The rows interleave their words in pieces of this size.
  Plane planes[kFieldCount][kMaxPlanes] = {};
  // These count bytes within one row's part, as if its words came before its scalars.
  int scalar_offsets[kFieldCount] = {};

  constexpr explicit Layout(const Encoding& source)
      : encoding(source), columns(source.code == Code::floating ? kStep : source.block) {
    int slot = 0, step_slots = 0;
    for (const Field field : kFields) {
      if (is_per_weight(field)) step_slots += kStep / 4 * encoding[field].bits;
      if (!is_per_weight(field) && encoding[field].count > 1) add_planes(field, encoding[field].count, 0, slot);
    }
    slot = static_cast<int>(round_up(slot, 8));
    words = (slot + columns / kStep * step_slots) / 8;
    for (const Field field : kFields) {
      if (is_per_weight(field)) add_planes(field, kStep, step_slots, slot);
    }
    if (!encoding.is_integer()) {
      words = columns * encoding[Field::code].bits / 32;
      if (encoding.dtype != DType::bf16) unit_bytes = encoding[Field::code].bits / 8;
    }
    row_bytes = 4 * words;
    for (const Field field : kFields) {
      if (!is_scalar(field)) continue;
      scalar_offsets[static_cast<int>(field)] = row_bytes;
      row_bytes += encoding[field].bits / 8;
    }
  }

  constexpr bool is_scalar(Field field) const { return field != Field::code && encoding[field].count == 1; }
  constexpr GridOrder grid_order() const { return {encoding.block / encoding[Field::code].count}; }
  constexpr int place_of(int column) const { return encoding.is_grid() ? grid_order().place_of(column) : column; }

  constexpr int blocks() const { return columns / encoding.block; }
  constexpr int packed_tile_bytes() const { return kTileRows * row_bytes; }
  constexpr int64_t row_tile_bytes(int64_t matrix_columns) const {
    return ceil_div(matrix_columns, columns) * packed_tile_bytes();
  }
  constexpr Plane plane(Field field, int index) const { return planes[static_cast<int>(field)][index]; }
  constexpr int scalar_offset(Field field) const { return scalar_offsets[static_cast<int>(field)]; }

  // Returns where, in a packed tile, the 16 rows keep the unit that lies at `offset` in one row's part.
  constexpr int unit_start(int offset) const { return (offset + row_bytes - 4 * words) % row_bytes * kTileRows; }

  // Returns where one bit of one value lies in one row's part of a packed tile. For plain floats, `value` counts
  // blocks.
  constexpr int position(Field field, int value, int bit) const {
    if (encoding[field].count == 1) return 8 * scalar_offset(field) + value * encoding[field].bits + bit;
    if (encoding.is_grid()) value = reordered(field, value);
    int index = 0;
    while (bit >= plane(field, index).first_bit + plane(field, index).bits) ++index;
    const Plane holder = plane(field, index);
    const int step = is_per_weight(field) ? value / kStep : 0;
    const int quad = (value - step * kStep) / 4;
    const int slot = holder.first_slot + step * holder.step_slots + quad * holder.bits + bit - holder.first_bit;
    return slot / 8 * 32 + value % 4 * 8 + slot % 8;
  }

 private:
  constexpr bool is_per_weight(Field field) const {
    return encoding[field].count == encoding.block && encoding.block > 1;
  }

  // A quad of a grid's codes is stored as 0, 2, 1, 3, so that its even bytes are one pair and its odd bytes the next.
  constexpr int reordered(Field field, int value) const {
    if (field == Field::code) return value / 4 * 4 + value % 2 * 2 + value / 2 % 2;
    if (!is_per_weight(field)) return value;
    const int place = place_of(value % kStep);
    return value / kStep * kStep + 4 * grid_order().sign_slot(place / 4) + place % 4;
  }

  constexpr void add_planes(Field field, int values, int step_slots, int& slot) {
    Plane* plane = planes[static_cast<int>(field)];
    for (int bits = 8, first_bit = 0; bits > 0; bits /= 2) {
      if ((encoding[field].bits & bits) == 0) continue;
      slot = static_cast<int>(round_up(slot, bits));
      *plane++ = {bits, first_bit, slot, step_slots};
      first_bit += bits;
      slot += values / 4 * bits;
    }
  }
};

template <FormatId Id>
inline constexpr Layout kLayout(kEncoding<Id>);
inline constexpr auto kLayouts = for_all_formats([](auto id) { return kLayout<id()>; });

}  // namespace gllm::cpu
