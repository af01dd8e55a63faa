// Blackwell's tensor memory: its allocation, the moves into and out of it, and the commit that awaits them.
#include "instructions/tcgen05.h"

#include <utility>

#include "instructions/matrix.h"
#include "instructions/shared_address.h"

namespace ptx {
namespace tcgen05 {
namespace {

constexpr uint32_t kUnit = TensorMemory::kAllocationUnit, kBandRows = TensorMemory::kBandRows;

uint32_t shadow_offset(uint32_t row, uint32_t column) { return 4 * (row / kBandRows * kColumns + column); }
uint32_t units(uint32_t column, uint32_t count) {
  return low_bits((column % kUnit + count + kUnit - 1) / kUnit) << column / kUnit;
}

void require_allocated(const TensorMemory& memory, uint32_t column, uint32_t count) {
  if (column + count > kColumns || (units(column, count) & ~memory.allocated) != 0) {
    fail(Rule::kOutOfBounds, "columns ", column, " to ", column + count - 1, " of tensor memory are not all allocated");
  }
}

void access_rows(const Warp& warp, Block& block, uint32_t address, uint32_t rows, uint32_t count,
                 const Intent& intent) {
  const uint32_t first = address >> 16, column = column_of(address);
  require_allocated(block.tensor_memory, column, count);
  for (uint32_t row = first; row < first + rows; row += kBandRows)
    block.tensor_memory.shadow.record(warp, shadow_offset(row, column), 4 * count, intent);
}

uint32_t column_count(const Warp& warp, Slot slot) {
  const uint32_t count = warp.uniform(slot, kAllLanes);
  if (!std::has_single_bit(count) || count < kUnit || count > kColumns) {
    fail(Rule::kOperand, count, " is not a power of two of 32 to 512 columns");
  }
  return count;
}

Action allocate(Decoder& d) {
  d.require({"b32"});
  return warpwide([to = SharedAddress(d, 0, take_shared_space(d)), count_slot = d.slot(1)](Warp& warp, Mask) {
    TensorMemory& memory = warp.block->tensor_memory;
    const uint32_t count = column_count(warp, count_slot);
    if (count > memory.allocation_limit) fail(Rule::kLimit, "an allocation follows a smaller one, or the permit's end");
    if (memory.words.empty()) {
      memory.words.assign(kRows * kColumns, ~0U);
      memory.shadow.reset(shadow_offset(kRows, 0));
    }
    // From the top, so that code which assumes address 0 fails unless it takes everything.
    uint32_t column = kColumns - count;
    for (; (units(column, count) & memory.allocated) != 0; column -= count) {
      if (column == 0) fail(Rule::kLimit, "tensor memory has no ", count, " free columns");
    }
    memory.allocated |= units(column, count);
    memory.allocation_limit = count;
    std::memcpy(access_shared(warp, to(warp, 0, 4), 4, {Intent::kWrite}), &column, 4);
  });
}

Action deallocate(Decoder& d) {
  d.require({"b32"});
  return warpwide([address_slot = d.slot(0), count_slot = d.slot(1)](Warp& warp, Mask mask) {
    TensorMemory& memory = warp.block->tensor_memory;
    const uint32_t column = warp.uniform(address_slot, mask), count = column_count(warp, count_slot);
    access_all_rows(warp, *warp.block, column, count, {Intent::kWrite});  // Nobody may still be using them.
    for (uint32_t row = 0; row < kRows; row += kBandRows) memory.shadow.forget(shadow_offset(row, column), 4 * count);
    memory.allocated &= ~units(column, count);
  });
}

// A shape of tcgen05.ld and st, which .xN repeats along the columns.
struct MoveShape {
  uint32_t rows, registers;
  Position (*position)(uint32_t lane, uint32_t index);
};

MoveShape move_shape(std::string_view name) {
  if (name == "32x32b") return {kLanes, 1, [](uint32_t lane, uint32_t i) { return Position{lane, i}; }};
  if (name == "16x256b") return {kBandRows, 4, accumulator_position};
  return {kBandRows, 2, [](uint32_t lane, uint32_t i) { return Position{lane / 4 + i % 2 * 8, i / 2 * 4 + lane % 4}; }};
}

Action move_rows(Decoder& d, bool is_store) {
  const std::string_view name = d.take_one({"32x32b", "16x128b", "16x256b"});
  const MoveShape shape = move_shape(name);
  const std::vector<Slot> slots = d.operand(is_store ? 1 : 0).slots;
  const uint32_t rows = shape.rows, columns = slots.size() * kLanes / rows;
  if (!std::has_single_bit(slots.size())) d.reject();
  d.require({text("x", slots.size() / shape.registers), "b32"});
  d.record_form(text("tcgen05.", is_store ? "st." : "ld.", name, ".xN.b32"));
  return warpwide([=, at = d.address(is_store ? 0 : 1)](Warp& warp, Mask mask) {
    const uint32_t address = warp.uniform(at.base, mask) + at.offset, first = address >> 16;
    const uint32_t own = warp.index % kQuarters * kLanes;
    if (first / kLanes * kLanes != own) {
      fail(Rule::kOutOfBounds, "this warp's rows of tensor memory are ", own, " to ", own + kLanes - 1, ", not ",
           first);
    }
    if (first % rows != 0) fail(Rule::kMisaligned, rows, " rows of tensor memory cannot start at row ", first);
    std::optional<WorkId>& work = is_store ? warp.tensor_stores : warp.tensor_loads;
    if (!work) work = warp.cluster().new_work();
    const Intent intent = {is_store ? Intent::kWrite : Intent::kRead, kWholeWarp, Unit::kTensorMove, false, *work};
    access_rows(warp, *warp.block, address, rows, columns, intent);
    uint32_t* corner = row_of(*warp.block, first) + column_of(address);
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      for (uint32_t i = 0; i < slots.size(); ++i) {
        const auto [row, column] = shape.position(lane, i);
        uint32_t& word = corner[row * kColumns + column];
        if (is_store) {
          word = warp.word(slots[i], lane);
        } else {
          warp.registers[slots[i]][lane] = word;
        }
      }
    }
  });
}

// The data moves at issue, but the accesses are ordered before nothing until this wait.
Action wait_for_moves(std::optional<WorkId> Warp::* moves) {
  return warpwide([=](Warp& warp, Mask) {
    if (const std::optional<WorkId> work = std::exchange(warp.*moves, std::nullopt))
      warp.cluster().work[*work].completions.push_back({warp.agent, warp.now()});
  });
}

TensorQueue& queue_of(Warp& warp, uint32_t lane) {
  const auto [found, is_new] = warp.tensor_queues.try_emplace(lane);
  if (is_new) found->second.agent = warp.cluster().new_agent();
  return found->second;
}

// An arrival, once all of this thread's products and copies so far are complete.
Action commit(Decoder& d) {
  d.record_form();
  d.require({"mbarrier::arrive::one", "b64"});
  const std::optional<Slot> receivers_slot = d.take("multicast::cluster") ? std::optional(d.slot(1)) : std::nullopt;
  return each_lane([=, at = SharedAddress(d, 0, take_shared_space(d))](Warp& warp, uint32_t lane) {
    Cluster& cluster = warp.cluster();
    TensorQueue& queue = queue_of(warp, lane);
    const uint32_t address = at(warp, lane, 8), covered = queue.issued.size();
    Clock complete;
    warp.release(complete);
    complete.advance(queue.agent, covered);
    const Mask receivers = receivers_slot ? warp.word(*receivers_slot, lane) & 0xffff : Mask{1} << rank_of(address);
    for (const uint32_t rank : Lanes{receivers}) {
      use_mbarrier(warp, lane, in_block(rank, address));
      queue.arrivals.emplace_back([=, &cluster, &queue] {
        while (queue.finished < covered) cluster.finish(queue.issued[queue.finished++]);
        Mbarrier& barrier = mbarrier_at(cluster, in_block(rank, address));
        barrier.gathered.join(complete);
        barrier.arrive(1);
      });
      // Signals may come in any order, but one thread's commits do not.
      cluster.signal([&queue] {
        queue.arrivals.front()();
        queue.arrivals.pop_front();
      });
    }
  });
}

// Rows of 16 or 32 bytes go from shared memory to as many rows of tensor memory. With .warpx4, every quarter gets them.
Action copy_async(Decoder& d, uint32_t blocks) {
  const std::string_view shape = d.take_one({"32x128b", "128x128b", "128x256b"});
  const uint32_t rows = shape == "32x128b" ? kLanes : kRows, columns = shape == "128x256b" ? 8 : 4;
  if (blocks != 1 || d.take("warpx4") != (rows == kLanes)) d.reject();
  d.expect_operands(2);
  d.record_form(text("tcgen05.cp.cta_group::1.", shape, rows == kLanes ? ".warpx4" : ""));
  return each_lane([=, to = d.address(0), from = d.slot(1)](Warp& warp, uint32_t lane) {
    Block& block = *warp.block;
    const WorkId work = enqueue(warp, lane);
    const auto address = static_cast<uint32_t>(to(warp, lane));
    const SharedOperand source(SharedOperand::kTcgen05, warp.registers[from][lane], type_named("u8"), false, block.rank,
                               0, rows, 4 * columns);
    source.record_reads(warp, {Intent::kRead, static_cast<uint8_t>(lane), Unit::kTensorCopy, false, work}, "copy");
    access_all_rows(warp, block, address, columns,
                    {Intent::kWrite, static_cast<uint8_t>(lane), Unit::kTensorCopy, false, work});
    warp.cluster().schedule(work, [=, &block] {
      for (uint32_t top = 0; top < kRows; top += rows)
        source.copy_to(row_of(block, top) + column_of(address), kColumns, *block.cluster);
    });
  });
}

}  // namespace

void access_all_rows(const Warp& warp, Block& block, uint32_t address, uint32_t count, const Intent& intent) {
  if (address >> 16 != 0) fail(Rule::kOperand, "the tensor-memory address ", hex(address), " is not in row 0");
  access_rows(warp, block, address, kRows, count, intent);
}

WorkId enqueue(Warp& warp, uint32_t lane) {
  TensorQueue& queue = queue_of(warp, lane);
  const WorkId work = queue.issued.emplace_back(warp.cluster().new_work());
  warp.cluster().work[work].completions.push_back({queue.agent, static_cast<uint32_t>(queue.issued.size())});
  return work;
}

}  // namespace tcgen05

Action decode_tcgen05(Decoder& d) {
  using namespace tcgen05;
  if (d.name != "tcgen05") return {};
  const uint32_t blocks = d.take_prefixed("cta_group::") == "2" ? 2 : 1;
  if (d.take("mma")) return multiply_async(d, blocks);
  if (d.take("cp")) return copy_async(d, blocks);
  if (d.take("commit")) return commit(d);
  if (!d.take_any({"fence::before_thread_sync", "fence::after_thread_sync"}).empty()) return no_effect();
  d.gather_whole_warp();
  if (d.take("alloc")) return allocate(d);
  if (d.take("dealloc")) return deallocate(d);
  if (d.take("relinquish_alloc_permit"))
    return warpwide([](Warp& w, Mask) { w.block->tensor_memory.allocation_limit = 0; });
  if (d.take("wait::ld")) return wait_for_moves(&Warp::tensor_loads);
  if (d.take("wait::st")) return wait_for_moves(&Warp::tensor_stores);
  return move_rows(d, d.take_one({"ld", "st"}) == "st");
}

}  // namespace ptx
