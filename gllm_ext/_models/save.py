"""Saves models. Importing this module does not import transformers."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from gllm_ext._checkpoints.gguf.reader import is_gguf_name
from gllm_ext._models.extra import require_extra

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def save_model(
    model: PreTrainedModel,
    path: str | os.PathLike[str],
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    progress: bool = False,
    overwrite: bool = False,
) -> None:
    """Saves a model with its weights as they are packed. After an error or an interrupt, `path` is as it was.

    Args:
        model: a language model of transformers. GGUF holds only some architectures. Of a model with LoRA adapters,
            only those are written, as a GGUF LoRA.
        path: a file that ends in `.gguf`, or else a folder for safetensors. Unrelated files in a folder stay.
        tokenizer: by default, that of the model's source.
        progress: whether to show a progress bar, if standard error is a terminal.
        overwrite: whether to replace the model's own source, or files that gllm_ext did not write.

    Raises:
        FileExistsError: such files would be replaced, and `overwrite` is not set.
        ValueError: a weight holds NaN or infinity, or GGUF cannot hold a weight, a setting or the tokenizer.
    """
    path = Path(path).expanduser()
    require_extra()

    from gllm_ext._models.export import contents_of_model, write_model
    from gllm_ext._models.parallel.sharding import is_sharded, refuse_to_save

    if is_sharded(model):
        refuse_to_save()
    if getattr(model, "peft_config", None) and is_gguf_name(path.name):
        from gllm_ext._models.adapters.gguf_lora import save_gguf_lora

        save_gguf_lora(model, path, overwrite)
        return
    if getattr(model, "peft_config", None):
        raise ValueError(
            "this model has an adapter: save_pretrained writes that to a folder, and merge_and_unload merges it"
        )
    write_model(contents_of_model(model, tokenizer), path, progress=progress, overwrite=overwrite)
