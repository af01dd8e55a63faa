"""Defines `Importance`, and matches its entries with a model's weights. It imports transformers and gguf on use."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from gllm_ext._checkpoints.atomic import replacing_file
from gllm_ext._checkpoints.imatrix import Entry, Imatrix, read_imatrix, write_imatrix
from gllm_ext._core.text import abridged
from gllm_ext._nn.convert import named_weights, packable_matrices

if TYPE_CHECKING:
    from gllm_ext._models.gguf.layout import Rule

# An expert's own tokens are joined by this many typical ones, so that a few cannot make most columns look unimportant.
_PRIOR_TOKENS = 8
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.|$)")
_REMEMBERED = "_gllm_importance"


class Importance:
    """How much each input column of a model's matrices matters: the mean of its square over a calibration text.

    `gllm_ext.calibrate` measures it, and `load_model` and `quantize_model` take it.
    """

    def __init__(self, imatrix: Imatrix, origin: str = "the importance matrix") -> None:
        self._imatrix, self._origin = imatrix, origin

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Importance:
        """Reads an imatrix file of llama.cpp's, in GGUF or in the older `.dat` format."""
        path = Path(path).expanduser()
        return cls(read_imatrix(path), str(path))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes an imatrix file in GGUF. Without `overwrite`, it replaces only an imatrix that gllm_ext wrote."""
        path = Path(path).expanduser()
        check_replaceable(path, overwrite)
        with replacing_file(path) as temporary:
            write_imatrix(temporary, self._imatrix)

    def __repr__(self) -> str:
        return f"<Importance of {len(self._imatrix.entries)} tensors>"


class FileTensor(NamedTuple):
    """Says where a GGUF file holds a parameter."""

    rule: Rule
    names: list[str]  # These tensors multiply the parameter's inputs. The first ones are those that we write.
    written: int  # This counts those.
    must_join: str | None  # The parameter shares a format with the others of this tensor.


def as_importance(importance: object) -> Importance:
    if isinstance(importance, Importance):
        return importance
    if not isinstance(importance, str | os.PathLike):
        raise TypeError(f"importance must be a gllm_ext.Importance or a path, not {type(importance).__name__}")
    return Importance.load(importance)


def unwrapped_name(name: str) -> str:
    """Returns the name that a module or a parameter had before PEFT wrapped its model and its layer."""
    return _WRAPPERS.sub("", name)


def remember_importance(model: Module, importance: Importance) -> None:
    """Keeps it for adapters that are merged later, as plain tensors, which any release can unpickle."""
    vars(model)[_REMEMBERED] = importance_by_weight(importance, model)


def remembered_importance(model: Module) -> dict[str, Tensor]:
    return vars(model).get(_REMEMBERED, {})  # type: ignore[no-any-return]


def check_replaceable(path: Path, overwrite: bool) -> None:
    from gllm_ext._models.overwrite import check_gguf

    if not overwrite:
        check_gguf(Path(os.path.realpath(path)), frozenset(), kind="imatrix")


def file_tensors(model: Module) -> dict[str, FileTensor]:
    """Returns nothing for a model that GGUF cannot hold. A vision tower's parameters are left out too."""
    if not hasattr(whole := getattr(model, "config", None), "get_text_config"):
        return {}
    from gllm_ext._models.gguf.architectures import LANGUAGE_MODEL, family_of

    if (family := family_of(whole)) is None:
        return {}
    config: Any = whole.get_text_config()  # type: ignore[union-attr]
    layout = family.layout(config)
    rules, joins = layout.rules(config.num_hidden_layers), list(layout.each_join(config.num_hidden_layers))
    join_of = {part: join for join in joins for part in join.rows}
    tensors = {}
    for name in (name for names in named_weights(model).values() for name in names):
        plain = unwrapped_name(name)  # PEFT adds these.
        if (rule := rules.get(plain.replace(LANGUAGE_MODEL, "model."))) is not None:
            pieces, join = [piece.name for piece in rule.pieces if not piece.transposed], join_of.get(rule.name)
            others = [other for other in (join and join.name, rule.older) if other]
            written = len(pieces) + bool(join and join.is_written)
            tensors[name] = FileTensor(rule, pieces + others, written, join.name if join and join.is_required else None)
    return tensors


def importance_of(model: Module, entries: Mapping[str, Entry], chunks: int, chunk_size: int) -> Importance:
    """Takes entries by parameter, and gives them the names and the order of columns that llama.cpp expects."""
    tensors, named = file_tensors(model), {}
    shapes = {names[0]: tuple(weight.shape) for weight, names in named_weights(model).items()}
    for name, (sums, counts) in entries.items():
        if name not in tensors or not tensors[name].written:
            named[name] = Entry(sums, counts)
            continue
        rule, names, written, _ = tensors[name]
        if rule.reshape and len(shape := rule.reshape.file_shape(shapes[name])) == 3 and len(counts) == 1:
            sums, counts = sums.repeat(shape[0], 1), counts.repeat(shape[0])  # MLA's heads are matrices of their own.
        named |= dict.fromkeys(names[:written], Entry(sums[:, rule.column_order(sums.shape[1])], counts))
    return Importance(replace(Imatrix(named), chunks=chunks, chunk_size=chunk_size))


def importance_by_weight(importance: Importance, model: Module) -> dict[str, Tensor]:
    """Returns `quantize`'s importance for each weight that has an entry, by its first name."""
    entries, tensors, holders = importance._imatrix.entries, file_tensors(model), named_weights(model)

    def misfit(cause: str) -> ValueError:
        return ValueError(f"{importance._origin} was made for another model: {cause}")

    result, used = {}, set()
    for weight, matrix in packable_matrices(model, holders).items():
        names = holders[weight]
        keys = [(key, tensors[name].rule) for name in names if name in tensors for key in tensors[name].names]
        key, rule = next(
            (
                (key, rule)
                for key, rule in (*keys, (names[0], None), (unwrapped_name(names[0]), None))
                if key in entries
            ),
            (None, None),
        )
        if key is None:
            continue
        (sums, counts), columns, experts = entries[key], matrix.shape[-1], matrix.shape[:-2].numel()
        is_by_head = rule is not None and rule.reshape is not None and sums.numel() % columns == 0
        if (sums.numel() != experts * columns and not is_by_head) or len(counts) not in (1, sums.numel() // columns):
            raise misfit(f"its {key!r} has {list(sums.shape)} values, but {names[0]} is {list(matrix.shape)}")
        sums = sums.view(-1, columns)
        if rule is not None:
            sums = sums[:, rule.column_order(columns).argsort()]
        result[names[0]] = column_importance(names[0], Entry(sums, counts.expand(len(sums))), matrix.dim() == 3)
        used.add(key)

    if not result:
        raise misfit(f"no weight of this one goes with {abridged(list(map(repr, entries)), 3)}")
    if cause := _other_layers(importance._imatrix, tensors, model, used):
        raise misfit(cause)
    return result


def column_importance(name: str, entry: Entry, is_by_expert: bool) -> Tensor:
    sums, counts = entry.sums.double(), entry.counts.double()[:, None]
    typical = sums.sum(0) / counts.sum().clamp(min=1)
    if not is_by_expert:
        return typical.float()
    if name.endswith("down_proj"):  # Each expert has inner features of its own, so the others say nothing about them.
        typical = typical.mean().expand_as(typical)
    return ((sums + _PRIOR_TOKENS * typical) / (counts + _PRIOR_TOKENS)).float()


def _other_layers(imatrix: Imatrix, tensors: Mapping[str, FileTensor], model: Any, used: set[str]) -> str | None:
    """Tells how the entries' layers differ from the model's, if they do. Models of one width may differ in depth."""

    def layers(names: Any) -> set[int]:
        return {int(match[1]) for name in names if (match := _LAYER.match(name))}

    if not (given := layers(imatrix.entries)) or not tensors:
        unused = [repr(name) for name in imatrix.entries if name not in used and not tensors]
        return f"no weight of this one goes with {abridged(unused, 3)}" if unused else None
    config = model.config.get_text_config()
    count, settings = config.num_hidden_layers, vars(config)
    extra = imatrix.mtp_layers or settings.get("num_nextn_predict_layers") or settings.get("num_mtp_layers") or 0
    if max(given) >= count + extra:
        return f"it has {max(given) + 1} layers, but this one has {count}"
    missing = layers(name for tensor in tensors.values() for name in tensor.names) - layers(used)
    return f"it has nothing for layer {min(missing)}, of this one's {count}" if missing else None
