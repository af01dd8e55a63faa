// A clock ticks at every barrier, and each cell of memory remembers when and by whom it was last written and read.

#include "races.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "launch.h"

namespace emulator::races {
namespace {

struct Stamp {
  uint32_t time;  // Zero means never.
  int32_t thread;
};

// Of the earlier readers, a cell keeps the one that is hardest to synchronize with.
struct Cell {
  Stamp write, read, earlier_read;
};

// A page has a cell for every four bytes, until a narrower access splits them.
constexpr uintptr_t kPageBytes = 1024;
struct Page {
  int shift = 2;
  std::vector<Cell> cells = std::vector<Cell>(kPageBytes >> 2);

  void split() {
    std::vector<Cell> halves(2 * cells.size());
    for (size_t i = 0; i < halves.size(); ++i) halves[i] = cells[i / 2];
    cells.swap(halves);
    --shift;
  }
};

// The times of the last barriers. They order the accesses that came before them.
struct Barriers {
  uint32_t reads, writes[2];

  void pass(uint32_t time, int fences) {
    reads = time;
    if (fences & kDeviceFence) writes[kDevice] = time;
    if (fences & kThreadgroupFence) writes[kThreadgroup] = time;
  }
};

struct RecentPage {
  uintptr_t number;
  Page* page;
};

std::unordered_map<uintptr_t, Page> pages;
RecentPage recent_pages[256];
uint32_t now, group_start;
Barriers group_barriers, simdgroup_barriers[kMaxThreads / kLanes];

Page& page_at(uintptr_t address) {
  const uintptr_t number = address / kPageBytes;
  RecentPage& recent = recent_pages[number % std::size(recent_pages)];
  if (recent.number != number) recent = {number, &pages[number]};
  return *recent.page;
}

// What separates an earlier access from the current thread, if it is not ordered before it.
enum Distance { kOrdered, kOtherLane, kOtherSimdgroup, kOtherThreadgroup };

Distance distance(Stamp stamp, Space space, uint32_t group_barrier, uint32_t simdgroup_barrier) {
  if (stamp.time < group_start) return stamp.time && space == kDevice ? kOtherThreadgroup : kOrdered;
  if (stamp.time < group_barrier || stamp.thread == current->index) return kOrdered;
  if (stamp.thread / kLanes != current->index / kLanes) return kOtherSimdgroup;
  return stamp.time < simdgroup_barrier ? kOrdered : kOtherLane;
}

struct Conflict {
  Access access;
  const char* name;
  uintptr_t offset;
  const char* earlier_verb;
  int earlier_thread;
  Distance gap;

  [[noreturn]] void report() const {
    fault(access.site, "race: %s of byte %lu of `%s`, which thread %d%s %s%s", access.verb(), offset, name,
          earlier_thread, gap == kOtherThreadgroup ? " of another threadgroup" : "", earlier_verb,
          gap == kOtherThreadgroup ? "" : " with no barrier between");
  }
};

// A write over another thread's, which is a race unless it leaves the cell as it was.
struct RepeatedWrite {
  Conflict conflict;
  const void* address;
  size_t bytes;
  uint32_t before;
};

std::vector<RepeatedWrite> repeated_writes;

}  // namespace

void begin_launch() {
  pages.clear();
  repeated_writes.clear();
  std::fill(std::begin(recent_pages), std::end(recent_pages), RecentPage{});
  std::fill(std::begin(simdgroup_barriers), std::end(simdgroup_barriers), Barriers{});
  group_barriers = {};
  now = 0;
}

void begin_threadgroup() { group_start = ++now; }

void synchronize_threadgroup(int fences) { group_barriers.pass(++now, fences); }

void synchronize_simdgroup(int simdgroup, int fences) { simdgroup_barriers[simdgroup].pass(++now, fences); }

void record(const Access& access, Space space, const char* name, uintptr_t base) {
  const Barriers& own = simdgroup_barriers[current->index / kLanes];
  const auto from_read = [&](Stamp stamp) { return distance(stamp, space, group_barriers.reads, own.reads); };
  const Stamp stamp = {now, current->index};

  for (uintptr_t address = access.address; address < access.address + access.bytes;) {
    Page& page = page_at(address);
    while ((access.address | access.bytes) & ((1 << page.shift) - 1)) page.split();
    Cell& cell = page.cells[address % kPageBytes >> page.shift];
    const auto conflict = [&](const char* verb, Stamp earlier, Distance gap) {
      return Conflict{access, name, address - base, verb, earlier.thread, gap};
    };

    const Distance from_write = distance(cell.write, space, group_barriers.writes[space], own.writes[space]);
    if (access.is_write) {
      for (const Stamp read : {cell.read, cell.earlier_read}) {
        if (const Distance gap = from_read(read)) conflict("read", read, gap).report();
      }
      if (from_write) {
        RepeatedWrite write = {conflict("wrote", cell.write, from_write), reinterpret_cast<void*>(address),
                               size_t{1} << page.shift, 0};
        std::memcpy(&write.before, write.address, write.bytes);
        repeated_writes.push_back(write);
      } else {
        cell.write = stamp;
      }
    } else {
      if (from_write) conflict("wrote", cell.write, from_write).report();
      if (space == kThreadgroup && cell.write.time < group_start) {
        fault(access.site, "read of unwritten threadgroup memory: byte %lu of `%s`", address - base, name);
      }
      const Distance gap = from_read(cell.read);
      if (gap && gap >= from_read(cell.earlier_read)) cell.earlier_read = cell.read;
      cell.read = stamp;
    }
    address += 1 << page.shift;
  }
}

void check_repeated_writes() {
  for (const RepeatedWrite& write : repeated_writes) {
    if (std::memcmp(&write.before, write.address, write.bytes)) write.conflict.report();
  }
  repeated_writes.clear();
}

}  // namespace emulator::races
