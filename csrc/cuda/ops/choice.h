// These operators choose by logits: a token's experts, and a sequence's next token. The choice stays on the device.
#pragma once

#include <cstdint>

#include "gllm/operators.h"

namespace gllm::cuda {

class Stream;

inline constexpr int kMaxExpertGroups = 32;  // Each has a lane.

// A token gets its top_k different experts, the best first. A score is a softmax or a sigmoid of the logits.
struct RouteExperts {
  Rows logits;
  int64_t* ids;    // [token][top_k]
  float* weights;  // [token][top_k]
  uint32_t experts;
  uint32_t top_k;
  bool is_sigmoid;
  bool renormalizes;  // If set, the chosen scores are divided by their sum plus `eps`.
  float eps;
  float scale;
  Rows bias;  // optional; it is added to the scores for the choice, and not for the weights
  uint32_t groups;
  uint32_t top_groups;  // Only the groups whose two best experts score highest take part.
  Rows expert_scales;   // optional
};

void route_experts(const RouteExperts& call, int64_t tokens, bool use_pdl, const Stream& stream);

inline constexpr int kSortThreads = 256;

// Gives each choice of an expert a row. An expert's rows are consecutive, keep the order of its choices, and are padded
// to whole tiles.
struct SortChoices {
  const int64_t* ids;      // [token][top_k]
  int64_t* expert_of_row;  // Padding gets `experts`.
  int64_t* token_of_row;   // Padding gets 0.
  int64_t* row_of_choice;  // An id that is out of range has no row, and gets 0.
  uint32_t choices;
  uint32_t experts;
  uint32_t top_k;
  uint32_t tile_tokens;
  uint32_t rows;  // They are enough for any ids. Those that are left over are padding too.
};

void sort_choices(const SortChoices& call, bool use_pdl, const Stream& stream);

inline constexpr int kSampleThreads = 1024;
inline constexpr int kTokenIdBits = 22;

// These lie on the device, so that one graph serves any. They are applied in this order, as transformers does.
struct SamplingSettings {
  float softcap;  // 0 stands for none.
  float repetition_penalty;
  float temperature;  // With 0, the largest score wins, and NaN counts as the largest.
  float top_k;        // 0 stands for all.
  float top_p;
  float min_p;
};

enum TokenFlag : uint8_t { kSeen = 1, kSuppressed = 2 };

struct Sample {
  Rows logits;
  const SamplingSettings* settings;
  const double* uniforms;  // Each row has one in [0, 1), which picks from the cumulative distribution.
  uint8_t* flags;          // [row][pitch]; the kernel adds kSeen to the token that it picks.
  float* scores;           // [row][pitch]; this is scratch.
  int64_t* picked;         // It gets -1 if the scores hold NaN or infinity, or rule out every token.
  int64_t* next_ids;       // It gets the same, but 0 for -1, so that the next step can always run.
  uint32_t vocabulary;
  uint32_t pitch;  // It is a multiple of 8.
};

void sample(const Sample& call, int64_t rows, bool use_pdl, const Stream& stream);

}  // namespace gllm::cuda
