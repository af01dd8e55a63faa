// Shaders are compiled with GCC's sanitizers but not linked with their libraries. The hooks at the end take their
// place.

#include "memory.h"

#include <link.h>

#include <algorithm>

#include "launch.h"
#include "races.h"

namespace emulator {
namespace {

using races::Access;

constexpr uint64_t kMaxThreadgroupBytes = 32 * 1024;

// Each threadgroup variable lies in the middle of a wide window, so that an overrun does not reach the next one.
constexpr int kMaxVariables = 64;
constexpr uintptr_t kWindowBytes = 257 * 1024, kMargin = 112 * 1024;
alignas(64) char windows[kMaxVariables][kWindowBytes];

struct Range {
  uintptr_t address;
  uint64_t bytes;

  bool holds(uintptr_t start, uint64_t count) const {
    return start - address < bytes && count <= address + bytes - start;
  }
};

struct Variable {
  int id;
  const char* name;
  Range range;
};

Variable variables[kMaxVariables];
int variable_count;
uint64_t threadgroup_bytes;
Range shader;                // The library holds the shader's program-scope constants.
bool can_race[kMaxBuffers];  // An argument can race only if it overlaps a writable one.

int find_shader(dl_phdr_info* library, size_t, void*) {
  shader = {library->dlpi_addr, 0};
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const auto& segment = library->dlpi_phdr[i];
    if (segment.p_type == PT_LOAD) shader.bytes = std::max(shader.bytes, segment.p_vaddr + segment.p_memsz);
  }
  return library->dlpi_addr && shader.holds(reinterpret_cast<uintptr_t>(launch->entry), 1);
}

[[noreturn]] void report_outside(const Access& access, const char* name, Range range) {
  fault(access.site, "out of bounds: %s of %lu bytes at byte %ld of `%s`, which has %lu", access.verb(), access.bytes,
        static_cast<long>(access.address - range.address), name, range.bytes);
}

// Blames the nearest argument, since that is most likely the one that was meant.
[[noreturn]] void report_stray(const Access& access) {
  const auto gap = [&](const Argument& argument) {
    if (Range{argument.address, argument.bytes}.holds(access.address, 1)) return uintptr_t{0};
    return std::min(argument.address - access.address, access.address - (argument.address + argument.bytes));
  };
  if (!launch->argument_count) report_outside(access, "no argument", {});
  const Argument& nearest = *std::min_element(launch->arguments, launch->arguments + launch->argument_count,
                                              [&](const Argument& a, const Argument& b) { return gap(a) < gap(b); });
  if (Range{nearest.address, nearest.bytes}.holds(access.address, access.bytes)) {
    fault(access.site, "write to `%s`, which is read-only", nearest.name);
  }
  report_outside(access, nearest.name, {nearest.address, nearest.bytes});
}

void check_shared(const Access& access) {
  const uintptr_t window = (access.address - reinterpret_cast<uintptr_t>(windows)) / kWindowBytes;
  if (window < static_cast<uintptr_t>(variable_count)) {
    const Variable& variable = variables[window];
    if (!variable.range.holds(access.address, access.bytes)) report_outside(access, variable.name, variable.range);
    return races::record(access, races::kThreadgroup, variable.name, variable.range.address);
  }
  for (int i = 0; i < launch->argument_count; ++i) {
    Argument& argument = launch->arguments[i];
    if (!Range{argument.address, argument.bytes}.holds(access.address, access.bytes)) continue;
    if (access.is_write && !argument.is_writable) continue;
    (access.is_write ? argument.bytes_written : argument.bytes_read) += access.bytes;
    if (can_race[i]) races::record(access, races::kDevice, argument.name, argument.address);
    return;
  }
  if (access.is_write || !shader.holds(access.address, access.bytes)) report_stray(access);
}

inline void check(const void* pointer, uint64_t bytes, bool is_write, const void* site) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address - current->stack >= kStackBytes) check_shared({address, bytes, is_write, site});
}

// These are the records that GCC passes to the hooks of -fsanitize=undefined.
struct SourceLocation {
  const char* file;
  uint32_t line, column;
};
struct TypeDescriptor {
  uint16_t kind, info;
  char name[1];
};
struct TypeMismatch {
  SourceLocation location;
  const TypeDescriptor* type;
  uint8_t log_alignment;
};
struct OutOfBounds {
  SourceLocation location;
  const TypeDescriptor *array, *index;
};

}  // namespace

void memory::begin_launch() {
  variable_count = 0;
  threadgroup_bytes = 0;
  dl_iterate_phdr(find_shader, nullptr);
  const Argument *first = launch->arguments, *end = first + launch->argument_count;
  for (const Argument* a = first; a < end; ++a) {
    can_race[a - first] = std::any_of(first, end, [&](const Argument& b) {
      return b.is_writable && a->address < b.address + b.bytes && b.address < a->address + a->bytes;
    });
  }
}

uint64_t memory::offset_in_shader(const void* address) {
  const auto place = reinterpret_cast<uintptr_t>(address);
  return shader.holds(place, 1) ? place - shader.address : 0;
}

void* buffer(int index) { return reinterpret_cast<void*>(launch->arguments[index].address); }

void* threadgroup_memory(int id, const char* name, unsigned long bytes) {
  int i = 0;
  while (i < variable_count && variables[i].id != id) ++i;
  if (i == variable_count) {
    const void* site = __builtin_return_address(0);
    threadgroup_bytes += (bytes + 15) / 16 * 16;
    if (threadgroup_bytes > kMaxThreadgroupBytes) {
      fault(site, "`%s` brings threadgroup memory to %lu bytes, over the limit of 32 KiB", name, threadgroup_bytes);
    }
    if (i == kMaxVariables) fault(site, "the emulator has room for only %d threadgroup variables", kMaxVariables);
    variables[variable_count++] = {id, name, {reinterpret_cast<uintptr_t>(windows[i] + kMargin), bytes}};
  }
  return windows[i] + kMargin;
}

extern "C" {

#define EMULATOR_HOOKS(bytes)                                                                           \
  void __tsan_read##bytes(void* address) { check(address, bytes, false, __builtin_return_address(0)); } \
  void __tsan_write##bytes(void* address) { check(address, bytes, true, __builtin_return_address(0)); }
EMULATOR_HOOKS(1)
EMULATOR_HOOKS(2)
EMULATOR_HOOKS(4)
EMULATOR_HOOKS(8)
EMULATOR_HOOKS(16)

void __tsan_read_range(void* address, size_t bytes) { check(address, bytes, false, __builtin_return_address(0)); }
void __tsan_write_range(void* address, size_t bytes) { check(address, bytes, true, __builtin_return_address(0)); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch* mismatch, uintptr_t address) {
  const unsigned alignment = 1u << mismatch->log_alignment;
  fault(__builtin_return_address(0), "misaligned access: %s lies %lu bytes past a multiple of %u", mismatch->type->name,
        address % alignment, alignment);
}

void __ubsan_handle_out_of_bounds_abort(const OutOfBounds* bounds, long index) {
  fault(__builtin_return_address(0), "out of bounds: index %ld of %s", index, bounds->array->name);
}

// The processor would end the whole test run for it.
void __ubsan_handle_divrem_overflow_abort() { fault(__builtin_return_address(0), "integer division by zero"); }

}  // extern "C"

}  // namespace emulator
