// What Blackwell's tensor memory and the products that accumulate in it share.
#pragma once

#include "decoder.h"

namespace ptx::tcgen05 {

inline constexpr uint32_t kRows = TensorMemory::kRows, kColumns = TensorMemory::kColumns, kQuarters = kRows / kLanes;

// An address in tensor memory is `row << 16 | column`.
constexpr uint32_t column_of(uint32_t address) { return address & 0xffff; }
inline uint32_t* row_of(Block& block, uint32_t row) { return &block.tensor_memory.words[size_t{row} * kColumns]; }
void access_all_rows(const Warp& warp, Block& block, uint32_t address, uint32_t count, const Intent& intent);

// New work at the end of a thread's queue, which its next commit covers.
WorkId enqueue(Warp& warp, uint32_t lane);

// tcgen05.mma, for one block or a pair.
Action multiply_async(Decoder& d, uint32_t blocks);

}  // namespace ptx::tcgen05
