// What a compiled shader asks of the runtime in ../src.
#pragma once

namespace emulator {

// The attributes of kernel parameters, under Metal's names.
enum class Attribute {
  thread_position_in_grid,
  thread_position_in_threadgroup,
  threadgroup_position_in_grid,
  threadgroups_per_grid,
  threads_per_grid,
  threads_per_threadgroup,
  thread_index_in_threadgroup,
  thread_index_in_simdgroup,
  simdgroup_index_in_threadgroup,
  simdgroups_per_threadgroup,
  threads_per_simdgroup,
  thread_index_in_quadgroup,
  quadgroup_index_in_threadgroup,
};

enum class Operation {
  kThreadgroupBarrier,
  kSimdgroupBarrier,
  kSum,
  kMax,
  kMin,
  kPrefixExclusiveSum,
  kPrefixInclusiveSum,
  kShuffle,
  kMatrixAccess,
  kMatrixMultiply,
  kReturn,
};

// How the runtime reads the 32 bits that a lane gives to an operation.
enum class Number { kFloat, kSigned, kUnsigned };

// The bits of mem_flags.
enum Fence { kDeviceFence = 1, kThreadgroupFence = 2 };

// A lane holds two neighbors in a row of an 8 x 8 matrix. Apple does not document which, but MLX relies on this layout.
struct Fragment {
  float first, second;
};
constexpr int fragment_row(int lane) { return (lane >> 4) * 4 + (lane >> 1 & 3); }
constexpr int fragment_column(int lane) { return (lane >> 3 & 1) * 4 + (lane & 1) * 2; }

void* buffer(int index);
unsigned attribute(Attribute which, int axis);
void* threadgroup_memory(int id, const char* name, unsigned long bytes);

// Each of these waits for the other threads. The return address tells one call in the shader from another.
void barrier(Operation scope, int fences);
unsigned combine(Operation operation, Number number, unsigned bits);
unsigned shuffle(unsigned bits, int source_lane);
Fragment multiply_accumulate(Fragment a, Fragment b, Fragment c);
// It returns the caller's lane, once all lanes have named the same matrix.
int begin_matrix_access(unsigned long address, unsigned long stride);

}  // namespace emulator
