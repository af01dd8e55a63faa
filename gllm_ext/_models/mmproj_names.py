"""Chooses a model's mmproj file by name, so that nothing is downloaded from the hub to decide."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from gllm_ext._core.text import escape_control

_FORMAT = re.compile(r"(?<![a-z0-9])(?P<kind>bf|fp?|i?q)(?P<bits>\d+)(_(\d|k|nl|x*[sml])(?![a-z0-9]))*(?![a-z0-9])")


def choose_mmproj(repository: str, model: str, candidates: Sequence[str]) -> str:
    """The names are relative to `repository`. Of one model's files, this returns the most precise."""
    folder = PurePosixPath(model).parent
    for place in (folder, *folder.parents):  # The shards of each quantization may have a folder of their own.
        if nearest := [name for name in candidates if PurePosixPath(name).parent == place]:
            candidates = nearest
            break

    models = {_words(name) for name in candidates}
    if len(models) > 1:
        named = {words for words in models if words and words <= _words(model)}
        models = {words for words in named if not any(words < other for other in named)}
    if len(models) != 1:
        raise ValueError(
            f"{repository} holds the mmproj files of several models, and their names do not tell which is for "
            f"{escape_control(model)}; pick one with mmproj: {escape_control(', '.join(candidates))}"
        )
    return max((name for name in candidates if _words(name) in models), key=_precision)


def _words(name: str) -> frozenset[str]:
    """Returns the words that tell which model a file belongs to."""
    text = _FORMAT.sub("", name.lower().removesuffix(".gguf"))
    return frozenset(re.findall(r"\d+\.\d+[a-z]*|[a-z0-9]+", text)) - {"mmproj", "model"}


def _precision(name: str) -> tuple[int, bool]:
    """Towers are published in bf16, which f16 cannot always hold. The converter's default has 16 bits."""
    *_, found = None, *_FORMAT.finditer(name.lower())
    return (16, False) if found is None else (int(found["bits"]), found["kind"] == "bf")
