// Converts vectors between f32 and the narrower floating-point types.
#pragma once

#include GLLM_ISA_HEADER
#include "gllm/format.h"

namespace gllm::cpu::GLLM_ISA {

// Converts bits 0 to 6 of each lane. Subnormals go through an integer, since Intel cores are slow on them.
inline Floats e4m3_magnitude(Words bits) {
  const Words magnitude = bits & 0x7f;
  return as<Ints>(magnitude) < 8 ? to_float(magnitude) * 0x1p-9f : as<Floats>((magnitude << 20) + ((127 - 7) << 23));
}

// Returns 2^(bits - 128), which f32 can hold for every byte.
inline Floats half_of_e8m0(Words bits) { return as<Floats>(as<Ints>(bits) < 2 ? (bits + 1) << 21 : (bits - 1) << 23); }

template <DType Type>
inline Floats load_floats(const void* at) {
  if constexpr (Type == DType::f32) {
    return load<Floats>(at);
  } else if constexpr (Type == DType::f16) {
    return load_f16(at);
  } else {
    static_assert(Type == DType::bf16);
    return as<Floats>(widen_u16(at) << 16);
  }
}

inline void store_bf16(void* at, Floats x) {
  const auto bits = as<Words>(x);
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_u16(at, x != x ? splat(0x7fc0u) : rounded);  // NOLINT(misc-redundant-expression): true of NaN alone
}

inline int element_bytes(DType type) { return type == DType::f32 ? 4 : 2; }

// These two access `count` elements from `first` on in an f32, f16 or bf16 array. Lanes past `count` read as zero, and
// are not written.
inline Floats load_floats(const void* array, DType type, int64_t first, int64_t count) {
  const int size = element_bytes(type);
  const void* at = static_cast<const uint8_t*>(array) + first * size;
  Floats padded;
  if (count < kLanes) [[unlikely]] {
    padded = Floats{};
    if (count > 0) __builtin_memcpy(&padded, at, count * size);
    at = &padded;
  }
  if (type == DType::f32) return load_floats<DType::f32>(at);
  return type == DType::f16 ? load_floats<DType::f16>(at) : load_floats<DType::bf16>(at);
}

inline void store_floats(void* array, DType type, int64_t first, int64_t count, Floats x) {
  const int size = element_bytes(type);
  void* destination = static_cast<uint8_t*>(array) + first * size;
  Floats staged;
  void* at = count < kLanes ? &staged : destination;
  if (type == DType::f32) {
    store(at, x);
  } else if (type == DType::f16) {
    store_f16(at, x);
  } else {
    store_bf16(at, x);
  }
  if (count < kLanes) [[unlikely]] {
    __builtin_memcpy(destination, &staged, count * size);
  }
}

}  // namespace gllm::cpu::GLLM_ISA
