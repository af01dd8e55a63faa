"""Resolves what a user calls a model (a file, a folder or a hub id) to files on disk."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from gllm_ext._checkpoints.gguf.header import read_general_keys
from gllm_ext._checkpoints.gguf.reader import is_gguf_name, shard_names
from gllm_ext._checkpoints.safetensors import schemes
from gllm_ext._checkpoints.safetensors.reader import INDEX_FILE, SINGLE_FILE, entry_file, indexed_shards
from gllm_ext._core.errors import FormatError
from gllm_ext._core.text import escape_control
from gllm_ext._models.mmproj_names import choose_mmproj

_USUAL_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# These are read only where there is no tokenizer.json, so saving need not remove them.
OLDER_VOCABULARY_FILES = ("vocab.txt", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model")
VOCABULARY_FILES = (*_USUAL_VOCABULARY_FILES, *OLDER_VOCABULARY_FILES)
TOKENIZER_FILES = (
    *_USUAL_VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TEMPLATES_FOLDER = "additional_chat_templates"
POOLING_FILE = "1_Pooling/config.json"  # sentence-transformers says here how tokens' states make one embedding.

# These files describe a safetensors model and its tokenizer.
_DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    *OLDER_VOCABULARY_FILES,
    *PROCESSOR_FILES,
    f"{TEMPLATES_FOLDER}/*.jinja",
    "*.safetensors.index.json",
    *schemes.FILES,
    POOLING_FILE,
)

# A model's GGUF file often comes with a vision projector, an importance matrix, adapters and draft models.
_COMPANION_TYPES = ("mmproj", "imatrix", "adapter")
_DRAFT_PREFIXES = ("mtp-", "dflash-", "eagle3-", "dspark-")
_FORMAT_IN_NAME = re.compile(r"(?<![a-z])(i?q|tq|b?f|(mx|nv)?fp)\d")
_HUB_ADDRESS = re.compile(r"^(https://)?(hf|huggingface)\.co/")  # Ollama and the hub's pages write this first.


@dataclass(frozen=True)
class Source:
    """Names a model. `name` is a file, a folder or a hub id, and the last two may end in a tag such as ":Q4_K_M"."""

    name: str | os.PathLike[str]
    gguf_file: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class _Repository:
    """Stands for a folder, here or on the hub."""

    name: str
    files: list[str]
    fetch: Callable[[list[str]], Path]  # This makes sure that the files are on disk, and returns their folder.
    is_local: bool = False


def locate(source: Source, *, safetensors: bool = True) -> Path:
    """Returns a GGUF file, or a folder of safetensors, whose weights are downloaded only if `safetensors` is set."""
    if (path := _as_file(source)) is not None:
        return path
    repository, name = _choose_model(source)
    return _fetch_folder(repository, safetensors) if name is None else _fetch_gguf(repository, name)


def locate_with_mmproj(
    source: Source, mmproj: str | os.PathLike[str] | None, *, safetensors: bool = True
) -> tuple[Path, Path | None]:
    """Returns what `locate` does, and a GGUF model's mmproj file. If that is missing, nothing is downloaded."""
    path = _as_file(source)
    repository, name = _choose_model(source) if path is None else (_local_repository(path.parent, False), path.name)
    if name is None:
        if mmproj is not None:
            raise ValueError(f"mmproj goes with a GGUF model, but {repository.name} holds safetensors")
        return _fetch_folder(repository, safetensors), None
    projector = _fetch_mmproj(repository, name, mmproj)
    return path or _fetch_gguf(repository, name), projector


def _as_file(source: Source) -> Path | None:
    if not (path := Path(source.name).expanduser()).is_file():
        return None
    if source.gguf_file is not None:
        raise ValueError(f"gguf_file picks a file in a folder or hub repository, but {path} is a file itself")
    _refuse_revision(source, path)
    return path


def _choose_model(source: Source) -> tuple[_Repository, str | None]:
    """Returns the repository and the name of a GGUF file in it, or None for its safetensors."""
    (repository, tag), gguf_file = _open_repository(source), source.gguf_file
    if tag is not None:
        if gguf_file is not None:
            raise ValueError(f"{source.name} names a GGUF file already, so it takes no gguf_file")
        gguf_file = tag if is_gguf_name(tag) else _tagged_file(repository, tag)

    has_only_gguf = any(map(is_gguf_name, repository.files)) and entry_file(repository.files) is None
    return repository, _choose_gguf(repository, gguf_file) if gguf_file is not None or has_only_gguf else None


def _fetch_folder(repository: _Repository, safetensors: bool) -> Path:
    entry = entry_file(repository.files)
    if safetensors and entry is None:
        is_pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in repository.files)
        advice = "; pickled weights are never opened, so convert them to safetensors" if is_pickled else ""
        raise FormatError(f"{repository.name} holds no GGUF file, no {SINGLE_FILE} and no {INDEX_FILE}{advice}")

    folder = repository.fetch([name for name in repository.files if _is_description(name)])
    if safetensors and entry is not None:
        repository.fetch(indexed_shards(folder / entry) if entry.endswith(".json") else [entry])
    return folder


def _open_repository(source: Source) -> tuple[_Repository, str | None]:
    """Returns the folder or hub repository, and the tag after its name."""
    name, tag = os.fspath(source.name), None
    if ":" in _HUB_ADDRESS.sub("", name) and not Path(name).expanduser().exists():
        name, _, tag = name.rpartition(":")
    if name and (folder := Path(name).expanduser()).is_dir():
        _refuse_revision(source, folder)
        return _local_repository(folder), tag
    repo_id = _HUB_ADDRESS.sub("", name)
    if isinstance(source.name, str) and _could_be_hub_id(repo_id, source.gguf_file or tag):
        return _hub_repository(repo_id, source.revision), tag
    raise FileNotFoundError(f"{source.name} does not exist")


def _refuse_revision(source: Source, path: Path) -> None:
    if source.revision is not None:
        raise ValueError(f"revision picks a branch, a tag or a commit on the hub, but {path} is on this machine")


def _tagged_file(repository: _Repository, tag: str) -> str:
    """As in llama.cpp, the tag is a whole word of the name, in any case. So "F16" does not pick a BF16 file."""
    models = _gguf_models(repository)
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    found = {model: set(re.split(r"[-./]", model.lower())) for model in models if tag and word.search(model)}
    # "Q4_K_M" means the plain file, where there is a "UD-Q4_K_M" too.
    plainest = [model for model, words in found.items() if not any(other < words for other in found.values())]
    if len(plainest) == 1:
        return _any_shard(repository, plainest[0])
    if plainest:
        choices = escape_control(", ".join(found))
        raise ValueError(f"{repository.name} holds several {tag} files; pick one with gguf_file: {choices}")
    choices = escape_control(", ".join(models)) or "none"
    raise FileNotFoundError(f"{repository.name} has no GGUF file with the tag {tag!r}; its GGUF files are: {choices}")


def _gguf_models(repository: _Repository) -> list[str]:
    """Returns the first shard of each model."""
    models = sorted({shard_names(file)[0] for file in repository.files if is_gguf_name(file)})
    return [model for model in models if not _is_companion(repository, model)] or models


def _any_shard(repository: _Repository, model: str) -> str:
    """The first shard may be missing, which loading reports."""
    return next(file for file in repository.files if shard_names(file)[0] == model)


def _is_description(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _DESCRIPTIONS)


def _choose_gguf(repository: _Repository, name: str | None) -> str:
    models = _gguf_models(repository)
    choices = escape_control(", ".join(models)) or "none"
    if name is None:
        if len(models) > 1:
            raise ValueError(
                f"{repository.name} holds several GGUF files; pick one with a tag such as {repository.name}:Q4_K_M, "
                f"or with gguf_file: {choices}"
            )
        name = _any_shard(repository, models[0])
    elif name not in repository.files:
        raise FileNotFoundError(f"{repository.name} has no file {name!r}; its GGUF files are: {choices}")
    return name


def _fetch_gguf(repository: _Repository, name: str) -> Path:
    path = repository.fetch(shard_names(name)) / name
    if not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    return path


def _fetch_mmproj(repository: _Repository, model: str, given: str | os.PathLike[str] | None) -> Path:
    if isinstance(given, str) and given in repository.files:
        return _fetch_gguf(repository, given)
    if given is not None and (path := Path(given).expanduser()).is_file():
        return path
    candidates = [file for file in repository.files if is_gguf_name(file) and _is_mmproj(repository, file)]
    if given is not None:
        choices = escape_control(", ".join(candidates)) or "none"
        raise FileNotFoundError(f"{given} is no file here or in {repository.name}, whose mmproj files are: {choices}")
    if not candidates:
        raise FileNotFoundError(
            f"{repository.name} has no mmproj file, in which the vision tower of {escape_control(model)} would be; "
            "if it is elsewhere, pass its path as mmproj"
        )
    return _fetch_gguf(repository, choose_mmproj(repository.name, model, candidates))


def _is_mmproj(repository: _Repository, file: str) -> bool:
    if repository.is_local:
        with suppress(
            FormatError, OSError
        ):  # A damaged file is judged by its name, and loading it tells what is wrong.
            return read_general_keys(repository.fetch([]) / file).get("general.architecture") == "clip"
    return "mmproj" in file.rpartition("/")[2].lower()


def _is_companion(repository: _Repository, file: str) -> bool:
    """A file on the hub is judged by its name, so that it need not be downloaded."""
    name = file.rpartition("/")[2].lower()
    if name.startswith(_DRAFT_PREFIXES):  # Their headers call them models.
        return True
    if not repository.is_local:
        # A model that was quantized with an importance matrix often says so in its name, along with its format.
        return "mmproj" in name or ("imatrix" in name and not _FORMAT_IN_NAME.search(name))
    with suppress(FormatError, OSError):  # A damaged file may be the model, and loading it tells what is wrong.
        keys = read_general_keys(repository.fetch([]) / file)
        return keys.get("general.type") in _COMPANION_TYPES or keys.get("general.architecture") == "clip"
    return False


def _local_repository(folder: Path, subfolders: bool = True) -> _Repository:
    # A repository may keep the shards of each quantization together, one level down.
    paths = [*folder.glob("*"), *(folder.glob("*/*.[gG][gG][uU][fF]") if subfolders else ())]
    files = sorted(path.relative_to(folder).as_posix() for path in paths)
    return _Repository(str(folder), files, lambda _: folder, is_local=True)


def _could_be_hub_id(source: str, gguf_file: str | None) -> bool:
    """Keeps a mistyped path from being sent to the hub."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(source)
    except ValueError:
        return False
    return gguf_file is not None or not is_gguf_name(source)


def _hub_repository(repo_id: str, revision: str | None) -> _Repository:
    import huggingface_hub as hub

    try:
        files = hub.list_repo_files(repo_id, revision=revision)
    except Exception as error:  # Which errors mean "no connection" depends on the hub client's HTTP library.
        # As with transformers, a model that was downloaded before also loads without the hub.
        if (snapshot := _cached_snapshot(repo_id, revision)) is not None:
            return _local_repository(snapshot)
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{repo_id} is not a file or folder, and the hub did not give it: {cause}") from error

    def fetch(names: list[str]) -> Path:
        return Path(hub.snapshot_download(repo_id, revision=revision, allow_patterns=list(map(glob.escape, names))))

    return _Repository(repo_id, files, fetch)


def _cached_snapshot(repo_id: str, revision: str | None) -> Path | None:
    import huggingface_hub as hub

    try:
        return Path(hub.snapshot_download(repo_id, revision=revision, allow_patterns=[], local_files_only=True))
    except FileNotFoundError:
        return None
