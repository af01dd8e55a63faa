// Blackwell's tensor memory, and the products that accumulate in it.
#include <algorithm>
#include <utility>

#include "instructions/matrix.h"
#include "instructions/shared_address.h"

namespace ptx {
namespace {

constexpr uint32_t kRows = TensorMemory::kRows, kColumns = TensorMemory::kColumns;
constexpr uint32_t kUnit = TensorMemory::kAllocationUnit, kQuarters = kRows / kLanes;
constexpr uint32_t kBandRows = TensorMemory::kBandRows;

// An address in tensor memory is `row << 16 | column`.
uint32_t column_of(uint32_t address) { return address & 0xffff; }
uint32_t shadow_offset(uint32_t row, uint32_t column) { return 4 * (row / kBandRows * kColumns + column); }
uint32_t* row_of(Block& block, uint32_t row) { return &block.tensor_memory.words[row * kColumns]; }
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

void access_all_rows(const Warp& warp, Block& block, uint32_t address, uint32_t count, const Intent& intent) {
  if (address >> 16 != 0) fail(Rule::kOperand, "the tensor-memory address ", hex(address), " is not in row 0");
  access_rows(warp, block, address, kRows, count, intent);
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

// In the 32x32b shape, each lane has a row, and each register a column. In 16x128b, register 2j + h of lane 4g + t is
// row g + 8h, column 4j + t.
Action move_rows(Decoder& d, bool is_store) {
  const std::string_view shape = d.take_one({"32x32b", "16x128b"});
  const uint32_t rows = shape == "32x32b" ? kLanes : kBandRows;
  const std::vector<Slot> slots = d.operand(is_store ? 1 : 0).slots;
  const uint32_t registers_per_repeat = rows == kLanes ? 1 : 2, columns = slots.size() * kLanes / rows;
  if (!std::has_single_bit(slots.size())) d.reject();
  d.require({text("x", slots.size() / registers_per_repeat), "b32"});
  d.record_form(text("tcgen05.", is_store ? "st." : "ld.", shape, ".xN.b32"));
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
        const uint32_t row = rows == kLanes ? lane : lane / 4 + i % 2 * 8;
        const uint32_t column = rows == kLanes ? i : i / 2 * 4 + lane % 4;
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

// An arrival, once all of this thread's products so far are complete.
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

Type input_type(std::string_view kind, uint32_t code) {
  if (kind == "f16" && code <= 1) return type_named(code == 0 ? "f16" : "bf16");
  if (kind == "tf32" && code == 2) return type_named("tf32");
  if (kind == "i8" && code <= 1) return type_named(code == 0 ? "u8" : "s8");
  if (kind.ends_with("f8f6f4") && code <= 1) return type_named(code == 0 ? "e4m3" : "e5m2");
  if (kind.starts_with("mxf4") && code == 1) return type_named("e2m1");
  fail(Rule::kUnsupported, "the input type ", code, " of kind::", kind);
}

// The 32-bit instruction descriptor.
struct Product {
  Product(uint32_t bits, std::string_view kind, bool is_scaled, uint32_t blocks)
      : a_type(input_type(kind, bit_field(bits, 7, 3))),
        b_type(input_type(kind, bit_field(bits, 10, 3))),
        scale_type(type_named(bit_field(bits, 23, 1) != 0 ? "ue8m0" : "ue4m3")),
        is_integer(kind == "i8"),
        saturates(bit_field(bits, 3, 1) != 0),
        is_a_mn_major(bit_field(bits, 15, 1) != 0),
        is_b_mn_major(bit_field(bits, 16, 1) != 0),
        n(bit_field(bits, 17, 6) * 8),
        a_scale_byte(bit_field(bits, 29, 2)),
        b_scale_byte(bit_field(bits, 4, 2)) {
    const bool has_wide_sums = is_scaled || bit_field(bits, 4, 2) == (is_integer ? 2 : 1);
    constexpr uint32_t kSparse = 0x7, kNegated = 0x6000, kShiftOrDeepK = 0x80000000;
    if (bit_field(bits, 24, 5) * 16 != kRows * blocks || !has_wide_sums ||
        (bits & (kSparse | kNegated | kShiftOrDeepK))) {
      fail(Rule::kUnsupported, "the instruction descriptor ", hex(bits),
           " is not a dense product of 128 rows a block, with 32-bit sums and without negation");
    }
    if (n == 0 || n > 256 || n % (8 * blocks) != 0) fail(Rule::kOperand, "N cannot be ", n);
  }

  Type a_type, b_type, scale_type;
  bool is_integer, saturates, is_a_mn_major, is_b_mn_major;
  uint32_t n, a_scale_byte, b_scale_byte;
};

Matrix read_from_tensor_memory(Block& block, uint32_t column, const Elements& elements) {
  Matrix matrix(kRows, 8 * elements.per_word());
  for (uint32_t row = 0; row < kRows; ++row) {
    for (uint32_t k = 0; k < matrix.columns; ++k) {
      matrix(row, k) = elements(row_of(block, row)[column + k / elements.per_word()], k % elements.per_word());
    }
  }
  return matrix;
}

// The scales of row r are successive bytes in row r % 32 and column r / 32. Each quarter of the rows has a copy.
void apply_scales(Matrix& matrix, Block& block, uint32_t column, uint32_t first_byte, uint32_t group,
                  const Elements& scales) {
  if (first_byte + matrix.columns / group > 4) fail(Rule::kOperand, "the scales cannot start at byte ", first_byte);
  for (uint32_t row = 0; row < matrix.rows; ++row) {
    const uint32_t word = row_of(block, row % kLanes)[column + row / kLanes];
    for (uint32_t quarter = 1; quarter < kQuarters; ++quarter) {
      const uint32_t copy = row_of(block, quarter * kLanes + row % kLanes)[column + row / kLanes];
      if (bit_field(word ^ copy, 8 * first_byte, 8 * matrix.columns / group) != 0) {
        fail(Rule::kOperand, "the quarters of tensor memory hold different scales");
      }
    }
    for (uint32_t k = 0; k < matrix.columns; ++k) matrix(row, k) *= scales(word, first_byte + k / group);
  }
}

// One block's 128 rows of a product. In a pair, each block also supplies half of B to both.
struct BlockProduct {
  void operator()() const {
    Cluster& cluster = *block->cluster;
    Matrix left = a ? a->read(cluster) : read_from_tensor_memory(*block, a_column, Elements(product.a_type));
    Matrix right(0, left.columns);
    for (const SharedOperand& half : b) {
      const Matrix part = half.read(cluster);
      right.values.insert(right.values.end(), part.values.begin(), part.values.end());
      right.rows += part.rows;
    }
    if (scale_group != 0) {
      const Elements scales(product.scale_type);
      apply_scales(left, *block, a_scales, product.a_scale_byte, scale_group, scales);
      apply_scales(right, *block, b_scales, product.b_scale_byte, scale_group, scales);
    }
    const Matrix result = multiply(left, right);
    for (uint32_t row = 0; row < kRows; ++row) {
      uint32_t* sums = row_of(*block, row) + sum_column;
      for (uint32_t i = 0; i < product.n; ++i) {
        sums[i] = accumulate(accumulates ? sums[i] : 0, result(row, i), product.is_integer, product.saturates);
      }
    }
  }

  Product product;
  std::vector<SharedOperand> b;
  uint32_t sum_column, a_column, a_scales, b_scales, scale_group;
  bool accumulates;
  Block* block = nullptr;
  std::optional<SharedOperand> a = {};  // or else A is in tensor memory
};

// The operands are: [d], a or [a], b, descriptor {, [scales of a], [scales of b]} {, disabled rows}, accumulate.
Action multiply_async(Decoder& d, uint32_t blocks) {
  const std::string_view kind = d.take_prefixed("kind::");
  const bool is_scaled = d.take("block_scale"), is_a_shared = !d.operand(1).is_address;
  const std::string_view group =
      is_scaled ? d.take_any({"block16", "block32", "scale_vec::1X", "scale_vec::2X", "scale_vec::4X"}) : "";
  const uint32_t scale_group = !is_scaled ? 0 : group == "block16" || group == "scale_vec::4X" ? 16 : 32;
  const bool has_row_mask = !is_scaled && d.operand_count() == 6;
  d.expect_operands(is_scaled ? 7 : has_row_mask ? 6 : 5);
  const std::vector<Slot> disabled_rows = has_row_mask ? d.slots(4, 4 * blocks) : std::vector<Slot>();
  d.record_form(text("tcgen05.mma.cta_group::", blocks, ".kind::", kind, is_scaled ? text(".block", scale_group) : "",
                     is_a_shared ? "" : ", A in tensor memory"));

  return each_lane([=, sums = d.address(0), a = d.address(1), b = d.slot(2), descriptor = d.slot(3),
                    a_scales = d.address(is_scaled ? 4 : 0), b_scales = d.address(is_scaled ? 5 : 0),
                    keep = d.slot(d.operand_count() - 1)](Warp& warp, uint32_t lane) {
    Cluster& cluster = warp.cluster();
    const uint32_t first_rank = warp.block->rank / blocks * blocks;
    if (first_rank + blocks > cluster.blocks.size()) fail(Rule::kOperand, "this block has no partner");
    if (std::ranges::any_of(disabled_rows, [&](Slot slot) { return warp.word(slot, lane) != 0; })) {
      fail(Rule::kUnsupported, "some rows are disabled");
    }
    const Product product(warp.word(descriptor, lane), kind, is_scaled, blocks);
    cluster.launch.counters.modes.insert(text("tcgen05 kind::", kind, ": ", product.a_type.name, " by ",
                                              product.b_type.name,
                                              is_scaled ? text(", ", product.scale_type.name, " scales") : ""));
    TensorQueue& queue = queue_of(warp, lane);
    const WorkId work = queue.issued.emplace_back(cluster.new_work());
    cluster.work[work].completions.push_back({queue.agent, static_cast<uint32_t>(queue.issued.size())});
    const Intent read = {Intent::kRead, static_cast<uint8_t>(lane), Unit::kTensorCore, false, work};
    const Intent write = {Intent::kWrite, read.lane, read.unit, false, work};

    const auto column = [&](const Address& at) { return static_cast<uint32_t>(at(warp, lane)); };
    BlockProduct part = {product,          {},          column(sums),         column(a), column(a_scales),
                         column(b_scales), scale_group, warp.test(keep, lane)};
    for (uint32_t rank = first_rank; rank < first_rank + blocks; ++rank) {
      part.b.emplace_back(SharedOperand::kTcgen05, warp.registers[b][lane], product.b_type, product.is_b_mn_major, rank,
                          0, product.n / blocks);
      part.b.back().record_reads(warp, read, "B");
    }
    std::vector<BlockProduct> parts;
    for (uint32_t rank = first_rank; rank < first_rank + blocks; ++rank) {
      Block& block = *(part.block = &cluster.blocks[rank]);
      if (is_a_shared) {
        part.a.emplace(SharedOperand::kTcgen05, a(warp, lane), product.a_type, product.is_a_mn_major, rank, 0, kRows)
            .record_reads(warp, read, "A");
      } else {
        access_all_rows(warp, block, part.a_column, 8, read);
      }
      if (is_scaled) {
        access_all_rows(warp, block, part.a_scales, kQuarters, read);
        access_all_rows(warp, block, part.b_scales, (product.n + kLanes - 1) / kLanes, read);
      }
      if (part.accumulates) access_all_rows(warp, block, part.sum_column, product.n, read);
      access_all_rows(warp, block, part.sum_column, product.n, write);
      parts.push_back(part);
    }
    cluster.schedule(work, [parts = std::move(parts)] {
      for (const BlockProduct& each : parts) each();
    });
  });
}

}  // namespace

Action decode_tcgen05(Decoder& d) {
  if (d.name != "tcgen05") return {};
  const uint32_t blocks = d.take_prefixed("cta_group::") == "2" ? 2 : 1;
  if (d.take("mma")) return multiply_async(d, blocks);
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
