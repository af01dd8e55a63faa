"""Writes a folder with a model's config, its tokenizer, and its weights in the layout of `safetensors.packed`."""

import copy
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from gllm_ext._checkpoints.atomic import replacing_files
from gllm_ext._checkpoints.safetensors import schemes
from gllm_ext._checkpoints.safetensors.packed import needs_method, write_packed
from gllm_ext._checkpoints.safetensors.reader import INDEX_FILE
from gllm_ext._models.export.contents import Contents
from gllm_ext._models.overwrite import WEIGHTS_FILE, check_folder, record_of
from gllm_ext._models.sources import PROCESSOR_FILES, TEMPLATES_FOLDER, TOKENIZER_FILES


def save_safetensors(contents: Contents, folder: Path, finish: Callable[[Path], None], *, overwrite: bool) -> None:
    config = copy.deepcopy(contents.config)
    vars(config).pop("quantization_config", None)  # It would describe the source's layout.
    if any(needs_method(name, weight.format) for name, weight in contents.weights.items()):
        config.quantization_config = contents.quantization
    with replacing_files(folder, partial(_superseded, folder)) as temporary:
        if contents.tokenizer is None and contents.source_info.files:
            contents.source_info.write_files(temporary)
        elif (
            tokenizer := contents.source_info.tokenizer() if contents.tokenizer is None else contents.tokenizer
        ) is not None:
            try:
                tokenizer.save_pretrained(temporary)
            except Exception as error:  # The tokenizers package has no narrower type for a full disk.
                raise OSError(f"cannot write the tokenizer to {folder}: {error}") from error
        if config.get_text_config() is not config:  # A language model that was taken alone has no use for them.
            for name, content in contents.source_info.processor_files:
                (temporary / name).write_bytes(content)
        config.to_json_file(temporary / "config.json")
        contents.generation_config.to_json_file(temporary / "generation_config.json")
        replaced = [path.name for path in temporary.iterdir()]
        replaced += _superseded(folder, replaced)
        if not overwrite:
            check_folder(folder, replaced, temporary, contents.source_info.identities)
        weights = {name: weight.read for name, weight in contents.weights.items()}
        write_packed(temporary, weights, record_of(temporary, folder, replaced))
        finish(temporary)


def _superseded(folder: Path, written: Collection[str]) -> list[str]:
    """Returns the files of an earlier model that would be read along with the new ones."""
    names = [INDEX_FILE, *schemes.FILES]
    names += [path.name for path in folder.glob("*") if WEIGHTS_FILE.fullmatch(path.name)]
    if any(name in written for name in TOKENIZER_FILES):
        names += [*TOKENIZER_FILES, TEMPLATES_FOLDER]
    if any(name in written for name in PROCESSOR_FILES):
        names += PROCESSOR_FILES
    return names
