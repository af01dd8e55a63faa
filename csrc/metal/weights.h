// Reads packed weights. The constants of one format come before this file, from its entry in gllm/formats.h.
//
// A row is a plane for each field. A plane has that field's values for the whole row, in order and without gaps, from
// the low bits up. So 4-bit codes lie as MLX's do. For a field such as Code, kCodeCount and kCodeBits give the values
// of a block and their width, which is 0 if the format lacks the field. Its plane is at byte kCodeStart * blocks.

// These two are in the order of Code and of SubScale in gllm/format.h.
enum Coding {
  kBiased,
  kTwosComplement,
  kTable,
  kSignedGrid,
  kShiftedGrid,
  kTrits,
  kFloating,
  kScaledE4m3,
  kScaledE5m2
};
enum SubScaleCoding { kSubBiased, kSubTwosComplement, kSubOdd, kSubUnsignedE4m3 };

// A thread dequantizes this many consecutive weights at a time. No format has a shorter group under one scale.
constant constexpr int kSlice = 16;

// Codes that never span two halfwords can be masked without a shift, if the activations are divided to make up for it.
constant constexpr bool kCanSkipShifts = kCoding == kBiased && 16 % kCodeBits == 0 && kIsSparse == 0;
constant constexpr bool kHasOffset = kMinBits != 0 || kCanSkipShifts;

struct Matrix {
  long columns;
  long pitch;           // A row has this many bytes.
  long metadata_start;  // The metadata of a 2:4 matrix starts at this byte, and is row-major.
};

struct Row {
  const device uchar* planes;
  const device uchar* metadata;
  uint columns;
  uint blocks;
};

// Weight i is scale * values[i] + offset.
struct Slice {
  float values[kSlice];
  float scale;
  float offset;
};

inline float weight_at(Slice slice, uint i) { return fma(slice.scale, slice.values[i], slice.offset); }

inline Row row_of(const device uchar* packed, constant Matrix& matrix, long index) {
  Row row;
  row.planes = packed + index * matrix.pitch;
  row.metadata = kIsSparse != 0 ? packed + matrix.metadata_start + index * (matrix.columns / 8) : packed;
  row.columns = uint(matrix.columns);
  row.blocks = (row.columns >> kIsSparse) / kBlock;
  return row;
}

inline const device uchar* plane_of(Row row, int start) { return row.planes + row.blocks * uint(start); }

inline uint read_bits(const device uchar* plane, uint index, int bits) {
  const uint at = index * uint(bits), shift = at % 8, end = shift + uint(bits);
  uint window = plane[at / 8];
  if ((bits & (bits - 1)) != 0 && end > 8) window |= uint(plane[at / 8 + 1]) << 8;
  if (bits > 9 && end > 16) window |= uint(plane[at / 8 + 2]) << 16;
  return window >> shift & ((1u << bits) - 1u);
}

inline int signed_byte(uint word, int index) { return as_type<int>(word << (24 - 8 * index)) >> 24; }

// Reads bits 0 to 6 as an E4M3 number, with no code set aside for NaN.
inline float e4m3_magnitude(uint bits) { return float(as_type<half>(ushort((bits & 0x7fu) << 7))) * 256.0f; }

inline float scale_of(Row row, uint weight) {
  const device uchar* scales = plane_of(row, kScaleStart);
  float scale = 1.0f / float(1 << -kExponent);
  if (kFloatType == kE8m0) {
    const int exponent = int(scales[weight / kBlock]) + kExponent;
    scale = as_type<float>(exponent > 0 ? exponent << 23 : 0x400000 >> -exponent);
  } else if (kScaleBits != 0) {
    scale *= load(scales, kFloatType, weight / kBlock);
  }
  if (kSubScaleBits == 0) return scale;
  const uint sub = read_bits(plane_of(row, kSubScaleStart), weight / (kBlock / kSubScaleCount), kSubScaleBits);
  if (kSubScaleCoding == kSubBiased) return scale * float(int(sub) - kSubScaleBias);
  if (kSubScaleCoding == kSubTwosComplement) return scale * float(signed_byte(sub, 0));
  if (kSubScaleCoding == kSubOdd) return scale * float(2 * sub + 1);
  return scale * (sub == 0x7f ? 0.0f : e4m3_magnitude(sub));
}

inline float min_of(Row row, uint weight) {
  if (kMinBits == 0) return -0.0f;  // Adding +0 would turn -0 into +0.
  const float least = load(plane_of(row, kMinStart), kMinBits == 32 ? kF32 : kF16, weight / kBlock);
  if (kSubMinBits == 0) return least;
  return -(least * float(read_bits(plane_of(row, kSubMinStart), weight / (kBlock / kSubMinCount), kSubMinBits)));
}

inline void read_floats(Row row, uint first, thread float* values) {
  GLLM_UNROLL
  for (uint i = 0; i < kSlice; ++i) {
    if (first + i >= row.blocks) {
      values[i] = 0.0f;
    } else if (kFloatType == kE4m3) {
      const uint code = row.planes[first + i];
      values[i] = (code & 0x7fu) == 0x7f ? NAN : code < 0x80 ? e4m3_magnitude(code) : -e4m3_magnitude(code);
    } else {
      values[i] = load(row.planes, kFloatType, first + i);
    }
  }
}

// A block's bytes come in runs of 32, 16 and 4, and each run holds five times as many weights; see trit_of in format.h.
inline void read_trits(Row row, uint first, thread float* values) {
  const uint within = first % kBlock;
  const uint run = within < 160 ? 32 : within < 240 ? 16 : 4, start = within < 160 ? 0 : within < 240 ? 32 : 48;
  const device uchar* bytes = row.planes + first / kBlock * kCodeCount + start;
  GLLM_UNROLL
  for (uint i = 0; i < kSlice; ++i) {
    const uint place = within - 5 * start + i, digit = place / run;
    const uint power = ((digit & 1) != 0 ? 3 : 1) * ((digit & 2) != 0 ? 9 : 1) * ((digit & 4) != 0 ? 81 : 1);
    values[i] = float(int(uint(bytes[place % run]) * power % 256 * 3 / 256) - kBias);
  }
}

// Bit i of the constant is the parity of i.
inline uint parity_of(uint byte) { return 0x6996u >> ((byte ^ byte >> 4) & 15u) & 1u; }

inline void read_grid(Row row, uint first, thread float* values) {
  const uint width = kBlock / kCodeCount;
  const device uchar* signs = plane_of(row, kSignStart);
  GLLM_UNROLL
  for (uint quad = 0; quad < kSlice / 4; ++quad) {
    const uint weight = first + 4 * quad;
    const uint entries = kGrid[(read_bits(row.planes, weight / width, kCodeBits) * width + 4 * quad % width) / 4];
    uint negative = kCoding == kShiftedGrid ? read_bits(signs, weight / (kBlock / kSignCount), 1)
                                            : read_bits(signs, weight / 8, 8 - kHasParitySigns);
    if (kHasParitySigns != 0) negative |= parity_of(negative) << 7;
    GLLM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int entry = signed_byte(entries, i);
      if (kCoding == kShiftedGrid) {
        values[4 * quad + i] = float(negative != 0 ? entry - 1 : entry + 1);
      } else {
        values[4 * quad + i] = float((negative >> (quad % 2 * 4 + i) & 1u) != 0 ? -entry : entry);
      }
    }
  }
}

inline float value_of_code(uint code, int zero) {
  if (kCoding == kBiased) return float(int(code) - zero);
  if (kCoding == kTwosComplement) return float(signed_byte(code, 0));
  if (kCoding == kTable) return kCodebook[code];
  const float size = kCoding == kScaledE4m3 ? e4m3_magnitude(code) : float(as_type<half>(ushort((code & 0x7fu) << 8)));
  return code < 0x80 ? size : -size;
}

inline void read_codes(Row row, uint first, bool skips_shifts, thread Slice& slice) {
  const uint mask = (1u << kCodeBits % 32) - 1u;
  const int zero = kZeroBits != 0 ? int(plane_of(row, kZeroStart)[first / kBlock] & mask) : kBias;
  const device ushort* source = (const device ushort*)row.planes + first / kSlice * kCodeBits;
  uint halfwords[kCodeBits + 1] = {};
  GLLM_UNROLL
  for (int i = 0; i < kCodeBits; ++i) halfwords[i] = source[i];
  GLLM_UNROLL
  for (int i = 0; i < kSlice; ++i) {
    const int at = i * kCodeBits / 16, shift = i * kCodeBits % 16;
    const uint window = shift + kCodeBits > 16 ? halfwords[at] | halfwords[at + 1] << 16 : halfwords[at];
    slice.values[i] = skips_shifts ? float(window & mask << shift) : value_of_code(window >> shift & mask, zero);
  }
  if (skips_shifts) slice.offset -= slice.scale * float(zero);
}

inline Slice read_stored(Row row, uint first, bool skips_shifts) {
  Slice slice;
  slice.scale = scale_of(row, first);
  slice.offset = min_of(row, first);
  if (kCoding == kFloating) {
    read_floats(row, first, slice.values);
  } else if (kCoding == kTrits) {
    read_trits(row, first, slice.values);
  } else if (kCoding == kSignedGrid || kCoding == kShiftedGrid) {
    read_grid(row, first, slice.values);
  } else {
    read_codes(row, first, skips_shifts, slice);
  }
  return slice;
}

// Returns the slice that starts at a column. With `skips_shifts`, value i comes multiplied by 2^(i * kCodeBits % 16).
inline Slice read_slice(Row row, uint column, bool skips_shifts) {
  if (kIsSparse == 0) return read_stored(row, column, skips_shifts);
  const Slice stored = read_stored(row, column / (2 * kSlice) * kSlice, false);
  const bool is_second_half = column / kSlice % 2 != 0;
  Slice slice = stored;
  GLLM_UNROLL
  for (uint quad = 0; quad < kSlice / 4; ++quad) {
    const uint nibble = column + 4 * quad < row.columns ? read_bits(row.metadata, column / 4 + quad, 4) : 0;
    const float a = is_second_half ? stored.values[2 * quad + 8] : stored.values[2 * quad];
    const float b = is_second_half ? stored.values[2 * quad + 9] : stored.values[2 * quad + 1];
    GLLM_UNROLL
    for (uint i = 0; i < 4; ++i) slice.values[4 * quad + i] = i == nibble % 4 ? a : i == nibble / 4 ? b : 0.0f;
  }
  return slice;
}
