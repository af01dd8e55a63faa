// Declares the CPU's matmuls with packed weights.
#pragma once

#include <span>

#include "cpu/isa/isa.h"

namespace gllm::cpu {

// The workspace that this allocates stops growing at a few hundred tokens.
void linear(const Isa& isa, const Linear& call, int threads);

// Multiplies by a 2:4 weight. `call.weight` has the compressed values' bytes and format, but the dense size.
void sparse_linear(const Isa& isa, const Linear& call, const uint8_t* metadata, int threads);

// Multiplies by the stored weight's transpose, whose size `call.weight` has. The precision must be exact.
void transposed_linear(const Isa& isa, const Linear& call, int threads);

// Runs several matmuls with no barrier between them.
void linears(const Isa& isa, std::span<const Linear> calls, int threads);

}  // namespace gllm::cpu
