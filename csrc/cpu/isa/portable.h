// Defines, lane by lane and for any processor, those of avx2.h's operations that the quantizers need.
#pragma once

#include <algorithm>

#define GLLM_VECTOR_BYTES 16
#include "cpu/isa/vector.h"
#include "gllm/convert.h"

namespace gllm::cpu::GLLM_ISA {

template <class Vector>
inline Vector in_register(Vector x) {
  return x;
}

inline int32_t reduce_max(Ints x) { return std::max({x[0], x[1], x[2], x[3]}); }

inline Words widen_u8(const void* at) {
  const auto* bytes = static_cast<const uint8_t*>(at);
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
}
inline Words widen_u16(const void* at) { return __builtin_convertvector(load<HalfWords>(at), Words); }
inline void store_u16(void* at, Words x) { store(at, __builtin_convertvector(x, HalfWords)); }

inline Floats load_f16(const void* at) {
  const auto bits = load<HalfWords>(at);
  return Floats{from_f16(bits[0]), from_f16(bits[1]), from_f16(bits[2]), from_f16(bits[3])};
}
inline void store_f16(void* at, Floats x) {
  store(at, HalfWords{to_f16(x[0]), to_f16(x[1]), to_f16(x[2]), to_f16(x[3])});
}

inline Words repeat(const int8_t* bytes) { return load<Words>(bytes); }
inline Words shuffle(Words from, Words picks) {
  const auto table = as<Bytes>(from);
  auto bytes = as<Bytes>(picks);
  for (int i = 0; i < 16; ++i) bytes[i] = bytes[i] < 16 ? table[bytes[i]] : 0;
  return as<Words>(bytes);
}

}  // namespace gllm::cpu::GLLM_ISA
