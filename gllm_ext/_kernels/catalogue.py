"""Chooses, among all the kernels of a GPU, those that some weights and activations can launch."""

from collections.abc import Collection
from itertools import chain
from typing import Any, NamedTuple

from gllm_ext._formats.layouts import LUT_BITS, value_layout
from gllm_ext._kernels.program import Kernel

# Between them, these cover Q4_K_M, Q8_0 and Q4_0 files.
COMMON_FORMATS = ("q4_k", "q6_k", "q8_0", "q4_0")
_WEIGHT_ONLY_INPUTS = ("f32", "f16", "bf16", "tf32")
# A config that has one of these keys belongs to a model with layers that launch the kernel.
_RECURRENT_KEYS = {
    "scan_kernel<true>": ("linear_num_value_heads",),
    "scan_kernel<false>": ("n_groups", "mamba_n_groups", "mamba_ngroups"),
    "causal_conv1d_kernel<>": (
        *("linear_conv_kernel_dim", "short_conv_kernel_size", "conv_kernel_size"),
        *("conv_kernel", "conv_L_cache", "mamba_d_conv"),
    ),
}
# Only the plans of some families launch these.
_OPTIONAL_STEP_KERNELS = ("group_norm", "copy_heads", "rotate_heads", "conv_step", "delta_rule_step")


class Entry(NamedTuple):
    """It mirrors csrc/cuda/runtime/catalogue.h. A field that is empty or 0 means that the kernel serves any."""

    kernel: Kernel
    layout: str
    input: str
    head_dim: int


def catalogue(native: Any, sm: int) -> list[Entry]:
    """`native` is the CUDA module."""
    return [Entry(Kernel(*kernel), *rest) for kernel, *rest in native.list_kernels(sm)]


class PlanTraits(NamedTuple):
    """It mirrors csrc/cuda/runtime/catalogue.h. A join is the layouts of one GEMV, and whether that has a tail."""

    joins: list[tuple[tuple[str, ...], bool]]
    gemv_type: str
    cache_type: str
    head_dim: int
    has_experts: bool


def plan_kernels(native: Any, sm: int, traits: PlanTraits) -> list[Kernel]:
    return list(dict.fromkeys(Kernel(*kernel) for kernel in native.list_plan_kernels(sm, traits)))


def common_plan_kernels(native: Any, sm: int, layouts: Collection[str]) -> list[Kernel]:
    """Returns the kernels of a decode step of one token, for models of these layouts in the GPU's default type."""
    names = [layout for layout in layouts if layout and not value_layout(layout) and layout not in LUT_BITS]
    joins: list[tuple[tuple[str, ...], bool]] = [((layout,), False) for layout in sorted(names)]
    if {"q4_k", "q6_k"} <= set(layouts):  # Q4_K_M has both within Q, K and V.
        joins.append((("q4_k", "q6_k"), False))
    name = "bf16" if sm >= 80 else "f32"
    both = (plan_kernels(native, sm, PlanTraits(joins, name, name, head_dim, True)) for head_dim in (64, 128))
    for_several_tokens = "true, false>"  # These are the last template arguments of such a joined GEMV.
    kernels = [each for each in dict.fromkeys(chain(*both)) if each.name != "persistent_gemv_kernel"]
    return [each for each in kernels if not each.expression.endswith(for_several_tokens)]


def for_layouts(entries: Collection[Entry], layouts: Collection[str]) -> list[Entry]:
    """Keeps the kernels of these layouts, and those that serve any.

    A 2:4 weight also needs the kernel that dequantizes the layout of its compressed values.
    """
    kept = set(map(value_layout, layouts))
    return [
        entry
        for entry in entries
        if entry.layout in ("", *layouts) or (entry.layout in kept and entry.kernel.name.startswith("dequantize"))
    ]


def common_kernels(native: Any, sm: int, layouts: Collection[str]) -> list[Kernel]:
    """Returns the catalogue's kernels for these layouts, but for those of large heads, which few models have."""
    entries = for_layouts(catalogue(native, sm), layouts)
    return [entry.kernel for entry in entries if entry.head_dim <= native.MAX_SMALL_HEAD_DIM]


def _recurrent_kernels(config: Any) -> list[str]:
    text = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    return [name for name, keys in _RECURRENT_KEYS.items() if any(getattr(text, key, None) for key in keys)]


def for_model(
    entries: Collection[Entry],
    layouts: Collection[str],
    inputs: Collection[str],
    head_dim: int | None,
    config: object = None,
) -> list[Entry]:
    """`inputs` are the model's type, and what its activations may be quantized to.

    Without `head_dim`, the kernels of every head dimension are kept. Those of recurrent layers are kept only if the
    model's transformers `config` has such layers.
    """
    unused = tuple(_RECURRENT_KEYS.keys() - _recurrent_kernels(config))
    has_luts = any(name.startswith("squeeze") for name in layouts)
    is_quantized = bool(set(inputs) - set(_WEIGHT_ONLY_INPUTS))
    is_used = {
        "lut_gemv_kernel": has_luts,
        "dequantize_lut_kernel": has_luts,
        "decompress_2of4_kernel": any(map(value_layout, layouts)),
        "quantize_activations_kernel": is_quantized,
        "pack_activations_kernel": is_quantized,
        "quantize_blocks_kernel": False,
        "quantize_groups_kernel": False,
        **{f"{name}_kernel": False for name in _OPTIONAL_STEP_KERNELS},
        # Where both exist, this one takes only calls with a mask, which no plan makes.
        "prefill_attention_kernel": all(entry.kernel.name != "wgmma_prefill_kernel" for entry in entries),
        # A plan has kernels of its own for these, and the tier below uses torch's.
        **{
            f"{name}_kernel": False
            for name in ("decode_attention", "merge_states", "norm", "rope", "softmax", "reduce")
        },
    }
    dims = {entry.head_dim for entry in entries}
    if head_dim is not None:
        dims = {0, min((dim for dim in dims if dim >= head_dim), default=0)}
    return [
        entry
        for entry in for_layouts(entries, layouts)
        if is_used.get(entry.kernel.name, True)
        and entry.input in ("", *inputs)
        and entry.head_dim in dims
        and not entry.kernel.expression.endswith(unused)
    ]
