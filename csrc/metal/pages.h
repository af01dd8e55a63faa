// Describes the rows of a paged KV cache. A block of q8_0 is an f16 scale and then 32 signed bytes.

constant constexpr int kPageTokens = 64;
constant constexpr int kQ8Block = 32;
constant constexpr int kQ8BlockBytes = 34;

inline float load_cached(const device uchar* data, long type, long row, uint i) {
  if (type != kQ8_0) return load(data, type, row + i);
  const device uchar* block = data + row + i / kQ8Block * kQ8BlockBytes;
  return load(block, kF16, 0) * float(as_type<char>(block[2 + i % kQ8Block]));
}
