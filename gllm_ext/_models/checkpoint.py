"""Defines the form in which every kind of checkpoint reaches `load_weights`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

from gllm_ext._checkpoints.mapped import MappedMatrix
from gllm_ext._checkpoints.staging import Staging
from gllm_ext._checkpoints.stored import Stored
from gllm_ext._core.errors import Error, FormatError


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: PreTrainedConfig
    generation_config: GenerationConfig
    tensors: Mapping[str, Stored]  # Every tensor must be used.
    tensor_name: Callable[[str], str]  # This maps the name of a parameter to its key in `tensors`.
    # This returns a parameter's value, in transformers' conventions.
    read: Callable[[str, Stored, Staging], torch.Tensor]
    # This maps a parameter's tensor, if it is an embedding that should stay in its file.
    map: Callable[[str, Stored], MappedMatrix | None] = lambda parameter, tensor: None
    # The rest comes of an mmproj file: the processor's settings, and the tokens that it asks the tokenizer for.
    mmproj: Path | None = None
    processor: Mapping[str, Any] = field(default_factory=dict)
    special_tokens: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def blame_file(path: Path, part: str) -> Iterator[None]:
    """Reports that transformers or tokenizers refused what a file holds. They raise anything, even Rust's panics."""
    try:
        yield
    except (Error, ImportError, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # It cannot be imported.
            raise
        cause = " ".join(str(error).split())
        if isinstance(error, KeyError):  # Its message is often the bare key.
            cause = f"unknown or missing: {cause}"
        raise FormatError(f"{path}: cannot use its {part}: {cause}") from error
