// This launches the GEMVs of packed, dense and LUT weights, and the joined ones.
#include <algorithm>
#include <span>

#include "cuda/gemv/joined.h"
#include "cuda/runtime/instances.h"
#include "cuda/runtime/kernels.h"
#include "cuda/runtime/launch.h"

namespace gllm::cuda {
namespace {

int halves_of(const JoinedGemv& call) { return call.gate != Activation::none ? 2 : 1; }

// Gives each block so many rows of one matrix, or of both of a gate, and returns the blocks of one slot.
int64_t assign_blocks(JoinedGemv& call, int rows) {
  call.block_row_tiles = rows / kTileRows;
  call.blocks_per_slot = 0;
  for (JoinedMatrix& matrix : std::span(call.matrices, call.count)) {
    matrix.first_block = halves_of(call) == 2 ? 0 : call.blocks_per_slot;
    call.blocks_per_slot = matrix.first_block + ceil_div(matrix.weight.rows, rows);
  }
  return call.blocks_per_slot;
}

// As in gemv_shape, all blocks should be resident at once. If they cannot be, many warps make the last wave short.
Stream::Shape row_tile_shape(JoinedGemv& call, const JoinedVariant& variant, int64_t slots, const Gpu& gpu) {
  int64_t k_tiles = 1;
  for (const JoinedMatrix& matrix : std::span(call.matrices, call.count)) {
    k_tiles = std::max(k_tiles, ceil_div(matrix.weight.columns, kPackedTileColumns));
  }
  const int halves = halves_of(call);
  const int64_t blocks = slots * assign_blocks(call, kTileRows), limit = kMaxGemvWarps / halves;
  const int64_t fitting = int64_t{gpu.sm_count()} * variant.warps_per_sm() / (blocks * halves);
  const int64_t most = fitting < 2 ? limit : std::min(fitting, limit);
  const auto warps = static_cast<int>(ceil_div(k_tiles, ceil_div(k_tiles, most)));
  return {.blocks = blocks,
          .threads = warps * kLanes,
          .smem_bytes = halves * static_cast<int>(call.tokens) * warps * kTileRows * 16,
          .block_y = halves};
}

Stream::Shape persistent_shape(JoinedGemv& call, const Gpu& gpu) {
  const auto blocks_for = [&](int rows) { return assign_blocks(call, rows); };
  const auto [rows, warps, smem_bytes] =
      persistent_gemv_shape(static_cast<int>(call.tokens), gpu.sm_count(), gpu.max_smem_bytes(), blocks_for);
  call.inverse_tokens = ceil_div(1 << 16, call.tokens);
  return {.blocks = blocks_for(rows),
          .threads = warps / halves_of(call) * kLanes,
          .smem_bytes = smem_bytes,
          .block_y = halves_of(call)};
}

}  // namespace

void gemv(const Linear& call, const Routing& routing, const Stream& stream) {
  const FormatId format = call.weight.format;
  if (routing.expert_ids == nullptr && has_persistent_gemv(format, call.type, call.tokens, stream.sm())) {
    JoinedGemv alone;
    alone.matrices[alone.count++] = {
        .weight = call.weight, .x = call.x, .bias = call.bias, .y = call.y, .bias_type = call.bias_type};
    alone.tokens = call.tokens;
    alone.type = alone.y_type = call.type;
    alone.activation = call.activation;
    return joined_gemv(alone, 1, /*use_pdl=*/false, stream);
  }
  const int64_t token_blocks = routing.token_blocks(call.tokens);
  Linear block_call = call;
  block_call.tokens /= token_blocks;
  const auto [rows, warps, smem_bytes] =
      gemv_shape(block_call, static_cast<int>(ceil_div(stream.sm_count(), token_blocks)));
  const Stream::Shape shape = {token_blocks * ceil_div(call.weight.rows, rows), warps * kLanes, smem_bytes};
  if (is_dense(format)) return stream.launch(instances::dense_gemv(format), shape, block_call, routing);

  const bool is_single_token = call.tokens == 1 && routing.expert_ids == nullptr;
  stream.launch(is_single_token ? instances::gemv_single_token(format, call.type) : instances::gemv_multi_token(format),
                shape, block_call, ceil_div(call.weight.columns, kPackedTileColumns), routing);
}

void gemv(const LutMatrix& matrix, const Linear& call, const Stream& stream) {
  stream.launch(instances::lut_gemv(call.tokens == 1 ? 1 : kMaxLutTokens),
                {ceil_div(matrix.rows, kLutWarps), kLutWarps * kLanes}, matrix, call);
}

JoinedFormats joined_formats(const FormatId* first, int64_t count) {
  JoinedFormats formats = {};
  std::ranges::fill(formats, *std::max_element(first, first + count));
  std::copy_n(first, count, formats.begin());
  std::ranges::sort(formats);
  if (formats[0] == formats[1]) formats[1] = formats[2];
  return formats;
}

void joined_gemv(JoinedGemv call, int64_t slots, bool use_pdl, const Stream& stream) {
  FormatId formats[kMaxJoined] = {};
  for (uint32_t index = 0; index < call.count; ++index) formats[index] = call.matrices[index].weight.format;
  const JoinedVariant variant = {joined_formats(formats, call.count), call.type, call.tokens > 1,
                                 call.tail.out != nullptr};
  const int sm = stream.sm();
  Stream::Shape shape =
      variant.is_persistent(sm) ? persistent_shape(call, stream) : row_tile_shape(call, variant, slots, stream);
  shape.use_pdl = use_pdl;
  stream.launch(instances::joined_gemv(variant, sm), shape, call);
}

}  // namespace gllm::cuda
