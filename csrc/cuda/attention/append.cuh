// A warp takes one head of one token through its norm and RoPE, and into the KV cache. The head lies in smem as f32.
#pragma once

#include <cmath>

#include "cuda/attention/paged.h"
#include "cuda/attention/softmax.cuh"
#include "cuda/ops/add_norm.cuh"

namespace gllm::cuda {

// Returns the first row of a head's keys, or of its values. With a value_dim, the keys are the values too.
__device__ inline uint8_t* rows_of_head(const LayerAddresses& layer, const Attention& call, bool is_values,
                                        uint32_t kv_head) {
  const int row_bytes = row_size(call.k.type, call.head_dim) * (call.k.type == kQ8_0 ? 1 : bytes_of(call.k.type));
  return layer.pool + ((is_values && call.value_dim == 0) * call.num_kv_heads + kv_head) * layer.pool_pages *
                          kPageTokens * row_bytes;
}

class WarpHead {
 public:
  __device__ WarpHead(float* values, int head_dim) : values_(values), head_dim_(head_dim) {}

  __device__ void load(const void* array, DType type, int64_t start) const {
    __syncwarp();
    with_type(type, [&]<DType Type>() {
      constexpr int kInFlight = 4;  // A loop that stored each element in turn would wait for each in turn.
#pragma unroll 1
      for (int first = lane_; first < head_dim_; first += kInFlight * kLanes) {
        float loaded[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          loaded[i] = load_float(array, Type, start + min(first + i * kLanes, head_dim_ - 1));
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (first + i * kLanes < head_dim_) values_[first + i * kLanes] = loaded[i];
        }
      }
    });
    __syncwarp();
  }

  __device__ void store(void* array, DType type, int64_t start) const {
#pragma unroll 1
    for (int i = lane_; i < head_dim_; i += kLanes) store_float(array, type, start + i, values_[i]);
  }

  __device__ void normalize_and_rotate(const RmsWeight& norm, const LayerAddresses& layer, int64_t rope_row) const {
    if (norm.data != nullptr) {
      float squares = 0;
#pragma unroll 1
      for (int i = lane_; i < head_dim_; i += kLanes) squares = fmaf(values_[i], values_[i], squares);
      const float normalizer = rms_normalizer(ptx::sum_over_lanes<kLanes>(squares), head_dim_, norm.eps);
#pragma unroll 4
      for (int i = lane_; i < head_dim_; i += kLanes) {
        values_[i] = values_[i] * normalizer * (load_float(norm.data, norm.type, i) + norm.offset);
      }
      __syncwarp();
    }
    const int pairs = layer.rotary_dim / 2;
#pragma unroll 2
    for (int i = lane_; i < pairs; i += kLanes) {
      const float cos = layer.cos[rope_row * layer.rotary_dim + i], sin = layer.sin[rope_row * layer.rotary_dim + i];
      const float a = values_[i], b = values_[i + pairs];
      values_[i] = fmaf(a, cos, -(b * sin));
      values_[i + pairs] = fmaf(a, sin, b * cos);
    }
    __syncwarp();
  }

  // Appends a key or a value of token `index` of a segment, unless that is padding or the pool has no values.
  __device__ void append(const PagedAttention& call, const LayerAddresses& layer, const Segment& segment, int index,
                         bool is_value, uint32_t kv_head) const {
    const int position = segment.length - segment.tokens + index;
    if (position < 0 || (is_value && call.attention.value_dim != 0)) return;
    const Rows& source = is_value ? call.new_values : call.new_keys;
    load(source.data, source.type, (segment.first_token + index) * source.stride + kv_head * head_dim_);
    if (!is_value) normalize_and_rotate(call.k_norm, layer, segment.rope_row + index);
    const DType type = call.attention.k.type;
    const int64_t slot = slot_of(layer.table + segment.sequence * layer.table_stride, position);
    uint8_t* rows = rows_of_head(layer, call.attention, is_value, kv_head);
    if (type != kQ8_0) return store(rows, type, slot * head_dim_);
    quantize(rows + slot * row_size(kQ8_0, head_dim_));
  }

 private:
  // The codes come from the rounded scale, so that quantizing a dequantized block gives it back.
  __device__ void quantize(uint8_t* block) const {
    static_assert(kQ8Block == kLanes);
#pragma unroll 1
    for (int first = 0; first < head_dim_; first += kQ8Block, block += kQ8BlockBytes) {
      const float x = first + lane_ < head_dim_ ? values_[first + lane_] : 0;
      const float peak = __any_sync(~0u, x != x) ? NAN : max_over_lanes<kLanes>(fabsf(x));
      const uint16_t bits = ptx::narrow_to_f16(peak / 127);
      const float scale = ptx::widen_f16(bits), code = scale > 0 ? fminf(fmaxf(x * (1 / scale), -127), 127) : 0;
      if (lane_ == 0) *reinterpret_cast<uint16_t*>(block) = bits;
      block[sizeof(bits) + lane_] = static_cast<int>(code + copysignf(0.5f, code));
    }
  }

  float* values_;
  int head_dim_;
  int lane_ = threadIdx.x % kLanes;
};

}  // namespace gllm::cuda
