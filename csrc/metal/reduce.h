// Reduces over a threadgroup. All its threads must make each call, and all get the same bits.

constant constexpr int kGroupThreads = 256;
constant constexpr int kGroupSimdgroups = kGroupThreads / kSimdSize;

struct Group {
  threadgroup uint* slots;  // Each simdgroup has one.
  uint index;               // This is the thread's index in the threadgroup.
};

inline void share(Group group, uint of_simdgroup) {
  threadgroup_barrier(mem_flags::mem_threadgroup);  // Others may still be reading the last call's slots.
  if (group.index % kSimdSize == 0) group.slots[group.index / kSimdSize] = of_simdgroup;
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <typename T>
inline T group_sum(Group group, T value) {
  share(group, as_type<uint>(simd_sum(value)));
  T sum = 0;
  for (int i = 0; i < kGroupSimdgroups; ++i) sum += as_type<T>(group.slots[i]);
  return sum;
}

inline uint group_max(Group group, uint value) {
  share(group, simd_max(value));
  uint largest = 0;
  for (int i = 0; i < kGroupSimdgroups; ++i) largest = max(largest, group.slots[i]);
  return largest;
}

// Returns the sum of the values of the threads before this one.
template <typename T>
inline T group_sum_before(Group group, T value) {
  T sum = simd_prefix_exclusive_sum(value);
  share(group, as_type<uint>(simd_sum(value)));
  for (uint i = 0; i < group.index / kSimdSize; ++i) sum += as_type<T>(group.slots[i]);
  return sum;
}
