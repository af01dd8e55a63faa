"""Gathers the tensors of each quantized layer of a safetensors checkpoint into one weight.

Layers of one checkpoint may differ, so each is told by its own tensors' names, types and shapes.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from gllm_ext._checkpoints.schemes import Scheme
from gllm_ext._checkpoints.stored import Stored, StoredParts, StoredTensor
from gllm_ext._errors import FormatError
from gllm_ext._parts import bits as streams
from gllm_ext._parts.integers import upgraded_zeros

_Parts = Mapping[str, Tensor | None]
# The scales of activations and of the cache, which are not rounded as the checkpoint's tool would, and a work split.
_UNUSED = {
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "activation_scale", "output_scale"),
    *("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "k_zero_point", "v_zero_point", "startrows"),
}
_FP8 = {"f8_e4m3": "fp8_e4m3", "f8_e5m2": "fp8_e5m2"}


def gather_weights(tensors: Mapping[str, Stored], scheme: Scheme | None) -> dict[str, Stored]:
    """Whatever belongs to no weight is left in place, to be reported."""
    gathered: dict[str, Stored] = {}
    layers: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        module, _, attribute = name.rpartition(".")
        if not isinstance(tensor, StoredTensor):
            gathered[name] = tensor
        elif scheme is None or attribute not in _UNUSED:
            layers.setdefault(module, {})[attribute] = tensor

    for module, own in layers.items():
        if (weight := _Layer(module, own, scheme).take_weight()) is not None:
            if "weight" in own:
                raise FormatError(f"{weight.path}: {module!r} has both a quantized weight and a plain one")
            gathered[weight.name] = weight
        gathered |= {tensor.name: tensor for tensor in own.values()}
    return gathered


class _Layer:
    """It removes the tensors that it takes from `own`."""

    def __init__(self, module: str, own: dict[str, StoredTensor], scheme: Scheme | None) -> None:
        self._module, self._own, self._scheme = module, own, scheme or Scheme("")
        self._path = next(iter(own.values())).path

    def take_weight(self) -> StoredParts | None:
        own, method = self._own, self._scheme.method
        if "qweight" in own:
            if "lookup_table" in own:
                return self._squeeze()
            if method not in ("awq", "gptq"):
                raise self._error("has a qweight, but no quantization_config says whether it is AWQ's or GPTQ's")
            return self._awq() if method == "awq" else self._gptq()
        if "weight_packed" in own:
            return self._packed_integers() if own["weight_packed"].type == "i32" else self._fp4("weight_packed")
        if "weight_blocks" in own:
            return self._mxfp4_blocks()
        kind = own["weight"].type if "weight" in own else ""
        if kind == "u8" and "weight_scale" in own:
            return self._fp4("weight")
        return self._bytes() if kind in _FP8 or (kind == "i8" and "weight_scale" in own) else None

    def _error(self, fault: str) -> FormatError:
        return FormatError(f"{self._path}: layer {self._module!r} {fault}")

    def _matrix(self, name: str) -> tuple[int, int]:
        if name not in self._own:
            raise self._error(f"lacks its {name}")
        if len(shape := self._own[name].shape) != 2 or 0 in shape:
            raise self._error(f"has a {name} of shape {list(shape)}, which is not a matrix")
        return shape[0], shape[1]

    def _weight(
        self, format: str, shape: tuple[int, int], translate: Callable[..., _Parts], *optional: str, **names: str
    ) -> StoredParts:
        """`names` are the tensors for the arguments of `translate`."""
        for argument, name in names.items():
            if name not in self._own and argument not in optional:
                raise self._error(f"lacks its {name}")
        parts = {argument: self._own.pop(name) for argument, name in names.items() if name in self._own}
        return StoredParts(f"{self._module}.weight", format, shape, parts, translate)

    def _check_width(self, bits: float, allowed: tuple[int, ...]) -> int:
        if bits not in allowed or (self._scheme.widths and bits not in self._scheme.widths):
            expected = [width for width in self._scheme.widths if width in allowed] or allowed
            raise self._error(f"has codes of {bits:g} bits, going by its shapes, not {' or '.join(map(str, expected))}")
        return int(bits)

    def _group_shape(self, shape: tuple[int, int], grid: tuple[int, ...]) -> Tensor | None:
        """Needed where the last group is short."""
        for height, width in self._scheme.group_shapes:
            if (-(-shape[0] // height), -(-shape[1] // width)) == grid:
                return torch.tensor([min(height, shape[0]), min(width, shape[1])])
        return None

    def _awq(self) -> StoredParts:
        columns, words = self._matrix("qweight")
        return self._weight("awq4", (8 * words, columns), dict, qweight="qweight", qzeros="qzeros", scales="scales")

    def _gptq(self) -> StoredParts:
        (words, rows), (groups, zero_words) = self._matrix("qweight"), self._matrix("qzeros")
        bits = self._check_width(32 * zero_words // rows, (2, 3, 4, 8))
        shape = rows, 32 * words // bits
        if self._scheme.has_act_order and "g_idx" not in self._own:
            raise self._error("lacks its g_idx, which desc_act needs")
        group = self._group_shape(shape, (rows, groups))
        consecutive = None if group is None else torch.arange(shape[1]) // group[1]

        def translate(qzeros: Tensor, g_idx: Tensor | None = consecutive, **rest: Tensor) -> _Parts:
            qzeros = upgraded_zeros(qzeros, bits) if self._scheme.gptq_version == 1 else qzeros
            return {"qzeros": qzeros, "g_idx": g_idx, **rest}

        names = {name: name for name in ("qweight", "qzeros", "scales", "g_idx")}
        return self._weight(f"gptq{bits}", shape, translate, "g_idx", **names)

    def _packed_integers(self) -> StoredParts:
        rows, words = self._matrix("weight_packed")
        stored_shape = self._own.pop("weight_shape", None)
        if stored_shape is None or stored_shape.shape != (2,) or stored_shape.type not in ("i64", "i32"):
            raise self._error("lacks a weight_shape of two integers")
        if (columns := int(stored_shape.read()[1])) < 1:
            raise self._error(f"has a weight_shape with {columns} columns")
        fitting = [bits for bits in (2, 4, 8) if -(-columns * bits // 32) == words]
        bits = self._check_width(
            max(fitting, key=self._scheme.widths.__contains__, default=32 * words / columns), (2, 4, 8)
        )
        group_shape = self._group_shape((rows, columns), self._own.get("weight_scale", stored_shape).shape)

        def translate(
            codes: Tensor, scales: Tensor, zeros: Tensor | None = None, g_idx: Tensor | None = None
        ) -> _Parts:
            if zeros is not None and zeros.dtype == torch.int32 and zeros.dim() == 2:  # packed down the rows
                zeros = streams.unpack(streams.as_bytes(zeros.T), bits, rows).T.short() - (1 << bits - 1)
            return {
                "codes": streams.as_bytes(codes)[:, : streams.stream_bytes(columns, bits)],
                "scales": scales,
                "zeros": zeros,
                "g_idx": None if g_idx is None or (g_idx == -1).all() else g_idx,  # which means that it was never set
                "group_shape": group_shape,
            }

        names = {
            "codes": "weight_packed",
            "scales": "weight_scale",
            "zeros": "weight_zero_point",
            "g_idx": "weight_g_idx",
        }
        return self._weight(f"int{bits}", (rows, columns), translate, "zeros", "g_idx", **names)

    def _bytes(self) -> StoredParts:
        """Despite its name, a weight_scale_inv multiplies too."""
        shape, format = self._matrix("weight"), _FP8.get(self._own["weight"].type, "int8")
        scales = "weight_scale_inv" if "weight_scale_inv" in self._own else "weight_scale"
        grid = self._own[scales].shape if scales in self._own else ()
        is_mx = grid == (shape[0], -(-shape[1] // 32)) and self._own[scales].type in ("u8", "f8_e8m0")
        if format == "fp8_e4m3" and is_mx and "weight_zero_point" not in self._own:
            return self._weight("mxfp8", shape, dict, codes="weight", scales=scales)
        grid = grid[::2] if len(grid) == 4 else grid  # ModelOpt's blocks
        group_shape = self._group_shape(shape, grid)

        def translate(codes: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None) -> _Parts:
            if scales is not None:
                scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
                scales = (scales.float() if scales.itemsize == 1 else scales).view(grid)
            zeros = None if zeros is None or (format != "int8" and not zeros.float().any()) else zeros
            return {"codes": codes, "scales": scales, "zeros": zeros, "group_shape": group_shape}

        optional = ["zeros"] if self._scheme.method else ["zeros", "scales"]  # A plain cast to FP8 has no scheme.
        return self._weight(
            format, shape, translate, *optional, codes="weight", scales=scales, zeros="weight_zero_point"
        )

    def _fp4(self, codes: str) -> StoredParts:
        (rows, pairs), (_, groups) = self._matrix(codes), self._matrix("weight_scale")
        weight = partial(self._weight, codes=codes, scales="weight_scale")
        if pairs == 16 * groups:
            return weight("mxfp4", (rows, 2 * pairs), dict)
        if codes == "weight":  # ModelOpt's global scale multiplies, and that of compressed-tensors divides.
            return weight("nvfp4", (rows, 2 * pairs), dict, global_scale="weight_scale_2")

        def translate(divisor: Tensor, **rest: Tensor) -> _Parts:
            return {"global_scale": 1 / divisor.float(), **rest}

        return weight("nvfp4", (rows, 2 * pairs), translate, divisor="weight_global_scale")

    def _mxfp4_blocks(self) -> StoredParts:
        """As gpt-oss stores them: `[rows, groups, 16]`."""
        rows, groups = self._matrix("weight_scales")

        def translate(codes: Tensor, scales: Tensor) -> _Parts:
            return {"codes": codes.flatten(-2), "scales": scales}

        return self._weight("mxfp4", (rows, 32 * groups), translate, codes="weight_blocks", scales="weight_scales")

    def _squeeze(self) -> StoredParts:
        (words, rows), (_, entries) = self._matrix("qweight"), self._matrix("lookup_table")
        bits = self._check_width(entries.bit_length() - 1, (3, 4))

        def translate(qweight: Tensor, full_rows: Tensor | None = None, **rest: Tensor) -> _Parts:
            if full_rows is not None and full_rows.any():
                raise ValueError("dense outlier rows (full_rows) are not supported")
            rest.pop("full_row_indices", None)
            return {"codes": streams.as_bytes(qweight.T), **rest}

        sparse = {"outlier_starts": "rows", "outlier_columns": "cols", "outlier_values": "vals"}
        sparse |= {name: name for name in ("full_rows", "full_row_indices")}
        shape = rows, 32 * words // bits
        return self._weight(
            f"squeeze{bits}", shape, translate, *sparse, qweight="qweight", tables="lookup_table", **sparse
        )
