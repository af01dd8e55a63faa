"""Arguments, positions and builtins, against torch's rules and torch's arithmetic."""

import itertools

import pytest
import torch

from metal_emulator import Gpu

FUNCTIONS = {
    "exp(x)": torch.exp,
    "log(x)": torch.log,
    "sqrt(x)": torch.sqrt,
    "rsqrt(x)": torch.rsqrt,
    "precise::tanh(x)": torch.tanh,
    "abs(x)": torch.abs,
    "rint(x)": torch.round,
    "round(x)": lambda x: x.sign() * (x.abs() + 0.5).floor() + 0 * x.nan_to_num(torch.nan, 0, 0),
    "sign(x)": lambda x: x.nan_to_num().sign(),
    "isnan(x) + 2 * isinf(x) + 4 * isfinite(x)": lambda x: x.isnan() + 2 * x.isinf() + 4 * x.isfinite(),
    "max(x, 1.0)": lambda x: x.fmax(torch.tensor(1.0)),
    "clamp(float2(x), -1, 2).y": lambda x: x.nan_to_num(-1).clamp(-1, 2),
    "half(x) * 0.1h": lambda x: x.half() * torch.tensor(0.1).half(),
    "bfloat(x) * bfloat(x)": lambda x: x.bfloat16() * x.bfloat16(),
    "popcount(as_type<char4>(x).w)": lambda x: sum(x.view(torch.int32) >> bit & 1 for bit in range(24, 32)),
}
LANE_FUNCTIONS = {
    "simd_sum(x)": lambda x: x.sum(1, keepdim=True),
    "simd_sum(int(x))": lambda x: x.sum(1, keepdim=True),
    "simd_max(half(x))": lambda x: x.amax(1, keepdim=True),
    "simd_min(int(x))": lambda x: x.amin(1, keepdim=True),
    "int(simd_max(uint(int(x))))": lambda x: x.where(x < 0, -99).amax(1, keepdim=True),
    "simd_prefix_exclusive_sum(x)": lambda x: x.cumsum(1) - x,
    "simd_prefix_inclusive_sum(int(x))": lambda x: x.cumsum(1),
    "simd_shuffle(x, 31 - i % 32)": lambda x: x.flip(1),
    "simd_shuffle_xor(float2(0, x), 16).y": lambda x: x.roll(16, 1),
    "simd_shuffle_down(x, 3)": lambda x: torch.cat([x[:, 3:], x[:, -3:]], 1),
    "simd_shuffle_up(x, 3)": lambda x: torch.cat([x[:, :3], x[:, :-3]], 1),
    "quad_sum(x)": lambda x: x.view(-1, 8, 4).sum(2).repeat_interleave(4, 1),
}
EXPRESSIONS = [*FUNCTIONS, *LANE_FUNCTIONS]
CASES = "".join(f"case {index}: y[i] = {expression}; break;\n" for index, expression in enumerate(EXPRESSIONS))

TEXT = """#include <metal_stdlib>
using namespace metal;

kernel void evaluate(const device float* xs, device float* y, constant long& which,
                     uint i [[thread_position_in_grid]]) {
  const float x = xs[i];
  switch (which) { CASES }
}

kernel void copy_bytes(device uchar* out, constant uchar* in, uint i [[thread_position_in_grid]]) { out[i] = in[i]; }

kernel void locate(device packed_uint3* out [[buffer(0)]], uint3 at [[thread_position_in_grid]],
                   uint3 grid [[threads_per_grid]], ushort3 group [[threadgroup_position_in_grid]],
                   uint3 groups [[threadgroups_per_grid]], uint3 size [[threads_per_threadgroup]],
                   uint index [[thread_index_in_threadgroup]], ushort lane [[thread_index_in_simdgroup]],
                   uint simdgroup [[simdgroup_index_in_threadgroup]]) {
  out += 4 * ((at.z * grid.y + at.y) * grid.x + at.x);
  out[0] = uint3(group), out[1] = groups, out[2] = size, out[3] = uint3(index, simdgroup, lane);
}

kernel void multiply(const device float* a, const device float* b, device float* out) {
  simdgroup_float8x8 left, right, sum;
  simdgroup_load(left, a, 16, ulong2(8, 1));
  simdgroup_load(right, b, 8, ulong2(0, 0), true);
  simdgroup_multiply(sum, left, right);
  simdgroup_multiply_accumulate(sum, make_filled_simdgroup_matrix<float, 8, 8>(2.0f), simdgroup_float8x8(3.0f), sum);
  simdgroup_store(sum, out, 8, ulong2(0, 0), true);
}

kernel void never_set(device float* out, uint i [[thread_position_in_grid]]) {
  float values[4];
  values[i] = 1;
  out[i] = values[3 - i];
}
""".replace("CASES", CASES)


@pytest.fixture(params=["forward", "backward", "random"])
def gpu(request):
    return Gpu(request.param)


@pytest.fixture
def library():
    return Gpu("random").compile_shader(TEXT)


def evaluate(library, expression, x, **grid):
    y = torch.empty_like(x)
    library.evaluate(x, y, EXPRESSIONS.index(expression), **grid)
    return y


@pytest.mark.parametrize("expression", FUNCTIONS)
def test_arithmetic(library, expression):
    x = torch.cat([4 * torch.randn(200), torch.tensor([0, 0.5, -2.5, 1.00390625, torch.inf, -torch.inf, torch.nan])])
    expected = FUNCTIONS[expression](x).float()
    torch.testing.assert_close(evaluate(library, expression, x), expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("expression", LANE_FUNCTIONS)
def test_simdgroup_functions(library, expression):
    x = torch.randint(-50, 50, (3, 32)).float()
    assert torch.equal(evaluate(library, expression, x), LANE_FUNCTIONS[expression](x).expand_as(x))


def test_a_partial_simdgroup_sums_the_lanes_that_it_has(library):
    assert evaluate(library, "simd_sum(x)", torch.ones(37)).tolist() == [32] * 32 + [5] * 5


def test_simdgroup_matrices(library):
    a, b, out = torch.randn(9, 16), torch.randn(8, 8), torch.empty(8, 8)
    library.multiply(a, b, out, threads=32)
    torch.testing.assert_close(out.T, a[1:, 8:] @ b.T + 6)


def test_positions_in_a_grid_with_partial_groups(gpu):
    threads, group_size = (11, 7, 3), (8, 5, 2)
    out = torch.empty(3, 7, 11, 4, 3, dtype=torch.int32)
    gpu.compile_shader(TEXT).locate(out, threads=threads, group_size=group_size)
    for at in itertools.product(*map(range, threads)):
        group, (x, y, z) = zip(*map(divmod, at, group_size), strict=True)
        size = [min(full, total - full * g) for full, total, g in zip(group_size, threads, group, strict=True)]
        index = (z * size[1] + y) * size[0] + x
        assert out[at[::-1]].tolist() == [list(group), [2, 2, 2], size, [index, index // 32, index % 32]]


def test_the_order_decides_which_thread_meets_a_fault_first():
    def first(order, seed=0):
        with pytest.raises(AssertionError) as caught:
            Gpu(order, seed).compile_shader(TEXT).copy_bytes(torch.empty(0), 0, threads=256, group_size=64)
        return str(caught.value).split(":")[0]

    assert first("forward") == "copy_bytes, threadgroup (0, 0, 0), thread 0"
    assert first("backward") == "copy_bytes, threadgroup (3, 0, 0), thread 63"
    assert first("random", 1) == first("random", 1) != first("random", 2)


@pytest.mark.parametrize(
    ("value", "casts", "expected"),
    [
        (-3, None, torch.tensor([-3])),
        (True, None, torch.tensor([1])),
        (0.1, None, torch.tensor([0.1])),
        ([1, 2**40], None, torch.tensor([1, 2**40])),
        ((0.5, 2), None, torch.tensor([0.5, 2])),
        ([1, 2], "int32", torch.tensor([1, 2], dtype=torch.int32)),
        (0.1, {1: "bf16"}, torch.tensor([0.1], dtype=torch.bfloat16)),
        (7, {0: "int8"}, torch.tensor([7])),
        (torch.arange(9)[4:], "int8", torch.arange(4, 9)),
    ],
)
def test_arguments_bind_as_in_torch(library, value, casts, expected):
    out = torch.zeros_like(expected)
    library.copy_bytes(out.view(torch.uint8), value, arg_casts=casts)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (None, {}, "Unsupported argument type"),
        (b"bytes", {}, "Unsupported argument type"),
        ([], {}, "Empty list"),
        ([1, 0.5], {}, "Unable to cast"),
        (2**63, {}, "Unable to cast"),
        (1, {"arg_casts": "uint32"}, "Unsupported cast"),
        (1, {"threads": (1, 1), "group_size": 1}, "same number of dimensions"),
        (1, {"threads": (1, 1, 1, 1)}, "one to three"),
    ],
)
def test_calls_that_torch_refuses(library, value, options, message):
    with pytest.raises(RuntimeError, match=message):
        library.copy_bytes(torch.zeros(1), value, **options)


def test_an_unknown_kernel_is_refused(library):
    with pytest.raises(RuntimeError, match="missing"):
        library.missing()


def test_a_launch_is_recorded_with_its_traffic(gpu):
    gpu.compile_shader(TEXT).copy_bytes(torch.zeros(9), torch.zeros(9), 0, threads=20, group_size=8)
    [launch] = gpu.launches
    assert (launch.kernel, launch.threads, launch.group_size) == ("copy_bytes", (20, 1, 1), (8, 1, 1))
    assert (launch.bytes_read, launch.bytes_written) == ((0, 20, 0), (20, 0, 0))


def test_a_variable_that_was_never_set_spoils_the_result(library):
    out = torch.zeros(4)
    library.never_set(out)
    assert (out.abs() > 1e38).all()
