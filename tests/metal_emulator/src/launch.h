// The launch in progress. gpu.py mirrors Argument and Launch.
#pragma once

#include <cstdint>

#include "fiber.h"
#include "runtime.h"

namespace emulator {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr int kMaxBuffers = 31;

// toolchain.py refuses a kernel whose frame exceeds 64 KiB. The odd size spreads the stacks over the cache's sets.
constexpr uintptr_t kStackBytes = 96 * 1024 + 320;

enum class Order : int32_t { kForward, kBackward, kRandom };

struct Argument {
  uintptr_t address;
  uint64_t bytes;
  uint64_t bytes_read, bytes_written;
  const char* name;
  bool is_writable;
};

struct Launch {
  void (*entry)();
  uint32_t threads[3], group_size[3];
  uint64_t seed;
  Order order;
  int32_t argument_count;
  Argument arguments[kMaxBuffers];
  uint64_t fault_offset;  // This is the place of the fault in the shader's library, or 0.
  char fault[512];
};

// A barrier or a simdgroup function at which a thread waits.
struct Call {
  Operation operation;
  const void* site;
  Number number;
  unsigned bits;  // The operand goes in, and the result comes out.
  int source_lane;
  uint64_t uniform[2];  // All threads must agree on these.
  Fragment a, b, c;
};

struct Thread {
  Context context;
  uintptr_t stack;
  int index;
  uint32_t position[3];
  Call call;
};

struct Threadgroup {
  uint32_t position[3], size[3];
  int thread_count;
  Thread threads[kMaxThreads];
};

[[gnu::visibility("hidden")]] inline Launch* launch;
[[gnu::visibility("hidden")]] inline Threadgroup group;
[[gnu::visibility("hidden")]] inline Thread* current;

// Ends the launch, and blames the current thread. `site` is a return address in the shader.
[[noreturn, gnu::format(printf, 2, 3)]] void fault(const void* site, const char* format, ...);

// Suspends the current thread until its call has been carried out.
void wait(Operation operation, const void* site);

// Carries out the call at which all `count` lanes of a simdgroup wait.
void complete_simdgroup_call(Thread* lanes, int count);

}  // namespace emulator
