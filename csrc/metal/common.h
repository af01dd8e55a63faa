// Holds what all Metal kernels share. They are written in MSL 3.1, and gllm_ext/_backends/metal binds their arguments.
//
// A kernel takes each tensor as bytes, then one struct of all its integers, and then one of its floats. A tensor's type
// is one of those integers, so one kernel serves all types. Arithmetic is in f32, and results are rounded once.
#include <metal_stdlib>

using namespace metal;

#define GLLM_UNROLL _Pragma("clang loop unroll(full)")

constant constexpr int kSimdSize = 32;

// The first six are in the order of DType in gllm/format.h.
enum Type { kAbsent, kF32, kF16, kBf16, kE4m3, kE8m0, kQ8_0, kBool };

// Strides count elements. An optional tensor that is absent has that type, and its bytes are never read.
struct Layout {
  long type;
  long stride[4];
};

inline long offset_of(constant Layout& layout, long i, long j, long k) {
  return i * layout.stride[0] + j * layout.stride[1] + k * layout.stride[2];
}

inline float load(const device uchar* data, long type, long index) {
  if (type == kF32) return ((const device float*)data)[index];
  if (type == kF16) return float(((const device half*)data)[index]);
  return as_type<float>(uint(((const device ushort*)data)[index]) << 16);
}

inline float load_or(const device uchar* data, long type, long index, float otherwise) {
  return type == kAbsent ? otherwise : load(data, type, index);
}

inline uint bf16_bits(float value) {
  const uint bits = as_type<uint>(value);
  return isnan(value) ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

inline void store(device uchar* data, long type, long index, float value) {
  if (type == kF32) {
    ((device float*)data)[index] = value;
  } else if (type == kF16) {
    ((device half*)data)[index] = half(value);
  } else {
    ((device ushort*)data)[index] = ushort(bf16_bits(value));
  }
}

inline float rounded(float value, long type) {
  if (type == kF16) return float(half(value));
  return type == kBf16 ? as_type<float>(bf16_bits(value) << 16) : value;
}

// Keys compare as the numbers do, with NaN on top. No number has the key 0.
inline uint key_of(float value) {
  if (isnan(value)) return 0xffffffffu;
  const uint bits = as_type<uint>(value);
  return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

inline float value_of(uint key) { return as_type<float>(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

enum Function { kIdentity, kRelu, kSilu, kGelu, kGeluTanh, kSigmoid, kTanh, kExp };

inline float sigmoid(float x) { return 1.0f / (1.0f + exp(-x)); }

// Metal has no erf. This is formula 7.1.26 of Abramowitz and Stegun, as on the CPU.
inline float normal_cdf(float x) {
  const float z = abs(x) * 0.707106781f;
  const float t = 1.0f / (1.0f + 0.3275911f * z);
  const float series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = 0.5f * t * exp(-z * z) * series;
  return x < 0.0f ? tail : 1.0f - tail;
}

inline float activate(long function, float x) {
  if (function == kIdentity) return x;
  if (function == kRelu) return x < 0.0f ? 0.0f : x;  // This form keeps NaN.
  if (function == kSilu) return x * sigmoid(x);
  if (function == kGelu) return x * normal_cdf(x);
  if (function == kGeluTanh) return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
  if (function == kSigmoid) return sigmoid(x);
  return function == kTanh ? precise::tanh(x) : exp(x);
}
