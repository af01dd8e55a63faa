#include "races.h"

#include <algorithm>

#include "fault.h"
#include "machine.h"

namespace ptx {
namespace {

bool has_observed(const Warp& warp, uint8_t lane, const Moment& moment) {
  if (moment.agent != warp.agent) return moment.time <= warp.clock.seen(moment.agent);
  return moment.lane == lane || moment.lane == kWholeWarp || moment.time <= warp.converged_at;
}

bool is_async_proxy(Unit unit) { return unit >= Unit::kBulkCopy; }

}  // namespace

void Clock::advance(Agent agent, uint32_t time) {
  if (agent >= times_.size()) times_.resize(agent + 1);
  times_[agent].seen = time;
}

void Clock::join(const Clock& other) {
  if (other.times_.size() > times_.size()) times_.resize(other.times_.size());
  for (size_t i = 0; i < other.times_.size(); ++i) {
    Time& own = times_[i];
    const Time& theirs = other.times_[i];
    own = {std::max(own.seen, theirs.seen), std::max(own.fenced, theirs.fenced),
           std::max(own.executed, theirs.executed)};
  }
}

void Clock::join_execution(const Clock& other) {
  if (other.times_.size() > times_.size()) times_.resize(other.times_.size());
  for (size_t i = 0; i < other.times_.size(); ++i)
    times_[i].executed = std::max(times_[i].executed, other.times_[i].seen);
}

void Clock::fence_proxy() {
  for (Time& time : times_) time.fenced = time.seen;
}

std::string Shadow::place(uint32_t offset) const {
  if (memory_ == kShared) return text("shared byte ", hex(offset));
  return text("tensor-memory column ", offset / 4 % TensorMemory::kColumns);
}

void Shadow::reset(uint32_t size) {
  words_.resize((size + 3) / 4);
  forget(0, size);
}

void Shadow::forget(uint32_t offset, uint32_t size) {
  for (uint32_t i = offset / 4; i < (offset + size + 3) / 4; ++i) {
    words_[i].whole.write = {};
    words_[i].whole.since.clear();
    words_[i].bytes.clear();
  }
}

void Shadow::record(const Warp& warp, uint32_t offset, uint32_t size, const Intent& intent) {
  const Access access = {intent, warp.agent, warp.now(), warp.launch().instruction};
  for (const uint32_t end = offset + size; offset < end;) {
    Word& word = words_[offset / 4];
    if (offset % 4 == 0 && end - offset >= 4 && word.bytes.empty()) {
      record_in(word.whole, warp, access, offset);
      offset += 4;
    } else {
      if (word.bytes.empty()) word.bytes.assign(4, word.whole);
      record_in(word.bytes[offset % 4], warp, access, offset);
      ++offset;
    }
  }
}

void Shadow::record_in(Cell& cell, const Warp& warp, const Access& access, uint32_t offset) const {
  const Intent& intent = access.intent;
  const bool is_written = cell.write.instruction != nullptr;
  if (cell.write.intent.effect == Intent::kInitBarrier && intent.effect != Intent::kUseBarrier) {
    fail(Rule::kBarrier, place(offset), " belongs to an mbarrier that was not invalidated");
  }
  if (!is_written && cell.since.empty() && intent.reads()) {
    fail(Rule::kUnwritten, place(offset), " is read before it is written");
  }
  // Threads may store the same value side by side, as they do when a tile is replicated.
  const bool is_redundant = intent.keeps_value && cell.write.intent.unit == Unit::kThread;
  if (is_written && !is_redundant) require_order(cell.write, warp, access, offset);

  Access* own = nullptr;
  for (Access& other : cell.since) {
    if ((intent.writes() || other.intent.writes()) && !(intent.is_atomic() && other.intent.is_atomic())) {
      require_order(other, warp, access, offset);
    }
    if (other.agent == access.agent && other.intent.unit == intent.unit && other.intent.effect == intent.effect) {
      own = &other;
    }
  }
  if (intent.writes() && !intent.is_atomic()) {
    cell.write = access;
    cell.since.clear();
  } else if (own == nullptr) {
    cell.since.push_back(access);
  } else {
    const bool is_shared_by_lanes = !has_observed(warp, intent.lane, {own->agent, own->time, own->intent.lane});
    *own = access;
    if (is_shared_by_lanes) own->intent.lane = kSeveralLanes;
  }
}

void Shadow::require_order(const Access& earlier, const Warp& warp, const Access& access, uint32_t offset) const {
  const Intent &before = earlier.intent, &intent = access.intent;
  const auto is_observed = [&](const Moment& moment) { return has_observed(warp, intent.lane, moment); };
  // A warp's tensor-core work runs in order.
  if (before.unit == Unit::kTensorCore && intent.unit == Unit::kTensorCore && earlier.agent == warp.agent) return;
  // So does a thread's tcgen05.cp with its later products. PTX promises no order the other way round.
  const bool is_same_thread = earlier.agent == warp.agent && before.lane == intent.lane;
  if (before.unit == Unit::kTensorCopy && intent.unit == Unit::kTensorCore && is_same_thread) return;
  // CUTLASS publishes an mbarrier with only a relaxed arrival at the cluster barrier, so hardware must allow that.
  if (before.effect == Intent::kInitBarrier && earlier.time <= warp.clock.executed(earlier.agent)) return;
  const bool is_ordered = before.unit == Unit::kThread
                              ? is_observed({earlier.agent, earlier.time, before.lane})
                              : std::ranges::any_of(warp.cluster().work[before.work].completions, is_observed);
  if (!is_ordered) {
    fail(Rule::kRace, "this ", intent.writes() ? "write" : "read", " of ", place(offset), " is not ordered after the ",
         before.writes() ? "write" : "read", " by ", warp.cluster().warps[earlier.agent].name(), " at ",
         earlier.instruction->place());
  }
  const bool crosses_proxies =
      memory_ == kShared && before.unit == Unit::kThread && before.writes() && is_async_proxy(intent.unit);
  if (crosses_proxies && !intent.writes() && earlier.time > warp.clock.fenced(earlier.agent)) {
    fail(Rule::kProxyFence, "no fence.proxy.async lies between this read of ", place(offset), " and the write at ",
         earlier.instruction->place());
  }
}

}  // namespace ptx
