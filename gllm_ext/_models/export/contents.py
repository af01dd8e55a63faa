"""Gathers all that goes into a saved model, whichever the container. Weights are fetched one at a time."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from gllm_ext._checkpoints.staging import Staging
from gllm_ext._checkpoints.stored import TORCH_DTYPES, TORCH_TYPES, Stored
from gllm_ext._core.errors import FormatError
from gllm_ext._core.options import FORMAT_OF_DTYPE
from gllm_ext._formats.info import format_info
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.config import set_tying
from gllm_ext._models.hf.config import GllmConfig
from gllm_ext._models.load_weights import as_matrix, formats_to_pack, keep_experts_apart, match_tensors
from gllm_ext._models.meta_model import empty_model, named_state
from gllm_ext._models.optional_modules import drop_absent_modules
from gllm_ext._models.packing import Quantizers, Recipe, read_packed
from gllm_ext._models.source_info import SourceInfo, read_source_info, source_info_of
from gllm_ext._models.split_projection import split_projections
from gllm_ext._models.tokenizer.stop_tokens import generation_config_to_save
from gllm_ext._nn.convert import was_conv1d
from gllm_ext._nn.mapped_embedding import mapped_tables
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import check_finite, floats_of, is_quantized

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Weight:
    format: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # The result is on the CPU. It is finite, unless it is a buffer.
    unquantized: Callable[[], Tensor] | None = None  # If `read` quantizes, this returns the floats that it starts from.
    # This quantizes those floats, when a file wants their columns in the order that its last argument gives.
    quantize: Callable[[str, Tensor, str, Tensor], QuantizedTensor] | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.format in TORCH_DTYPES:
            return self.count * TORCH_DTYPES[self.format].itemsize
        return math.ceil(self.count * format_info(self.format).bits_per_weight / 8)


@dataclass(frozen=True)
class Contents:
    config: PreTrainedConfig
    generation_config: GenerationConfig
    weights: Mapping[str, Weight]  # by transformers' names; a tied one appears once
    source_info: SourceInfo
    quantization: GllmConfig
    tokenizer: PreTrainedTokenizerBase | None = None  # If it is given, it is written in place of the source's.


def contents_of_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> Contents:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}; torch.save takes any module")
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"tokenizer must be a transformers tokenizer, not {type(tokenizer).__name__}")
    if any(vars(module).get("layers_are_rescaled") and model.config.rescale_every > 0 for module in model.modules()):
        raise ValueError("this RWKV has rescaled its weights in place to run; save it before its first call")

    weights, state, buffers = {}, named_state(model), dict(model.named_buffers())
    for parameter, (name, *_) in state.items():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to save")
        types = FORMAT_OF_DTYPE if parameter.dtype.is_floating_point else TORCH_TYPES
        format = parameter.format if isinstance(parameter, QuantizedTensor) else types.get(parameter.dtype)
        if format is None:
            raise ValueError(
                f"{name} is {parameter.dtype}; only float32, float16, bfloat16 and packed weights are saved"
            )
        # A Conv1D is `[in, out]` in transformers and in files, unless it is quantized.
        is_conv1d = parameter.dim() == 2 and was_conv1d(model.get_submodule(name.rpartition(".")[0]))
        shape = tuple(parameter.shape[::-1] if is_conv1d else parameter.shape)
        weights[name] = Weight(format, shape, partial(_fetch, name, parameter, is_conv1d, name not in buffers))
    for name, table in mapped_tables(model).items():
        weights[name] = Weight(table.stored.type, table.stored.shape, table.read)

    config, source_info = copy.deepcopy(model.config), source_info_of(model)
    if (head := getattr(model.get_output_embeddings(), "weight", None)) is not None:
        set_tying(config, len(state.get(head, ())) > 1)
    config.architectures = [type(model).__name__]
    try:
        expected = empty_model(config, source_info.path, _CPU, torch.float32)
    except FormatError as error:
        raise ValueError(f"architecture {config.model_type!r} cannot be saved: {error}") from error
    keep_experts_apart(expected, weights)
    drop_absent_modules(expected, weights)
    split_projections(expected, weights.__contains__)
    _check_fit(weights, expected)
    config.architectures = [type(expected).__name__]
    quantization = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if not isinstance(quantization, GllmConfig):
        quantization = GllmConfig(None)
    return Contents(config, generation_config_to_save(model), weights, source_info, quantization, tokenizer)


def contents_of_checkpoint(checkpoint: Checkpoint, recipe: Recipe, quantizers: Quantizers) -> Contents:
    model = empty_model(checkpoint.config, checkpoint.path, _CPU, torch.float32)
    stored = match_tensors(model, checkpoint)
    formats, buffers = formats_to_pack(model, stored, recipe), dict(model.named_buffers())
    for name, format in list(formats.items()):
        is_embedding = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
        if is_embedding and format == "nvfp4" != stored[name].type:  # GGUF has no global scale for it.
            formats[name] = "q8_0"
        if format not in TORCH_DTYPES:
            stored[name] = as_matrix(model, name, stored[name])
    weights = {
        name: Weight(
            formats.get(name, _kept_format(tensor)),
            tensor.shape,
            partial(
                _read,
                checkpoint,
                name,
                tensor,
                formats.get(name),
                check=name not in buffers,
                quantizers=quantizers,
            ),
        )
        for name, tensor in stored.items()
    }
    for name, format in formats.items():
        if format != stored[name].type and format not in TORCH_DTYPES:
            floats = partial(_read, checkpoint, name, stored[name], None, check=True, quantizers=quantizers)
            weights[name] = replace(weights[name], unquantized=floats, quantize=partial(quantizers.quantize, name))
    model.config.architectures = [type(model).__name__]
    return Contents(
        model.config, checkpoint.generation_config, weights, read_source_info(checkpoint), GllmConfig(recipe.name)
    )


def _kept_format(tensor: Stored) -> str:
    """Vectors are never packed, so those of any type but the usual floats are read as f32."""
    if tensor.type in TORCH_DTYPES and not TORCH_DTYPES[tensor.type].is_floating_point:
        return tensor.type
    is_widened = len(tensor.shape) == 1 and tensor.type not in FORMAT_OF_DTYPE.values()
    return "f32" if is_widened or tensor.type == "f64" else tensor.type


def _read(checkpoint: Checkpoint, name: str, stored: Stored, format: str | None, **options: Any) -> Tensor:
    # A Staging of its own frees its buffer when the tensor is done.
    value = read_packed(checkpoint, name, stored, format, Staging(), **options)
    return value if value.dtype in FORMAT_OF_DTYPE or not value.dtype.is_floating_point else value.float()


def _fetch(name: str, parameter: Tensor, is_conv1d: bool, check: bool) -> Tensor:
    value = parameter.detach().cpu()
    if check:
        check_finite(name, value)
    return floats_of(value).T if is_conv1d and not is_quantized(value) else value


def _check_fit(weights: Mapping[str, Weight], expected: PreTrainedModel) -> None:
    """A model with an adapter, another head or resized layers would give a file that nothing loads."""
    shapes = {names[0]: tuple(tensor.shape) for tensor, names in named_state(expected).items()}
    for name in (*weights, *shapes):
        found = weights[name].shape if name in weights else None
        if found != shapes.get(name):
            raise ValueError(
                f"the model is not the {type(expected).__name__} that its configuration describes: "
                f"{name} is {_describe(found)}, but should be {_describe(shapes.get(name))}"
            )


def _describe(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else str(list(shape))
