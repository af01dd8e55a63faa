// Stands in for AMX's intrinsics, as Intel's manual describes the instructions. What would fault there aborts here.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace simulated {

inline void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "AMX would fault: %s\n", rule);
  std::abort();
}

// The bf16 instruction reads and writes a subnormal number as zero.
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

inline float add_bf16_product(float sum, uint16_t a, uint16_t b) {
  const auto widened = [](uint16_t bits) { return flushed(__builtin_bit_cast(float, uint32_t{bits} << 16)); };
  return flushed(std::fma(widened(a), widened(b), flushed(sum)));
}

class TileUnit {
 public:
  [[gnu::noinline]] void load_config(const void* from) {
    std::memcpy(config_, from, sizeof(config_));
    std::memset(data_, 0, sizeof(data_));
    require(config_[0] <= 1, "the palette is 0 or 1");
    if (config_[0] == 0) std::memset(config_, 0, sizeof(config_));
    for (int byte = 1; byte < 64; ++byte) {
      const bool is_shape = (byte >= 16 && byte < 32) || (byte >= 48 && byte < 56);
      require(is_shape || config_[byte] == 0, "reserved bytes are zero");
    }
    for (int tile = 0; tile < 8; ++tile) {
      require(rows(tile) <= 16 && row_bytes(tile) <= 64, "a tile is at most 16 x 64 bytes");
      require((rows(tile) == 0) == (row_bytes(tile) == 0), "an unused tile has neither rows nor columns");
    }
  }

  [[gnu::noinline]] void store_config(void* to) const { std::memcpy(to, config_, sizeof(config_)); }

  [[gnu::noinline]] void zero(int tile) { std::memset(data_[checked(tile)], 0, sizeof(data_[0])); }

  [[gnu::noinline]] void load(int tile, const void* from, int64_t stride) {
    zero(tile);
    for (int row = 0; row < rows(tile); ++row) {
      std::memcpy(data_[tile][row], static_cast<const char*>(from) + row * stride, row_bytes(tile));
    }
  }

  [[gnu::noinline]] void store(int tile, void* to, int64_t stride) const {
    for (int row = 0; row < rows(checked(tile)); ++row) {
      std::memcpy(static_cast<char*>(to) + row * stride, data_[tile][row], row_bytes(tile));
    }
  }

  [[gnu::noinline]] void multiply_signed_by_unsigned(int c, int a, int b) {
    for_each_product(c, a, b, [](uint32_t& sum, uint32_t left, uint32_t right) {
      for (int shift = 0; shift < 32; shift += 8) sum += int8_t(left >> shift) * uint8_t(right >> shift);
    });
  }

  [[gnu::noinline]] void multiply_bf16(int c, int a, int b) {
    for_each_product(c, a, b, [](uint32_t& sum, uint32_t left, uint32_t right) {
      const float even = add_bf16_product(__builtin_bit_cast(float, sum), left, right);
      sum = __builtin_bit_cast(uint32_t, add_bf16_product(even, left >> 16, right >> 16));
    });
  }

 private:
  int rows(int tile) const { return config_[48 + tile]; }
  int row_bytes(int tile) const { return config_[16 + 2 * tile] | config_[17 + 2 * tile] << 8; }

  int checked(int tile) const {
    require(rows(tile) > 0 && row_bytes(tile) % 4 == 0, "a tile is configured, in whole words");
    return tile;
  }

  template <class Add>
  void for_each_product(int c, int a, int b, Add add) {
    require(checked(c) != checked(a) && c != checked(b) && a != b, "a product takes three different tiles");
    require(rows(c) == rows(a) && row_bytes(c) == row_bytes(b) && row_bytes(a) == 4 * rows(b), "the shapes agree");
    for (int m = 0; m < rows(c); ++m) {
      for (int k = 0; k < rows(b); ++k) {
        for (int n = 0; n < row_bytes(c) / 4; ++n) add(data_[c][m][n], data_[a][m][k], data_[b][k][n]);
      }
    }
  }

  uint8_t config_[64] = {};
  uint32_t data_[8][16][16] = {};
};

inline thread_local TileUnit tile_unit;

}  // namespace simulated

#define _tile_loadconfig simulated::tile_unit.load_config
#define _tile_storeconfig simulated::tile_unit.store_config
#define _tile_zero simulated::tile_unit.zero
#define _tile_loadd simulated::tile_unit.load
#define _tile_stored simulated::tile_unit.store
#define _tile_dpbsud simulated::tile_unit.multiply_signed_by_unsigned
#define _tile_dpbf16ps simulated::tile_unit.multiply_bf16
