// These operations work on the four bytes of each 32-bit lane.
#pragma once

#include GLLM_ISA_HEADER

namespace gllm::cpu::GLLM_ISA {

constexpr uint32_t repeat_byte(int byte) { return (byte & 0xff) * 0x01010101u; }

// Adds a constant to each byte, modulo 256.
template <int Addend>
inline Words plus(Words bytes) {
  return as<Words>(as<Bytes>(bytes) + static_cast<uint8_t>(Addend));
}

// Takes the bits that Mask has from `a`, and the others from `b`.
template <uint32_t Mask>
inline Words select_bits(Words a, Words b) {
  return (a & Mask) | (b & ~Mask);
}

// A ByteTable is a LUT for `shuffle` or `lut16`.
struct ByteTable {
  int8_t entries[16];
};

// Returns the shuffle picks that fill each lane with its own first byte.
inline Words lane_starts() {
  Words picks;
  GLLM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) picks[lane] = repeat_byte(lane % 4 * 4);
  return picks;
}

// Copies byte `index` of each lane to the bytes that `places` marks with 0xff, and clears the others.
inline Words broadcast_byte(Words x, int index, uint32_t places) {
  return shuffle(x, ((lane_starts() + repeat_byte(index)) & places) | (repeat_byte(-128) & ~places));
}

inline Words unsigned_byte(Words x, int index) {
  if (index == 0) return x & 0xff;
  return index == 3 ? x >> 24 : broadcast_byte(x, index, 0xff);
}
inline Ints signed_byte(Words x, int index) { return as<Ints>(x << (24 - 8 * index)) >> 24; }

}  // namespace gllm::cpu::GLLM_ISA
