// Only the syntax pass, which clang runs, has address spaces. The code that GCC compiles has one for everything.
#pragma once

#ifdef __OPENCL_CPP_VERSION__
#define EMULATOR_CONSTANT __constant
#define EMULATOR_THREAD __private
#define EMULATOR_EACH_SHARED_SPACE(declare) declare(__global) declare(__local)
#define EMULATOR_EACH_WRITABLE_SPACE(declare) EMULATOR_EACH_SHARED_SPACE(declare) declare(__private) declare(__generic)
#define EMULATOR_WITH_SPACES(...) __VA_ARGS__
#else
#define EMULATOR_CONSTANT
#define EMULATOR_THREAD
#define EMULATOR_EACH_SHARED_SPACE(declare) declare()
#define EMULATOR_EACH_WRITABLE_SPACE(declare) declare()
#define EMULATOR_WITH_SPACES(...)
#endif
