#include "cuda/ops/ops.h"

#include <algorithm>

#include "cuda/ops/add_norm.h"
#include "cuda/ops/choice.h"
#include "cuda/ops/gate.h"
#include "cuda/ops/heads.h"
#include "cuda/runtime/instances.h"
#include "cuda/runtime/launch.h"

namespace gllm::cuda {
namespace {

// A row group has one thread for each vec, up to the size of a block.
int row_group_size(int64_t columns) {
  return static_cast<int>(
      std::clamp<int64_t>(round_up(ceil_div(columns, kVecElems), kLanes), kLanes, kMaxRowGroupSize));
}

Stream::Shape shape_for(int group_size, int64_t rows) {
  constexpr int kWarpsInBlock = 8;
  if (group_size == kLanes) return {ceil_div(rows, kWarpsInBlock), kLanes * kWarpsInBlock};
  return {rows, group_size};
}

// With several vecs for each thread, more row groups fit an SM and less time goes into combining.
void launch_reduce(const Reduce& call, int64_t chunks, const Stream& stream) {
  constexpr int kVecsPerThread = 4;
  const int group_size = row_group_size(std::min(call.columns, kReduceChunk) / kVecsPerThread);
  stream.launch(instances::reduce(), shape_for(group_size, call.rows * chunks), call, group_size, chunks);
}

}  // namespace

void reduce(const Reduce& call, float* workspace, const Stream& stream) {
  if (reduce_workspace(call) == 0) return launch_reduce(call, 1, stream);
  const int64_t chunks = ceil_div(call.columns, kReduceChunk);
  launch_reduce({call.op, call.a, call.b, {workspace, DType::f32, 1}, call.rows, call.columns}, chunks, stream);
  const ReduceOp combine = call.op == ReduceOp::max ? ReduceOp::max : ReduceOp::sum;
  launch_reduce({combine, {workspace, DType::f32, chunks}, {}, call.out, call.rows, chunks}, 1, stream);
}

void softmax(const Softmax& call, const Stream& stream) {
  const int group_size = row_group_size(call.columns);
  stream.launch(instances::softmax(), shape_for(group_size, call.columns > 0 ? call.rows : 0), call, group_size);
}

void norm(const Norm& call, const Stream& stream) {
  const int group_size = row_group_size(call.columns);
  stream.launch(instances::norm(), shape_for(group_size, call.columns > 0 ? call.rows : 0), call, group_size);
}

void add_norm(const AddNorm& call, int64_t tokens, bool use_pdl, const Stream& stream) {
  const int threads = std::min(row_group_size(call.columns), kMaxAddNormThreads);
  stream.launch(instances::add_norm(), {.blocks = tokens, .threads = threads, .use_pdl = use_pdl}, call);
}

void gate(const Gate& call, int64_t rows, bool use_pdl, const Stream& stream) {
  const int64_t blocks_in_row = ceil_div(call.columns, int64_t{kGateThreads} * kVecElems);
  const int threads = std::min(row_group_size(call.columns), kGateThreads);
  stream.launch(instances::gate(), {.blocks = rows * blocks_in_row, .threads = threads, .use_pdl = use_pdl}, call,
                static_cast<uint32_t>(blocks_in_row));
}

void group_norm(const GroupNorm& call, int64_t tokens, bool use_pdl, const Stream& stream) {
  const int threads = std::min(row_group_size(call.size), kMaxAddNormThreads);
  stream.launch(instances::group_norm(), {.blocks = tokens * call.groups, .threads = threads, .use_pdl = use_pdl},
                call);
}

void copy_heads(const CopyHeads& call, int64_t tokens, bool use_pdl, const Stream& stream) {
  const int threads = std::min(row_group_size(call.head_dim), kCopyHeadsThreads);
  stream.launch(instances::copy_heads(), {.blocks = tokens * call.heads, .threads = threads, .use_pdl = use_pdl}, call);
}

void rotate_heads(const RotateHeads& call, int64_t tokens, bool use_pdl, const Stream& stream) {
  stream.launch(instances::rotate_heads(), {.blocks = tokens * call.heads, .threads = kLanes, .use_pdl = use_pdl},
                call);
}

void route_experts(const RouteExperts& call, int64_t tokens, bool use_pdl, const Stream& stream) {
  stream.launch(instances::route_experts(), {.blocks = tokens, .threads = kLanes, .use_pdl = use_pdl}, call);
}

void sort_choices(const SortChoices& call, bool use_pdl, const Stream& stream) {
  const Stream::Shape shape = {.blocks = call.experts + 1, .threads = kSortThreads, .use_pdl = use_pdl};
  stream.launch(instances::sort_choices(), shape, call);
}

void sample(const Sample& call, int64_t rows, bool use_pdl, const Stream& stream) {
  stream.launch(instances::sample(), {.blocks = rows, .threads = kSampleThreads, .use_pdl = use_pdl}, call);
}

void elementwise(const Elementwise& call, const Stream& stream) {
  const int64_t vecs_in_row = ceil_div(call.columns, kVecElems);
  stream.launch(instances::elementwise(), {ceil_div(call.rows * vecs_in_row, kElementwiseThreads), kElementwiseThreads},
                call, vecs_in_row);
}

void rope(const Rope& call, const Stream& stream) {
  const int64_t threads = call.batch * call.tokens * call.heads * (rotating_threads(call) + copying_threads(call));
  stream.launch(instances::rope(), {ceil_div(threads, kElementwiseThreads), kElementwiseThreads}, call);
}

}  // namespace gllm::cuda
