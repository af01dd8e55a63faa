// Runs the operators that multiply by weights.
#include <algorithm>

#include "cpu/matmul/repack.h"
#include "cpu/plan/executor.h"
#include "gllm/convert.h"

namespace gllm::cpu::plan {
namespace {

// A dense matmul's rows are cut into this many parts for each thread, and a part into blocks that stay in L2.
constexpr int64_t kDensePartsPerThread = 4;
constexpr int64_t kDenseBlockElements = 1 << 15;
constexpr int64_t kDenseRowMultiple = 4;
// A transposed product dequantizes this many rows of kChunkColumns at a time.
constexpr int64_t kTransposedRows = 256;

static_assert((kTransposedRows + 2 * int64_t{kTileRows}) * kChunkColumns * sizeof(float) <= McBlock::kMaxScratchBytes);
static_assert(2 * kMaxExperts * sizeof(float) <= McBlock::kMaxScratchBytes);

}  // namespace

PackedMatrix Executor::packed(const Matrix& matrix, int64_t expert) const {
  const FormatId format = matrix.format.value_or(0);
  const int64_t offset = expert > 0 ? expert * packed_bytes(format, matrix.rows, matrix.columns) : 0;
  return {static_cast<const uint8_t*>(tensor(matrix.tensor).data) + offset, format, matrix.rows, matrix.columns};
}

void Executor::run(const PackedMatmuls& op) {
  matmuls_.clear();
  for (const Projection& each : op.projections) {
    const bool is_first = &each == op.projections.data();
    const Rows bias = tensor(each.bias);
    const Linear call = {at(each.x),    packed(each.weight), bias.data, at(each.out),
                         tokens_,       DType::f32,          bias.type, is_first ? op.gate : Activation::none,
                         each.precision};
    matmuls_.add({isa_, call, {.threads = team_.size(), .multiplies_y = op.gate != Activation::none && !is_first}});
  }
  run_matmuls();
}

void Executor::run_matmuls() { matmuls_.run(team_, workspace_.packed_activations.data(), scratch<uint8_t>()); }

void Executor::run(const DenseMatmuls& op) {
  const int64_t count = std::ssize(op.projections), parts = kDensePartsPerThread * team_.size();
  team_.for_each(count * parts, [&](int64_t item) {
    const Projection& each = op.projections[item % count];
    const int64_t rows = each.weight.rows, columns = each.weight.columns;
    const int64_t part = item / count, tiles = ceil_div(rows, kDenseRowMultiple);
    const int64_t block_rows = round_up(ceil_div(kDenseBlockElements, columns), kDenseRowMultiple);
    const int64_t end = std::min(tiles * (part + 1) / parts * kDenseRowMultiple, rows);
    for (int64_t row = tiles * part / parts * kDenseRowMultiple; row < end; row += block_rows) {
      if (tokens_ > 1 && team_.poll_interrupt()) return;
      const auto advanced = [](Rows array, int64_t elements, int64_t stride) {
        if (array.data == nullptr) return array;
        return Rows{static_cast<uint8_t*>(array.data) + elements * size_of(array.type), array.type, stride};
      };
      isa_.ops->dense_matmul({.x = rows_of(each.x),
                              .weight = advanced(tensor(each.weight.tensor), row * columns, columns),
                              .bias = advanced(tensor(each.bias), row, 0),
                              .y = advanced(rows_of(each.out), row, plan_.widths[each.out.buffer]),
                              .tokens = tokens_,
                              .rows = std::min(block_rows, end - row),
                              .columns = columns,
                              .scale = op.scales.empty() ? 1 : op.scales[item % count],
                              .accumulates = !op.scales.empty()});
    }
  });
}

// The packed matmuls take no strides, so each head's inputs and products lie together in the workspace.
void Executor::run(const HeadMatmuls& op) {
  const int64_t columns = op.weight.columns;
  if (op.is_transposed) {
    const int64_t chunks = ceil_div(columns, kChunkColumns);
    return team_.for_each(op.heads * chunks,
                          [&](int64_t item) { multiply_transposed(op, item / chunks, item % chunks * kChunkColumns); });
  }
  if (!op.weight.format) {
    return team_.for_each(op.heads, [&](int64_t head) {
      Rows x = rows_of(op.x), y = rows_of(op.out);
      Rows weight = tensor(op.weight.tensor, (op.first_row + head * op.head_stride) * columns);
      x.data = at(op.x) + head * columns;
      y.data = at(op.out) + head * op.rows;
      weight.stride = columns;
      isa_.ops->dense_matmul({x, weight, {}, y, tokens_, op.rows, columns});
    });
  }
  float *inputs = workspace_.head_products.data<float>(), *products = inputs + tokens_ * op.x.columns;
  const auto skipped_by = [&](int64_t head) { return (op.first_row + head * op.head_stride) % kTileRows; };
  const auto product_of = [&](int64_t head) { return products + head * tokens_ * op.covered_rows(); };
  team_.for_each(tokens_, [&](int64_t token) {
    for (int64_t head = 0; head < op.heads; ++head)
      std::copy_n(at(op.x, token) + head * columns, columns, inputs + (head * tokens_ + token) * columns);
  });
  matmuls_.clear();
  for (int64_t head = 0; head < op.heads; ++head) {
    PackedMatrix weight = packed(op.weight);
    weight.data += packed_bytes(weight.format, op.first_row + head * op.head_stride - skipped_by(head), columns);
    weight.rows = skipped_by(head) + op.rows;
    const Linear call = {inputs + head * tokens_ * columns,
                         weight,
                         nullptr,
                         product_of(head),
                         tokens_,
                         DType::f32,
                         DType::f32,
                         Activation::none,
                         op.precision};
    matmuls_.add({isa_, call, {.threads = static_cast<int>(ceil_div(team_.size(), op.heads))}});
  }
  run_matmuls();
  team_.for_each(tokens_, [&](int64_t token) {
    for (int64_t head = 0; head < op.heads; ++head) {
      const float* product = product_of(head) + token * (skipped_by(head) + op.rows) + skipped_by(head);
      std::copy_n(product, op.rows, at(op.out, token) + head * op.rows);
    }
  });
}

void Executor::multiply_transposed(const HeadMatmuls& op, int64_t head, int64_t first_column) const {
  const int64_t columns = std::min(kChunkColumns, op.weight.columns - first_column);
  for (int64_t first = 0; first < op.rows; first += kTransposedRows) {
    const int64_t rows = std::min(kTransposedRows, op.rows - first);
    float* block =
        transposed_block(op.weight, op.first_row + head * op.head_stride + first, rows, first_column, columns);
    Rows x = rows_of(op.x), y = rows_of(op.out);
    x.data = at(op.x) + head * op.rows + first;
    y.data = at(op.out) + head * op.weight.columns + first_column;
    isa_.ops->dense_matmul({x, {block, DType::f32, rows}, {}, y, tokens_, columns, rows, 1, first > 0});
  }
}

// Returns [columns][rows] in this thread's scratch memory. A panel of floats already has that order.
float* Executor::transposed_block(const Matrix& matrix, int64_t first_row, int64_t rows, int64_t first_column,
                                  int64_t columns) const {
  float *block = scratch(), *panel = block + kTransposedRows * kChunkColumns;
  if (!matrix.format) {
    for (int64_t row = 0; row < rows; ++row) {
      const Rows from = tensor(matrix.tensor, (first_row + row) * matrix.columns + first_column);
      for (int64_t i = 0; i < columns; ++i) block[i * rows + row] = load_float(from.data, from.type, i);
    }
    return block;
  }
  const PackedMatrix weight = packed(matrix);
  const FormatKernels& kernels = isa_.kernels(weight.format);
  const Layout& layout = kLayouts[weight.format];
  const int64_t panel_rows = int64_t{kernels.exact.panel.row_tiles} * kTileRows, end = first_row + rows;
  const int64_t tile_bytes = layout.row_tile_bytes(weight.columns);
  for (int64_t row = first_row - first_row % kTileRows; row < end; row += panel_rows) {
    const uint8_t* tile = weight.data + row / kTileRows * tile_bytes + layout.row_tile_bytes(first_column);
    kernels.dequantize_floats({tile, row + kTileRows < end ? tile_bytes : 0}, ceil_div(columns, kStep),
                              reinterpret_cast<uint8_t*>(panel));
    const int64_t from = std::max(row, first_row), count = std::min(row + panel_rows, end) - from;
    for (int64_t i = 0; i < columns; ++i)
      std::copy_n(panel + i * panel_rows + from - row, count, block + i * rows + from - first_row);
  }
  return block;
}

void Executor::run(const Experts& op) {
  Router& router = workspace_.router;
  const Routing& routing = op.routing;
  const int64_t layer = mixtures_++, experts = op.logits.columns;
  team_.for_each(tokens_, [&](int64_t token) {
    float* scores = at(op.logits, token);
    if (routing.is_sigmoid) {
      isa_.ops->gate({.function = GateFunction::sigmoid, .gate = scores, .out = scores, .columns = experts});
    } else {
      isa_.ops->softmax({{scores}, {scores}, 1, experts});
    }
    router.choose(token, routing, std::span(scores, experts), tensor(routing.bias), tensor(routing.expert_scales),
                  scratch());
  });
  team_.for_each(1, [&](int64_t) { router.group(layer, tokens_, routing.top_k, experts); });
  if (team_.is_stopped()) return;
  multiply_by_experts(op, router.groups(layer));

  // The sum goes in the order of a token's own choices, so that its bits do not depend on the batch.
  team_.for_each(tokens_, [&](int64_t token) {
    const Rows out = rows_of(op.out, token);
    Function function = Function::scale;
    for (const Choice& choice : router.choices(token, routing.top_k)) {
      const Rows product = {at(op.products) + choice.slot * op.out.columns};
      isa_.ops->elementwise({function, product, out, out, 1, op.out.columns, choice.weight});
      function = Function::axpy;
    }
  });
}

void Executor::multiply_by_experts(const Experts& op, std::span<const ExpertGroup> groups) {
  const auto threads = static_cast<int>(ceil_div(team_.size(), std::ssize(groups)));
  const Matrix* weights[] = {&op.gate, &op.up, &op.down};
  const auto add = [&](const ExpertGroup& group, int which, const float* x, float* y, Activation activation,
                       const McOptions& options) {
    const Matrix& weight = *weights[which];
    const Rows bias = tensor(op.biases[which], group.expert * weight.rows);
    const Linear call = {x,
                         packed(weight, group.expert),
                         bias.data,
                         y + group.first_slot * weight.rows,
                         group.tokens,
                         DType::f32,
                         bias.type,
                         activation,
                         op.precisions[which]};
    matmuls_.add({isa_, call, options});
  };
  // The epilogue has no clamped SwiGLU, so then the up projections get rows of their own.
  const int64_t slots = tokens_ * op.routing.top_k, inner = op.gate.rows;
  float *gated = at(op.gated), *ups = op.clamped ? gated + slots * inner : gated;
  matmuls_.clear();
  for (const ExpertGroup& group : groups) {
    // A single token needs no gathering, so all its experts share one packed copy of it.
    McOptions options = {.threads = threads,
                         .x_rows = tokens_ > 1 ? workspace_.router.tokens_of_slots() + group.first_slot : nullptr};
    add(group, 0, at(op.x), gated, op.clamped ? Activation::none : op.activation, options);
    options.multiplies_y = !op.clamped;
    add(group, 1, at(op.x), ups, Activation::none, options);
  }
  run_matmuls();
  if (const std::optional<ClampedSwiglu> clamped = op.clamped) {
    team_.for_each(slots, [&, swiglu = *clamped](int64_t slot) {
      isa_.ops->gate({.function = GateFunction::clamped_swiglu,
                      .gate = gated + slot * inner,
                      .up = ups + slot * inner,
                      .out = gated + slot * inner,
                      .columns = inner,
                      .gate_scale = swiglu.alpha,
                      .limit = swiglu.limit});
    });
  }
  matmuls_.clear();
  for (const ExpertGroup& group : groups)
    add(group, 2, gated + group.first_slot * inner, at(op.products), Activation::none, {.threads = threads});
  run_matmuls();
}

}  // namespace gllm::cpu::plan
