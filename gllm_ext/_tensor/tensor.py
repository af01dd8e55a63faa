"""The tensor subclass that holds a packed weight, and the torch functions and aten operators that work on it.

`linear`, `rows` and `serialization` build on this module, and add their functions to the class through `implements`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends import Weight, backend_for, backend_of, storage_of
from gllm_ext._backends.devices import check_device
from gllm_ext._core import torch_compat
from gllm_ext._core.options import check_dtype
from gllm_ext._formats.info import LAYOUTS, format_info
from gllm_ext._formats.parts import PackedWeight, QuantParams, cpu_by_default, export_weight, import_weight, place_parts
from gllm_ext._formats.parts.integers import upgraded_zeros
from gllm_ext._formats.parts.packed_weight import inverse_perm
from gllm_ext._operators.packed import copy_packed, dequantize, pack, unpack

Handler = TypeVar("Handler", bound=Callable[..., Any])

aten = torch.ops.aten
_ADAPTER_ADVICE = (
    ". Of PEFT's adapters, LoRA, DoRA and trainable tokens can change a packed weight; for others, call "
    "model.dequantize() first"
)


class QuantizedTensor(Tensor):
    """A `[..., out_features, in_features]` weight that stays packed.

    Its `dtype` is the one it computes in, so `.half()` only relabels it. `F.linear`, `F.embedding`, `.to()`, copying,
    saving, and taking or joining rows and experts work. Any other operation raises rather than make floats of the
    weight; `dequantize` does that. Only what comes of `weight[rows]` turns into floats, when cast or computed with.
    """

    format: str
    _packed: Tensor  # The device's back end arranges these bytes. All leading dimensions are flattened into rows.
    _layout: str  # Kernels know the blocks by this name. For ggml's blocks it is the format.
    _matrix: tuple[int, int]  # These rows and columns are stored. Each expert is padded to whole tiles.
    _sizes: tuple[int, ...]  # This is the shape, which torch would read through __torch_function__.
    _quant_params: QuantParams | None  # `PackedWeight` describes this field and the next.
    _perm: Tensor | None
    _is_real_matrix: bool  # It is false for experts, and for a meta or fake weight.
    _is_indexed = False  # It is true for the result of `weight[rows]`, until that is detached or made a parameter.

    @staticmethod
    def __new__(
        cls,
        packed: Tensor,
        format: str = "",
        shape: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        *_: Any,
        **attributes: Any,
    ) -> Any:
        if isinstance(packed, QuantizedTensor):  # accelerate makes a parameter anew by calling its class on it.
            return torch.nn.Parameter(alias(packed), attributes.get("requires_grad", False))
        if not format:  # accelerate also calls it on floats that are to take a packed weight's place.
            raise TypeError("a QuantizedTensor is made by gllm_ext.quantize, from_blocks or from_parts")
        return torch_compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)

    def __init__(
        self,
        packed: Tensor,
        format: str = "",
        shape: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        quant_params: QuantParams | None = None,
        perm: Tensor | None = None,
        **_: Any,
    ) -> None:
        if isinstance(packed, QuantizedTensor):
            return
        self.format, self._packed, self._sizes = format, packed, tuple(shape)
        self._quant_params, self._perm = quant_params, perm
        self._layout, columns = (
            (format, shape[-1]) if quant_params is None else (quant_params.layout, quant_params.columns)
        )
        self._matrix = math.prod(shape[:-2]) * _stored_rows(shape), columns
        self._is_real_matrix = len(shape) == 2 and type(packed) is Tensor and not packed.is_meta

    @classmethod
    def from_blocks(cls, blocks: Tensor, format: str, *, dtype: torch.dtype = torch.float32) -> "QuantizedTensor":
        """Copies ggml's own bytes, given as uint8 `[..., rows, bytes per row]`."""
        check_dtype(dtype, "dtype")
        info = format_info(format)
        if info.name not in LAYOUTS:
            raise ValueError(f"{info.name} has no ggml blocks; see from_parts")
        if not isinstance(blocks, Tensor) or blocks.dtype != torch.uint8:
            raise TypeError(f"blocks must be a uint8 tensor, not {getattr(blocks, 'dtype', type(blocks).__name__)}")
        if blocks.dim() < 2:
            raise ValueError(f"blocks must be [..., rows, bytes per row], not {list(blocks.shape)}")
        if not blocks.is_meta:
            check_device(blocks.device)
        shape = (*blocks.shape[:-1], info.columns(blocks.shape[-1]))
        return cls(pack_blocks(blocks, info.name), info.name, shape, dtype)

    @classmethod
    def from_parts(
        cls, format: str, shape: Sequence[int], *, dtype: torch.dtype = torch.float32, **tensors: Tensor | None
    ) -> "QuantizedTensor":
        """Copies a format's public tensors, which docs/reference/formats.md lists. None counts as left out."""
        check_dtype(dtype, "dtype")
        format, shape = format_info(format).name, tuple(shape)
        parts = {name: part for name, part in tensors.items() if part is not None}
        for name, part in parts.items():
            if not isinstance(part, Tensor) or isinstance(part, QuantizedTensor):
                raise TypeError(f"{name} must be an ordinary tensor, not {type(part).__name__}")
        if parts.keys() in ({"blocks"}, {"blocks", "columns"}):
            weight = cls.from_blocks(parts["blocks"], format, dtype=dtype)
            if weight._sizes != shape:
                raise ValueError(f"the blocks hold a weight of shape {list(weight._sizes)}, not {list(shape)}")
            if "columns" not in parts:
                return weight
            return cls(weight._packed, format, shape, dtype, None, _perm_of(parts["columns"], shape).to(weight.device))
        if len(shape) < 2 or not all(isinstance(size, int) and size > 0 for size in shape):
            raise ValueError(f"shape must be [..., out_features, in_features], all positive, not {list(shape)}")

        device = max(parts.values(), key=Tensor.numel).device if parts else torch.device("cpu")
        device = device if device.type == "meta" else check_device(device)
        with cpu_by_default():
            blocks, quant_params, perm = import_weight(format, shape, place_parts(format, parts, device))
        blocks, perm = blocks.to(device), None if perm is None else perm.to(device)
        layout = format if quant_params is None else quant_params.layout
        packed = blocks if storage_of(layout).is_portable else pack_blocks(blocks, layout)
        return cls(packed, format, shape, dtype, quant_params, perm)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.float32
    ) -> "QuantizedTensor":
        """Takes the tensors of AWQ's GEMM checkpoints: `[in, out / 8]`, `[groups, out / 8]` and `[groups, out]`."""
        *leading, columns, words = _shape_of(qweight, "qweight")
        return cls.from_parts(
            "awq4", (*leading, 8 * words, columns), dtype=dtype, qweight=qweight, qzeros=qzeros, scales=scales
        )

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        bits: int = 4,
        version: int = 1,
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedTensor":
        """Takes GPTQ's tensors: `[in * bits / 32, out]`, `[groups, out * bits / 32]`, `[groups, out]` and `[in]`."""
        if bits not in (2, 3, 4, 8) or version not in (1, 2):
            raise ValueError(
                f"GPTQ has 2, 3, 4 or 8 bits and versions 1 and 2, not {bits!r} bits and version {version!r}"
            )
        *leading, words, rows = _shape_of(qweight, "qweight")
        _shape_of(qzeros, "qzeros")
        parts = {
            "qweight": qweight,
            "qzeros": upgraded_zeros(qzeros, bits) if version == 1 else qzeros,
            "scales": scales,
        }
        return cls.from_parts(f"gptq{bits}", (*leading, rows, words * 32 // bits), dtype=dtype, g_idx=g_idx, **parts)

    def to_blocks(self) -> Tensor:
        """Returns the bytes that `from_blocks` took."""
        if self._quant_params is not None:
            raise ValueError(f"this {self.format} weight has scales that ggml's blocks cannot hold; see to_parts")
        if self._perm is not None:
            raise ValueError(f"this {self.format} weight's blocks hold its columns in another order; see to_parts")
        return self._blocks()

    def to_parts(self) -> dict[str, Tensor]:
        """Returns tensors from which `from_parts` makes the same weight."""
        if self._quant_params is None:
            return {"blocks": self._blocks()} | ({} if self._perm is None else {"columns": self._perm[0].clone()})
        if self._perm is not None and self._perm.is_meta:
            raise ValueError(f"this {self.format} weight is on the meta device, where its groups are not known")
        blocks = self._packed if storage_of(self._layout).is_portable else self._blocks()
        blocks = blocks if blocks.is_meta else blocks.cpu()
        packed = PackedWeight(blocks, self._quant_params, None if self._perm is None else self._perm.cpu())
        with cpu_by_default():
            parts = export_weight(self.format, self._sizes, packed)
        if self._packed.is_mps and any(part.is_floating_point() and part.itemsize == 1 for part in parts.values()):
            return parts  # That device has no FP8 tensors.
        return {name: part.to(self.device) for name, part in parts.items()}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the weights as an ordinary tensor. In float32 they are exactly what the format defines."""
        check_dtype(dtype, "dtype")
        check_frozen(self)
        return self._unpermute_columns(
            self._unflatten_rows(dequantize(self._packed, self._layout, *self._matrix, dtype))
        )

    def _blocks(self) -> Tensor:
        return self._unflatten_rows(unpack(self._packed, self._layout, *self._matrix))

    def _unflatten_rows(self, rows: Tensor) -> Tensor:
        padded = rows.view(*self._sizes[:-2], _stored_rows(self._sizes), rows.shape[-1])
        return padded if padded.shape[-2] == self._sizes[-2] else padded[..., : self._sizes[-2], :].contiguous()

    def _unpermute_columns(self, rows: Tensor) -> Tensor:
        return rows if self._perm is None else rows.index_select(-1, inverse_perm(self._perm, self._sizes[-1]))

    def _permute_columns(self, x: Tensor) -> Tensor:
        if self._perm is None:
            return x
        if x.shape[-1:] != self._sizes[-1:]:
            raise ValueError(f"x has shape {list(x.shape)}, but the weight takes {self._sizes[-1]} features")
        if x.device != self._perm.device:
            raise ValueError(f"tensors must be on one device, but x is on {x.device}, not on {self._perm.device}")
        return x.gather(-1, self._perm[0].long().expand(*x.shape[:-1], -1))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that the weight really occupies."""
        return self._packed.nbytes + (0 if self._perm is None else self._perm.nbytes)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.format}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Tensor's own method would miss the handler wherever __torch_function__ is disabled.
        reduced: tuple[Any, ...] = _FUNCTIONS[Tensor.__reduce_ex__](self, protocol)
        return reduced

    def __copy__(self) -> Tensor:
        return alias_as(self, isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if (key := (id(self._packed), self.dtype)) not in memo:
            memo[key] = _copy_as(self)
        return alias_as(memo[key], isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = ["_packed"] if self._perm is None else ["_packed", "_perm"]
        return names, (self.format, self.dtype, backend_of(self._packed).LAYOUT_TAG, self._quant_params)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], shape: Sequence[int], strides: Sequence[int]
    ) -> "QuantizedTensor":
        packed, (format, dtype, layout_tag, quant_params) = inner["_packed"], context
        if layout_tag != backend_of(packed).LAYOUT_TAG and not packed.is_meta:
            raise ValueError("back ends lay weights out differently; move the QuantizedTensor, not its bytes")
        return QuantizedTensor(packed, format, shape, dtype, quant_params, inner.get("_perm"))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _FUNCTIONS:
            return _FUNCTIONS[func](*args, **(kwargs or {}))
        if func in _CASTS and getattr(args[0], "_is_indexed", False):
            return _cast_rows(func, *args, **(kwargs or {}))
        with torch_compat.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _OPERATORS:
            return _OPERATORS[func](*args, **(kwargs or {}))
        # Inference mode hands these over whole, where other modes break them down first.
        if func.overloadpacket in (aten.to, aten.contiguous, torch_compat.aten_has_compatible_shallow_copy_type):
            return func.decompose(*args, **(kwargs or {}))
        if (floats := _with_float_rows(func, args)) is not None:
            return func(*floats, **(kwargs or {}))
        if func.overloadpacket in (aten.add, aten.add_, aten.sub_, aten.baddbmm):
            raise unsupported(str(func), _ADAPTER_ADVICE)
        raise unsupported(str(func))


def implements(function: Callable[..., Any]) -> Callable[[Handler], Handler]:
    """Registers a handler that torch calls in the place of `function`, when an argument is a QuantizedTensor."""

    def register(handler: Handler) -> Handler:
        _FUNCTIONS[function] = handler
        return handler

    return register


def check_weight(weight: QuantizedTensor) -> None:
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"weight must be a QuantizedTensor, not {type(weight).__name__}; see gllm_ext.quantize")
    if not weight._is_real_matrix and weight.dim() != 2:
        raise ValueError(f"weight must be a matrix, not {list(weight.shape)}")
    check_frozen(weight)


def check_frozen(weight: QuantizedTensor) -> None:
    if torch.is_grad_enabled() and weight.requires_grad:
        raise ValueError("a packed weight cannot be trained; call requires_grad_(False) on it")


def _stored_rows(shape: Sequence[int]) -> int:
    return shape[-2] if len(shape) == 2 else shape[-2] + -shape[-2] % _native.TILE_ROWS


def pack_blocks(blocks: Tensor, layout: str) -> Tensor:
    if padding := _stored_rows(blocks.shape) - blocks.shape[-2]:
        blocks = F.pad(blocks, (0, 0, 0, padding))
    packed: Tensor = pack(blocks.flatten(0, -2), layout)
    return packed


def from_runs_of_rows(runs: Iterable[Tensor], format: str, shape: Sequence[int]) -> QuantizedTensor:
    """Packs a matrix on the CPU without holding all its blocks. Each run but the last must be whole tiles."""
    backend, start = backend_for(cpu := torch.device("cpu")), 0
    packed = torch.empty(backend.packed_bytes(format, *shape), dtype=torch.uint8, device=cpu)
    for blocks in runs:
        size = backend.packed_bytes(format, len(blocks), shape[1])
        backend.pack(blocks, Weight(packed[start : start + size], format, len(blocks), shape[1]))
        start += size
    return QuantizedTensor(packed, format, shape)


def _perm_of(columns: Tensor, shape: Sequence[int]) -> Tensor:
    """`columns` says which of a matrix's columns each stored one is. Experts share it."""
    fits = columns.dtype == torch.int32 and columns.shape == (shape[-1],)
    if not fits or not (columns.is_meta or columns.sort().values.tolist() == list(range(shape[-1]))):
        raise ValueError(f"columns must be int32, and name each of a matrix's {shape[-1]} columns once")
    return torch.stack([columns, torch.zeros_like(columns)])


def _shape_of(part: Tensor, name: str) -> Sequence[int]:
    if not isinstance(part, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(part).__name__}")
    if part.dim() < 2:
        raise ValueError(f"{name} must have two dimensions, not {list(part.shape)}")
    return part.shape


def unsupported(operation: str, advice: str = "") -> NotImplementedError:
    # torch's arithmetic operators would swallow a TypeError, along with its message.
    return NotImplementedError(
        f"{operation} does not work on a packed QuantizedTensor; call .dequantize() for its floats{advice}"
    )


def alias(weight: QuantizedTensor) -> QuantizedTensor:
    return QuantizedTensor(
        weight._packed, weight.format, weight.shape, weight.dtype, weight._quant_params, weight._perm
    )


def alias_as(weight: QuantizedTensor, is_parameter: bool) -> Tensor:
    return torch.nn.Parameter(alias(weight), requires_grad=False) if is_parameter else alias(weight)


def _copy_as(
    weight: QuantizedTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> QuantizedTensor:
    dtype, device = dtype or weight.dtype, device or weight.device
    check_dtype(dtype, "a QuantizedTensor's dtype")
    if device.type != "meta" and device != weight.device:
        check_device(device)
    packed = copy_packed(Weight(weight._packed, weight._layout, *weight._matrix), device)
    perm = None if weight._perm is None else weight._perm.to(device, copy=True)
    return QuantizedTensor(packed, weight.format, weight.shape, dtype, weight._quant_params, perm)


def _empty_as(
    weight: QuantizedTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> QuantizedTensor:
    """`Module.to_empty` calls this. The result is zeroed, since kernels find indices among these bytes."""
    dtype, device = dtype or weight.dtype, device or weight.device
    check_dtype(dtype, "a QuantizedTensor's dtype")
    device = device if device.type == "meta" else check_device(device)
    storage = storage_of(weight._layout)
    size = len(weight._packed) if storage.is_portable else storage.packed_bytes(backend_for(device), *weight._matrix)
    perm = None if weight._perm is None else torch.zeros_like(weight._perm, device=device)
    packed = torch.zeros(size, dtype=torch.uint8, device=device)
    return QuantizedTensor(packed, weight.format, weight.shape, dtype, weight._quant_params, perm)


def _copy_into(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(destination, QuantizedTensor) or not isinstance(source, QuantizedTensor):
        raise unsupported("copying between packed and float tensors")
    if (source.format, source.shape) != (destination.format, destination.shape):
        raise ValueError(f"cannot copy {source} into {destination}")
    if any(each._quant_params is not None or each._perm is not None for each in (source, destination)):
        # Their groups, and so their sizes, may differ.
        copy = _copy_as(source, device=destination.device)
        if (copy._quant_params, copy._perm is None, copy.nbytes) != (
            destination._quant_params,
            destination._perm is None,
            destination.nbytes,
        ):
            raise ValueError(
                f"cannot copy {source} into {destination}, whose groups or outliers differ; assign it instead"
            )
        if copy._perm is not None and destination._perm is not None:
            destination._perm.copy_(copy._perm)
        source = copy
    elif backend_of(source._packed).LAYOUT_TAG != backend_of(destination._packed).LAYOUT_TAG:
        source = _copy_as(source, device=destination.device)
    destination._packed.copy_(source._packed)
    torch.autograd.graph.increment_version(destination._packed)  # A backward pass that still needs it must notice.
    backend_of(destination._packed).forget(destination._packed)
    return destination


def _cast_rows(cast: Callable[..., Tensor], rows: QuantizedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """A call that names a type gives floats, and one that names only a device leaves the rows packed."""
    target = cast(torch.empty(0, dtype=torch.bool, device=rows.device), *args, **kwargs)
    if target.dtype != torch.bool:
        return cast(rows.dequantize(), *args, **kwargs)
    moved = rows if target.device == rows.device else _copy_as(rows, device=target.device)
    moved._is_indexed = True
    return moved


def _with_float_rows(operator: Any, args: Sequence[Any]) -> list[Any] | None:
    """Models compute with the rows that they index, as Whisper does with its positions. Whole weights give None."""
    flat = [item for each in args for item in (each if isinstance(each, list | tuple) else [each])]
    packed = [item for item in flat if isinstance(item, QuantizedTensor)]
    # The rows are a copy, so a write to them would be lost.
    is_written = torch_compat.schema_of(operator).is_mutable and type(args[0]) not in (Tensor, torch.nn.Parameter)
    if is_written or not packed or not all(rows._is_indexed for rows in packed):
        return None

    def floats(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return list(map(floats, item))
        return item.dequantize(item.dtype) if isinstance(item, QuantizedTensor) else item

    return list(map(floats, args))


def _set_data(weight: Tensor, data: Tensor) -> None:
    if not isinstance(weight, QuantizedTensor) or not isinstance(data, QuantizedTensor):
        raise unsupported("assigning .data between packed and float tensors")
    with torch_compat.DisableTorchFunctionSubclass():
        weight.data = data
    QuantizedTensor.__init__(weight, data._packed, data.format, data.shape, data.dtype, data._quant_params, data._perm)


def _share_memory(weight: QuantizedTensor) -> QuantizedTensor:
    weight._packed.share_memory_()
    if weight._perm is not None:
        weight._perm.share_memory_()
    return weight


def _refuse_conversion(*_: Any, **__: Any) -> Tensor:
    raise unsupported("conversion to a list or an array")


def _refuse_storage(_: QuantizedTensor) -> Tensor:
    raise TypeError("a QuantizedTensor has no storage of floats; save it with gllm_ext.save_model or torch.save")


_CASTS = {Tensor.to, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16, Tensor.type_as}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.storage: _refuse_storage,
    Tensor.share_memory_: _share_memory,
    Tensor.is_shared: lambda weight: weight._packed.is_shared(),
    **dict.fromkeys([Tensor.numpy, Tensor.tolist, Tensor.__array__], _refuse_conversion),
}
_OPERATORS: dict[Any, Callable[..., Tensor]] = {
    aten.alias.default: alias,
    aten.detach.default: alias,
    aten.clone.default: _copy_as,
    torch_compat.aten_to_copy.default: _copy_as,
    aten.empty_like.default: _empty_as,
    aten.copy_.default: _copy_into,
}
