"""Writes models: one that is in memory, or a checkpoint that is quantized on its way through."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from gllm_ext._models.export.contents import Contents, Weight, contents_of_checkpoint, contents_of_model
from gllm_ext._models.export.to_gguf import save_gguf
from gllm_ext._models.export.to_safetensors import save_safetensors

__all__ = ["contents_of_checkpoint", "contents_of_model", "save"]


def save(contents: Contents, path: Path, *, progress: bool) -> None:
    write = save_gguf if path.suffix.lower() == ".gguf" else save_safetensors
    total = sum(weight.count for weight in contents.weights.values())
    with tqdm(
        desc="Writing", total=total, unit=" weights", unit_scale=True, leave=False, disable=None if progress else True
    ) as bar:

        def read(weight: Weight) -> Tensor:
            value = weight.read()
            bar.update(weight.count)
            return value

        weights = {name: replace(weight, read=partial(read, weight)) for name, weight in contents.weights.items()}
        write(replace(contents, weights=weights), path)
