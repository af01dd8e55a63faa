// Runs one threadgroup at a time. In it, one simdgroup at a time runs up to the next threadgroup barrier, and in that,
// one lane at a time runs up to the next simdgroup function.

#include "launch.h"

#include <algorithm>
#include <csetjmp>
#include <cstdarg>
#include <cstdio>
#include <vector>

#include "memory.h"
#include "races.h"

namespace emulator {
namespace {

alignas(64) char stacks[kMaxThreads][kStackBytes];
Context scheduler;
bool is_in_fiber;
std::jmp_buf abandon;
uint64_t random_state;

uint32_t divide_up(uint32_t a, uint32_t b) { return a / b + (a % b != 0); }

uint32_t group_count(int axis) { return divide_up(launch->threads[axis], launch->group_size[axis]); }

void unflatten(uint64_t index, const uint32_t (&size)[3], uint32_t (&position)[3]) {
  for (int axis = 0; axis < 3; ++axis) {
    position[axis] = index % size[axis];
    index /= size[axis];
  }
}

// Fills `indices` with the numbers below `count`, in the launch's order.
template <class Index>
void arrange(Index* indices, Index count) {
  for (Index i = 0; i < count; ++i) {
    indices[i] = launch->order == Order::kBackward ? count - 1 - i : i;
    if (launch->order == Order::kRandom) {
      random_state = random_state * 6364136223846793005u + 1442695040888963407u;
      std::swap(indices[i], indices[(random_state >> 32) * (i + 1) >> 32]);
    }
  }
}

void thread_body() {
  launch->entry();
  wait(Operation::kReturn, nullptr);
}

void resume(Thread& thread) {
  current = &thread;
  is_in_fiber = true;
  switch_context(&scheduler, thread.context);
  is_in_fiber = false;
  if (launch->fault[0]) std::longjmp(abandon, 1);
}

// Faults unless every `step`th thread waits at the same call as the first.
void require_convergence(Thread* threads, int count, int step) {
  for (int i = step; i < count; i += step) {
    Thread *waiting = threads, *other = threads + i;
    if (waiting->call.site == other->call.site) continue;
    if (waiting->call.operation == Operation::kReturn) std::swap(waiting, other);
    current = waiting;
    const bool is_barrier = waiting->call.operation <= Operation::kSimdgroupBarrier;
    fault(waiting->call.site, "divergent %s: thread %d %s", is_barrier ? "barrier" : "simdgroup function", other->index,
          other->call.operation == Operation::kReturn ? "has returned" : "waits at another call");
  }
}

// Runs a simdgroup until it returns or reaches a threadgroup barrier.
void run_simdgroup(int simdgroup) {
  Thread* lanes = group.threads + simdgroup * kLanes;
  const int count = std::min(kLanes, group.thread_count - simdgroup * kLanes);
  int order[kLanes];
  arrange(order, count);
  for (;;) {
    for (int i = 0; i < count; ++i) resume(lanes[order[i]]);
    require_convergence(lanes, count, 1);
    const Call& call = lanes->call;
    if (call.operation == Operation::kReturn || call.operation == Operation::kThreadgroupBarrier) return;
    complete_simdgroup_call(lanes, count);
    races::synchronize_simdgroup(simdgroup, call.operation == Operation::kSimdgroupBarrier ? call.bits : 0);
  }
}

void run_threadgroup() {
  group.thread_count = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const uint32_t full = launch->group_size[axis];
    group.size[axis] = std::min(full, launch->threads[axis] - group.position[axis] * full);
    group.thread_count *= group.size[axis];
  }
  for (int i = 0; i < group.thread_count; ++i) {
    Thread& thread = group.threads[i];
    thread.index = i;
    thread.stack = reinterpret_cast<uintptr_t>(stacks[i]);
    thread.context = make_context(stacks[i] + kStackBytes, thread_body);
    unflatten(i, group.size, thread.position);
  }
  races::begin_threadgroup();

  const int simdgroups = divide_up(group.thread_count, kLanes);
  for (;;) {
    int order[kMaxThreads / kLanes];
    arrange(order, simdgroups);
    for (int i = 0; i < simdgroups; ++i) run_simdgroup(order[i]);
    require_convergence(group.threads, group.thread_count, kLanes);
    if (group.threads->call.operation == Operation::kReturn) return;
    races::synchronize_threadgroup(group.threads->call.bits);
  }
}

// A fault jumps back here, so no function from here on may hold an object with a destructor.
void run_until_fault(const uint32_t (&grid)[3], const std::vector<uint64_t>& order) {
  if (setjmp(abandon)) return;
  for (const uint64_t index : order) {
    unflatten(index, grid, group.position);
    run_threadgroup();
  }
}

}  // namespace

void wait(Operation operation, const void* site) {
  races::check_repeated_writes();
  current->call.operation = operation;
  current->call.site = site;
  switch_context(&current->context, scheduler);
}

void fault(const void* site, const char* format, ...) {
  const int used =
      std::snprintf(launch->fault, sizeof launch->fault, "threadgroup (%u, %u, %u), thread %d: ", group.position[0],
                    group.position[1], group.position[2], current->index);
  va_list values;
  va_start(values, format);
  std::vsnprintf(launch->fault + used, sizeof launch->fault - used, format, values);
  va_end(values);
  launch->fault_offset = memory::offset_in_shader(site);
  // A fortified longjmp refuses to leave a foreign stack, so a fiber lets the scheduler jump.
  if (is_in_fiber) switch_context(&current->context, scheduler);
  std::longjmp(abandon, 1);
}

unsigned attribute(Attribute which, int axis) {
  switch (which) {
    case Attribute::thread_position_in_grid:
      return group.position[axis] * launch->group_size[axis] + current->position[axis];
    case Attribute::thread_position_in_threadgroup:
      return current->position[axis];
    case Attribute::threadgroup_position_in_grid:
      return group.position[axis];
    case Attribute::threadgroups_per_grid:
      return group_count(axis);
    case Attribute::threads_per_grid:
      return launch->threads[axis];
    case Attribute::threads_per_threadgroup:
      return group.size[axis];
    case Attribute::thread_index_in_threadgroup:
      return current->index;
    case Attribute::thread_index_in_simdgroup:
      return current->index % kLanes;
    case Attribute::simdgroup_index_in_threadgroup:
      return current->index / kLanes;
    case Attribute::simdgroups_per_threadgroup:
      return divide_up(group.thread_count, kLanes);
    case Attribute::threads_per_simdgroup:
      return kLanes;
    case Attribute::thread_index_in_quadgroup:
      return current->index % 4;
    case Attribute::quadgroup_index_in_threadgroup:
      return current->index / 4;
  }
  __builtin_unreachable();
}

extern "C" void run_launch(Launch* request) {
  launch = request;
  random_state = launch->seed;
  memory::begin_launch();
  races::begin_launch();
  const uint32_t grid[3] = {group_count(0), group_count(1), group_count(2)};
  std::vector<uint64_t> order(uint64_t{grid[0]} * grid[1] * grid[2]);
  arrange(order.data(), order.size());
  run_until_fault(grid, order);
}

}  // namespace emulator
