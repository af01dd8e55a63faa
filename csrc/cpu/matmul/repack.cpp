// A format and its layout each say where every bit lies, so repacking is a permutation of bits. Bits that go from one
// word to another by the same distance travel together, as one rotate and mask. The same moves, reversed, unpack.
#include "cpu/matmul/repack.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>
#include <vector>

#include "cpu/matmul/layout.h"
#include "cpu/runtime/threads.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace gllm::cpu {
namespace {

constexpr int kMaxWords = 80;  // This bounds a block, and one row's part of a packed tile.
static_assert(std::ranges::all_of(kLayouts,
                                  [](const Layout& layout) { return layout.row_bytes + 4 <= 4 * kMaxWords; }));

struct Move {
  int block_word;
  int tile_word;
  int rotation;
  bool is_derived;  // The move adds into a parity bit, which the format does not store.
  uint32_t mask;    // It applies to the packed tile's word.
};

// A Unit is a word, a floating-point code or a scalar, which the packed tile interleaves across rows.
struct Unit {
  int offset;  // within one row's part
  int bytes;
  int start;  // within the packed tile
};

class Plan {
 public:
  explicit Plan(FormatId id)
      : format_(kFormats[id]), layout_(kLayouts[id]), lead_(-format_.position(Field::code, 0, 0) / 8 & 3) {
    for (int offset = 0; offset < 4 * layout_.words; offset += layout_.unit_bytes) add_unit(offset, layout_.unit_bytes);
    for (const Field field : kFields) {
      const auto [count, bits] = layout_.encoding[field];
      if (layout_.is_scalar(field)) add_unit(layout_.scalar_offset(field), bits / 8);
      for (int block = 0; block < layout_.blocks(); ++block) {
        for (int value = 0; value < count; ++value) add_value(field, block, value, bits);
      }
    }
  }

  // Fills one packed tile from `bytes` of blocks in each of `rows` rows, which lie `stride` apart.
  void pack(const uint8_t* blocks, int64_t stride, int rows, int64_t bytes, uint8_t* packed_tile) const {
    uint32_t from[kMaxWords][kTileRows];
    uint32_t to[kMaxWords][kTileRows];
    const int block_words = (lead_ + source_bytes() + 3) / 4;
    uint32_t staged[kMaxWords];
    std::fill_n(staged, block_words, 0);
    for (int row = 0; row < kTileRows; ++row) {
      if (row < rows) std::memcpy(reinterpret_cast<uint8_t*>(staged) + lead_, blocks + row * stride, bytes);
      if (row == rows) std::fill_n(staged, block_words, 0);
      for (int word = 0; word < block_words; ++word) from[word][row] = staged[word];
    }

    std::memset(to, 0, sizeof(to[0]) * ((layout_.row_bytes + 3) / 4));
    for (const Move move : moves_) {
#pragma omp simd
      for (int row = 0; row < kTileRows; ++row) {
        const uint32_t word = from[move.block_word][row];
        to[move.tile_word][row] ^= (word << move.rotation | word >> 1 >> (31 - move.rotation)) & move.mask;
      }
    }

    const int whole_words = layout_.unit_bytes == 4 ? layout_.words : 0;
    std::memcpy(packed_tile + layout_.unit_start(0), to, sizeof(to[0]) * whole_words);
    for (const Unit unit : units_ | std::views::drop(whole_words)) {
      if (unit.bytes == 4) interleave<uint32_t>(to[unit.offset / 4], unit, packed_tile);
      if (unit.bytes == 2) interleave<uint16_t>(to[unit.offset / 4], unit, packed_tile);
      if (unit.bytes == 1) interleave<uint8_t>(to[unit.offset / 4], unit, packed_tile);
    }
  }

  void unpack(const uint8_t* packed_tile, int row, int64_t bytes, uint8_t* blocks) const {
    uint32_t from[kMaxWords];
    uint32_t to[kMaxWords];
    from[layout_.row_bytes / 4] = 0;
    std::fill_n(to, (lead_ + source_bytes() + 3) / 4, 0);
    for (const Unit unit : units_) {
      copy_unit(reinterpret_cast<uint8_t*>(from) + unit.offset, packed_tile + position(unit, row), unit.bytes);
    }
    for (const Move move : moves_) {
      if (!move.is_derived) to[move.block_word] |= std::rotr(from[move.tile_word] & move.mask, move.rotation);
    }
    std::memcpy(blocks, reinterpret_cast<uint8_t*>(to) + lead_, bytes);
  }

  int source_bytes() const { return layout_.blocks() * format_.block_bytes; }

 private:
  static int position(Unit unit, int row) { return unit.start + row * unit.bytes; }

  // Writes one unit of all rows, from the words that hold it.
  template <class Content>
  static void interleave(const uint32_t* words, Unit unit, uint8_t* packed_tile) {
    Content contents[kTileRows];
    for (int row = 0; row < kTileRows; ++row) contents[row] = static_cast<Content>(words[row] >> unit.offset % 4 * 8);
    std::memcpy(packed_tile + unit.start, contents, sizeof(contents));
  }

  // Constant sizes turn into single loads and stores.
  static void copy_unit(void* to, const void* from, int bytes) {
    if (bytes == 4) std::memcpy(to, from, 4);
    if (bytes == 2) std::memcpy(to, from, 2);
    if (bytes == 1) std::memcpy(to, from, 1);
  }

  void add_unit(int offset, int bytes) { units_.push_back({offset, bytes, layout_.unit_start(offset)}); }

  void add_value(Field field, int block, int value, int bits) {
    const int block_start = 8 * (lead_ + block * format_.block_bytes);
    const bool is_parity = format_.is_parity(field, value);
    for (int bit = 0; bit < bits; ++bit) {
      const int to = layout_.position(field, block + value, bit);  // Either `block` or `value` is always 0.
      if (!is_parity) add_bit(block_start + format_.position(field, value, bit), to, false);
      for (int before = 1; is_parity && before < 8; ++before) {
        add_bit(block_start + format_.position(field, value - before, bit), to, true);
      }
    }
  }

  void add_bit(int from, int to, bool is_derived) {
    const Move move{from / 32, to / 32, (to - from) & 31, is_derived, 1u << to % 32};
    const auto same = std::ranges::find_if(moves_, [&](const Move& other) {
      return other.block_word == move.block_word && other.tile_word == move.tile_word &&
             other.rotation == move.rotation && other.is_derived == is_derived;
    });
    if (same == moves_.end()) {
      moves_.push_back(move);
    } else {
      same->mask |= move.mask;
    }
  }

  const Format& format_;
  const Layout& layout_;
  int lead_;  // This many bytes of padding align the block's codes to words, which halves the moves.
  std::vector<Move> moves_;
  std::vector<Unit> units_;
};

const Plan& plan_of(FormatId format) {
  static constexpr auto kPlans = for_all_formats([](auto id) {
    return +[]() -> const Plan& {
      static const Plan plan(decltype(id)::value);
      return plan;
    };
  });
  return kPlans[format]();
}

}  // namespace

void ask_for_huge_pages([[maybe_unused]] uint8_t* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr int64_t kHugePage = 2 << 20;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  const int64_t length = (bytes - skipped) / kHugePage * kHugePage;
  if (length > 0) madvise(data + skipped, length, MADV_HUGEPAGE);  // This is only advice, so a refusal is harmless.
#endif
}

int64_t packed_bytes(FormatId format, int64_t rows, int64_t columns) {
  return ceil_div(rows, kTileRows) * kLayouts[format].row_tile_bytes(columns);
}

void pack(const uint8_t* blocks, FormatId format, int64_t rows, int64_t columns, uint8_t* packed, int threads) {
  const Plan& plan = plan_of(format);
  const Layout& layout = kLayouts[format];
  const int64_t stride = row_bytes(format, columns);
  ask_for_huge_pages(packed, packed_bytes(format, rows, columns));
  parallel_for(ceil_div(rows, kTileRows), threads_for(rows * columns, threads), [&](int64_t row_tile) {
    const auto tile_rows = static_cast<int>(std::min<int64_t>(kTileRows, rows - row_tile * kTileRows));
    uint8_t* packed_tile = packed + row_tile * layout.row_tile_bytes(columns);
    for (int64_t done = 0; done < stride; done += plan.source_bytes(), packed_tile += layout.packed_tile_bytes()) {
      const int64_t bytes = std::min<int64_t>(plan.source_bytes(), stride - done);
      plan.pack(blocks + row_tile * kTileRows * stride + done, stride, tile_rows, bytes, packed_tile);
    }
  });
}

void unpack_row(const PackedMatrix& matrix, int64_t row, int64_t first_column, int64_t count, uint8_t* blocks) {
  const Plan& plan = plan_of(matrix.format);
  const Layout& layout = kLayouts[matrix.format];
  const uint8_t* packed_tile =
      matrix.data + row / kTileRows * layout.row_tile_bytes(matrix.columns) + layout.row_tile_bytes(first_column);
  const int64_t total = row_bytes(matrix.format, count);
  for (int64_t done = 0; done < total; done += plan.source_bytes(), packed_tile += layout.packed_tile_bytes()) {
    const int64_t bytes = std::min<int64_t>(plan.source_bytes(), total - done);
    plan.unpack(packed_tile, static_cast<int>(row % kTileRows), bytes, blocks + done);
  }
}

void unpack(const PackedMatrix& matrix, uint8_t* blocks, int threads) {
  parallel_for(matrix.rows, threads_for(matrix.rows * matrix.columns, threads), [&](int64_t row) {
    unpack_row(matrix, row, 0, matrix.columns, blocks + row * row_bytes(matrix.format, matrix.columns));
  });
}

}  // namespace gllm::cpu
