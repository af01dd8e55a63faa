// Moves the bits of a matrix from its format's blocks to the planes of weights.h, or back. Two tables from the format's
// description drive it, so it serves every format. A thread writes one byte.

// In a row, a block has this bit at blocks * plane + block * stride + bit.
struct Place {
  int plane;
  int stride;
  int bit;
};

struct RepackArguments {
  long blocks;
  long source_pitch;
  long destination_pitch;
};

inline long bit_of(const device Place& place, long blocks, long block) {
  return blocks * place.plane + block * place.stride + place.bit;
}

kernel void repack(const device uchar* source [[buffer(0)]], const device Place* from [[buffer(1)]],
                   const device Place* to [[buffer(2)]], device uchar* destination [[buffer(3)]],
                   constant RepackArguments& args [[buffer(4)]], uint3 position [[thread_position_in_grid]]) {
  const device uchar* row = source + position.z * args.source_pitch;
  uint gathered = 0;
  for (uint i = 0; i < 8; ++i) {
    const long at = bit_of(from[8 * position.x + i], args.blocks, position.y);
    gathered |= (uint(row[at >> 3]) >> uint(at & 7) & 1u) << i;
  }
  const long at = bit_of(to[8 * position.x], args.blocks, position.y);
  destination[position.z * args.destination_pitch + (at >> 3)] = uchar(gathered);
}
