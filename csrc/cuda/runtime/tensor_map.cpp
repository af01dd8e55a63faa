#include "cuda/runtime/tensor_map.h"

#include "cuda/runtime/driver.h"

namespace gllm::cuda {
namespace {

// The first size is that of a row in bytes, and has no stride.
TensorMap map_tensor(const void* data, uint32_t rank, const int64_t* sizes, const int64_t* strides, uint32_t box_rows) {
  using enum driver::MapOption;
  const uint32_t box[] = {128, box_rows, 1, 1};
  const uint32_t element_strides[] = {1, 1, 1, 1};
  TensorMap map;
  check(driver::api().cuTensorMapEncodeTiled(&map, bytes, rank, const_cast<void*>(data),
                                             reinterpret_cast<const uint64_t*>(sizes),
                                             reinterpret_cast<const uint64_t*>(strides), box, element_strides,
                                             no_interleave, swizzle_128, promote_256, fill_with_zeros),
        "describing a tensor to TMA");
  return map;
}

}  // namespace

TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, uint32_t box_rows) {
  const int64_t sizes[] = {row_bytes, rows};
  return map_tensor(data, 2, sizes, &row_bytes, box_rows);
}

TensorMap map_heads(const void* data, int64_t row_bytes, const int64_t (&sizes)[3], const int64_t (&strides)[3],
                    uint32_t box_tokens) {
  const int64_t all_sizes[] = {row_bytes, sizes[0], sizes[1], sizes[2]};
  return map_tensor(data, 4, all_sizes, strides, box_tokens);
}

}  // namespace gllm::cuda
