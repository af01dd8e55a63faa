// Blocks a linear layer for the caches and shares it among threads. The arithmetic is in kernels/.
//
// With few tokens, time is the weights' bytes over the memory's bandwidth: each strip of rows is streamed once and
// decoded in registers. With many, time is arithmetic. A thread then takes a band of strips and walks along the
// columns a chunk at a time: it decodes the chunk into panels that stay in L1, and runs every batch of tokens past
// them. Activations are laid out in the order in which they are read: [batch][step][token] or
// [chunk][batch][step][token].
#include "cpu/linear.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "cpu/interruption.h"
#include "cpu/rounding.h"
#include "cpu/sparse/kernels.h"
#include "cpu/sparse/positions.h"
#include "cpu/threads.h"
#include "gllm/real.h"

namespace gllm::cpu {
namespace {

constexpr int64_t kBandStrips = 2;    // whose int8 panels take under half of L1
constexpr int64_t kPassTokens = 540;  // so that a band's sums take at most 135 KiB of L2
constexpr int64_t kChunkColumns = int64_t{kChunkSteps} * kStep;
constexpr int64_t kBandsPerThread = 4;  // at least, so that threads finish together

static_assert(kChunkColumns % kLongestRun == 0);

// int8 has kernels of its own. The other precisions round in f32, and take the exact ones.
const Kernels& kernels_for(const Isa& isa, const Linear& call) {
  return (call.precision == Precision::int8 ? isa.int8 : isa.exact)[call.weight.format];
}

const Multipliers& multipliers_for(const Kernels& kernels, int64_t tokens) {
  if (tokens == 1) return kernels.one_token;
  return tokens <= kernels.max_streamed_tokens ? kernels.few_tokens : kernels.panel;
}

// What a product with a 2:4 weight has beside its Linear.
struct Sparse {
  Kernels kernels;
  const uint8_t* positions;
};

// One pass over the weights, for at most kPassTokens tokens.
class Pass {
 public:
  Pass(const Isa& isa, const Linear& call, const Sparse* sparse, int64_t first_token, int64_t tokens, bool scales_y,
       int threads)
      : isa_(isa),
        call_(call),
        positions_(sparse != nullptr ? sparse->positions : nullptr),
        kernels_(sparse != nullptr ? sparse->kernels : kernels_for(isa, call)),
        multipliers_(multipliers_for(kernels_, tokens)),
        layout_(kLayouts[call.weight.format]),
        first_token_(first_token),
        tokens_(tokens),
        steps_(ceil_div(call.weight.columns, kStep)),
        tiles_(ceil_div(call.weight.rows, kTileRows)),
        tile_bytes_(bytes_before(call.weight.columns)),
        strips_(ceil_div(tiles_, multipliers_.tiles)),
        band_strips_(std::clamp<int64_t>(strips_ / (kBandsPerThread * threads), 1, kBandStrips)),
        scales_y_(scales_y),
        is_streamed_(tokens <= kernels_.max_streamed_tokens) {}

  int64_t activation_bytes() const { return round_up(tokens_ * steps_ * kernels_.activation_step_bytes, kCacheLine); }
  int64_t scratch_bytes() const { return sums_bytes() + (is_streamed_ ? 0 : band_strips_ * panel_bytes()); }
  bool is_one_batch() const { return tokens_ <= multipliers_.max_tokens; }

  bool reads_activations_as(const Pass& other) const {
    return call_.x == other.call_.x && kernels_.prepare == other.kernels_.prepare &&
           call_.precision == other.call_.precision && run() == other.run() && is_streamed_ == other.is_streamed_ &&
           multipliers_.max_tokens == other.multipliers_.max_tokens;
  }

  void prepare_batch(int64_t first, uint8_t* activations) const {
    if (call_.precision != Precision::exact && call_.precision != Precision::int8)
      return round_batch(first, activations);
    const int64_t columns = call_.weight.columns;
    const int count = batch_tokens(first);
    for (int64_t token = 0; token < count; ++token) {
      for (int64_t step = 0; step < steps_; step += kChunkSteps) {
        const int64_t element = (first_token_ + first + token) * columns + step * kStep;
        kernels_.prepare(static_cast<const uint8_t*>(call_.x) + element * size_of(call_.type), call_.type,
                         std::min(kChunkColumns, columns - step * kStep),
                         activations + activation_offset(step, first) + token * kernels_.activation_step_bytes, count);
      }
    }
  }

  // All threads of a team call these two. Only the first ends with a barrier.
  void prepare(uint8_t* activations) const {
#pragma omp for schedule(static)
    for (int64_t token = 0; token < tokens_; token += multipliers_.max_tokens) prepare_batch(token, activations);
  }

  void multiply(const uint8_t* activations, uint8_t* scratch) const {
    auto* sums = reinterpret_cast<float*>(scratch);
    if (is_streamed_) {
      // Long runs keep each thread on the same streams of addresses, and the short last ones even out the finish.
#pragma omp for schedule(guided) nowait
      for (int64_t strip = 0; strip < strips_; ++strip) stream_strip(strip, activations, sums);
    } else {
#pragma omp for schedule(dynamic) nowait
      for (int64_t strip = 0; strip < strips_; strip += band_strips_) {
        multiply_band(strip, std::min(band_strips_, strips_ - strip), activations, sums, scratch + sums_bytes());
      }
    }
  }

 private:
  int run() const { return run_length(call_, positions_ != nullptr); }
  int64_t tile_sums() const { return tokens_ * kTileRows; }
  int64_t sums_bytes() const { return band_strips_ * multipliers_.tiles * tile_sums() * int64_t{sizeof(float)}; }
  int64_t panel_bytes() const { return int64_t{kChunkSteps} * kernels_.panel_step_bytes; }

  int batch_tokens(int64_t token) const {
    return static_cast<int>(std::min<int64_t>(multipliers_.max_tokens, tokens_ - token));
  }
  int64_t chunk_steps(int64_t step) const { return std::min<int64_t>(kChunkSteps, steps_ - step); }

  // Where the activations lie for the chunk that starts at `step` and the batch that starts at `token`.
  int64_t activation_offset(int64_t step, int64_t token) const {
    const int64_t index =
        is_streamed_ ? token * steps_ + step * batch_tokens(token) : step * tokens_ + token * chunk_steps(step);
    return index * kernels_.activation_step_bytes;
  }

  void round_batch(int64_t first, uint8_t* activations) const {
    const int count = batch_tokens(first);
    for (int64_t token = 0; token < count; ++token) {
      const TokenRounder rounder(call_, positions_ != nullptr, first_token_ + first + token);
      for (int64_t step = 0; step < steps_; step += kChunkSteps) {
        const int64_t columns = std::min(kChunkColumns, call_.weight.columns - step * kStep);
        float values[kChunkColumns];
        rounder.round(step * kStep, columns, values);
        kernels_.prepare(values, Real::f32, columns,
                         activations + activation_offset(step, first) + token * kernels_.activation_step_bytes, count);
      }
    }
  }

  // Of one tile.
  int64_t bytes_before(int64_t column) const { return layout_.tile_bytes(positions_ != nullptr ? column / 2 : column); }

  // A strip's second tile may lie past the last one. The first is then read twice, and the copy's sums are dropped.
  StripStart strip_start(int64_t tile, int64_t second, int64_t step) const {
    const int64_t distance = second < tiles_ ? second - tile : 0;
    StripStart start{call_.weight.data + tile * tile_bytes_, distance * tile_bytes_};
    if (step > 0) start.records += bytes_before(step * kStep);
    if (positions_ != nullptr) {
      start.positions = positions_ + (tile * steps_ + step) * kStepPositionBytes;
      start.positions_stride = distance * steps_ * kStepPositionBytes;
    }
    return start;
  }

  void finish(int64_t tile, int64_t tiles, const float* sums) const {
    const int64_t row = tile * kTileRows;
    isa_.finish(
        {&call_, sums, first_token_, tokens_, row, std::min(tiles * kTileRows, call_.weight.rows - row), scales_y_});
  }

  // The two tiles lie half a matrix apart, which makes two long streams. One alone does not fill a core's bandwidth.
  void stream_strip(int64_t strip, const uint8_t* activations, float* sums) const {
    for (int64_t token = 0; token < tokens_; token += multipliers_.max_tokens) {
      multipliers_.for_tokens[batch_tokens(token) - 1]({.weights = strip_start(strip, strip + strips_, 0),
                                                        .activations = activations + activation_offset(0, token),
                                                        .steps = steps_,
                                                        .sums = sums + token * kTileRows,
                                                        .sums_stride = tile_sums(),
                                                        .accumulate = false});
    }
    for (int64_t tile = strip; tile < tiles_; tile += strips_, sums += tile_sums()) finish(tile, 1, sums);
  }

  void multiply_band(int64_t first, int64_t strips, const uint8_t* activations, float* sums, uint8_t* panels) const {
    const int strip_tiles = multipliers_.tiles;
    for (int64_t step = 0; step < steps_; step += kChunkSteps) {
      const int64_t steps = chunk_steps(step);
      for (int64_t i = 0; i < strips; ++i) {
        const int64_t tile = (first + i) * strip_tiles;
        kernels_.unpack(strip_start(tile, tile + 1, step), steps, panels + i * panel_bytes());
      }
      for (int64_t token = 0; token < tokens_; token += multipliers_.max_tokens) {
        const auto multiply = multipliers_.for_tokens[batch_tokens(token) - 1];
        const uint8_t* batch = activations + activation_offset(step, token);
        for (int64_t i = 0; i < strips; ++i) {
          multiply({.weights = {panels + i * panel_bytes()},
                    .activations = batch,
                    .steps = steps,
                    .sums = sums + i * strip_tiles * tile_sums() + token * kTileRows,
                    .sums_stride = tile_sums(),
                    .accumulate = step > 0});
        }
      }
    }
    finish(first * strip_tiles, strips * strip_tiles, sums);
  }

  const Isa& isa_;
  const Linear& call_;
  const uint8_t* positions_;  // or null
  const Kernels& kernels_;
  const Multipliers& multipliers_;
  const Layout& layout_;
  int64_t first_token_;
  int64_t tokens_;
  int64_t steps_;
  int64_t tiles_;
  int64_t tile_bytes_;
  int64_t strips_;
  int64_t band_strips_;
  bool scales_y_;
  bool is_streamed_;
};

// In one parallel region.
void run_together(std::span<const Pass> passes, bool is_gated, int threads) {
  const auto shares = [&](size_t i) { return i > 0 && passes[i].reads_activations_as(passes[i - 1]); };
  std::vector<int64_t> offsets(passes.size());
  int64_t activation_bytes = 0;
  int64_t scratch_bytes = 0;
  for (size_t i = 0; i < passes.size(); ++i) {
    offsets[i] = shares(i) ? offsets[i - 1] : activation_bytes;
    activation_bytes = offsets[i] + passes[i].activation_bytes();
    scratch_bytes = std::max(scratch_bytes, passes[i].scratch_bytes());
  }
  const auto workspace =
      std::make_unique_for_overwrite<uint8_t[]>(kCacheLine + activation_bytes + threads * scratch_bytes);
  uint8_t* activations = workspace.get() + -reinterpret_cast<uintptr_t>(workspace.get()) % kCacheLine;

  for (size_t i = 0; i < passes.size(); ++i) {
    if (!shares(i) && passes[i].is_one_batch())
      passes[i].prepare_batch(0, activations + offsets[i]);  // quicker than a barrier
  }
#pragma omp parallel num_threads(threads) if (threads > 1)
  for (size_t i = 0; i < passes.size(); ++i) {
    if (!shares(i) && !passes[i].is_one_batch()) passes[i].prepare(activations + offsets[i]);
    if (is_gated && i > 0) {
#pragma omp barrier
    }
    passes[i].multiply(activations + offsets[i], activations + activation_bytes + omp_get_thread_num() * scratch_bytes);
  }
}

void run(const Isa& isa, std::span<const Linear> calls, bool is_gated, int threads, const Sparse* sparse = nullptr) {
  std::vector<Pass> passes;
  passes.reserve(calls.size());
  for (int64_t round = 0;; ++round, passes.clear()) {
    int64_t work = 0;
    for (const Linear& call : calls) {
      const int64_t rounds = ceil_div(call.tokens, kPassTokens);
      if (round >= rounds) continue;
      // Equal passes, so that none is left with too few tokens to pay for its panels.
      const int64_t first = call.tokens * round / rounds, tokens = call.tokens * (round + 1) / rounds - first;
      passes.emplace_back(isa, call, sparse, first, tokens, is_gated && !passes.empty(), threads);
      work += tokens * call.weight.rows * call.weight.columns;
    }
    if (passes.empty()) return;
    if (round > 0) allow_interruption();
    run_together(passes, is_gated, threads_for(work, threads));
  }
}

}  // namespace

void linear(const Isa& isa, const Linear& call, int threads) { run(isa, {&call, 1}, false, threads); }

void sparse_linear(const Isa& isa, const Linear& call, const uint8_t* positions, int threads) {
  const bool is_int8 = call.precision == Precision::int8;
  const auto& [kernels, panel_format] = (is_int8 ? isa.sparse->int8 : isa.sparse->exact)[call.weight.format];
  Sparse sparse{kernels, positions};
  if (call.tokens > kernels.max_streamed_tokens) {
    sparse.kernels = (is_int8 ? isa.int8 : isa.exact)[panel_format];
    sparse.kernels.unpack = kernels.unpack;
    sparse.kernels.max_streamed_tokens = 0;
  }
  run(isa, {&call, 1}, false, threads, &sparse);
}

void linears(const Isa& isa, std::span<const Linear> calls, int threads) { run(isa, calls, false, threads); }

void gated_linear(const Isa& isa, const Linear& gate, const Linear& up, int threads) {
  run(isa, std::array{gate, up}, true, threads);
}

}  // namespace gllm::cpu
