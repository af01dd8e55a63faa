// Quantizes activations and dequantizes them again, as gllm/activation_quant.h specifies. A threadgroup has one token.

enum Scaling { kFloatScale, kPowerOfTwoScale, kTwoLevelScale };

struct QuantizeArguments {
  Layout x, out;
  long columns;
  long group_size;
  long scaling;
};

// A Grid is the set of values of a low-precision type.
struct Grid {
  float epsilon;
  float smallest_normal;
  float largest;
};

inline float binade_of(float size) { return as_type<float>(as_type<uint>(size) & 0x7f800000u); }

inline float nearest(Grid grid, float x) {
  const float size = min(abs(x), grid.largest), step = max(binade_of(size), grid.smallest_normal) * grid.epsilon;
  return as_type<float>(as_type<uint>(rint(size / step) * step) | (as_type<uint>(x) & 0x80000000u));
}

// Magnitudes are ordered as their bits are, with NaN on top.
inline uint largest_bits(const device uchar* x, long type, long first, long end, int step) {
  uint largest = 0;
  for (long i = first; i < end; i += step) largest = max(largest, as_type<uint>(load(x, type, i)) & 0x7fffffffu);
  return largest;
}

kernel void quantize_activations(const device uchar* x [[buffer(0)]], device uchar* out [[buffer(1)]],
                                 constant QuantizeArguments& args [[buffer(2)]], constant float* numbers [[buffer(3)]],
                                 uint3 position [[threadgroup_position_in_grid]],
                                 uint index [[thread_index_in_threadgroup]]) {
  threadgroup uint slots[kGroupSimdgroups];
  const Group group = {slots, index};
  const Grid grid = {numbers[0], numbers[1], numbers[2]}, e4m3 = {0.125f, 0.015625f, 448.0f};
  const long row = offset_of(args.x, position.y, 0, 0), lane = index % kSimdSize;
  float of_token = 1.0f;
  if (args.scaling == kTwoLevelScale) {
    const uint own = largest_bits(x, args.x.type, row + index, row + args.columns, kGroupThreads);
    const float largest = as_type<float>(group_max(group, own));
    of_token = isfinite(largest) ? largest / (grid.largest * e4m3.largest) : NAN;
  }

  const long stride = kGroupSimdgroups * args.group_size;
  for (long first = index / kSimdSize * args.group_size; first < args.columns; first += stride) {
    const long end = min(first + args.group_size, args.columns);
    const float largest =
        as_type<float>(simd_max(largest_bits(x, args.x.type, row + first + lane, row + end, kSimdSize)));
    float scale = largest / grid.largest;
    if (args.scaling == kTwoLevelScale) {
      scale = nearest(e4m3, of_token > 0.0f ? scale / of_token : 0.0f);
    } else if (!isfinite(largest)) {
      scale = NAN;
    } else if (args.scaling == kPowerOfTwoScale) {
      scale = max(binade_of(largest) / binade_of(grid.largest), as_type<float>(0x400000u));
    }
    const float divisor = scale * of_token;
    for (long i = first + lane; i < end; i += kSimdSize) {
      const float in_units = divisor > 0.0f ? load(x, args.x.type, row + i) / divisor : 0.0f;
      store(out, args.out.type, offset_of(args.out, position.y, i, 0), nearest(grid, in_units) * scale * of_token);
    }
  }
}
