// Declares the OpenMP functions that the kernels call.
#pragma once

#ifdef __APPLE__
// Apple's clang translates OpenMP's pragmas, but comes without the header.
extern "C" int omp_get_thread_num();
#else
#include <omp.h>
#endif
