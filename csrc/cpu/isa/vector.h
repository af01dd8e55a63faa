// Defines the vector types of one ISA, and the operations that the compiler can generate unaided. An ISA header defines
// GLLM_VECTOR_BYTES, includes this file, and adds the operations that need intrinsics.
//
// Everything compiled with an ISA's flags lives in the namespace GLLM_ISA, which the build names, and calls no shared
// inline function at run time. Otherwise the linker could hand an AVX-512 copy of one to an older processor.
#pragma once

#include <cstddef>
#include <cstdint>

// Kernels are flattened and their short loops unrolled, so that indices become constants and arrays become registers.
#define GLLM_UNROLL _Pragma("GCC unroll 32")

namespace gllm::cpu::GLLM_ISA {

inline constexpr int kLanes = GLLM_VECTOR_BYTES / 4;

using Floats [[gnu::vector_size(GLLM_VECTOR_BYTES)]] = float;
using Ints [[gnu::vector_size(GLLM_VECTOR_BYTES)]] = int32_t;
using Words [[gnu::vector_size(GLLM_VECTOR_BYTES)]] = uint32_t;
using Shorts [[gnu::vector_size(GLLM_VECTOR_BYTES)]] = uint16_t;
using SignedShorts [[gnu::vector_size(GLLM_VECTOR_BYTES)]] = int16_t;
using Bytes [[gnu::vector_size(GLLM_VECTOR_BYTES)]] = uint8_t;
using HalfWords [[gnu::vector_size(GLLM_VECTOR_BYTES / 2)]] = uint16_t;

template <class To, class From>
inline To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
inline T load(const void* at) {
  T value;
  __builtin_memcpy(&value, at, sizeof(T));
  return value;
}

template <class T>
inline void store(void* at, T value) {
  __builtin_memcpy(at, &value, sizeof(T));
}

inline Floats splat(float x) { return x - Floats{}; }  // x - 0 is x even for -0, so the subtraction folds away.
inline Words splat(uint32_t x) { return x + Words{}; }
inline Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }
inline Floats to_float(Words x) { return to_float(as<Ints>(x)); }

// A DotKind says which weight bytes a Dot takes. `narrow` and `wide` ones are unsigned, since they have a bias.
enum class DotKind : uint8_t { narrow, wide, with_signs };

// Implements gather_u16 for an ISA whose registers cannot hold the table.
inline void gather_u16_scalar(const uint16_t* table, void* indices, int bytes) {
  auto* at = static_cast<uint8_t*>(indices);
#pragma GCC unroll 8
  for (const uint8_t* end = at + bytes; at < end; at += 4) {
    const auto pair = load<uint32_t>(at);
    store(at, table[pair & 0xffff] | uint32_t{table[pair >> 16]} << 16);
  }
}

}  // namespace gllm::cpu::GLLM_ISA
