// Defines the quantizers' arguments. They are plain data, so one copy of the searches serves every format.
#pragma once

#include <cstdint>

#include "gllm/codebooks.h"
#include "gllm/operands.h"

namespace gllm::cpu {

// A FloatMatrix is a contiguous [rows, columns] matrix of f32, f16 or bf16.
struct FloatMatrix {
  const void* data;
  DType type;
  int64_t rows;
  int64_t columns;
  // If it is not null, it weights each column's squared error. Its values are finite and not negative.
  const float* importance;
};

enum class Element : uint8_t { int8, int4, int2, int1, e4m3, e5m2, mx_e4m3 };

enum class Method : uint8_t {
  // These take one pass, and round as ggml does.
  extreme,         // The weight furthest from zero takes the lowest code.
  min_max,         // The lowest and highest weights take the lowest and highest codes.
  int8,            // The largest magnitude takes 127.
  int8_with_sums,  // The extreme takes -127, and every 16 codes are summed.
  // These search by least squares.
  signs,
  scale,
  scale_and_min,
  sub_scales,
  sub_scales_and_mins,
  minifloat_scales,
  grid,  // Only the CPU has it.
};

constexpr bool is_one_pass(Method method) { return method < Method::signs; }

// A Sweep lists evenly spaced values, in units of the scale, at which a search tries to place a group's extreme weight.
// A candidate beyond the last level clips that weight, which buys a finer step for the others.
struct Sweep {
  float first = 0;
  float last = 0;
  int candidates = 0;
};

struct Search {
  Sweep sweeps[2] = {};  // A scale may have either sign, so the extreme is tried below zero and above.
  int refinements = 0;   // This many further rounds each start from the best scale so far.
};

struct Recipe {
  Method method = Method::extreme;
  const Format* format = nullptr;  // It is null for codes that belong to no block format.
  Meaning meaning = {};            // This is a copy of the format's, which a GPU cannot reach.
  Element element = Element::int8;
  int64_t block = 0;  // in weights
  int64_t group = 0;
  Range values = {};
  Range sub_scales = {};
  Search search = {};
  float limit = 0;  // No weight's magnitude may exceed this.
};

// Returns how many low bits of a piece's values the earlier pieces have placed.
constexpr int bits_before(const Format& format, int index) {
  const Piece& piece = format.pieces[index];
  int bits = 0;
  for (int i = 0; i < index; ++i) {
    if (format.pieces[i].field == piece.field && format.pieces[i].covers(piece.first_value))
      bits += format.pieces[i].bits;
  }
  return bits;
}

inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxFeedback = 256;  // Feedback spans at most this many columns, and no block is longer.
inline constexpr int64_t kAllFit = INT64_MAX;

// A RowBlock is up to kMaxLanes rows of a matrix.
struct RowBlock {
  FloatMatrix weight;     // Its importance is positive, and at most 1.
  const float* feedback;  // It is null, or [columns, columns]; see cpu/quantize/feedback.h.
  int64_t first_row;
  uint8_t* codes;  // These are the whole matrix's blocks, or its codes if there is no block format.
  float* scales;   // Only codes without a block format have these.
  void* scratch;   // It holds five arrays of scratch_length vectors; see cpu/quantize/recipes.h.
};

// Returns the index in the matrix of the first block that does not fit, or kAllFit.
using Quantizer = int64_t (*)(const Recipe&, const RowBlock&);

struct Quantizers {
  Quantizer groups;
  Quantizer blocks[kFormatCount];
};

}  // namespace gllm::cpu
