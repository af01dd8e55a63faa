"""A sound call of every native function and of every operator, and ways to spoil their arguments."""

import functools
import math
import warnings
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import gllm_ext
from gllm_ext import _native, ops
from gllm_ext._tensor.feedback import Feedback
from support import recurrent
from support.blocks import random_weight
from support.sparse import random_2_4

NATIVE_FUNCTIONS = sorted(name for name, value in vars(_native).items() if type(value) is type(len))


def operator_names():
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name.removeprefix("gllm_ext::") for name in names if name.startswith("gllm_ext::"))


def lookup_weight(rows, columns):
    """With a table and one outlier for each row."""
    return gllm_ext.QuantizedTensor.from_parts(
        "squeeze4",
        (rows, columns),
        codes=torch.randint(256, (rows, -(-columns // 8) * 4), dtype=torch.uint8)[:, : -(-columns // 2)],
        tables=torch.randn(rows, 16),
        outlier_starts=torch.arange(rows + 1),
        outlier_columns=torch.randint(columns, (rows,)),
        outlier_values=torch.randn(rows),
    )


def plan_arguments(heads=2, key_heads=1, head_dim=16, inner=32, window=0, format="q8_0"):
    """Returns the arguments of `_native.build_plan` for a plan with every operator, and the plan's tensors."""
    hidden, experts, top_k, widths, tensors = 32, 4, 2, [5], []

    def view(width):
        widths.append(width)
        return [len(widths) - 1, 0, width]

    def tensor(value):
        tensors.append(value)
        return len(tensors) - 1

    def floats(size):
        return tensor(torch.randn(size))

    def packed(rows, columns, count=1):
        stored = rows if count == 1 else count * (rows + -rows % 16)
        return [tensor(random_weight(format, stored, columns)[0]._packed), format, rows, columns]

    def projection(x, out, weight=None):
        return [weight or packed(out[2], x[2]), tensor(torch.randn(out[2])), "auto", x, out]

    def dense(x, out):
        return projection(x, out, [tensor(torch.randn(out[2], x[2])), None, out[2], x[2]])

    x, normed, gathered, kept, gated, logits = map(view, [hidden, hidden, hidden, hidden, inner, experts])
    q, k, v, attended = (view(count * head_dim) for count in (heads, key_heads, key_heads, heads))
    matrices = [packed(inner, hidden, experts), packed(inner, hidden, experts), packed(hidden, inner, experts)]
    scratch = view(top_k * inner), view(top_k * hidden)
    both, wide, conv, first, second, pair, betas = map(view, [2 * top_k * inner, 2 * hidden, hidden, 24, 8, 2, 2])
    routing = [top_k, False, True, 0.0, 1.0, None, 1, 1, None]
    grouped = [top_k, True, True, 1e-6, 1.5, floats(experts), 2, 1, floats(experts)]
    biases, latent = [floats(experts * rows) for rows in (inner, inner, hidden)], packed(45, hidden)
    operators = [
        ["Embed", [packed(7, hidden), tensor(torch.tensor(0.5)), x]],
        ["Input", [pair, 0]],
        ["RmsNorm", [x, None, floats(hidden), 16, 1e-5, 0.0, "f32", normed, True]],
        ["CausalConv", [0, normed, floats(3 * hidden), floats(hidden), 3, 2, 5, True, "bf16", conv]],
        ["KeyScores", [normed, conv, betas]],
        ["SplitHeads", [conv, 2, [first, second]]],
        ["DeltaRule", [1, second, second, conv, pair, betas, 1, floats(2), floats(2), gathered]],
        ["JoinHeads", [conv, 4, [second, first]]],
        ["JoinHeads", [wide, 1, [conv, gathered]]],
        ["HeadMatmuls", [wide, latent, 2, 3, 25, 12, False, "auto", first]],
        ["HeadMatmuls", [first, latent, 2, 7, 26, 12, True, "exact", wide]],
        ["HeadMatmuls", [wide, [floats(45 * hidden), None, 45, hidden], 2, 3, 25, 12, False, "", first]],
        ["HeadMatmuls", [first, [floats(45 * 16), None, 45, 16], 2, 7, 26, 12, True, "", conv]],
        ["ScaleAdd", [conv, 0.5, gathered, floats(1), conv, "f16"]],
        ["Gate", ["sigmoid", betas, conv, normed, 0.5, 0.01, True]],
        ["GatherColumns", [normed, tensor(torch.randint(hidden, (2, hidden), dtype=torch.int32)), gathered]],
        ["PackedMatmuls", [[projection(gathered, q), projection(normed, k), projection(normed, v)], None]],
        ["RopeAppend", [0, q, k, v]],
        ["RotateHeads", [k, 0, head_dim, True]],
        ["AppendKv", [0, k, v]],
        ["CompressKeys", [2, k, floats(k[2]), 1e-5, 0, min(head_dim, 16) // 2 * 2, 3, "bf16"]],
        ["PagedAttention", [0, q, 0.01, 2.0, attended, floats(heads), [2, q, 4]]],
        ["DenseMatmuls", [[dense(attended, normed)], [0.5]]],
        ["RmsNorm", [normed, x, None, hidden, 1e-5, 1.0, "f32", normed, False]],
        ["CallModule", [normed, gathered]],
        ["SelectOutputs", [[[normed, kept]]]],
        ["PackedMatmuls", [[projection(kept, gated), projection(kept, gated)], "silu"]],
        ["CallModule", [kept, x]],
        ["Gate", ["relu", gated, gated, gated, 1.0, 1.0, False]],
        ["DenseMatmuls", [[dense(kept, logits)], []]],
        ["Experts", [kept, logits, routing, *matrices, [None] * 3, "auto", "silu", None, *scratch, x]],
        ["Experts", [x, logits, grouped, *matrices, biases, "auto", "silu", [1.7, 7.0], both, scratch[1], x]],
        ["DenseMatmuls", [[dense(x, [0, 0, 5])], []]],
    ]
    return [widths, [[heads, key_heads, head_dim, window, 0, 0]], operators], tensors


def _touch(index, x, out):
    """Stands for a module. Under the sanitizers, it shows that both views lie within their buffers."""
    out[:] = bytes(x)[:4] * (len(out) // 4)


def step_arguments(plan, tensors, pool, lengths=(5, 70), tokens=3, outputs=2):
    """Returns the arguments of `_native.run_step`. The sequences get equal shares of the pool's pages, in any order."""
    key_dim, count = pool.shape[1] * (pool.shape[-1] if pool.is_floating_point() else 16), len(lengths)
    rotary_dim = min(pool.shape[-1], 16) // 2 * 2
    table = torch.randperm(pool.shape[2]).view(count, -1).tolist()
    segments = [[index, index * tokens, tokens, length, outputs, 0] for index, length in enumerate(lengths)]
    rope = [[torch.randn(tokens, rotary_dim) for _ in range(2)]]
    bound, ids = _native.bind_plan(_native.build_plan(*plan), tensors, _touch), torch.randint(7, (count, tokens))
    row = key_dim + 2 * rotary_dim
    states = [
        [[torch.randn(count, 32, 5) for _ in range(2)], torch.empty(count, tokens, 32), None],
        [[torch.randn(count, 8, 32) for _ in range(2)], None, None],
        [
            [torch.randn(count, 3, row) for _ in range(2)],
            torch.empty(count, tokens, row),
            torch.randn(count, max(lengths) // 3 + 1, key_dim),
        ],
    ]
    further = states, [[index % 2 - 1, 1] for index in range(count)], [torch.randn(count * tokens, 2)]
    return [bound, ids, segments, rope, [pool], [0], [table], torch.empty(count * outputs, 5), 2, *further]


def _use_plans():
    for pool in (torch.randn(2, 1, 4, 64, 16).half(), torch.zeros(2, 1, 4, 64, 34, dtype=torch.uint8)):
        _native.run_step(*step_arguments(*plan_arguments(), pool))
        _native.append_kv(torch.randn(3, 1, 16), torch.randn(3, 1, 16), torch.tensor([0, 255, 64]), pool)
    _native.penalize_repetition(torch.randn(2, 300), torch.randint(300, (2, 9)), [0, 3], 1.2)
    _native.argmax(torch.randn(2, 300))
    _native.sample(torch.randn(2, 300), 0.8, 40, 0.9, 0.01, [0.1, 0.7])


def _use_the_library():
    x, y, row, ids = torch.randn(3, 64), torch.randn(3, 64), torch.randn(64), torch.tensor([0, 2, 1])
    matrix, importance = torch.randn(20, 64), torch.rand(64)
    weight = gllm_ext.quantize(matrix, "q4_0", importance=importance)
    weight.to_blocks()
    gllm_ext.quantize(matrix, "int4", group_size=32, importance=importance)
    sparse = gllm_ext.sparse.compress(random_2_4(20, 64), "f16")
    sparse.to_parts()
    for each in (weight, sparse, lookup_weight(20, 64)):
        gllm_ext.linear(x, each, torch.randn(20), activation="silu", precision="int8")
        torch.nn.functional.embedding(ids, each)
        each.dequantize()
    ops.grouped_linear(x, gllm_ext.quantize(torch.randn(3, 20, 64), "q8_0"), ids[:, None])
    stack = gllm_ext.quantize(torch.randn(3, 16, 64), "q8_0")
    torch.ops.gllm_ext.transposed_product(torch.randn(len(ids), 1, 16), stack._packed, "q8_0", 3, 16, 64, ids[:, None])

    for unary in (ops.silu, ops.relu, ops.tanh, ops.exp, ops.gelu, ops.softmax):
        unary(x)
    for binary in (ops.vec_dot, ops.vec_add, ops.vec_sub, ops.vec_mul, ops.swiglu, ops.gemm_bt):
        binary(x, y)
    for fold in (ops.vec_sum, ops.vec_max, ops.vec_sum_squares):
        fold(x)
    ops.vec_scale(x, 2.0)
    ops.vec_axpy(2.0, x, y)
    ops.add_rms_norm(x, y, row, 1e-5)
    ops.rms_norm(x, row, 1e-5)
    ops.layer_norm(x, row, row.clone(), 1e-5)
    cos, sin = torch.randn(5, 4), torch.randn(5, 4)
    ops.rope_with_pos(torch.randn(3, 2, 8), cos, sin, ids)
    ops.rope(torch.randn(3, 2, 8), cos, sin)
    ops.gemv(x, row)
    ops.gemm(x, matrix.T)
    ops.gemm_bias(x, matrix.T, torch.randn(20))
    ops.gemm_bias_act(x, matrix.T, torch.randn(20), "relu")
    for queries in (1, 20):
        q, k, v = torch.randn(2, 2, queries, 16), torch.randn(2, 1, 24, 16), torch.randn(2, 1, 24, 16)
        ops.attention(q, k, v, mask=torch.randn(2, 1, queries, 24), key_lengths=torch.tensor([24, 21]), window=9)
    ops.attention(q, k, torch.randn(2, 1, 24, 32), sinks=torch.randn(2))
    table, lengths, latents = torch.tensor([[2, 0], [1, -1]]), torch.tensor([70, 9]), torch.randn(1, 1, 3, 64, 32)
    ops.append_kv(torch.randn(2, 1, 32), None, latents, torch.tensor([0, 191]))
    ops.paged_attention(torch.randn(2, 5, 32), latents, table, lengths, sinks=torch.randn(5), value_dim=16)
    for pages in (torch.randn(2, 1, 3, 64, 16).half(), torch.zeros(2, 1, 3, 64, 34, dtype=torch.uint8)):
        ops.append_kv(torch.randn(3, 1, 16), torch.randn(3, 1, 16), pages, torch.tensor([0, 191, 64]))
        ops.paged_attention(torch.randn(7, 2, 16), pages, table, lengths, cu_seqlens=torch.tensor([0, 6, 7]), window=9)
        ops.paged_attention(torch.randn(2, 2, 16), pages, table, lengths, scale=0.5, softcap=2.0)
    for has_options in (False, True):
        for name in recurrent.NAMES:
            recurrent.call(name, recurrent.operands(name, tokens=3, has_options=has_options))
    ops.route_experts(x, 2)
    ops.sample(x, temperature=0.8, top_k=40, top_p=0.9, min_p=0.01)


@functools.cache
def native_calls():
    """By name, the arguments of some calls, each with another set of optional tensors or another size."""
    calls = {name: {} for name in NATIVE_FUNCTIONS}

    def recording(name, function):
        def record(*arguments):
            calls[name].setdefault(_outline(arguments), list(arguments))
            return function(*arguments)

        return record

    torch.manual_seed(0)
    with mock.patch.multiple(_native, **{name: recording(name, getattr(_native, name)) for name in calls}):
        with mock.patch.dict("os.environ", GLLM_CPU_ISA=""):  # The reference has neither plans nor a backward kernel.
            _use_the_library()
            _use_plans()
        _native.check_memory(torch.randn(3, 4).T, None, torch.arange(5))
        _native.normalize_importance(torch.rand(8), torch.empty(8))
        _native.ask_for_huge_pages(torch.empty(64, dtype=torch.uint8))
        _native.find_non_finite_scale(torch.zeros(36, dtype=torch.uint8), "q4_0")
        _native.rescale_blocks(torch.zeros(36, dtype=torch.uint8), "q4_0", 1.5)
        for format, columns in (("q4_0", 64), ("iq2_xs", 256)):
            Feedback(torch.eye(columns) + 1).quantize(torch.randn(3, columns), format)
        _native.gemm_tile_configs("sm80", "q4_0", "f16", False)
        _native.gemv_shape("q4_0", "f16", 1, 20, 64, 80, 108, 163 << 10)
        _native.dequant_instructions("q4_0")
        _native.formats(), _native.describe_format("iq2_xs"), _native.isas(), _native.isa_name()
    return {name: list(found.values()) for name, found in calls.items()}


@functools.cache
def operator_calls():
    calls = {name: {} for name in operator_names()}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.namespace == "gllm_ext":
                name = function.name().removeprefix("gllm_ext::")
                calls[name].setdefault((_outline(arguments), *(a for a in arguments if type(a) is str)), [*arguments])
            return function(*arguments, **keywords or {})

    torch.manual_seed(0)
    with Recorder():
        _use_the_library()
    return {name: list(found.values()) for name, found in calls.items()}


def _outline(arguments):
    pools = [a.dtype for _, a in places(arguments) if isinstance(a, torch.Tensor) and a.dim() == 5]
    return *pools, *(a.shape if isinstance(a, torch.Tensor) and a.dim() == 4 else a is None for a in arguments)


class _Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise NotImplementedError("a wrapper that does nothing")


def hollow_tensors(like):
    """Tensors of the same shape and type, without the memory that those promise."""
    count, size = like.numel(), like.element_size()

    def after_one(flat):  # An offset makes an address that is not null.
        return flat[1:].view(like.shape)

    def with_storage_of(nbytes):
        tensor = after_one(like.new_zeros(count + 1))
        tensor.untyped_storage().resize_(nbytes)
        return tensor

    yield "freed", with_storage_of(0)
    yield "a byte short", with_storage_of((count + 1) * size - 1)
    yield "meta", like.to("meta")
    yield "zero", after_one(torch._efficientzerotensor(count + 1, dtype=like.dtype))
    yield "functional", torch._to_functional_tensor(after_one(like.new_zeros(count + 1)))
    strides = like.contiguous().stride()
    yield "wrapper", torch.Tensor._make_wrapper_subclass(_Wrapper, like.shape, strides, 64, dtype=like.dtype)
    yield "sparse", like.new_zeros(like.shape).to_sparse()
    with warnings.catch_warnings(), FakeTensorMode():
        fake = after_one(torch.empty(count + 1, dtype=like.dtype))
    yield "fake", fake


def misaligned(tensor, by=1):
    room = torch.frombuffer(bytearray(tensor.nbytes + by), dtype=tensor.dtype, offset=by, count=tensor.numel())
    room.numpy(force=True)[:] = tensor.flatten().numpy()
    return room.view(tensor.shape)


def other_values(value):
    """Most are wrong, and some are only unusual."""
    yield from (None, "?", object())
    if isinstance(value, torch.Tensor):
        yield from _other_tensors(value)
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (0, 1, -1, value - 1, value + 1, 2 * value, value // 2, -value, 2**40, 2**40 + value)
        yield from (2**50, 2**62, 2**63 - 1, -(2**63), 2**64)
    elif isinstance(value, float):
        yield from (0.0, -1.0, 1e-45, 1e300, math.inf, math.nan)
    elif isinstance(value, str):
        yield from ("", value + "\0", "f32", "q6_k", "iq1_s", "fp8_e4m3", "nvfp4", "squeeze3", "_int4x128", "int1")
        yield from ("exact", "add", "dot", "gelu", "sm70", "sm120", "sm100a", "f16:2of4")
    elif isinstance(value, torch.dtype):
        yield from (torch.bfloat16, torch.float64, torch.uint8)
    elif isinstance(value, list):
        yield from ([], value[:1], value + value)
    if value is None:
        yield from (torch.zeros(1), torch.zeros(3, dtype=torch.int64))


def _other_tensors(tensor):
    for dtype in (torch.float64, torch.float16, torch.uint8, torch.bool, torch.int32, torch.int64, torch.complex64):
        yield tensor.to(dtype, copy=True)
    yield from (tensor.new_zeros(()), tensor.flatten().clone(), tensor[None], misaligned(tensor))
    yield tensor.new_zeros(()).expand(tensor.shape)
    yield torch.stack([tensor, tensor], -1)[..., 0]
    yield tensor.new_zeros(()).expand([2 ** (62 // max(tensor.dim(), 1))] * tensor.dim())
    for axis, size in enumerate(tensor.shape):
        for other in {0, 1, size - 1, size + 1, 2 * size}:
            yield tensor.new_zeros((*tensor.shape[:axis], other, *tensor.shape[axis + 1 :]))
        empty = [0 if other == axis else 2 ** (48 // (tensor.dim() - 1)) for other in range(tensor.dim())]
        yield tensor.new_zeros(0).as_strided(empty, [2**60] * tensor.dim())
    if tensor.is_floating_point():
        yield from (torch.full(tensor.shape, fill).to(tensor.dtype) for fill in (math.nan, math.inf, -3e38, 1e-44))
    elif tensor.dtype == torch.uint8:
        yield from (torch.full_like(tensor, 255), torch.randint_like(tensor, 256))
    elif tensor.dtype == torch.int64:
        yield from (torch.full_like(tensor, fill) for fill in (-1, 2**32, 2**63 - 1, -(2**63)))


def places(arguments, path=()):
    """Each argument, and each item of those that are lists, after the indices that lead to it."""
    for index, value in enumerate(arguments):
        yield (*path, index), value
        if isinstance(value, list):
            yield from places(value, (*path, index))


def replaced(arguments, path, value):
    index, *rest = path
    return [*arguments[:index], replaced(arguments[index], rest, value) if rest else value, *arguments[index + 1 :]]


def copied(arguments):
    return [copied(a) if isinstance(a, list) else a.clone() if isinstance(a, torch.Tensor) else a for a in arguments]
