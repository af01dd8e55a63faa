"""Launches the CUDA kernels, as the planner says. `interface.Backend` has the contracts.

Only quantizing a weight and `fits_f16` wait for the device.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends import torch_gemm
from gllm_ext._backends.activation_quant import fake_quantize
from gllm_ext._backends.cuda import f16_range, paged, quantizers, sparse_metadata, streams
from gllm_ext._backends.cuda.planner import Plan, Target, forced_path, grouped_plan, plan_for, target_of
from gllm_ext._backends.cuda.routing import SortedChoices
from gllm_ext._backends.interface import Routing, Shortcut, Weight
from gllm_ext._backends.storage import storage_of
from gllm_ext._core.errors import DeviceNotFoundError
from gllm_ext._core.options import FORMAT_OF_DTYPE, check_dtype, check_precision, switch
from gllm_ext._formats.info import format_info
from gllm_ext._kernels.loader import Loader
from gllm_ext._kernels.program import OLDEST_SM, Kernel, Program

LAYOUT_TAG = "cuda"
CHECKS_INDICES = False
WIDEST_FLOAT = torch.float64
SHORTCUTS: dict[str, Shortcut] = {}

_MODULE = "gllm_ext._native_cuda"
_QUANTIZER_VEC_ELEMS = 8  # The kernel that quantizes activations takes rows of a multiple of this.
_PROBE_TOKENS = 64
_SAMPLER_VEC_ELEMS = 8  # The rows of the sampler's scratch are a multiple of this.


def supports(operation: str) -> bool:
    return True


@functools.cache
def native() -> Any:
    """Returns the module that launches kernels. Only those who use a GPU load it."""
    module = importlib.import_module(_MODULE)
    module.connect(find_code)
    return module


def loader() -> Loader:
    return _loader_for(native().driver_version() // 1000)


_loader_for = functools.cache(Loader)


def program_of(kernel: Kernel, sm: int) -> Program:
    if sm < OLDEST_SM:
        raise DeviceNotFoundError(f"the GPU has compute capability {sm / 10}, and gllm_ext needs 7.0 or later")
    return Program(kernel, sm, is_debug=switch("GLLM_CUDA_DEBUG", False))


def find_code(kernel: tuple[str, str, str], sm: int, is_capturing: bool) -> tuple[bytes, str]:
    """The native module calls this at a kernel's first launch on a device."""
    code = loader().load(program_of(Kernel(*kernel), sm), is_capturing)
    return code.cubin, code.symbol


def _native_function(name: str) -> Callable[..., Any]:
    """Returns a function of the native module, without loading that module yet."""
    return lambda *arguments: getattr(native(), name)(*arguments)


packed_bytes = _native_function("packed_bytes")
dequantize_lut = _native_function("dequantize_lut")
lut_gemv = _native_function("lut_gemv")
elementwise = _native_function("elementwise")
softmax = _native_function("softmax")
norm = _native_function("norm")
rope = _native_function("rope")
gated_delta_rule = _native_function("gated_delta_rule")
ssm_scan = _native_function("ssm_scan")
causal_conv1d = _native_function("causal_conv1d")
metadata_bytes = sparse_metadata.metadata_bytes
pack_metadata = sparse_metadata.pack_metadata
unpack_metadata = sparse_metadata.unpack_metadata
forget = f16_range.forget
gemv = torch_gemm.gemv


def pack(blocks: Tensor, weight: Weight) -> None:
    if (padded := _dense_rows(weight)) is None:
        native().repack(blocks, *weight, True)
    else:
        padded[:, : blocks.shape[1]] = blocks
        padded[:, blocks.shape[1] :] = 0


def unpack(weight: Weight, blocks: Tensor) -> None:
    if (padded := _dense_rows(weight)) is None:
        native().repack(blocks, *weight, False)
    else:
        blocks.copy_(padded[:, : blocks.shape[1]])


def quantize(weight: Tensor, format: str, importance: Tensor | None, blocks: Tensor) -> None:
    quantizers.quantize(native(), weight, format, importance, blocks)


def quantize_groups(
    weight: Tensor, format: str, group_size: int, importance: Tensor | None, codes: Tensor, scales: Tensor
) -> None:
    quantizers.quantize_groups(native(), weight, format, group_size, importance, codes, scales)


def quantize_activations(x: Tensor, precision: str, group_size: int, out: Tensor) -> None:
    columns = x.shape[-1]
    if padding := -columns % _QUANTIZER_VEC_ELEMS:
        x = F.pad(x, (0, padding))
        quantize_activations(x, precision, group_size, padded := torch.empty_like(x, dtype=out.dtype))
        out.copy_(padded[..., :columns])
    elif x.numel():
        native().quantize_activations(_aligned(x), columns, precision, group_size, out)


def dequantize_rows(weight: Weight, indices: Tensor | None, out: Tensor, first: int = 0) -> None:
    native().dequantize_rows(*weight, indices, first, out)


def dequantize_sparse_rows(weight: Weight, indices: Tensor | None, out: Tensor, first: int = 0) -> None:
    native().dequantize_sparse_rows(*_operands(weight), indices, first, out, out.new_empty(out.numel() // 2))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key_lengths: Tensor | None,
    causal: bool,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    kernels, arguments = native(), (q, k, v, mask, key_lengths, causal, scale, window, softcap, sinks, out)
    floats = kernels.attention_workspace(*arguments)
    workspace = q.new_empty(floats, dtype=torch.float32) if floats else None
    kernels.attention(*arguments, workspace, uses_pdl(kernels.describe_device(q)[0]))


def append_kv(k: Tensor, v: Tensor | None, pages: Tensor, slots: Tensor) -> None:
    paged.append_kv(native(), k, v, pages, slots)


def paged_attention(
    q: Tensor,
    pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    cu_seqlens: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    value_dim: int,
    out: Tensor,
) -> None:
    options = scale, window, softcap, sinks, value_dim
    paged.paged_attention(native(), q, pages, page_table, key_lengths, cu_seqlens, *options, out)


def route_experts(logits: Tensor, routing: Routing, weights: Tensor, ids: Tensor) -> None:
    native().route_experts(logits, routing, ids, weights, False)


def sample(
    logits: Tensor, uniforms: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, out: Tensor
) -> None:
    shape = len(logits), logits.shape[1] + -logits.shape[1] % _SAMPLER_VEC_ELEMS
    flags, scores = out.new_zeros(shape, dtype=torch.uint8), out.new_empty(shape, dtype=torch.float32)
    # The first two settings turn off the soft cap and the repetition penalty.
    settings = streams.filled([0, 1, temperature, top_k, top_p, min_p], torch.float32, out.device)
    native().sample(logits, settings, uniforms, flags, scores, out, torch.empty_like(out), False)


def reduce(reduction: str, a: Tensor, b: Tensor | None, out: Tensor) -> None:
    chunks = -(-a.shape[-1] // native().REDUCE_CHUNK)
    workspace = out.new_empty(out.numel() * chunks, dtype=torch.float32) if chunks > 1 else None
    native().reduce(reduction, a, b, out, workspace)


def linear(x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, precision: str, out: Tensor) -> None:
    _check_linear(x, weight, precision)
    if out.numel() == 0:  # This call only checks its arguments.
        native().gemv(x.new_empty(0), *weight, bias, activation, out)
    elif x.numel() // max(weight.columns, 1) == 1 and precision in ("auto", "exact") and not forced_path():
        # The planner would choose the GEMV too, and a decode step has no time to ask it.
        native().gemv(_as_kernels_read(x, weight.layout), *weight, bias, activation, out)
    else:
        _planned_linear(x, weight, bias, activation, precision, out)


Linear = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]
"""It takes `x`, a weight's packed bytes, the bias and the output."""


def prepared_linear(x: Tensor, weight: Weight, precision: str) -> Linear:
    """Plans once for matmuls of this `x` by any weights of this layout and size, which saves most of the host's time.

    They share a workspace, so they must all go to one stream.
    """
    _, layout, rows, columns = weight

    def plan_anew(x: Tensor, packed: Tensor, bias: Tensor | None, out: Tensor) -> None:
        linear(x, Weight(packed, layout, rows, columns), bias, None, precision, out)

    target, gemm = target_of(*native().describe_device(x)), native().gemm
    plan = plan_for(target, layout, len(x), rows, columns, x.dtype, False, precision)
    takes_x = precision in ("auto", "exact", plan.input) and _as_kernels_read(x, layout) is x
    if not (plan.kernel.startswith("gemm") and takes_x):
        return plan_anew
    workspace, choices = _workspace_and_choices(x, weight[1:], plan, target)
    rounds_to_f16 = _rounds_weights_to_f16(plan, x.dtype)

    def launch(x: Tensor, packed: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if rounds_to_f16 and not fits_f16(Weight(packed, layout, rows, columns)):
            plan_anew(x, packed, bias, out)
        else:
            gemm(x, packed, layout, rows, columns, bias, None, out, workspace, choices)

    return launch


def sparse_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, precision: str, out: Tensor
) -> None:
    _check_linear(x, weight, precision)
    if out.numel():
        _planned_linear(x, weight, bias, activation, precision, out)


def _check_linear(x: Tensor, weight: Weight, precision: str) -> None:
    check_precision(precision)
    check_dtype(x.dtype, "x")
    if x.device != weight.packed.device:
        raise ValueError(f"tensors must be on one device, but x is on {x.device}, not on {weight.packed.device}")


def _planned_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, precision: str, out: Tensor
) -> None:
    packed, layout, rows, columns = weight
    kernels, tokens = native(), x.numel() // max(columns, 1)
    target = target_of(*kernels.describe_device(packed))
    plan = plan_for(target, layout, tokens, rows, columns, x.dtype, activation is not None, precision)
    x, out = x.view(tokens, columns), out.view(tokens, rows)
    if precision not in ("auto", "exact", plan.input):
        x = _fake_quantize(x, precision, layout)
    if _rounds_weights_to_f16(plan, x.dtype) and not fits_f16(weight):
        _planned_linear(x.float(), weight, bias, activation, "exact", y := torch.empty_like(out, dtype=torch.float32))
        out.copy_(y)
    elif plan.kernel == "gemv":
        batch = plan.tile[0]
        for inputs, outputs in zip(_as_kernels_read(x, layout).split(batch), out.split(batch), strict=True):
            kernels.gemv(inputs, *weight, bias, activation, outputs)
    elif plan.kernel.endswith("cublas"):
        x = x.float() if plan.unit == "simt" else x
        torch_gemm.linear(x, _chunks_for_cublas(weight, x), bias, activation, out)
    else:
        x, operands = _as_kernels_read(x, layout), _operands(weight)
        kernels.gemm(x, *operands, bias, activation, out, *_workspace_and_choices(x, operands[1:], plan, target))


def transposed_linear(x: Tensor, weight: Weight, out: Tensor) -> None:
    """A backward pass has many tokens, so cuBLAS does well on chunks, in bf16 on the tensor cores."""
    dtype = x.dtype if x.dtype == torch.bfloat16 else torch.float32  # f16 cannot hold every weight.
    torch_gemm.transposed_linear(x, lambda rows, chunk: dequantize_rows(weight, rows, chunk), out, dtype)


def grouped_linear(
    x: Tensor, weight: Weight, experts: int, ids: Tensor, repeats: int, precision: str, out: Tensor
) -> None:
    if experts == 0:  # Every id is out of range.
        out.fill_(torch.nan)
        return
    matmul = GroupedLinear(weight, experts, len(ids), x.dtype, precision)
    choices = SortedChoices(native(), ids, experts, repeats, matmul.tile_tokens, use_pdl=False)
    y = matmul(x.index_select(0, choices.token_of_row), choices).index_select(0, choices.row_of_choice)
    out.copy_(y.masked_fill_(((ids < 0) | (ids >= experts))[:, None], torch.nan).view(out.shape))


class GroupedLinear:
    """Multiplies rows that are sorted by expert. It is planned before the sort, which needs its `tile_tokens`."""

    def __init__(self, weight: Weight, experts: int, choices: int, dtype: torch.dtype, precision: str) -> None:
        packed, layout, rows, columns = weight
        self._weight, self._experts, self._precision = weight, experts, precision
        self._target = target_of(*native().describe_device(packed))
        plan_in = functools.partial(grouped_plan, self._target, layout, -(-choices // experts), rows, columns)
        self._plan, self._dtype = plan_in(dtype), dtype
        stacked = Weight(packed, layout, experts * (rows + -rows % _native.TILE_ROWS), columns)
        if _rounds_weights_to_f16(self._plan, dtype) and not fits_f16(stacked, experts):
            self._plan, self._dtype = plan_in(torch.float32), torch.float32
        self.tile_tokens = self._plan.tile[0]

    def __call__(self, x: Tensor, choices: SortedChoices) -> Tensor:
        """Rows of padding may get any numbers."""
        (packed, layout, rows, columns), plan, dtype = self._weight, self._plan, x.dtype
        x = x if self._precision in ("auto", "exact") else _fake_quantize(x, self._precision, layout)
        x = _as_kernels_read(x.to(self._dtype), layout)
        y, tiles = x.new_empty((len(x), rows)), (choices.expert_of_tile(self.tile_tokens), self.tile_tokens)
        gemm = (
            (None, None) if plan.kernel == "gemv" else _workspace_and_choices(x, self._weight[1:], plan, self._target)
        )
        native().grouped_matmul(x, packed, layout, self._experts, rows, columns, *tiles, y, *gemm)
        return y.to(dtype)


def uses_pdl(sm: int) -> bool:
    """A graph has edges for programmatic dependent launch only from CUDA 12.3."""
    return switch("GLLM_CUDA_PDL", True) and sm >= 90 and native().driver_version() >= 12030


def gemv_dtype(dtype: torch.dtype) -> torch.dtype:
    """A joined GEMV reads activations that are not yet normalized, which f16 has not the range for."""
    return torch.float32 if dtype == torch.float16 else dtype


def fits_f16(weight: Weight, experts: int = 1) -> bool:
    """Tells whether a GEMM may round the weight to f16. The first call for a weight measures that, and waits for it.

    `weight.rows` are those of all the experts, with their padding.
    """
    packed, layout, rows, columns = weight
    storage = storage_of(layout)
    if storage.value_layout in ("f16", "fp8_e4m3") or not storage.has_gemm_kernel or rows * columns == 0:
        return True

    def measure() -> bool:
        x = packed.new_zeros((_PROBE_TOKENS, columns), dtype=torch.float16)
        if not f16_range.peaks_fit(_chunks_for_cublas(weight, x), experts):
            return False
        # A scale can overflow where its weights do not, as over codes of 0. Then it turns a product with 0 into NaN.
        target = target_of(*native().describe_device(packed))
        plan = plan_for(target, layout, _PROBE_TOKENS, rows, columns, x.dtype)
        if not plan.kernel.startswith("gemm"):
            return True
        x, out, operands = _as_kernels_read(x, layout), x.new_empty((_PROBE_TOKENS, rows)), _operands(weight)
        native().gemm(x, *operands, None, None, out, *_workspace_and_choices(x, operands[1:], plan, target))
        return not out.isnan().any()

    return f16_range.cached(packed, measure)


def _rounds_weights_to_f16(plan: Plan, dtype: torch.dtype) -> bool:
    """The GEMV and the low-precision GEMMs apply their scales in f32."""
    return dtype == torch.float16 and plan.kernel != "gemv" and plan.input in ("", "f16")


def _fake_quantize(x: Tensor, precision: str, layout: str) -> Tensor:
    group_size = storage_of(layout).activation_group_size(precision)
    return fake_quantize(quantize_activations, x, precision, group_size, x.dtype)


def _operands(weight: Weight) -> tuple[Tensor, str, int, int]:
    """The native module knows a 2:4 weight by the layout of its compressed values."""
    return weight.packed, storage_of(weight.layout).value_layout, weight.rows, weight.columns


def _workspace_and_choices(
    x: Tensor, layout_and_size: tuple[str, int, int], plan: Plan, target: Target
) -> tuple[Tensor | None, tuple[Any, ...]]:
    config = plan._family, plan.input, plan.is_sparse, plan.tile[0], plan.stages
    gpu = target.architecture
    choices = *config, plan.split_k, plan.cluster, gpu.sm_count, uses_pdl(gpu.sm)
    floats = native().gemm_workspace(len(x), *layout_and_size, choices)
    return x.new_empty(floats, dtype=torch.float32) if floats else None, choices


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % native().ALIGNMENT else x


def _as_kernels_read(x: Tensor, layout: str) -> Tensor:
    """Aligns `x`, and pads its rows as those of a weight of plain floats are padded."""
    storage, columns = storage_of(layout), x.shape[-1]
    columns_per_value = 2 if storage.is_sparse else 1
    pitch = native().dense_pitch(storage.value_layout, columns // columns_per_value)
    if pitch is not None and columns_per_value * pitch != columns:
        return F.pad(x, (0, columns_per_value * pitch - columns))
    return _aligned(x)


def _chunks_for_cublas(weight: Weight, x: Tensor) -> torch_gemm.Chunks:
    if weight.layout == FORMAT_OF_DTYPE[x.dtype] and (padded := _dense_rows(weight)) is not None:
        return [(0, padded.view(x.dtype)[:, : weight.columns])]
    dequantize = dequantize_sparse_rows if storage_of(weight.layout).is_sparse else dequantize_rows
    return torch_gemm.dequantized_chunks(lambda first, chunk: dequantize(weight, None, chunk, first), weight.rows, x)


def _dense_rows(weight: Weight) -> Tensor | None:
    """Returns the bytes of each row, with their padding, if the layout is one that stays a row-major matrix."""
    packed, layout, rows, columns = weight
    if (pitch := native().dense_pitch(layout, columns)) is None:
        return None
    row_bytes = format_info(layout).row_bytes(pitch)
    if packed.dtype != torch.uint8 or packed.numel() != rows * row_bytes:
        raise ValueError(f"packed has {packed.numel()} of {packed.dtype}, but needs {rows * row_bytes} bytes")
    return packed.view(rows, row_bytes)
