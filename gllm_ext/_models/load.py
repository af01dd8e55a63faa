"""Loads models and tokenizers. transformers is optional, so whatever needs it is imported on use."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch

from gllm_ext._backends.devices import check_device, default_dtype
from gllm_ext._backends.registry import backend_for
from gllm_ext._checkpoints.stored import TORCH_DTYPES
from gllm_ext._core.options import COMPUTE_DTYPES, check_precision
from gllm_ext._models.extra import require_extra
from gllm_ext._models.importance import Importance, as_importance, remember_importance
from gllm_ext._models.parallel.tp_group import TPGroup
from gllm_ext._models.precompile import load_kernels
from gllm_ext._models.sources import Source, locate, locate_with_mmproj
from gllm_ext._nn.mixes import recipe_name

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

    from gllm_ext._models.checkpoint import Checkpoint


def load_model(
    source: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    revision: str | None = None,
    quantize: str | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    precision: str = "auto",
    cache_dtype: torch.dtype | str | None = None,
    device_mesh: DeviceMesh | None = None,
    progress: bool = False,
    vision: bool = False,
    mmproj: str | os.PathLike[str] | None = None,
    importance: Importance | str | os.PathLike[str] | None = None,
    requantize: bool = False,
    adapter: str | os.PathLike[str] | None = None,
) -> PreTrainedModel:
    """Loads a transformers model whose weights stay packed. It is built empty and filled a tensor at a time.

    Args:
        source: a GGUF file, a folder or a hub id. The last two hold GGUF files or safetensors, and a tag picks
            one of their GGUF files, as in "owner/repo:Q4_K_M".
        gguf_file: which GGUF file of a folder or hub repository to load, if there is a choice.
        revision: a branch, a tag or a commit of a hub repository.
        quantize: a format, or a mix such as "q4_k_m", for the matrices of a float checkpoint. Without it they stay
            as they are stored.
        device: the CPU, a CUDA device or "mps"; by default the CPU, or this rank's device in the mesh.
        dtype: what the model computes in; by default f32 on the CPU, and on a GPU bf16, or f32 below SM80.
        precision: what happens to activations, as in `gllm_ext.linear`.
        cache_dtype: a float type or "q8_0", for the KV cache.
        device_mesh: ranks that each take a shard of every matrix. All must load, and call, the model alike.
        progress: whether to show a progress bar, if standard error is a terminal.
        vision: whether a GGUF model gets the vision tower in the mmproj file beside it, and whether a Gemma 3 from
            safetensors keeps its own. Other safetensors always keep theirs.
        mmproj: the path of that file, or its name in the folder or hub repository. It implies `vision`.
        importance: what `calibrate` returns, or the path of an importance matrix, for `quantize` and for
            merging an adapter.
        requantize: whether `quantize` may also take matrices that are quantized already, which adds to their error.
        adapter: a PEFT folder or hub id, or a GGUF LoRA. The result is then a PeftModel, with the adapter frozen.

    Raises:
        FormatError: the checkpoint is damaged, incomplete or of an unsupported architecture.
    """
    tp_group = None if device_mesh is None else TPGroup(device_mesh)
    with nullcontext() if tp_group is None else tp_group.failing_together():
        if tp_group is None:
            device = check_device("cpu" if device is None else device)
        else:
            device = tp_group.check_device(device)
        if dtype is not None and dtype not in COMPUTE_DTYPES:
            raise ValueError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
        if quantize is None and requantize:
            raise ValueError("requantize goes with quantize, which names a format or a mix")
        name = None if quantize is None else recipe_name(quantize)
        importance = None if importance is None else as_importance(importance)
        check_precision(precision)
        _check_cache_dtype(cache_dtype, device)
        if torch.nn.LayerNorm(1).weight.is_meta:  # This also detects accelerate's init_empty_weights.
            raise ValueError("load_model reads real weights, so call it outside any context that makes meta parameters")
        require_extra()

        from gllm_ext._models.load_weights import Recipe, load_weights
        from gllm_ext._models.parallel.sharding import Sharding
        from gllm_ext._models.source_info import attach_source_info, name_model, read_source_info

        if adapter is not None:
            if tp_group is not None:
                raise ValueError("a model that is split across processes takes no adapter; merge it and save that")
            require_extra("train")
            from gllm_ext._models.adapters.loading import locate_adapter, with_adapter

            adapter = locate_adapter(adapter)
        checkpoint = open_checkpoint(Source(source, gguf_file, revision), vision=vision, mmproj=mmproj)
        # This is read before the tensors, whose reading notices a file that has changed.
        source_info = read_source_info(checkpoint)
        dtype = dtype or default_dtype(device)
        sharding = None if tp_group is None or tp_group.world_size == 1 else Sharding(tp_group, dtype, precision)
        model = load_weights(
            checkpoint,
            recipe=Recipe(name, is_weighted=importance is not None, requantize=requantize),
            device=device,
            dtype=dtype,
            precision=precision,
            progress=progress,
            cache_dtype=cache_dtype,
            importance=importance,
            sharding=sharding,
        )
        attach_source_info(model, source_info)
        name_model(model, Source(source, gguf_file, revision), checkpoint.path)
        if importance is not None and sharding is None:
            remember_importance(model, importance)
        load_kernels(model, precision, cache_dtype)
        model = model if adapter is None else with_adapter(model, adapter)
    if sharding is not None:
        sharding.check_agreement()
    return model


def _check_cache_dtype(cache_dtype: object, device: torch.device) -> None:
    if cache_dtype not in (None, "q8_0", *COMPUTE_DTYPES):
        raise ValueError(
            f"cache_dtype must be torch.float32, torch.float16, torch.bfloat16 or 'q8_0', not {cache_dtype!r}"
        )
    if cache_dtype is not None and not backend_for(device).supports("plan"):
        raise ValueError("cache_dtype needs a paged KV cache, which the CPU's scalar reference does not have")


def explain_model(model: torch.nn.Module) -> str:
    """Tells which tier runs each layer of a transformers model, and what keeps it from a faster one."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    require_extra()

    from gllm_ext._models.plan.explain import explain

    return explain(model)


def load_tokenizer(
    source: str | os.PathLike[str], *, gguf_file: str | None = None, revision: str | None = None
) -> PreTrainedTokenizerBase:
    """Loads the transformers tokenizer, with its chat template, of the model that `load_model` finds in `source`."""
    return open_tokenizer(Source(source, gguf_file, revision))


def open_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    require_extra()

    from gllm_ext._models.tokenizer.from_folder import folder_tokenizer
    from gllm_ext._models.tokenizer.from_gguf import gguf_tokenizer

    path = locate(source, safetensors=False)
    return folder_tokenizer(path) if path.is_dir() else gguf_tokenizer(path)


def load_processor(
    source: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    revision: str | None = None,
    mmproj: str | os.PathLike[str] | None = None,
) -> ProcessorMixin:
    """Loads the transformers processor, for text and images, of the model that `load_model(vision=True)` finds."""
    require_extra()

    from gllm_ext._models.from_gguf import gguf_processor
    from gllm_ext._models.tokenizer.from_folder import folder_tokenizer
    from gllm_ext._models.vision.processor import build_processor, folder_settings

    path, projector = locate_with_mmproj(Source(source, gguf_file, revision), mmproj, safetensors=False)
    if projector is not None:
        return gguf_processor(path, projector)
    return build_processor(path, folder_settings(path), folder_tokenizer(path))


def formats_of_checkpoint(source: Source, quantize: str | None) -> tuple[dict[str, str | None], PreTrainedConfig]:
    """Returns the format that `load_model` would leave each parameter in, and the config. No weight is read.

    None stands for an ordinary tensor.
    """
    recipe = None if quantize is None else recipe_name(quantize)
    require_extra()

    from gllm_ext._models.load_weights import Recipe, empty_model, formats_to_pack, match_tensors

    checkpoint = open_checkpoint(source)
    model = empty_model(checkpoint.config, checkpoint.path, torch.device("cpu"), torch.float32)
    stored = match_tensors(model, checkpoint)
    formats = {name: None if tensor.type in TORCH_DTYPES else tensor.type for name, tensor in stored.items()}
    return formats | formats_to_pack(model, stored, Recipe(recipe)), model.config


def open_checkpoint(
    source: Source, *, vision: bool = False, mmproj: str | os.PathLike[str] | None = None
) -> Checkpoint:
    from gllm_ext._models.from_gguf import gguf_checkpoint
    from gllm_ext._models.from_safetensors import safetensors_checkpoint

    path, projector = locate_with_mmproj(source, mmproj) if vision or mmproj is not None else (locate(source), None)
    return safetensors_checkpoint(path, vision=vision) if path.is_dir() else gguf_checkpoint(path, projector)
