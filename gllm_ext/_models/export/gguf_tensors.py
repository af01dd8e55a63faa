"""Turns a model's weights into the tensors of a GGUF file. It is the inverse of `gguf.tensors`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gllm_ext._checkpoints.gguf.writer import OutgoingTensor
from gllm_ext._core.options import DTYPE_OF_FORMAT
from gllm_ext._core.text import abridged
from gllm_ext._core.warn import warn
from gllm_ext._formats.info import format_info
from gllm_ext._models.export.contents import Weight
from gllm_ext._models.gguf.layout import Join, Rule
from gllm_ext._models.gguf.transforms import InterleaveColumns, Shape
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import floats_of, quantize_named


def outgoing_tensors(
    weights: Mapping[str, Weight], rules: Mapping[str, Rule], joins: Iterable[Join]
) -> list[OutgoingTensor]:
    tensors: dict[str, OutgoingTensor] = {}
    scales: dict[str, Tensor] = {}
    widened = []
    for parameter, weight in weights.items():
        rule = rules[parameter]
        # ggml's elementwise operators take f32.
        format = "f32" if rule.f32 or len(weight.shape) == 1 else weight.format
        if format == "f32" and weight.unquantized is not None:  # Quantizing would only add error, and save nothing.
            weight = replace(weight, format="f32", read=weight.unquantized)
        if format_info(format).ggml_type is None:
            raise _no_blocks(parameter, f"it is {format}, which is not one of ggml's types")
        if not format_info(format).divides(weight.shape[-1]):
            raise _no_blocks(parameter, f"its rows are not whole blocks of {format_info(format).block_size}")
        shapes = _shapes(rule, weight.shape)
        if format not in DTYPE_OF_FORMAT and _cuts_blocks(rule, weight):
            fits = all(format_info(format).divides(shape[-1]) for shape in shapes)
            if weight.unquantized is None or format == "nvfp4":
                format = "f32"
                widened.append(parameter)
            else:
                format = format if fits else "q8_0" if all(shape[-1] % 32 == 0 for shape in shapes) else "f16"
                weight = replace(weight, format="f32", read=weight.unquantized)
        # Whether a weight has a global scale shows only when it is read, which is after the header is written.
        if format == "nvfp4" and not rule.name.endswith("token_embd.weight"):
            scale = torch.ones(weight.shape[:-2] or 1, dtype=torch.float32)
            scales |= {f"{piece.name.removesuffix('.weight')}.scale": scale for piece in rule.pieces}
            weight = replace(weight, read=partial(_take_global_scale, weight.read, scale))

        pieces = cache(partial(_pieces, parameter, rule, weight, format))
        for piece, shape in zip(rule.pieces, shapes, strict=True):
            tensors[piece.name] = OutgoingTensor(
                piece.name, format_info(format), shape, partial(_pop, pieces, piece.name)
            )
    if widened:
        warn(
            f"stored as f32, since GGUF orders their weights across their blocks: {abridged(widened, 2)}. "
            "`gllm-ext quantize` quantizes them in that order"
        )

    for join in joins:
        if join.is_written and tensors.keys() >= join.rows.keys():
            _join(tensors, join)
    last = [_scale(name, scale, tensors.pop(name, None)) for name, scale in scales.items()]
    return [*tensors.values(), *last]


def _shapes(rule: Rule, shape: Shape) -> list[Shape]:
    shape = rule.reshape.file_shape(shape) if rule.reshape else shape
    if len(shape) == 1:
        return [shape]
    matrices = [(rule.padded_rows or piece.rows or shape[-2], shape[-1]) for piece in rule.pieces]
    return [
        (*shape[:-2], *(matrix[::-1] if piece.transposed else matrix))
        for piece, matrix in zip(rule.pieces, matrices, strict=True)
    ]


def _cuts_blocks(rule: Rule, weight: Weight) -> bool:
    if any(piece.transposed for piece in rule.pieces):
        return True
    move = rule.transforms[0] if rule.transforms else None
    if not isinstance(move, InterleaveColumns) or not move.cuts(
        weight.shape[-1], format_info(weight.format).block_size
    ):
        return False
    return weight.unquantized is not None or _blocks_in_order(rule, weight.read()) is None


def _blocks_in_order(rule: Rule, value: Any) -> Tensor | None:
    """Returns the blocks of a matrix that came from a GGUF file, and has kept the file's order of columns."""
    move = rule.transforms[0] if rule.transforms else None
    if not isinstance(move, InterleaveColumns) or "columns" not in (parts := value.to_parts()):
        return None
    return parts["blocks"] if torch.equal(parts["columns"].int(), move.order(value.shape[-1])) else None


def _pieces(parameter: str, rule: Rule, weight: Weight, format: str) -> dict[str, Tensor]:
    value = weight.read()
    is_packed = isinstance(value, QuantizedTensor) and value.format == format and format not in DTYPE_OF_FORMAT
    if is_packed and (blocks := _blocks_in_order(rule, value)) is not None:
        return {rule.name: blocks}
    if isinstance(value, QuantizedTensor) and is_packed:
        try:
            rows = value.to_blocks()
        except ValueError as error:
            raise _no_blocks(parameter, str(error)) from None
    else:
        is_quantized = isinstance(value, QuantizedTensor) and value.format not in DTYPE_OF_FORMAT
        rows = value.dequantize() if is_quantized else floats_of(value)
        rows = rows.to(DTYPE_OF_FORMAT.get(format, torch.float32))

    rows = rule.apply(rows)
    if rule.reshape:
        rows = rows.reshape(*rule.reshape.file_shape(weight.shape)[:-1], -1)
    if rule.padded_rows:  # Bytes of zero are weights of zero in every format.
        rows = torch.cat([rows, rows.new_zeros(rule.padded_rows - len(rows), rows.shape[1])])
    parts = rows.split([piece.rows for piece in rule.pieces], -2) if len(rule.pieces) > 1 else [rows]
    result = {}
    for piece, part in zip(rule.pieces, parts, strict=True):
        part = (part.transpose(-2, -1) if piece.transposed else part).contiguous()
        if not is_packed and format not in DTYPE_OF_FORMAT:
            if weight.quantize is None or piece.transposed:
                part = quantize_named(parameter, part, format).to_blocks()
            else:
                packed = weight.quantize(parameter, part.flatten(0, -2), format, rule.column_order(part.shape[-1]))
                part = packed.to_blocks().view(*part.shape[:-1], -1)
        result[piece.name] = part.flatten().view(torch.uint8).view(*part.shape[:-1], -1)
    return result


def _pop(pieces: Callable[[], dict[str, Tensor]], name: str) -> Tensor:
    """A weight is read once for all its pieces, and each is let go when it has been written."""
    return pieces().pop(name)


def _join(tensors: dict[str, OutgoingTensor], join: Join) -> None:
    parts = [tensors[name] for name in join.rows]
    if len({part.format for part in parts}) > 1 or parts[0].format.name == "nvfp4":  # Each has a scale of its own.
        if join.is_required:
            raise _no_blocks(" and ".join(join.rows), f"as {join.name} they must share a format, other than nvfp4")
        return
    for name in join.rows:
        del tensors[name]
    shape = *parts[0].shape[:-2], sum(join.rows.values()), parts[0].shape[-1]
    tensors[join.name] = OutgoingTensor(
        join.name, parts[0].format, shape, lambda: torch.cat([part.blocks() for part in parts], -2)
    )


def _scale(name: str, scale: Tensor, parameter: OutgoingTensor | None) -> OutgoingTensor:
    """Gemma 4 has a parameter that scales each expert, and the file has one tensor for both."""

    def blocks() -> Tensor:
        return (scale if parameter is None else scale * parameter.blocks().view(torch.float32)).view(torch.uint8)

    return OutgoingTensor(name, format_info("f32"), scale.shape, blocks)


def _take_global_scale(read: Callable[[], Any], scale: Tensor) -> QuantizedTensor:
    weight: QuantizedTensor = read()
    if "blocks" in (parts := weight.to_parts()):
        return weight
    scale.copy_(parts.pop("global_scale"))
    return QuantizedTensor.from_parts("nvfp4", weight.shape, dtype=weight.dtype, **parts)


def _no_blocks(parameter: str, cause: str) -> ValueError:
    return ValueError(f"GGUF cannot hold {parameter}: {cause}. A folder of safetensors holds every format")
