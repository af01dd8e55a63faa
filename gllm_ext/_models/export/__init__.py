"""Writes models: one that is in memory, or a checkpoint that is quantized on its way through."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from gllm_ext._checkpoints.gguf.reader import is_gguf_name
from gllm_ext._models.export.contents import Contents, Weight, contents_of_checkpoint, contents_of_model
from gllm_ext._models.export.to_gguf import save_gguf
from gllm_ext._models.export.to_safetensors import save_safetensors
from gllm_ext._models.overwrite import check_gguf

__all__ = ["Contents", "check_writable", "contents_of_checkpoint", "contents_of_model", "write_model"]


class _ReadyError(Exception):
    """Writing has passed its checks, and wants the first matrix."""


def check_writable(contents: Callable[[], Contents], path: Path, overwrite: bool) -> None:
    """Raises what `write_model` would before its first matrix, and leaves `path` as it is."""

    def stop() -> Tensor:
        raise _ReadyError

    with warnings.catch_warnings(), suppress(_ReadyError):
        warnings.simplefilter("ignore")  # Writing gives them.
        whole = contents()
        weights = {
            name: replace(weight, read=stop, unquantized=weight.unquantized and stop)
            if len(weight.shape) > 1
            else weight
            for name, weight in whole.weights.items()
        }
        write_model(replace(whole, weights=weights), path, progress=False, overwrite=overwrite)


def write_model(
    contents: Contents, path: Path, *, progress: bool, overwrite: bool, finish: Callable[[Path], None] | None = None
) -> None:
    """`finish` may change the complete file or folder, before that takes the place of `path`."""
    is_gguf = is_gguf_name(path.name)
    if ".." in path.parts:  # Behind a folder that does not exist yet, the checks would not see what is there.
        path = Path(os.path.realpath(path))
    if is_gguf and not overwrite:
        check_gguf(path, contents.source_info.identities)
    total = sum(weight.count for weight in contents.weights.values())
    with tqdm(
        desc="Writing", total=total, unit=" weights", unit_scale=True, leave=False, disable=None if progress else True
    ) as bar:

        def read(weight: Weight) -> Tensor:
            value = weight.read()
            bar.update(weight.count)
            return value

        def close_and_finish(temporary: Path) -> None:
            bar.close()
            if finish is not None:
                finish(temporary)

        weights = {name: replace(weight, read=partial(read, weight)) for name, weight in contents.weights.items()}
        if is_gguf:
            save_gguf(replace(contents, weights=weights), path, close_and_finish)
        else:
            save_safetensors(replace(contents, weights=weights), path, close_and_finish, overwrite=overwrite)
