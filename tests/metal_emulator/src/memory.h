// Checks every access that a shader makes against the memory that it may use.
#pragma once

#include <cstdint>

namespace emulator::memory {

void begin_launch();

// The offset of an address in the shader's library, or 0 if it lies elsewhere.
uint64_t offset_in_shader(const void* address);

}  // namespace emulator::memory
