// Sizes the workspace, and walks the operators.
#include "cpu/plan/step.h"

#include <algorithm>
#include <atomic>

#include "cpu/attention/attention.h"
#include "cpu/matmul/repack.h"
#include "cpu/plan/executor.h"

namespace gllm::cpu::plan {
namespace {

constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
constexpr int kNoLayer = -1;
// With more tokens, threads also wait for long when none has been preempted, so their waits say nothing of the load.
constexpr int64_t kMaxBudgetedTokens = 16;

template <class Op>
concept RowOperator = requires(const Executor& executor, const Op& op) { executor.run_row(op, 0); };

bool is_row_operator(const Operator& any) {
  return std::visit([]<class Op>(const Op&) { return RowOperator<Op>; }, any);
}

}  // namespace

void Executor::run_all(std::span<const Operator> operators) {
  for (auto next = operators.begin(); next != operators.end() && tokens_ > 0 && !team_.poll_interrupt();) {
    const std::span<const Operator> rows(next, std::find_if_not(next, operators.end(), is_row_operator));
    if (rows.empty()) {
      std::visit(
          [this]<class Op>(const Op& op) {
            if constexpr (!RowOperator<Op>) this->run(op);
          },
          *next++);
      continue;
    }
    team_.for_each(tokens_, [&](int64_t token) {
      for (const Operator& any : rows)
        std::visit(
            [&]<class Op>(const Op& op) {
              if constexpr (RowOperator<Op>) this->run_row(op, token);
            },
            any);
    });
    next += std::ssize(rows);
  }
}

void Executor::run(const SelectOutputs& op) {
  has_selected_ = true;
  tokens_ = std::ssize(step_.outputs);
  team_.for_each(tokens_, [&](int64_t output) {
    for (const auto& [from, to] : op.copies) std::copy_n(at(from, step_.outputs[output]), to.columns, at(to, output));
  });
}

void Workspace::reserve(const Isa& isa, const Plan& plan, const Step& step, int threads) {
  const int64_t tokens = std::ssize(step.tokens);
  if (tokens > tokens_ || threads > std::ssize(matmul_lists)) reserve_tokens(plan, tokens, threads);
  buffers[kResult] = step.result;
  bool has_selected = false;
  for (const Operator& any : plan.operators) {
    has_selected = has_selected || std::holds_alternative<SelectOutputs>(any);
    if (const auto* op = std::get_if<PagedAttention>(&any))
      reserve_attention(isa, plan, step, *op, has_selected, threads);
  }
}

void Workspace::reserve_attention(const Isa& isa, const Plan& plan, const Step& step, const PagedAttention& op,
                                  bool has_selected, int threads) {
  const LayerCache& cache = step.caches[op.layer];
  const std::span<const Sequence> sequences = has_selected ? cache.output_sequences : cache.sequences;
  const Attention call = attention_call(plan.kv_layers[op.layer], cache.pages);
  const auto reserve_for = [&](std::span<const Sequence> some) {
    attention.reserve(AttentionScheduler(isa, call, some, threads).workspace_floats() * int64_t{sizeof(float)});
  };
  if (sequences.empty()) return;
  if (!op.indexer || !drops_keys(*op.indexer, sequences)) return reserve_for(sequences);
  const Indexer& indexer = *op.indexer;
  for (const Sequence& sequence : sequences) {
    reserve_for({&sequence, 1});
    // Lengths are rounded up, or these would grow for every token.
    const int64_t length = round_up(sequence.length + 1, int64_t{1} << 10);
    key_mask.reserve(sequence.queries * length);
    const int64_t floats = (indexer.q.columns / indexer.head_dim + 1) * (length / indexer.group_size);
    group_score_floats = std::max(group_score_floats, floats);
  }
  group_scores.reserve(threads * group_score_floats * int64_t{sizeof(float)});
}

void Workspace::reserve_tokens(const Plan& plan, int64_t tokens, int threads) {
  tokens_ = 0;  // If an allocation fails, the next step starts over.
  int64_t packed_bytes = 0, blocks = 0, mixtures = 0, experts = 0, slots = 0;
  for (const Operator& any : plan.operators) {
    if (const auto* op = std::get_if<PackedMatmuls>(&any)) {
      int64_t bytes = 0;
      for (const Projection& each : op->projections) bytes += McBlock::max_activation_bytes(tokens, each.x.columns);
      packed_bytes = std::max(packed_bytes, bytes);
      blocks = std::max<int64_t>(blocks, std::ssize(op->projections));
    } else if (const auto* op = std::get_if<HeadMatmuls>(&any); op != nullptr && !op->is_transposed) {
      packed_bytes = std::max(packed_bytes, op->heads * McBlock::max_activation_bytes(tokens, op->weight.columns));
      blocks = std::max(blocks, op->heads);
      head_products.reserve(tokens * (op->x.columns + op->heads * op->covered_rows()) * int64_t{sizeof(float)});
    } else if (const auto* op = std::get_if<Experts>(&any)) {
      ++mixtures;
      experts = std::max(experts, op->logits.columns);
      slots = std::max(slots, tokens * op->routing.top_k);
      // Each group is padded to whole mr tiles, and gate and up may each pack it in their own way.
      const int64_t groups = std::min(experts, slots), padded = slots + groups * kMaxMr;
      packed_bytes = std::max({packed_bytes, 2 * McBlock::max_activation_bytes(padded, op->gate.columns),
                               McBlock::max_activation_bytes(padded, op->down.columns)});
      blocks = std::max(blocks, 2 * groups);
    }
  }
  if (packed_activations.reserve(packed_bytes) && tokens > 1)
    ask_for_huge_pages(packed_activations.data(), packed_bytes);
  matmul_scratch.reserve(threads * McBlock::kMaxScratchBytes);
  matmul_lists.resize(threads);
  for (MatmulList& list : matmul_lists) list.reserve(blocks);
  router.reserve(mixtures, experts, slots);

  const auto floats_of = [&](size_t buffer) { return round_up(tokens * plan.widths[buffer], kLineFloats); };
  int64_t bytes = 0;
  for (size_t buffer = kResult + 1; buffer < plan.widths.size(); ++buffer) bytes += floats_of(buffer) * 4;
  if (activations.reserve(bytes) && tokens > 1) ask_for_huge_pages(activations.data(), bytes);
  buffers.resize(plan.widths.size());
  auto* next = activations.data<float>();
  for (size_t buffer = kResult + 1; buffer < plan.widths.size(); next += floats_of(buffer++)) buffers[buffer] = next;
  tokens_ = tokens;
}

std::optional<int> run_step(const Isa& isa, const Plan& plan, const Step& step, Workspace& workspace, int threads) {
  workspace.reserve(isa, plan, step, threads);
  thread_local ThreadBudget own_budget;  // Each calling thread has its own OpenMP threads too.
  ThreadBudget* budget = std::ssize(step.tokens) <= kMaxBudgetedTokens ? &own_budget : nullptr;
  std::atomic<int> overflowed_layer = kNoLayer;
  const auto is_call = [](const Operator& op) { return std::holds_alternative<CallModule>(op); };
  const auto is_selection = [](const Operator& op) { return std::holds_alternative<SelectOutputs>(op); };
  bool has_selected = false;
  for (auto first = plan.operators.begin();; ++first) {
    const std::span<const Operator> region(first, std::find_if(first, plan.operators.end(), is_call));
    if (!region.empty()) {
      const auto execute = [&](Team& team) {
        Executor(isa, plan, step, workspace, team, overflowed_layer, has_selected).run_all(region);
      };
      Team::run(threads, execute, budget);
    }
    if (overflowed_layer != kNoLayer) return overflowed_layer;
    has_selected = has_selected || std::ranges::any_of(region, is_selection);
    const int64_t tokens = has_selected ? std::ssize(step.outputs) : std::ssize(step.tokens);
    first += std::ssize(region);
    if (first == plan.operators.end() || tokens == 0) return std::nullopt;
    const auto floats_of = [&](const View& view) {
      return std::span(workspace.buffers[view.buffer], tokens * view.columns);
    };
    const auto& call = std::get<CallModule>(*first);
    step.call_module(first - plan.operators.begin(), floats_of(call.x), floats_of(call.out));
  }
}

}  // namespace gllm::cpu::plan
