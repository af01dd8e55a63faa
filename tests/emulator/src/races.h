// Finds races with vector clocks, whichever order the warps happened to run in.
//
// Warps, mbarriers and tcgen05 queues are agents, each counting its own time. Every access is recorded in a shadow of
// the memory, and is a race if it conflicts with a recorded one that its warp has not synchronized with. Asynchronous
// work is recorded at issue, and stays unordered until a warp observes its completion.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ptx {

struct Instruction;
struct Warp;

using Agent = uint32_t;
using WorkId = uint32_t;

// In the place of a lane: one instruction of the converged warp, or separate accesses by several lanes.
inline constexpr uint8_t kWholeWarp = 32, kSeveralLanes = 33;

class Clock {
 public:
  uint32_t seen(Agent agent) const { return agent < times_.size() ? times_[agent].seen : 0; }
  uint32_t fenced(Agent agent) const { return agent < times_.size() ? times_[agent].fenced : 0; }
  uint32_t executed(Agent agent) const { return agent < times_.size() ? times_[agent].executed : 0; }
  void advance(Agent agent, uint32_t time);
  void join(const Clock& other);
  void join_execution(const Clock& other);
  void fence_proxy();

 private:
  struct Time {
    uint32_t seen = 0;      // The agent's accesses up to this time happened before now,
    uint32_t fenced = 0;    // and up to this time, with a proxy fence in between.
    uint32_t executed = 0;  // Up to this time they have run, though they may not be visible.
  };
  std::vector<Time> times_;
};

struct Moment {
  Agent agent;
  uint32_t time;
  uint8_t lane = kWholeWarp;
};

// Who touches the memory. The last three are the async proxy.
enum class Unit : uint8_t { kThread, kCpAsync, kTensorMove, kBulkCopy, kTensorCopy, kTensorCore };

// An access that is about to happen.
struct Intent {
  enum Effect : uint8_t { kRead, kWrite, kAtomicRead, kAtomicWrite, kAtomicUpdate, kInitBarrier, kUseBarrier };

  bool reads() const { return effect != kWrite && effect != kAtomicWrite && effect != kInitBarrier; }
  bool writes() const { return effect != kRead && effect != kAtomicRead && effect != kUseBarrier; }
  bool is_atomic() const { return effect != kRead && effect != kWrite && effect != kInitBarrier; }

  Effect effect = kRead;
  uint8_t lane = kWholeWarp;
  Unit unit = Unit::kThread;
  bool keeps_value = false;  // a write of the bytes that are already there
  WorkId work = 0;
};

class Shadow {
 public:
  enum Memory { kShared, kTensor };

  explicit Shadow(Memory memory) : memory_(memory) {}

  void reset(uint32_t size);
  void record(const Warp& warp, uint32_t offset, uint32_t size, const Intent& intent);
  void forget(uint32_t offset, uint32_t size);

 private:
  struct Access {
    Intent intent;
    Agent agent = 0;
    uint32_t time = 0;
    const Instruction* instruction = nullptr;  // null: none yet
  };
  struct Cell {
    Access write;
    std::vector<Access> since;  // Reads and atomics need no order among themselves, so each warp has an entry.
  };
  struct Word {
    Cell whole;
    std::vector<Cell> bytes;  // in its place, once an access has covered only a part
  };

  void record_in(Cell& cell, const Warp& warp, const Access& access, uint32_t offset) const;
  void require_order(const Access& earlier, const Warp& warp, const Access& access, uint32_t offset) const;

  std::string place(uint32_t offset) const;

  Memory memory_;
  std::vector<Word> words_;
};

}  // namespace ptx
