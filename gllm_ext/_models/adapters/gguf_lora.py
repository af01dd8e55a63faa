"""Reads and writes llama.cpp's LoRA files. Each tensor of the base model that is adapted has a `.lora_a` and a
`.lora_b` there, in the order of rows and columns that the converter gave that tensor. Importing this needs PEFT.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.lora import layer as lora
from peft.utils.save_and_load import get_peft_model_state_dict
from torch import Tensor

from gllm_ext._checkpoints.atomic import replacing_file
from gllm_ext._checkpoints.gguf.reader import load_gguf
from gllm_ext._checkpoints.gguf.writer import OutgoingTensor, typed, write_gguf
from gllm_ext._core.text import abridged
from gllm_ext._formats.info import format_info
from gllm_ext._models.adapters.experts import projection_factors
from gllm_ext._models.gguf.architectures import family_of
from gllm_ext._models.gguf.layout import Join, Rule
from gllm_ext._models.gguf.metadata import Metadata
from gllm_ext._models.gguf.transforms import InterleaveColumns
from gllm_ext._models.hf.resizing import was_resized
from gllm_ext._models.importance import file_tensors, unwrapped_name
from gllm_ext._models.overwrite import check_gguf
from gllm_ext._models.source_info import source_info_of
from gllm_ext._nn.convert import named_weights
from gllm_ext._nn.experts import original_sources
from gllm_ext._tensor.weights import check_finite, floats_of

_EMBEDDING = "token_embd.weight"  # Its rows are looked up, so its factors change places, and one is transposed.
_FACTOR = re.compile(r".*\.lora_(embedding_)?[AB](\.weight)?")


class Factors(NamedTuple):
    """The update of a weight is `b @ a`."""

    a: Tensor  # [..., rank, in]
    b: Tensor  # [..., out, rank]


def _stacked(parts: Sequence[tuple[Any, Factors]], rows: int) -> Factors:
    """Returns the sum of updates, each of which is to some of a weight's rows."""
    ups = []
    for where, (_, b) in parts:
        ups.append(b.new_zeros(*b.shape[:-2], rows, b.shape[-1]))
        ups[-1][..., where, :] = b
    if all(torch.equal(part.a, parts[0][1].a) for _, part in parts):  # They were cut from one update.
        return Factors(parts[0][1].a, torch.stack(ups).sum(0))
    return Factors(torch.cat([part.a for _, part in parts], -2), torch.cat(ups, -1))


def _runs(sizes: Sequence[int]) -> list[slice]:
    return [slice(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


def _joins(model: Any) -> list[Join]:
    family, config = family_of(model.config), model.config.get_text_config()
    assert family is not None
    return list(family.layout(config).each_join(config.num_hidden_layers))


def _takes_adapter(rule: Rule) -> bool:
    is_reshaped = rule.reshape is not None and rule.reshape.model != rule.reshape.file
    is_cut = is_reshaped or any(piece.transposed for piece in rule.pieces)
    return not (is_cut or rule.is_arithmetic or rule.is_mapped or rule.padded_rows)


def _reordered(rule: Rule, factors: Factors, *, to_file: bool) -> Factors:
    move = rule.apply if to_file else rule.undo
    moves_columns = any(isinstance(transform, InterleaveColumns) for transform in rule.transforms)
    return Factors(move(factors.a), factors.b) if moves_columns else Factors(factors.a, move(factors.b))


def with_gguf_lora(model: Any, path: Path) -> Any:
    """Returns a PeftModel, with the adapter frozen."""
    updates = _read_updates(model, path)
    by_target: dict[str, list[tuple[Any, Factors]]] = {}
    for name, factors in updates.items():
        holder, _, attribute = name.rpartition(".")
        source = original_sources(model.get_submodule(holder)).get(attribute)
        target = name if source is None else f"{holder}.{source.name}"
        by_target.setdefault(target, []).append((slice(None) if source is None else source.rows, factors))
    targets = {
        name: _stacked(parts, parts[0][1].b.shape[-2] * (1 if parts[0][0] == slice(None) else 2))
        for name, parts in by_target.items()
    }

    def is_module(name: str) -> bool:
        return isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear | torch.nn.Embedding)

    ranks = {
        name.removesuffix(".weight") if is_module(name) else name: each.a.shape[-2] for name, each in targets.items()
    }
    usual = Counter(ranks.values()).most_common(1)[0][0]
    others = {re.escape(name): rank for name, rank in ranks.items() if rank != usual}
    config = peft.LoraConfig(
        r=usual,
        lora_alpha=usual,
        rank_pattern=others,
        alpha_pattern=dict(others),
        target_modules=[name for name in ranks if name not in targets],
        target_parameters=[name for name in ranks if name in targets] or None,
        task_type="CAUSAL_LM" if model.can_generate() else None,
        inference_mode=True,
    )
    wrapped = peft.get_peft_model(model, config)
    with torch.no_grad():
        for name, layer in _lora_layers(model):
            a, b = targets[name]
            b = b / layer.scaling["default"]
            if isinstance(layer, lora.Embedding):
                layer.lora_embedding_A["default"].copy_(b.T)
                layer.lora_embedding_B["default"].copy_(a.T)
            else:
                layer.lora_A["default"].weight.copy_(a.flatten(0, -2))
                layer.lora_B["default"].weight.copy_(b if b.dim() == 2 else b.permute(1, 2, 0).flatten(1))
    return wrapped


def _lora_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Yields each of PEFT's layers, after the name that its parameter has in transformers."""
    for name, layer in model.named_modules():
        if isinstance(layer, lora.LoraLayer):
            yield unwrapped_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"), layer


def _read_updates(model: Any, path: Path) -> dict[str, Factors]:
    """Returns the update of each weight, by our names."""
    file = load_gguf(path)
    metadata = Metadata(path, file.metadata)
    if (metadata.raw("general.type"), metadata.raw("adapter.type")) != ("adapter", "lora"):
        raise metadata.error("it is no LoRA adapter, by its keys 'general.type' and 'adapter.type'")
    if (family := family_of(model.config)) is None or family.architecture != metadata.architecture:
        own = model.config.model_type if family is None else family.architecture
        raise metadata.error(f"it is an adapter for architecture {metadata.architecture!r}, but the model is {own!r}")
    if metadata.raw("adapter.alora.invocation_tokens") is not None:
        raise metadata.error("activated LoRA ('adapter.alora.invocation_tokens') is not supported")

    pairs = _read_pairs(file.tensors, metadata)
    for join in _joins(model):
        if join.name in pairs and pairs[join.name].b.shape[-2] == sum(join.rows.values()):
            a, b = pairs.pop(join.name)
            pairs |= {
                name: Factors(a, b[..., run, :])
                for name, run in zip(join.rows, _runs([*join.rows.values()]), strict=True)
            }

    shapes = {name: weight.shape for weight, names in named_weights(model).items() for name in names}
    updates = {}
    for name, (rule, *_) in file_tensors(model).items():
        if len(shape := shapes[name]) < 2 or not _takes_adapter(rule):
            continue
        if rule.older in pairs:
            rule = rule.as_older()
        parts = []
        for piece, run in zip(rule.pieces, _runs([piece.rows or shape[-2] for piece in rule.pieces]), strict=True):
            if (pair := pairs.pop(piece.name, None)) is None:
                continue
            found, wanted = [*pair.b.shape[:-1], pair.a.shape[-1]], [*shape[:-2], run.stop - run.start, shape[-1]]
            if found != wanted:
                raise metadata.error(
                    f"it was made for another model: it takes {piece.name!r} for {found}, not {wanted}"
                )
            parts.append((run, pair))
        if parts:
            updates[name] = _reordered(rule, _stacked(parts, shape[-2]), to_file=False)
    if pairs:
        raise metadata.error(f"the model has no weight that takes the adapter of {abridged(list(map(repr, pairs)), 4)}")
    if not updates:
        raise metadata.error("it holds no tensors")
    return updates


def _read_pairs(tensors: Mapping[str, Tensor], metadata: Metadata) -> dict[str, Factors]:
    alpha, pairs = metadata.get("adapter.lora.alpha", float, 0.0), {}
    for key in tensors:
        name, _, suffix = key.rpartition(".")
        if suffix not in ("lora_a", "lora_b") or not all(f"{name}.lora_{half}" in tensors for half in "ab"):
            raise metadata.error(f"tensor {key!r} is not one of a pair that ends in 'lora_a' and 'lora_b'")
        if suffix == "lora_b":
            continue
        a, b = (floats_of(tensors[f"{name}.lora_{half}"]).float() for half in "ab")
        a, b = (b.mT, a) if name == _EMBEDDING and a.dim() == b.dim() == 2 else (a, b)
        if a.dim() < 2 or b.dim() < 2 or a.shape[:-1] != (*b.shape[:-2], b.shape[-1]) or not a.numel():
            raise metadata.error(f"the factors of {name!r} are {list(a.shape)} and {list(b.shape)}, which disagree")
        if not (a.isfinite().all() and b.isfinite().all()):
            raise metadata.error(f"the factors of {name!r} hold NaN or infinity")
        pairs[name] = Factors(a, b * (alpha / b.shape[-1] if alpha else 1))
    return pairs


def save_gguf_lora(model: Any, path: Path, overwrite: bool) -> None:
    """Writes the sum of a model's active adapters."""
    if (family := family_of(model.config)) is None:
        raise ValueError(f"GGUF has no architecture for {model.config.model_type!r}, so save_pretrained the adapter")
    source_info, names = source_info_of(model), model.active_adapters
    names = names() if callable(names) else names  # It is a method of transformers' models, and a property of PEFT's.
    if not overwrite:
        check_gguf(path, source_info.identities, kind="adapter")
    _check_plain(model, names)

    rules = {unwrapped_name(name): tensor.rule for name, tensor in file_tensors(model).items()}
    is_tied = model.get_input_embeddings().weight is getattr(model.get_output_embeddings(), "weight", None)
    pairs: dict[str, Factors] = {}
    for name, factors in _updates_of(model, names).items():
        if (rule := rules.get(name)) is None or not _takes_adapter(rule):
            raise _refusal(f"llama.cpp takes no adapter on {name}")
        if is_tied and rule.name in (_EMBEDDING, "output.weight"):
            raise _refusal(f"{name} is tied, and llama.cpp cannot adapt only one of its uses")
        for factor in factors:
            check_finite(f"the adapter of {name}", factor)
        a, b = _reordered(rule, factors, to_file=True)
        for piece, run in zip(rule.pieces, _runs([piece.rows or b.shape[-2] for piece in rule.pieces]), strict=True):
            pairs[piece.name] = Factors(a, b[..., run, :])
    for join in _joins(model):
        runs = zip(join.rows, _runs([*join.rows.values()]), strict=True)
        if _is_joined(join, source_info.header) and (
            parts := [(run, pairs.pop(name)) for name, run in runs if name in pairs]
        ):
            pairs[join.name] = _stacked(parts, sum(join.rows.values()))

    alpha, tensors = float(model.peft_config[names[0]].lora_alpha), []
    for name, (a, b) in pairs.items():
        b = b * (b.shape[-1] / alpha if alpha else 1)
        for half, factor in zip("ab", (b, a.T) if name == _EMBEDDING else (a, b), strict=True):
            data = partial(factor.flatten().clone().view(torch.uint8).view, *factor.shape[:-1], -1)
            tensors.append(OutgoingTensor(f"{name}.lora_{half}", format_info("f32"), factor.shape, data))
    entries = typed({"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha})
    with replacing_file(path) as temporary:
        write_gguf(temporary, family.architecture, entries, tensors)


def _refusal(cause: str) -> ValueError:
    return ValueError(f"a GGUF LoRA cannot hold this adapter: {cause}. Save model.merge_and_unload() instead")


def _check_plain(model: Any, names: Sequence[str]) -> None:
    if was_resized(model):
        raise _refusal("the vocabulary was resized")
    for name in names:
        if not isinstance(config := model.peft_config[name], peft.LoraConfig) or config.layer_replication:
            raise _refusal("it is not plain LoRA")
        state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        if others := [key for key in state if not _FACTOR.fullmatch(key)]:
            raise _refusal(f"it also trains {abridged(others, 2)}")
    for name, layer in _lora_layers(model):
        if layer.merged or not layer.lora_variant.keys().isdisjoint(names):
            raise _refusal(f"at {name} it is merged already, or is not plain LoRA")


def _updates_of(model: Any, adapters: Sequence[str]) -> dict[str, Factors]:
    found: dict[str, list[tuple[Any, Factors]]] = {}
    for name, layer in _lora_layers(model):
        for adapter in filter(layer.scaling.__contains__, adapters):
            if isinstance(layer, lora.Embedding):
                own = [
                    (
                        name,
                        layer.lora_embedding_B[adapter].T,
                        layer.lora_embedding_A[adapter].T * layer.scaling[adapter],
                    )
                ]
            elif isinstance(layer, lora.ParamWrapper) and layer.get_param().dim() == 3:
                own = [(f"{name.rpartition('.')[0]}.{key}", a, b) for key, a, b in projection_factors(layer, adapter)]
            else:
                own = [(name, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight * layer.scaling[adapter])]
            for key, *factors in own:
                found.setdefault(key, []).append((slice(None), Factors(*(f.detach().float().cpu() for f in factors))))
    return {name: _stacked(parts, parts[0][1].b.shape[-2]) for name, parts in found.items()}


def _is_joined(join: Join, header: bytes) -> bool:
    """llama.cpp looks an adapter's tensors up in the base model, so they must be joined as the source has them."""

    def holds(name: str) -> bool:
        return struct.pack("<Q", len(name)) + name.encode() in header

    return not any(map(holds, join.rows)) and (holds(join.name) or join.is_written)
