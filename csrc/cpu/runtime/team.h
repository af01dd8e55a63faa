// A Team runs a sequence of parallel loops in one OpenMP region.
//
// A loop ends when its items are done, and not when all threads have arrived. So a thread that the system has
// descheduled holds the others up only if it has claimed an item. When it comes back, it passes through the loops that
// it has missed, and finds nothing left in them. That sets two rules:
//
//   - All threads must call the same loops with the same counts. A count may depend only on memory that no later loop
//     overwrites.
//   - Any other memory that loops write may be read only inside a loop's body.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>

#include "cpu/runtime/interruption.h"
#include "cpu/runtime/openmp.h"
#include "cpu/runtime/thread_budget.h"

namespace gllm::cpu {

class Team {
 public:
  // Calls body(team) on each thread. It must not throw. If the caller is interrupted, this throws once all have left.
  // A budget may leave the last threads out. size() still counts them, so work is cut and memory is used in the same
  // way.
  template <class Body>
  static void run(int threads, Body body, ThreadBudget* budget = nullptr) {
    Shared shared;
    const Clock::time_point start = Clock::now();
    const int members = budget != nullptr ? budget->threads(threads, start) : threads;
    Team caller(shared, 0, threads, members);
    Clock::time_point caller_done;
    const auto join = [&](int thread) {
      if (thread == 0) {
        body(caller);
        caller_done = Clock::now();
        return;
      }
      Team team(shared, thread, threads, members);
      body(team);
    };
    if (members == 1) {
      join(0);
    } else {
#pragma omp parallel num_threads(members)
      join(omp_get_thread_num());
    }
    if (budget != nullptr) {
      caller.note_wait(caller_done);  // The region ends only when every thread has passed through it.
      budget->record(members, start, Clock::now(), Clock::duration(shared.most_stalled.value));
    }
    if (shared.interrupt) std::rethrow_exception(shared.interrupt);
  }

  int thread() const { return thread_; }
  int size() const { return size_; }

  // Each thread works through its own range of consecutive items, so that its reads are long streams, and then steals
  // from the others' ranges. OpenMP's schedules do only one of the two.
  template <class Body>
  void for_each(int64_t count, Body body) {
    if (count == 0 || is_stopped()) return;
    if (members_ == 1) {
      for (int64_t item = 0; item < count; ++item) body(item);
      return;
    }
    loop_tag_ += kTagUnit;
    items_so_far_ += count;
    const int64_t ranges = std::min<int64_t>({members_, kMaxRanges, count});
    int64_t done = 0;
    for (int64_t turn = 0; turn < ranges; ++turn) {
      const int64_t range = (thread_ + turn) % ranges;
      done += drain(shared_.cursors[range].value, count * range / ranges, count * (range + 1) / ranges, body);
    }
    if (done > 0) shared_.items_done.value.fetch_add(done, std::memory_order_release);
    wait_for_items();
  }

  // After this, no loop starts.
  void stop() { shared_.is_stopped.value.store(1, std::memory_order_relaxed); }
  bool is_stopped() const { return shared_.is_stopped.value.load(std::memory_order_relaxed) != 0; }

  // Stops the team if the caller has been interrupted, and returns whether it is stopped. A long item begins with this.
  bool poll_interrupt() {
    if (thread_ == 0 && !is_stopped()) {
      try {
        check_interrupt();
      } catch (...) {
        shared_.interrupt = std::current_exception();
        stop();
      }
    }
    return is_stopped();
  }

 private:
  using Clock = ThreadBudget::Clock;

  static constexpr int kMaxRanges = 64;
  // A cursor holds a loop's number times this, plus the items that have been claimed from a range in that loop. So
  // cursors never need resetting, and a thread that is late sees that its loop is over.
  static constexpr int64_t kTagUnit = int64_t{1} << 36;
  // A wait of this many pauses is longer than any between running threads, but for the end of a prefill matmul.
  static constexpr int kSpinsBeforeYield = 1024;
  // In a decode step, only a thread that has been preempted keeps the others waiting for this long.
  static constexpr std::chrono::microseconds kShortestStall{500};

  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

  struct Shared {
    Counter cursors[kMaxRanges];
    Counter items_done;
    Counter is_stopped;
    Counter most_stalled;  // of any one thread, in ticks of Clock
    std::exception_ptr interrupt;
  };

  Team(Shared& shared, int thread, int size, int members)
      : shared_(shared), thread_(thread), size_(size), members_(members) {}

  // Claims and runs what is left of a range, and returns how many items that was.
  template <class Body>
  int64_t drain(std::atomic<int64_t>& cursor, int64_t first, int64_t end, Body& body) const {
    for (int64_t done = 0;;) {
      int64_t seen = cursor.load(std::memory_order_relaxed);
      const int64_t claimed = std::max(seen, loop_tag_) - loop_tag_;
      if (claimed >= end - first) return done;
      // A thread claims a quarter of the rest at a time, since an atomic operation waits for all earlier stores.
      const int64_t wanted = (end - first - claimed + 3) / 4;
      if (!cursor.compare_exchange_weak(seen, loop_tag_ + claimed + wanted, std::memory_order_relaxed)) continue;
      for (int64_t item = first + claimed; item < first + claimed + wanted; ++item) body(item);
      done += wanted;
    }
  }

  bool are_items_done() const { return shared_.items_done.value.load(std::memory_order_acquire) >= items_so_far_; }

  // The thread that has the last items may be waiting for this one's core.
  void wait_for_items() {
    for (int spins = 0; spins < kSpinsBeforeYield; ++spins) {
      if (are_items_done()) return;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    const Clock::time_point start = Clock::now();
    while (!are_items_done()) std::this_thread::yield();
    note_wait(start);
  }

  void note_wait(Clock::time_point start) {
    const Clock::duration wait = Clock::now() - start;
    if (wait < kShortestStall) return;
    stalled_ += wait.count();
    std::atomic<int64_t>& most = shared_.most_stalled.value;
    for (int64_t seen = most; seen < stalled_ && !most.compare_exchange_weak(seen, stalled_);) {
    }
  }

  Shared& shared_;
  int thread_;
  int size_;
  int members_;
  int64_t stalled_ = 0;
  int64_t loop_tag_ = 0;
  int64_t items_so_far_ = 0;
};

}  // namespace gllm::cpu
