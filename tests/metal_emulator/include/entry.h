// What the rewritten text of a shader uses to get its arguments and its threadgroup variables.
#pragma once

#include "metal_stdlib.h"

namespace emulator {

template <class T>
struct Parameter {};

template <int Index>
struct FromBuffer {
  template <class T>
  static T* get(Parameter<T*>) {
    return static_cast<T*>(buffer(Index));
  }
  template <class T>
  static T& get(Parameter<T&>) {
    return *static_cast<T*>(buffer(Index));
  }
};

template <Attribute Which>
struct FromAttribute {
  template <class T>
  static T get(Parameter<T>, int axis = 0) {
    static_assert(is_one_of<T, uint, ushort>, "a position or an index must be made of uint or ushort");
    return attribute(Which, axis);
  }
  template <class T, int N>
  static metal::vec<T, N> get(Parameter<metal::vec<T, N>>) {
    static_assert(N <= 3 && Which < Attribute::thread_index_in_threadgroup, "the attribute has too few dimensions");
    metal::vec<T, N> result;
    EMULATOR_FOR_EACH(axis, N) result[axis] = get(Parameter<T>(), axis);
    return result;
  }
};

// The kernel is given twice: as a constant, so that it can be inlined, and as an argument, to deduce its parameters.
template <auto Kernel, class... Sources, class... Parameters>
void call(void (*)(Parameters...)) {
  Kernel(Sources::get(Parameter<Parameters>())...);
}

template <class T>
T& threadgroup_variable(int id, const char* name) {
  return *static_cast<T*>(threadgroup_memory(id, name, sizeof(T)));
}

}  // namespace emulator
