"""Slices, indexes, splits and concatenates a QuantizedTensor along its rows and experts.

No block spans two rows, so rows move as bytes and lose no bit. The results are copies, where torch would give views.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gllm_ext._backends import storage_of
from gllm_ext._core import torch_compat
from gllm_ext._formats.parts.sharding import ROWS, ShardSpec, shard_parts
from gllm_ext._tensor.linear import embedding
from gllm_ext._tensor.tensor import QuantizedTensor, implements, pack_blocks

_GLOBAL_SCALE = slice(64, 68)  # These bytes of each 76 in "_fp4x128" repeat the matrix's global scale.


def _by_torch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Leaves a call that reaches into the columns to torch, where it is treated as any other operation is."""
    with torch_compat.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def _is_one_matrix(weight: QuantizedTensor) -> bool:
    """Weights with LUTs and 2:4 weights are never stacked, and their rows are taken from their parts."""
    storage = storage_of(weight._layout)
    return storage.is_portable or storage.is_sparse


def _row_ids(weight: QuantizedTensor) -> Tensor:
    return torch.arange(math.prod(weight._sizes[:-1]), device=weight.device).view(weight._sizes[:-1])


def _take(weight: QuantizedTensor, *selections: Tensor) -> list[Tensor]:
    """Each selection holds ids of rows, in the shape that they are to have. A single row is no matrix, so is floats."""
    if len(weight._sizes) == 2 and all(ids.dim() == 0 for ids in selections):
        return [embedding(ids[None], weight)[0] for ids in selections]
    if _is_one_matrix(weight):
        return [_take_from_parts(weight, ids) for ids in selections]
    blocks = weight._blocks().flatten(0, -2)
    return [
        _like([weight], blocks[ids]) if ids.dim() else _like([weight], blocks[ids[None]]).dequantize(weight.dtype)[0]
        for ids in selections
    ]


def _take_from_parts(weight: QuantizedTensor, ids: Tensor) -> QuantizedTensor:
    if ids.dim() != 1 or not len(ids):
        raise ValueError(
            f"a {weight.format} weight is one matrix that is not empty, so it cannot have {ids.shape} rows"
        )
    runs: list[range] = []
    for row in ids.tolist():
        runs.append(range(runs.pop().start if runs and runs[-1].stop == row else row, row + 1))
    spec = ShardSpec(ROWS, weight._sizes[0], tuple(runs))
    whole = {name: part.cpu() for name, part in weight.to_parts().items()}
    parts = shard_parts(weight.format, weight._sizes, whole, spec)
    rows = QuantizedTensor.from_parts(weight.format, spec.shape_of(weight._sizes), dtype=weight.dtype, **parts)
    return rows.to(weight.device)  # type: ignore[return-value]


def _like(sources: Sequence[QuantizedTensor], blocks: Tensor) -> QuantizedTensor:
    """Packs rows that come from the sources."""
    first = sources[0]
    format, params = first.format, first._quant_params
    if params is not None:
        every = [source._quant_params for source in sources if source._quant_params is not None]
        # Each block has a copy of its scale, so rows that shared one can part.
        params = params._replace(
            group_shape=(1, params.group_shape[1]),
            has_zeros=any(each.has_zeros for each in every),
            scale_dtype=params.scale_dtype if len({each.scale_dtype for each in every}) == 1 else torch.float32,
        )
    if format == "awq4" and (blocks.shape[-2] % 8 or any(source.format != format for source in sources)):
        format = "int4"  # AWQ's words hold eight rows, and these are the same weights in the same layout.
    if first._layout == "_fp4x128" and not blocks.is_meta:
        scales = blocks[..., _GLOBAL_SCALE]
        if (scales != scales[..., :1, :]).any():
            raise ValueError("nvfp4 rows with different global scales cannot make one matrix")
    shape = *blocks.shape[:-1], first._sizes[-1]
    perm = None if first._perm is None else first._perm.clone()
    return QuantizedTensor(pack_blocks(blocks, first._layout), format, shape, first.dtype, params, perm)


@implements(Tensor.__getitem__)
def _index(weight: Tensor, index: Any) -> Any:
    items = index if isinstance(index, tuple) else (index,)
    if not isinstance(weight, QuantizedTensor) or any(isinstance(item, QuantizedTensor) for item in items):
        return _by_torch(Tensor.__getitem__, weight, index)
    indexed = sum(
        item.dim() if isinstance(item, Tensor) and item.dtype == torch.bool else 1
        for item in items
        if item is not None and item is not Ellipsis and not isinstance(item, bool)
    )
    if indexed >= len(weight._sizes) or any(item is Ellipsis for item in items[:-1]):
        if not isinstance(items[-1], slice) or items[-1] != slice(None):
            return _by_torch(Tensor.__getitem__, weight, index)
        items = items[:-1]
    (rows,) = _take(weight, _row_ids(weight)[items])
    if isinstance(rows, QuantizedTensor):
        rows._is_indexed = True
    return rows


def _along(function: Callable[..., Any], position: int, *args: Any, **kwargs: Any) -> Any:
    """Applies a function to the rows' ids. Its `dim` is the argument at `position`, and defaults to 0."""
    weight = args[0] if args else None
    dim = args[position] if len(args) > position else kwargs.get("dim", 0)
    if not isinstance(weight, QuantizedTensor) or dim in (-1, len(weight._sizes) - 1) or "out" in kwargs:
        return _by_torch(function, *args, **kwargs)
    ids = function(_row_ids(weight)[..., None], *args[1:], **kwargs)
    if isinstance(ids, Tensor):
        return _take(weight, ids[..., 0])[0]
    return tuple(_take(weight, *(each[..., 0] for each in ids)))


def _join(function: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int = 0, **kwargs: Any) -> Any:
    weights = [weight for weight in tensors if isinstance(weight, QuantizedTensor)]
    if len(weights) < len(tensors) or kwargs or dim in (-1, weights[0].dim() - (function is torch.cat)):
        return _by_torch(function, tensors, dim, **kwargs)
    first = weights[0]
    if _is_one_matrix(first):
        raise NotImplementedError(f"weights in {first.format} cannot be joined; call .dequantize() for their floats")
    for other in weights:
        if _kind(other) != _kind(first):
            raise ValueError(f"cannot join {first} and {other}: their formats, columns, groups and dtypes must agree")
        ours, theirs = first._perm, other._perm
        if ours is not None and theirs is not None and not ours.is_meta and not torch.equal(ours, theirs):
            raise ValueError(f"cannot join {first} and {other}, whose columns are stored in different orders")
    return _like(weights, function([weight._blocks() for weight in weights], dim))


def _kind(weight: QuantizedTensor) -> tuple[Any, ...]:
    params = weight._quant_params
    groups = None if params is None else (params.columns, params.bits, params.group_shape[1], params.has_g_idx)
    format = "int4" if weight.format == "awq4" else weight.format
    return format, weight._layout, weight._sizes[-1], weight.dtype, groups, weight._perm is None


for _name, _position in {"split": 2, "chunk": 2, "narrow": 1, "select": 1, "index_select": 1}.items():
    for _function in (getattr(torch, _name), getattr(Tensor, _name)):
        implements(_function)(partial(_along, _function, _position))
for _function in (torch.cat, torch.concat, torch.concatenate):
    implements(_function)(partial(_join, torch.cat))
implements(torch.stack)(partial(_join, torch.stack))
