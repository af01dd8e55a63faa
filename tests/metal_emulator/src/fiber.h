// Each thread of a threadgroup is a fiber. swapcontext would make a system call for every switch.
#pragma once

namespace emulator {

// The stack pointer of a suspended fiber. Its registers lie there.
using Context = void*;

// A context that calls `body`, which must not return, on the stack that ends at `top`, a multiple of 16.
Context make_context(char* top, void (*body)());

extern "C" [[gnu::visibility("hidden")]] void switch_context(Context* from, Context to);

}  // namespace emulator
