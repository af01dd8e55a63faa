"""Decides what saving may replace without `overwrite`: gllm_ext's own earlier output, unless it is the source."""

import filecmp
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NoReturn

from gllm_ext._checkpoints.gguf.header import read_header
from gllm_ext._checkpoints.gguf.writer import SIGNATURE_KEY, signature_of
from gllm_ext._checkpoints.identity import Identities, identities_of
from gllm_ext._checkpoints.json_files import parse_json_object
from gllm_ext._checkpoints.limits import MAX_HEADER_BYTES
from gllm_ext._checkpoints.safetensors.packed import VERSION_KEY
from gllm_ext._checkpoints.safetensors.reader import INDEX_FILE, indexed_shards, safetensors_metadata
from gllm_ext._core.errors import FormatError
from gllm_ext._core.text import abridged
from gllm_ext._models.sources import TEMPLATES_FOLDER, TOKENIZER_FILES

WEIGHTS_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_KINDS = {"model": "a model", "imatrix": "an importance matrix", "adapter": "an adapter"}  # by `general.type`
_FILES_KEY = "gllm_ext.files"
# These are written with any weights, also by `save_pretrained`, which gives us no chance to record them.
_CONFIGURATIONS = ("config.json", "generation_config.json")


def record_of(temporary: Path, folder: Path, replaced: Collection[str]) -> dict[str, str]:
    """Returns metadata for the weights' files, by which a later save knows our other files.

    Those are the new ones in `temporary`, and any of an earlier save that stay in `folder`.
    """
    earlier = _our_files(folder, _files_in(folder, [*replaced, *TOKENIZER_FILES, TEMPLATES_FOLDER]))
    paths = {name: folder / name for name in sorted(earlier.difference(_files_in(folder, replaced)))}
    paths |= {name: temporary / name for name in _files_in(temporary, ["."])}
    return {_FILES_KEY: json.dumps({name: _digest(path) for name, path in paths.items()})}


def check_gguf(path: Path, source: Identities, *, kind: str = "model") -> None:
    if not path.exists() or path.is_dir():  # Writing reports a folder, which no option would let it replace.
        return
    _check_source(path, [path], source)
    if not (_is_empty(path) or _is_our_gguf(path)):
        _refuse(f"{path} exists, and is not a file that gllm_ext wrote")
    if not _is_empty(path) and (found := read_header(path).metadata.get("general.type", "model")) != kind:
        _refuse(f"{path} exists, and is {_KINDS.get(found, 'another kind of file')}")


def check_folder(folder: Path, replaced: Collection[str], temporary: Path, source: Identities) -> None:
    """`replaced` names the entries of `folder` that would go, and `temporary` holds all new files but the weights."""
    names = _files_in(folder, replaced)
    _check_source(folder, [folder / name for name in names], source)
    ours = _our_files(folder, names)
    if foreign := [name for name in names if name not in ours and not _is_kept(folder / name, temporary / name)]:
        _refuse(
            f"saving to {folder} would replace or remove files that gllm_ext did not write, or that have changed "
            f"since: {abridged(foreign, 8)}"
        )


def check_weights(folder: Path, source: Identities) -> None:
    """This is for `save_pretrained`, which replaces the weights' files and their configuration, and no others."""
    names = [path.name for path in folder.glob("model*.safetensors") if WEIGHTS_FILE.fullmatch(path.name)]
    _check_source(folder, [folder / name for name in names], source)
    if foreign := sorted(set(names) - _our_files(folder, names)):
        _refuse(f"saving to {folder} would replace weights that gllm_ext did not write: {abridged(foreign, 8)}")


def _check_source(path: Path, files: Iterable[Path], source: Identities) -> None:
    if source & identities_of(files):
        _refuse(f"{path} is the source itself, which would be lost")


def _refuse(cause: str) -> NoReturn:
    raise FileExistsError(f"{cause}. Save somewhere else, or pass overwrite=True (--overwrite on the command line)")


def _is_our_gguf(path: Path) -> bool:
    try:
        header = read_header(path)
    except FormatError:
        return False
    signature = header.metadata.get(SIGNATURE_KEY)
    length = min((tensor.offset for tensor in header.tensors), default=0)
    if not isinstance(signature, str) or length > 2 * MAX_HEADER_BYTES:
        return False
    with path.open("rb") as file:
        return signature == signature_of(file.read(length), signature)


def _our_files(folder: Path, names: Collection[str]) -> set[str]:
    ours: set[str] = set()
    for name in names:
        if not name.endswith(".safetensors") or not (folder / name).is_file():
            continue
        try:
            metadata = safetensors_metadata(folder, [folder / name])
            digests = parse_json_object(metadata.get(_FILES_KEY, "{}").encode(errors="replace"), folder / name)
        except FormatError:
            continue
        if VERSION_KEY in metadata:
            ours |= {name, *(() if _FILES_KEY in metadata else _CONFIGURATIONS)}
            ours |= {file for file in digests if file in names and digests[file] == _digest(folder / file)}
    if INDEX_FILE in names and _lists_only(folder / INDEX_FILE, ours):
        ours.add(INDEX_FILE)
    return ours


def _lists_only(index: Path, shards: set[str]) -> bool:
    try:
        return shards.issuperset(indexed_shards(index))
    except FormatError:
        return False


def _is_kept(old: Path, new: Path) -> bool:
    """Tells whether the new file has the same bytes, so that nothing is lost."""
    return old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)


def _is_empty(path: Path) -> bool:
    """Such a file holds nothing to lose, and `tempfile` makes one to reserve a name."""
    return path.is_file() and path.stat().st_size == 0


def _files_in(folder: Path, entries: Iterable[str]) -> list[str]:
    """Returns the entries that exist, with each subfolder's contents in its place."""
    paths = [path for name in entries for path in (folder / name, *(folder / name).rglob("*"))]
    return sorted(
        {path.relative_to(folder).as_posix() for path in paths if os.path.lexists(path) and not path.is_dir()}
    )


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
