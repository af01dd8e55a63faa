// Finds accesses by two threads to one byte that no barrier orders, whichever thread happens to run first.
#pragma once

#include <cstdint>

namespace emulator::races {

enum Space { kDevice, kThreadgroup };

struct Access {
  uintptr_t address;
  uint64_t bytes;
  bool is_write;
  const void* site;

  const char* verb() const { return is_write ? "write" : "read"; }
};

void begin_launch();
void begin_threadgroup();

// Any meeting of threads completes their reads. Their writes become visible only in the spaces that `fences` names.
void synchronize_threadgroup(int fences);
void synchronize_simdgroup(int simdgroup, int fences);

// Records an access by the current thread to the variable or argument `name`, which starts at `base`.
void record(const Access& access, Space space, const char* name, uintptr_t base);

// Threads may write the same value to one place, as llama.cpp's do. A hook runs before its write, so the values are
// compared here, when the current thread is about to wait or return.
void check_repeated_writes();

}  // namespace emulator::races
