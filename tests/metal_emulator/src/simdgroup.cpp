// Barriers and simdgroup functions: each lane leaves its operands, and the scheduler computes all results at once.

#include <bit>

#include "launch.h"

namespace emulator {
namespace {

template <class T>
T apply(Operation operation, T a, T b) {
  const bool a_is_nan = a != a;
  if (operation == Operation::kMax) return b > a || a_is_nan ? b : a;
  if (operation == Operation::kMin) return b < a || a_is_nan ? b : a;
  return a + b;
}

// A tree adds the values, as a GPU would, so that the rounding errors are of the same size.
template <class T>
void reduce(Thread* lanes, int count) {
  T values[kLanes] = {};
  for (int i = 0; i < count; ++i) values[i] = std::bit_cast<T>(lanes[i].call.bits);
  for (int step = 1; step < count; step *= 2) {
    for (int i = 0; i + step < count; i += 2 * step)
      values[i] = apply(lanes->call.operation, values[i], values[i + step]);
  }
  for (int i = 0; i < count; ++i) lanes[i].call.bits = std::bit_cast<unsigned>(values[0]);
}

template <class T>
void scan(Thread* lanes, int count) {
  const bool is_inclusive = lanes->call.operation == Operation::kPrefixInclusiveSum;
  T sum = 0;
  for (int i = 0; i < count; ++i) {
    const T next = sum + std::bit_cast<T>(lanes[i].call.bits);
    lanes[i].call.bits = std::bit_cast<unsigned>(is_inclusive ? next : sum);
    sum = next;
  }
}

void permute(Thread* lanes, int count) {
  unsigned values[kLanes];
  for (int i = 0; i < count; ++i) values[i] = lanes[i].call.bits;
  for (int i = 0; i < count; ++i) {
    Call& call = lanes[i].call;
    current = lanes + i;
    if (call.source_lane >= count) fault(call.site, "shuffle from lane %d of %d lanes", call.source_lane, count);
    call.bits = values[call.source_lane];
  }
}

void require_one_matrix(Thread* lanes) {
  for (current = lanes; current < lanes + kLanes; ++current) {
    const Call& call = current->call;
    if (call.uniform[0] != lanes->call.uniform[0] || call.uniform[1] != lanes->call.uniform[1]) {
      fault(call.site, "divergent simdgroup matrix: its address or stride differs from the first lane's");
    }
  }
}

void multiply(Thread* lanes) {
  float a[8][8], b[8][8];
  for (int i = 0; i < kLanes; ++i) {
    const Call& call = lanes[i].call;
    const int row = fragment_row(i), column = fragment_column(i);
    a[row][column] = call.a.first, a[row][column + 1] = call.a.second;
    b[row][column] = call.b.first, b[row][column + 1] = call.b.second;
  }
  for (int i = 0; i < kLanes; ++i) {
    const int row = fragment_row(i), column = fragment_column(i);
    Fragment sum = lanes[i].call.c;
    for (int k = 0; k < 8; ++k) {
      sum.first += a[row][k] * b[k][column];
      sum.second += a[row][k] * b[k][column + 1];
    }
    lanes[i].call.c = sum;
  }
}

}  // namespace

void complete_simdgroup_call(Thread* lanes, int count) {
  const Call& call = lanes->call;
  const bool is_float = call.number == Number::kFloat;
  switch (call.operation) {
    case Operation::kSum:
      return is_float ? reduce<float>(lanes, count) : reduce<unsigned>(lanes, count);
    case Operation::kMax:
    case Operation::kMin:
      if (is_float) return reduce<float>(lanes, count);
      return call.number == Number::kSigned ? reduce<int>(lanes, count) : reduce<unsigned>(lanes, count);
    case Operation::kPrefixExclusiveSum:
    case Operation::kPrefixInclusiveSum:
      return is_float ? scan<float>(lanes, count) : scan<unsigned>(lanes, count);
    case Operation::kShuffle:
      return permute(lanes, count);
    case Operation::kMatrixAccess:
    case Operation::kMatrixMultiply:
      if (count < kLanes) fault(call.site, "a simdgroup matrix needs 32 lanes, and there are %d", count);
      return call.operation == Operation::kMatrixAccess ? require_one_matrix(lanes) : multiply(lanes);
    default:
      return;
  }
}

void barrier(Operation scope, int fences) {
  current->call.bits = fences;
  wait(scope, __builtin_return_address(0));
}

unsigned combine(Operation operation, Number number, unsigned bits) {
  current->call.number = number;
  current->call.bits = bits;
  wait(operation, __builtin_return_address(0));
  return current->call.bits;
}

unsigned shuffle(unsigned bits, int source_lane) {
  current->call.bits = bits;
  current->call.source_lane = source_lane;
  wait(Operation::kShuffle, __builtin_return_address(0));
  return current->call.bits;
}

Fragment multiply_accumulate(Fragment a, Fragment b, Fragment c) {
  Call& call = current->call;
  call.a = a, call.b = b, call.c = c;
  wait(Operation::kMatrixMultiply, __builtin_return_address(0));
  return call.c;
}

int begin_matrix_access(unsigned long address, unsigned long stride) {
  current->call.uniform[0] = address;
  current->call.uniform[1] = stride;
  wait(Operation::kMatrixAccess, __builtin_return_address(0));
  return current->index % kLanes;
}

}  // namespace emulator
