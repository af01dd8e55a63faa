"""Builds a model on the meta device and fills it, one tensor at a time."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedModel

from gllm_ext._checkpoints.staging import Staging
from gllm_ext._checkpoints.stored import TORCH_DTYPES, Stored, StoredResult, check_shape
from gllm_ext._core.errors import FormatError
from gllm_ext._core.text import abridged
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.hf.attention import register_attention
from gllm_ext._models.hf.quantize import prepare_for_packed_weights
from gllm_ext._models.hf.recurrent import use_recurrent_kernels
from gllm_ext._models.importance import Importance, importance_by_weight
from gllm_ext._models.meta_model import empty_model, kept_in_f32, named_state
from gllm_ext._models.optional_modules import drop_absent_modules
from gllm_ext._models.packing import Quantizers, Recipe, plan_formats, read_packed
from gllm_ext._models.parallel.sharding import Sharding
from gllm_ext._models.plan.forward import accelerate, base_of
from gllm_ext._models.runtime.f16_overflow import check_f16_range
from gllm_ext._models.runtime.rotary_lock import lock_changing_frequencies
from gllm_ext._models.split_projection import split_projections
from gllm_ext._models.tokenizer.stop_tokens import remember_stops
from gllm_ext._nn.convert import can_pack, is_conv1d, packable_weights, swap_module
from gllm_ext._nn.experts import expert_weights, keep_apart
from gllm_ext._nn.layers import Experts
from gllm_ext._nn.mapped_embedding import MappedEmbedding
from gllm_ext._tensor.tensor import QuantizedTensor

__all__ = [
    "Recipe",
    "WeightLoader",
    "aliases_of",
    "as_matrix",
    "empty_model",
    "formats_to_pack",
    "keep_experts_apart",
    "load_weights",
    "match_tensors",
    "packable_tensors",
]


class WeightLoader:
    """Holds an empty model, and knows the tensor and the format of each of its parameters and persistent buffers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        precision: str,
        importance: Importance | None = None,
        sharding: Sharding | None = None,
    ) -> None:
        self._checkpoint, self._recipe, self._sharding = checkpoint, recipe, sharding
        self._device, self._dtype, self._precision = device, dtype, precision
        self.model = model = empty_model(checkpoint.config, checkpoint.path, device, dtype)
        self.stored = stored = match_tensors(model, checkpoint)
        self._quantizers = Quantizers({} if importance is None else importance_by_weight(importance, model))
        self._formats = formats = formats_to_pack(model, stored, recipe)
        stored |= {name: as_matrix(model, name, stored[name]) for name in formats}
        for name, tensor in list(stored.items()):
            if formats.get(name, tensor.type) == tensor.type and (table := checkpoint.map(name, tensor)) is not None:
                model.set_submodule(name.removesuffix(".weight"), MappedEmbedding(table, device, dtype))
                del stored[name]
        self.aliases, self.packable, self._staging = aliases_of(model), packable_weights(model), Staging(device)
        self._dtypes = {names[0]: empty.dtype for empty, names in named_state(model).items()}
        self._buffers = dict(model.named_buffers()).keys()
        for module in model.modules():
            if isinstance(module, Experts):
                module.precision = precision
        if sharding is not None:
            sharding.plan(model, stored, formats)

    def load(self, name: str) -> None:
        model, read = self.model, read_packed if self._sharding is None else self._sharding.read
        check = self._recipe.name is not None and name not in self._buffers  # A buffer may be a bound of infinity.
        arguments = self._checkpoint, name, self.stored[name], self._formats.get(name), self._staging
        value = read(*arguments, check=check, quantizers=self._quantizers)
        if isinstance(value, QuantizedTensor) and not self.packable.issuperset(self.aliases[name]):
            value = value.dequantize()  # A router, for example, needs floats.
            value = value.T if is_conv1d(_holder(model, name)[0]) else value
        is_widened = self._dtypes[name].is_floating_point and kept_in_f32(model, name, self._dtype)
        value = value.to(self._device, torch.float32 if is_widened else self._dtypes[name])
        _install(model, self.aliases[name], value, self._precision)

    def unload(self, name: str) -> None:
        _install(self.model, self.aliases[name], self.model.get_parameter(name).detach().to("meta"), self._precision)


def load_weights(
    checkpoint: Checkpoint,
    *,
    recipe: Recipe,
    device: torch.device,
    dtype: torch.dtype,
    precision: str,
    progress: bool,
    cache_dtype: torch.dtype | str | None = None,
    importance: Importance | None = None,
    sharding: Sharding | None = None,
) -> PreTrainedModel:
    loader = WeightLoader(checkpoint, recipe, device, dtype, precision, importance, sharding)
    model, stored = loader.model, loader.stored
    if cache_dtype is not None and base_of(model) is None:
        raise ValueError(
            f"cache_dtype sets the type of a plan's KV cache, but architecture {model.config.model_type!r} has no plan"
        )
    total = sum(tensor.nbytes for tensor in stored.values())
    with tqdm(
        desc="Loading", total=total, unit="B", unit_scale=True, leave=False, disable=None if progress else True
    ) as bar:
        # The largest go first: their temporary copies are freed while the model is small, and equal sizes share one.
        for name in sorted(stored, key=lambda name: -stored[name].nbytes):
            loader.load(name)
            bar.update(stored[name].nbytes)

    check_f16_range(model)
    model.generation_config = checkpoint.generation_config
    remember_stops(model)
    prepare_for_packed_weights(model, recipe.name, precision=precision)
    if sharding is not None:
        sharding.connect(model)
    accelerate(model, cache_dtype)
    register_attention()
    use_recurrent_kernels(model)
    lock_changing_frequencies(model)
    model.eval()
    return model


def packable_tensors(model: PreTrainedModel, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    aliases, packable = aliases_of(model), packable_weights(model)
    return {name: as_matrix(model, name, each) for name, each in stored.items() if packable.issuperset(aliases[name])}


def formats_to_pack(model: PreTrainedModel, stored: Mapping[str, Stored], recipe: Recipe) -> dict[str, str]:
    matrices = packable_tensors(model, stored)
    # Experts are packed even in f32.
    projections = {
        name: "f32"
        for name, tensor in matrices.items()
        if tensor.type in TORCH_DTYPES and not can_pack(_holder(model, name)[0])
    }
    return projections | plan_formats(matrices, aliases_of(model), recipe, model.config)


def as_matrix(model: PreTrainedModel, name: str, tensor: Stored) -> Stored:
    """Returns a weight as `[..., out_features, in_features]`. The floats of GPT-2's Conv1D are stored the other way."""
    if tensor.type not in TORCH_DTYPES or not is_conv1d(_holder(model, name)[0]):
        return tensor
    return StoredResult(tensor.name, tensor.type, tensor.shape[::-1], (tensor,), torch.t)


def keep_experts_apart(model: torch.nn.Module, names: Collection[str]) -> None:
    """Gives an empty model a list of matrices for each projection whose experts have names of their own."""
    for prefix, module in list(model.named_modules()):
        for key in expert_weights(module):
            if f"{prefix}.{key}.0" in names:
                keep_apart(module, key)


def match_tensors(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, Stored]:
    """Returns the tensor for each parameter and persistent buffer. What does not fit is reported before any is read."""
    keep_experts_apart(model, checkpoint.tensors)
    drop_absent_modules(model, checkpoint.tensors)
    split_projections(model, lambda name: checkpoint.tensor_name(name) in checkpoint.tensors)
    state = {names[0]: empty for empty, names in named_state(model).items()}  # Tied parameters appear once.
    keys = {name: checkpoint.tensor_name(name) for name in state}
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, empty in state.items():  # transformers has filled the buffers.
        if not empty.is_meta and keys[name] not in checkpoint.tensors and any(re.search(p, name) for p in optional):
            del keys[name]
    faults = [
        f"{fault}: {abridged(list(map(repr, sorted(names))), 8)}"
        for fault, names in {
            "missing tensors": set(keys.values()) - checkpoint.tensors.keys(),
            "left-over tensors": checkpoint.tensors.keys() - keys.values(),
        }.items()
        if names
    ]
    if faults:
        raise FormatError(f"{checkpoint.path} does not fit {type(model).__name__}; {'; '.join(faults)}")

    stored = {name: checkpoint.tensors[key] for name, key in keys.items()}
    for name, tensor in stored.items():
        is_transposed = tensor.type not in TORCH_DTYPES and is_conv1d(_holder(model, name)[0])
        check_shape(tensor, state[name].shape[::-1] if is_transposed else state[name].shape)
        holds_floats = tensor.type not in TORCH_DTYPES or TORCH_DTYPES[tensor.type].is_floating_point
        if state[name].is_floating_point() and not holds_floats:
            raise FormatError(f"{tensor.path}: tensor {tensor.name!r} holds integers ({tensor.type}), not weights")
        if tensor.type == "f8_e8m0":
            raise FormatError(f"{tensor.path}: tensor {tensor.name!r} holds scales ({tensor.type}), not weights")
    return stored


def aliases_of(model: PreTrainedModel) -> dict[str, list[str]]:
    """Maps each tensor's first name to all its names. A tied one has several."""
    return {names[0]: names for names in named_state(model).values()}


def _install(model: PreTrainedModel, names: Collection[str], value: torch.Tensor, precision: str) -> None:
    value = value.contiguous()
    parameter: Any = torch.nn.Parameter(value, requires_grad=False)
    for name in names:
        module, attribute = _holder(model, name)
        if isinstance(parameter, QuantizedTensor) and can_pack(module):
            swap_module(module, parameter, precision)
        else:
            setattr(module, attribute, value if attribute in module._buffers else parameter)


def _holder(model: PreTrainedModel, name: str) -> tuple[torch.nn.Module, str]:
    module_name, _, attribute = name.rpartition(".")
    return model.get_submodule(module_name), attribute
