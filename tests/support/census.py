"""A small run of each CUDA kernel in the emulator, with the work that it stands for."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch

import gllm_ext
from gllm_ext import QuantizedTensor, ops
from gllm_ext._backends import Weight, backend_for, storage_of
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.planner import target_of
from gllm_ext._backends.cuda.routing import SortedChoices
from gllm_ext._formats.info import GROUPED_FORMATS, LAYOUTS, format_info
from gllm_ext._formats.layouts import value_layout
from support import recurrent, step_operators
from support.blocks import FLOAT_FORMATS, FORMATS
from support.cards import EmulatedCard, gemv_of
from support.counts import SECTOR_BYTES, zeros_fit_f16
from support.gemms import NARROW_INPUTS, distinct, gemms, narrow_and_sparse_gemms
from support.operators import BF16, CASES, F16, F32
from support.parts import squeeze_parts

TABLE_FORMATS = ("squeeze3", "squeeze4")
ALL_FORMATS = (*FORMATS, *TABLE_FORMATS)
TYPE_NAMES = {F16: "f16", BF16: "bf16", F32: "f32"}
# With these rows on one SM, the GEMV's blocks are those of 4096x4096 on 132.
ROWS, COLUMNS, GEMM_COLUMNS = 32, 4096, 2048


@dataclass(frozen=True)
class Case:
    kernel: str  # without its template's arguments
    name: str
    run: Callable  # It returns the operand whose bytes matter most, or None.
    elements: int  # that instructions are counted for
    least_bytes: int  # every operand and result, once
    main_bytes: int = 0  # the least of what `run` returns
    loop_weights: int = 0  # of a thread, in one turn of the main loop


@dataclass(frozen=True)
class Count:
    case: Case
    launch: object
    instructions: float  # of threads, for each element
    main_traffic: float | None  # sectors asked for, over the least
    all_traffic: float
    conflicts: float  # extra passes through shared memory, for 1000 elements


def count(sm, case):
    card = EmulatedCard(sm, sm_count=1, seed=0)
    torch.manual_seed(0)
    with card.active(), zeros_fit_f16():
        main = case.run()
    launch = [launch for launch in card.gpu.launches if f"::{case.kernel}_kernel" in launch.kernel][-1]
    return Count(
        case,
        launch,
        launch.thread_instructions / case.elements,
        None if main is None else launch.sectors_read_from(main) * SECTOR_BYTES / case.main_bytes,
        (launch.sectors_read + launch.sectors_written) * SECTOR_BYTES / case.least_bytes,
        1000 * launch.bank_conflicts / case.elements,
    )


def _weight_bytes(format, rows, columns):
    if format in TABLE_FORMATS:
        return rows * (format_info(format).row_bytes(columns) + 4 * 2 ** int(format[-1]))
    return rows * format_info(format).row_bytes(columns)


def _packed(format, rows, columns):
    """Random bytes, so that the lookups in a codebook scatter. In a 2:4 weight they must also be valid metadata."""
    if format in TABLE_FORMATS:
        parts, _ = squeeze_parts(rows, columns, int(format[-1]), 0)
        return QuantizedTensor.from_parts(format, (rows, columns), **parts)._packed
    size = storage_of(format).packed_bytes(backend_for(torch.device("cpu")), rows, columns)
    return torch.full((size,), 0x44).byte() if value_layout(format) else torch.randint(256, (size,)).byte()


def _product(kernel, name, format, dtype, tokens, rows, columns, choose, precision="exact", x_bytes=None):
    def run():
        packed, x = _packed(format, rows, columns), torch.randn(tokens, columns).to(dtype)
        with choose():
            torch.ops.gllm_ext.linear(x, packed, format, rows, columns, None, None, precision)
        return packed

    weight_bytes = _weight_bytes(format, rows, columns)
    least = weight_bytes + tokens * (columns * (x_bytes or dtype.itemsize) + rows * dtype.itemsize)
    return Case(kernel, name, run, rows * columns, least, weight_bytes)


def gemv(sm, format, dtype, tokens=1):
    kernel = gemv_of(sm, dtype, tokens)
    kernel = "lut_gemv" if format in TABLE_FORMATS else "dense_gemv" if format in FLOAT_FORMATS else kernel
    name = f"`{format}`, {TYPE_NAMES[dtype]}, {tokens}"
    choose = partial(mock.patch.dict, os.environ, GLLM_CUDA_UNIT="gemv")
    case = _product(kernel, name, format, dtype, tokens, ROWS, COLUMNS, choose)
    return replace(case, loop_weights=16 * 256 // 32)


def gemm(kernel):
    """One whole tile, with its start and its epilogue."""
    tile_config, is_narrow = kernel.tile_config, kernel.input in NARROW_INPUTS
    name = f"`{kernel.format}`, {kernel.input}, {tile_config.tokens}x{tile_config.rows}"
    shape = BF16 if is_narrow else kernel.dtype, tile_config.tokens, tile_config.rows, GEMM_COLUMNS
    x_bytes = tile_config.x_block_bytes / tile_config.x_block_columns
    case = _product(kernel.family.unit, name, kernel.format, *shape, kernel.chosen, kernel.precision, x_bytes)
    kept = value_layout(kernel.format)
    stored = LAYOUTS[kept or kernel.format]
    w_block_columns = (256 // stored.block_bytes if stored.block_size == 1 else 256) * (2 if kept else 1)
    return replace(case, loop_weights=tile_config.rows * w_block_columns // 256)  # Eight warps share the tile's rows.


def _gemms(target, formats):
    wide = [kernel for format in formats if format in FORMATS for kernel in gemms(target, target.families[0], format)]
    others = [kernel for kernel in narrow_and_sparse_gemms(target) if kernel.format.removesuffix(":2of4") in formats]
    return [gemm(kernel) for kernel in distinct(wide)], [gemm(kernel) for kernel in distinct(others)]


def _passes(target):
    """What runs before and after a GEMM, for each element of x or of y."""
    tokens, family = 16, target.families[0]
    size = tokens * COLUMNS

    def beside(kernel, name, main, elements, least, parts=1):
        shape = (
            main.format,
            BF16 if main.input in NARROW_INPUTS else main.dtype,
            main.tile_config.tokens,
            128,
            COLUMNS // 4,
        )
        product = _product(kernel, name, *shape, partial(main.chosen, parts), main.precision)
        count = main.tile_config.tokens * elements
        return Case(kernel, name, partial(_without_result, product.run), count, count * least)

    wide = {kernel.input: kernel for kernel in gemms(target, family, "q4_0")}
    yield beside("splitk_reduce", "2 parts, f16", wide["f16"], 128, 2 * 4 + 2, parts=2)
    if "tf32" in wide:
        yield beside("tf32", "f32", wide["tf32"], COLUMNS // 4, 8)
    for input, main in {k.input: k for k in narrow_and_sparse_gemms(target) if not value_layout(k.format)}.items():
        yield beside(
            "pack_activations",
            input,
            main,
            COLUMNS // 4,
            2 + main.tile_config.x_block_bytes / main.tile_config.x_block_columns,
        )

    def round_to(precision, run):
        x = torch.randn(tokens, COLUMNS).to(BF16)
        cuda.quantize_activations(x, precision, run, torch.empty_like(x))

    for precision, run in (("int8", 32), ("fp8_e4m3", 128), ("nvfp4", 16)):
        yield Case("quantize_activations", precision, partial(round_to, precision, run), size, 4 * size)


def _without_result(function, *arguments, **options):
    function(*arguments, **options)


def expansion(format):
    """To f16."""
    rows, columns = 16, 1024

    def run():
        packed, out = _packed(format, rows, columns), torch.empty(rows, columns, dtype=F16)
        storage_of(format).dequantize_rows(cuda, Weight(packed, format, rows, columns), None, out)
        return None if value_layout(format) else packed

    kernel = (
        "dequantize_lut" if format in TABLE_FORMATS else "dequantize_dense" if format in FLOAT_FORMATS else "dequantize"
    )
    size = _weight_bytes(format, rows, columns)
    return Case(
        "decompress_2of4" if value_layout(format) else kernel,
        f"`{format}`",
        run,
        rows * columns,
        size + 2 * rows * columns,
        size,
    )


def repacking(format, is_packing):
    rows, columns = 16, 256

    def run():
        blocks, packed = torch.randint(256, (rows, size // rows)).byte(), _packed(format, rows, columns)
        cuda.native().repack(blocks, packed, format, rows, columns, is_packing)
        return blocks if is_packing else packed

    size = _weight_bytes(format, rows, columns)
    return Case("repack", f"`{format}`, {'in' if is_packing else 'out'}", run, rows * columns, 2 * size, size)


def quantizing(format):
    """From bf16."""
    rows, columns = 32, 256

    def run():
        gllm_ext.quantize(weight := torch.randn(rows, columns).to(BF16), format)
        return weight

    is_grouped, size = format not in LAYOUTS or format in GROUPED_FORMATS, rows * columns
    written = size if is_grouped else _weight_bytes(format, rows, columns)  # A group's codes are a byte each.
    return Case(
        f"quantize_{'groups' if is_grouped else 'blocks'}", f"`{format}`", run, size, 2 * size + written, 2 * size
    )


def _quantizers(formats):
    writable = [name for name, info in gllm_ext.formats().items() if info.writable and name in LAYOUTS]
    blocks = [name for name in writable if name in formats and name not in FLOAT_FORMATS]
    blocks = [name for name in blocks if not name.startswith(("iq1", "iq2", "iq3"))]  # The CPU makes these.
    return [quantizing(name) for name in (*blocks, *GROUPED_FORMATS, "mxfp8")]


def attention(kernel, dtype, group, queries, keys, head_dim=128, has_mask=False, value_dim=None):
    """There is one KV head. Decode is counted for each element of the KV cache, and the others for each score."""

    def run():
        q, k, v = (torch.randn(1, *shape, head_dim).to(dtype) for shape in ((group, queries), (1, keys), (1, keys)))
        v = v[..., :value_dim].contiguous()
        ops.attention(q, k, v, mask=torch.ones(1, keys, dtype=torch.bool) if has_mask else None)
        return k

    cache, rows = keys * head_dim, group * queries * head_dim
    name = f"{TYPE_NAMES[dtype]}, {group * queries} rows of {head_dim}{', mask' * has_mask}"
    elements = 2 * cache if kernel == "decode" else group * queries * keys
    kernel = kernel if kernel == "wgmma_prefill" else f"{kernel}_attention"
    return Case(kernel, name, run, elements, 2 * (cache + rows) * dtype.itemsize, cache * dtype.itemsize)


def _attention(sm):
    for dtype in TYPE_NAMES:  # A mask keeps these on the FMA units.
        yield from (attention("decode", dtype, group, 1, 2048, has_mask=dtype != F32) for group in (1, 4, 8))
    yield attention("decode", F16, 4, 1, 2048, head_dim=126)
    # No tensor cores take values this wide.
    yield from (attention("decode", dtype, 4, 1, 256, 576) for dtype in TYPE_NAMES)
    yield attention("decode", F16, 4, 1, 256, 574)
    split, outputs, parts = attention("decode", F16, 4, 1, 2048), 4 * 128, 4
    yield Case("merge_states", "4 parts", partial(_without_result, split.run), outputs, outputs * (4 * parts + 2))
    for dtype in [F16] * (sm >= 75) + [BF16] * (sm >= 80):
        yield from (attention("decode", dtype, 8, 1, 2048, dim) for dim in (64, 128, 256))
        for dim, value_dim in ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256)):
            yield attention("prefill", dtype, 1, 64 if dim > 192 else 128, 1024, dim, sm == 90, value_dim)
            if sm == 90:
                yield attention("wgmma_prefill", dtype, 1, 128, 1024, dim, value_dim=value_dim)
        yield from (attention("large_head", dtype, 8, 8, 1024, dim, value_dim=512) for dim in (512, 576))


def sorting(choices=512, experts=8):
    def run():
        SortedChoices(cuda.native(), torch.randint(experts, (choices,)), experts, 2, 16, False)

    return Case("sort_choices", f"{experts} experts", run, choices, 4 * 8 * choices)


def row_operator(name):
    """In bf16, on rows of 4096, or on 32 heads of 128."""
    operator, shape = CASES[name], (4, 32, 128) if name.startswith("rope") else (1, 4, 4096)
    size = torch.Size(shape).numel()

    def run():
        inputs = operator.inputs(shape, BF16)
        operator.run(*inputs)
        return inputs[0]

    kernel = next((word for word in ("rope", "norm", "softmax") if word in name), "elementwise")
    kernel = "reduce" if name in ("vec_dot", "vec_sum", "vec_sum_squares", "vec_max") else kernel
    results = 0 if kernel == "reduce" else 2 if name == "add_rms_norm" else 1
    sizes = {"x": size, "w": shape[-1], "t": shape[0] * shape[-1] * 3 // 8}
    return Case(kernel, name, run, size, 2 * (sum(map(sizes.get, operator.operands)) + results * size), 2 * size)


def recurrent_operator(name, tokens):
    """In bf16, with one head of 128 by 128 or 512 channels. A scan is counted for each element of its state."""
    sizes = {"batch": 1, "key_heads": 1, "heads": 1, "key_dim": 128, "value_dim": 128, "channels": 512}
    operands = recurrent.operands(name, BF16, tokens=tokens, **sizes)
    tensors = [each for each in operands.values() if isinstance(each, torch.Tensor)]
    output, state = operands.get("v", operands.get("x")), operands["state"]
    kernel, elements = (name, 512) if name == "causal_conv1d" else ("scan", state.numel())
    least = sum(each.nbytes for each in (*tensors, output, state))
    run = partial(_without_result, recurrent.call, name, operands)
    return Case(kernel, f"{name}, {tokens}", run, tokens * elements, least)


def all_cases(sm, formats=ALL_FORMATS):
    """By the title of their table. Kernels that serve every format run whatever `formats` are."""
    target = target_of(sm, 1)
    wide, narrow = _gemms(target, formats)
    weights = list(dict.fromkeys([*formats, *TABLE_FORMATS]))
    products = [(F16, 1), (BF16, 1), (F32, 1), (F16, 8), (BF16, 8), (F32, 8)]
    quantized = [format for format in formats if format not in (*FLOAT_FORMATS, *TABLE_FORMATS)] or ["q4_0"]
    return {
        "GEMV, for each weight (format, type of x, tokens)": [
            gemv(sm, format, *x) for format in weights for x in products
        ],
        "GEMMs, for each weight (format, input, tile)": wide,
        "Narrow and 2:4 GEMMs, for each weight": narrow,
        "Passes around a GEMM, for each element": list(_passes(target)),
        "Attention, for each element of the cache, each output of a merge, or each score": list(_attention(sm)),
        "Row operators, for each element": [row_operator(name) for name in CASES],
        "Recurrent operators, for each token and each channel or element of a state (operator, tokens)": [
            recurrent_operator(name, tokens) for name in recurrent.NAMES for tokens in (1, 64)
        ],
        "Small operators of plans, for each column or element of a state": [
            Case(name, "1 token", partial(step_operators.launch, name), *sizes)
            for name, sizes in step_operators.SIZES.items()
        ],
        "Sorting, for each choice of an expert": [sorting()],
        "Expanding, for each weight": [expansion(format) for format in (*weights, "f16:2of4")],
        "Repacking, for each weight": [repacking(format, way) for format in quantized for way in (True, False)],
        "Quantizing, for each weight": _quantizers(formats),
    }
