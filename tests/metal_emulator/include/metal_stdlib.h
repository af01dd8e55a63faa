// A stand-in for <metal_stdlib>. It includes no system header, since those would slow every compilation down and
// declare names that Metal lacks. It is C++17, so that the syntax pass can read it as C++ for OpenCL.
#pragma once

#include "functions.h"
#include "scalars.h"
#include "simdgroup.h"
#include "traits.h"
#include "vectors.h"
