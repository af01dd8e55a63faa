// Rounds float matrices on the device, into the bytes that cpu/quantize/quantize.h writes.
#pragma once

#include <cstdint>

#include "cpu/quantize/task.h"
#include "cuda/launch.h"

namespace gllm::cuda {

// Nothing needs more than its element's alignment.
struct Quantization {
  cpu::FloatMatrix weight;  // its importance is positive, and at most 1
  cpu::Recipe recipe;
  uint8_t* codes;      // the format's blocks, or a byte for each weight
  float* scales;       // of bare codes
  float* workspace;    // of quantization_workspace's size
  int64_t* first_bad;  // falls to the index of the first weight of any block or group that cannot be held
};

// In floats. Only groups that are too long for shared memory need one.
int64_t quantization_workspace(int64_t rows, int64_t columns, int64_t group);

void quantize(const Quantization& call, const Queue& queue);

}  // namespace gllm::cuda
