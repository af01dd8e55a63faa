"""Each check finds a planted fault in every order of threads, and passes the same kernel without it."""

import pytest
import torch

from metal_emulator import Fault, Gpu

# Each body has its fault only if `bad` is 1. It runs in two groups of 64 threads, with 128 floats in `x` and in `y`.
BODIES = {
    "read_past_the_end": ("y[i] = x[i + bad];", "out of bounds: read of 4 bytes at byte 512 of `x`, which has 512"),
    "write_before_the_start": ("y[int(i) - bad] = 1;", "out of bounds: write of 4 bytes at byte -4 of `y`"),
    "structure_passed_by_value": ("y[i] = total(((const device Pair*)x)[i / 2 + bad]);", "out of bounds: read .* `x`"),
    "read_past_a_value": ("y[i] = (&bad)[bad];", "out of bounds: read .* `bad`, which has 8"),
    "read_past_a_table": ("y[i] = kTable[i % 4 + bad];", "out of bounds: index 4"),
    "write_past_a_local_array": ("float a[4] = {}; a[i % 4 + bad] = 1; y[i] = a[0];", "out of bounds: index 4"),
    "write_past_a_tile": ("(tile + bad + t)[0] = 1;", "out of bounds: write .* at byte 256 of `tile`"),
    "write_to_an_input": ("(bad ? (device float*)x : y)[i] = 1;", "write to `x`, which is read-only"),
    "misaligned_scalar": ("y[i] = *(const device float*)((const device uchar*)x + 2 * bad);", "misaligned"),
    "misaligned_vector": ("float4 v = *(const device float4*)(x + 2 * bad); y[i] = v.x;", "misaligned.* of 16"),
    "unwritten_tile": ("if (t >= bad) tile[t] = 1; SYNC; y[i] = tile[t];", "unwritten .* byte 0 of `tile`"),
    "tile_of_another_group": ("if (i < 64 || !bad) tile[t] = 1; SYNC; y[i] = tile[t];", "unwritten"),
    "half_written_word": (
        "for (int h = bad; h < 2; ++h) ((threadgroup half*)tile)[2 * t + 1 - h] = 1; y[i] = tile[t];",
        "unwritten",
    ),
    "read_after_write": ("FILL; tile[t] = 1; if (!bad) SYNC; y[i] = tile[63 - t];", "race: .* `tile`"),
    "write_after_read": ("FILL; y[i] = tile[63 - t]; if (!bad) SYNC; tile[t] = 2;", "race: .* `tile`"),
    "write_after_many_reads": (
        "FILL; y[i] = tile[0]; SIMD_SYNC; if (!bad) SYNC; if (t == 63) tile[0] = 2;",
        "race: .* `tile`",
    ),
    "two_writers": ("tile[t % 32] = t % 32 + t / 32 * bad;", "race: write .* `tile`"),
    "lanes_of_a_simdgroup": ("FILL; tile[t] = 1; if (!bad) SIMD_SYNC; y[i] = tile[t ^ 1];", "race: .* `tile`"),
    "barrier_too_narrow": ("FILL; tile[t] = 1; SIMD_SYNC; y[i] = tile[t ^ (1 + 32 * bad)];", "race: .* `tile`"),
    "barrier_without_a_fence": (
        "tile[t] = 1; threadgroup_barrier(mem_flags::mem_none); if (!bad) SYNC; y[i] = tile[63 - t];",
        "race: .* `tile`",
    ),
    "device_memory_in_a_group": (
        "y[i] = 1; SYNC; if (!bad) threadgroup_barrier(mem_flags::mem_device); tile[t] = y[i ^ 32];",
        "race: .* `y`",
    ),
    "device_memory_between_groups": ("y[bad ? t : i] = i;", "race: .* of another threadgroup"),
    "barrier_after_a_return": ("if (bad && t >= 32) return; SYNC;", "divergent barrier: thread 32 has returned"),
    "two_barriers": ("if (bad && t < 32) { SYNC; y[i] = 1; } else { y[i] = 2; SYNC; }", "divergent barrier"),
    "sum_in_a_branch": ("if (t >= bad) y[i] = simd_sum(x[i]);", "divergent simdgroup function"),
    "sum_in_a_shared_function": ("y[i] = t < bad ? sum(x[i]) : 2 * sum(1);", "divergent simdgroup function"),
    "shuffle_from_no_lane": ("y[i] = simd_shuffle(x[i], 31 + bad);", "shuffle from lane 32"),
    "matrix_with_two_addresses": (
        "simdgroup_float8x8 m; simdgroup_load(m, x + t % 2 * bad);",
        "divergent simdgroup matrix",
    ),
    "matrix_past_the_end": (
        "simdgroup_float8x8 m; if (i < 32) { simdgroup_load(m, x + 64 + bad); simdgroup_store(m, y); }",
        "out of bounds: read .* `x`",
    ),
    "division_by_zero": ("y[i] = i / (1 - bad);", "division by zero"),
}

HEADER = """#include <metal_stdlib>
using namespace metal;
#define SYNC threadgroup_barrier(mem_flags::mem_threadgroup)
#define SIMD_SYNC simdgroup_barrier(mem_flags::mem_threadgroup)
#define FILL tile[t] = 0; SYNC
struct Pair { float a, b; };
constant float kTable[4] = {1, 2, 3, 4};
float total(Pair pair) { return pair.a + pair.b; }
float sum(float value) { return simd_sum(value); }
kernel void copy(const device float* x, device float* y, uint i [[thread_position_in_grid]]) {
  y[i] = x[i];
}
kernel void full_tile() { threadgroup float a[4096], b[4096]; }
kernel void overfull_tile() { threadgroup float a[4096], b[4097]; }
"""
KERNEL = """
kernel void {name}(const device float* x [[buffer(0)]], device float* y [[buffer(1)]], constant long& bad [[buffer(2)]],
                   uint i [[thread_position_in_grid]], uint t [[thread_index_in_threadgroup]]) {{
  threadgroup float tile[64];
  {body}
}}
"""
TEXT = HEADER + "".join(KERNEL.format(name=name, body=body) for name, (body, _) in BODIES.items())


@pytest.fixture
def library():
    return Gpu().compile_shader(TEXT)


@pytest.mark.parametrize("name", BODIES)
def test_a_planted_fault_is_found(name):
    for order in ("forward", "backward", "random"):
        kernel = getattr(Gpu(order).compile_shader(TEXT), name)
        x, y = torch.zeros(128), torch.zeros(128)
        with pytest.raises(Fault, match=rf"{name}, threadgroup \(\d, 0, 0\), thread \d+: .*{BODIES[name][1]}"):
            kernel(x, y, 1, threads=128, group_size=64)
        kernel(x, y, 0, threads=128, group_size=64)


def test_a_view_ends_at_its_last_element_and_the_fault_names_the_line(library):
    x = torch.zeros(8, 8)[2:4, :3]
    library.copy(x, torch.zeros(12), threads=11)
    with pytest.raises(Fault, match=r"thread 11: .* at byte 44 of `x`, which has 44 \(line 11\)"):
        library.copy(x, torch.zeros(12), threads=12)


def test_overlapping_arguments_race(library):
    x = torch.zeros(65)
    library.copy(x, x)
    with pytest.raises(Fault, match="race"):
        library.copy(x[1:], x)


def test_threadgroup_memory_has_a_limit(library):
    library.full_tile(threads=1)
    with pytest.raises(Fault, match="32 KiB"):
        library.overfull_tile(threads=1)


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ({"threads": (1, 1), "group_size": (32, 32)}, {"threads": (1, 1), "group_size": (32, 33)}, "1024 threads"),
        ({"threads": 1}, {"threads": 0}, "grid"),
    ],
)
def test_the_grid_has_limits(library, good, bad, cause):
    library.full_tile(**good)
    with pytest.raises(Fault, match=cause):
        library.full_tile(**bad)


@pytest.mark.parametrize(
    ("good", "bad", "cause"), [([0] * 31, [0] * 32, "31 buffers"), ([[0] * 512], [[0] * 513], "4096 bytes")]
)
def test_arguments_have_limits(library, good, bad, cause):
    library.full_tile(*good, threads=1)
    with pytest.raises(Fault, match=cause):
        library.full_tile(*bad, threads=1)


def test_a_buffer_must_be_bound(library):
    with pytest.raises(Fault, match="nothing is bound to `y`"):
        library.copy(torch.zeros(1))
