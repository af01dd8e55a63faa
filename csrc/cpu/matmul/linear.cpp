// Cuts the tokens of matmuls into mc blocks, and runs those on threads. mc_block.h has the loops within a block.
#include "cpu/matmul/linear.h"

#include "cpu/matmul/matmul_list.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/sparse/kernels.h"

namespace gllm::cpu {
namespace {

constexpr int64_t kMinTransposedTokens = 48;  // With fewer, dequantizing would take much of a part's time.

// The parts are equal, so that none has too few tokens to pay for dequantizing the weights.
Linear part_of(Linear call, int64_t index, int64_t count) {
  const int64_t first = call.tokens * index / count;
  call.tokens = call.tokens * (index + 1) / count - first;
  call.x = static_cast<const uint8_t*>(call.x) + first * call.weight.columns * size_of(call.type);
  call.y = static_cast<uint8_t*>(call.y) + first * call.weight.rows * size_of(call.type);
  return call;
}

void run(const Isa& isa, std::span<const Linear> calls, const McOptions& options) {
  MatmulList list;
  list.reserve(std::ssize(calls));
  Scratch workspace;
  for (int64_t index = 0;; ++index, list.clear()) {
    int64_t work = 0;
    for (const Linear& call : calls) {
      if (index * kMc >= call.tokens) continue;
      const Linear block = part_of(call, index, ceil_div(call.tokens, kMc));
      list.add({isa, block, options});
      work += block.tokens * call.weight.rows * call.weight.columns;
    }
    if (work == 0) return;
    const int size = threads_for(work, options.threads);
    workspace.reserve(list.activation_bytes() + size * list.scratch_bytes());
    Team::run(size, [&](Team& team) {
      uint8_t* activations = workspace.data();
      list.run(team, activations, activations + list.activation_bytes() + team.thread() * list.scratch_bytes());
    });
  }
}

}  // namespace

void linear(const Isa& isa, const Linear& call, int threads) { run(isa, {&call, 1}, {.threads = threads}); }

void sparse_linear(const Isa& isa, const Linear& call, const uint8_t* metadata, int threads) {
  const bool is_int8 = call.precision == Precision::int8;
  const auto& [kernels, panel_format] = (is_int8 ? isa.sparse->int8 : isa.sparse->exact)[call.weight.format];
  SparseOperand sparse{kernels, metadata};
  if (call.tokens > kernels.max_streamed_tokens) {
    sparse.kernels = is_int8 ? isa.kernels(panel_format).int8 : isa.kernels(panel_format).exact;
    sparse.kernels.dequantize_panel = kernels.dequantize_panel;
    sparse.kernels.max_streamed_tokens = 0;
  }
  run(isa, {&call, 1}, {.threads = threads, .sparse = &sparse});
}

void linears(const Isa& isa, std::span<const Linear> calls, int threads) { run(isa, calls, {.threads = threads}); }

// A transposed matmul has few nc blocks, so with many threads its tokens are cut into parts that run side by side.
void transposed_linear(const Isa& isa, const Linear& call, int threads) {
  const int64_t blocks = ceil_div(call.tokens, kMc);
  const int64_t wanted = ceil_div(int64_t{4} * threads, ceil_div(call.weight.rows, kChunkColumns));
  for (int64_t index = 0; index < blocks; ++index) {
    const Linear block = part_of(call, index, blocks);
    const int64_t count = std::max<int64_t>(std::min(wanted, block.tokens / kMinTransposedTokens), 1);
    std::vector<Linear> parts(count);
    for (int64_t part = 0; part < count; ++part) parts[part] = part_of(block, part, count);
    run(isa, parts, {.threads = threads, .is_transposed = true});
  }
}

}  // namespace gllm::cpu
