// Sets up AMX's eight tile registers. A tile has up to 16 rows of up to 64 bytes.
#pragma once

#include "cpu/extensions/extension.h"

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kTileTokens = 16;
static_assert(kPanelVectors == 2 && kLanes == kTileRows);

// This is the operand of ldtilecfg.
struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  constexpr TileShapes with(int first_tile, int end_tile, int own_rows, int own_row_bytes) const {
    TileShapes shapes = *this;
    for (int tile = first_tile; tile < end_tile; ++tile)
      shapes.rows[tile] = own_rows, shapes.row_bytes[tile] = own_row_bytes;
    return shapes;
  }
};

// Tiles last for one call of a microkernel, since other libraries shape them differently on the same threads. Some do
// that only once, so the earlier shapes are put back. If there were none, that releases the tiles.
class Tiles {
 public:
  explicit Tiles(const TileShapes* shapes) {
    _tile_storeconfig(opaque(&earlier_));
    _tile_loadconfig(opaque(shapes));
  }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;
  ~Tiles() {
    _tile_loadconfig(opaque(&earlier_));
    opaque(&earlier_);
  }

 private:
  // GCC's intrinsics do not tell it all the memory that they access.
  template <class Shapes>
  static Shapes* opaque(Shapes* shapes) {
    asm volatile("" : "+r"(shapes) : : "memory");
    return shapes;
  }

  TileShapes earlier_;
};

// Makes a set of Kernel<tokens>::run, for a power of two of tokens from Fewest to Mr.
template <template <int> class Kernel, int Fewest, int Mr = kTileTokens>
constexpr MicrokernelSet make_tile_microkernels() {
  return []<unsigned... Index>(std::integer_sequence<unsigned, Index...>) {
    return MicrokernelSet{
        kPanelRowTiles, Mr, {Microkernel{Kernel<padded(Index, Fewest, Mr)>::run, padded(Index, Fewest, Mr)}...}};
  }(std::make_integer_sequence<unsigned, Mr>());
}

}  // namespace gllm::cpu::GLLM_ISA
