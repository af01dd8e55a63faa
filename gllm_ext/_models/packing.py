"""Reads a checkpoint's tensors in the formats that they are to have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from gllm_ext._checkpoints.staging import Staging
from gllm_ext._checkpoints.stored import TORCH_DTYPES, Stored
from gllm_ext._core.heap import trim_heap
from gllm_ext._core.options import COMPUTE_DTYPES
from gllm_ext._core.warn import warn
from gllm_ext._formats.layouts import SPARSE_LAYOUTS
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._nn.mixes import Matrix, choose_formats, describe_outcomes
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import check_finite, floats_of, quantize_named

_BYTES_WORTH_TRIMMING = 1 << 19


@dataclass(frozen=True)
class Recipe:
    """Says which formats a checkpoint's matrices get. Without a name or formats, they stay as they are stored."""

    name: str | None = None  # of a format or a mix
    formats: dict[str, str] = field(default_factory=dict)  # These are by parameter, and take the place of a name.
    is_weighted: bool = False
    requantize: bool = False


class Quantizers:
    """Quantizes a model's weights, with the importance of those parameters that have any."""

    def __init__(self, importance: Mapping[str, torch.Tensor]) -> None:
        self._importance = importance

    def is_weighted(self, name: str) -> bool:
        return name in self._importance

    def quantize(
        self, name: str, label: str, weight: torch.Tensor, format: str, order: torch.Tensor | None = None
    ) -> QuantizedTensor:
        """If `order` is given, it tells which of the parameter's columns each of `weight`'s is."""
        if (importance := self._importance.get(name)) is not None:
            importance = importance if order is None else importance[..., order]
            if importance.dim() == 2 and weight.dim() == 2:  # These are sample rows of several experts.
                importance = importance.mean(0)
        return quantize_named(label, weight, format, importance)


def plan_formats(
    matrices: Mapping[str, Stored], aliases: Mapping[str, Sequence[str]], recipe: Recipe, config: object
) -> dict[str, str]:
    """Returns the format that each matrix is to be packed in, if any."""
    # 16-bit weights are packed as they are, so that computing in f32 does not double them.
    planned = {name: tensor.type for name, tensor in matrices.items() if tensor.type in ("f16", "bf16")}
    if recipe.name is None:
        return planned | recipe.formats
    if recipe.name in SPARSE_LAYOUTS:  # Pruning leaves the embedding and the output layer dense.
        matrices = {name: tensor for name, tensor in matrices.items() if ".layers." in name}

    every = [Matrix(aliases[name], tensor.shape) for name, tensor in matrices.items()]
    chosen = choose_formats(recipe.name, every, config, is_weighted=recipe.is_weighted)
    outcomes = {}
    for name, tensor in matrices.items():
        if tensor.type in TORCH_DTYPES or (recipe.requantize and tensor.type != chosen.get(name)):
            outcomes[repr(tensor.name)] = chosen.get(name)
        elif tensor.type != chosen.pop(name, None):
            raise already_quantized(tensor, recipe.name)
    for message in describe_outcomes(recipe.name, outcomes, is_weighted=recipe.is_weighted):
        warn(message)
    return planned | chosen


def already_quantized(tensor: Stored, goal: str) -> ValueError:
    return ValueError(
        f"tensor {tensor.name!r} is already quantized, as {tensor.type}, and quantizing it again to {goal} would add "
        "to its error: leave out quantize, start from a float checkpoint, or ask to requantize"
    )


def read_packed(
    checkpoint: Checkpoint,
    name: str,
    stored: Stored,
    format: str | None,
    staging: Staging,
    *,
    check: bool,
    quantizers: Quantizers,
) -> torch.Tensor:
    """Returns a parameter's value, packed if `format` says so. Floats that are to be quantized stay on the CPU."""
    label = f"tensor {stored.name!r} of {stored.path}"
    if format is not None and format != stored.type:
        value = checkpoint.read(name, stored, Staging())
        value = floats_of(value) if isinstance(value, QuantizedTensor) else value
        check_finite(label, value)
        packed = quantizers.quantize(name, label, value if value.dtype in COMPUTE_DTYPES else value.float(), format)
        if value.nbytes >= _BYTES_WORTH_TRIMMING:  # Or the floats would stay resident, in holes between the weights.
            del value
            trim_heap()
        return packed

    value = checkpoint.read(name, stored, staging).detach()  # Rows that were indexed would not stay packed.
    if check:
        check_finite(label, value)
    return value if format is None else QuantizedTensor.from_blocks(value.contiguous().view(torch.uint8), format)
