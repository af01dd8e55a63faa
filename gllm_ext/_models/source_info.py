"""Keeps what saving a model needs of its source in memory, since the source may be gone or replaced by then."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from gllm_ext._checkpoints.gguf.header import parse_metadata
from gllm_ext._checkpoints.gguf.reader import shard_names
from gllm_ext._checkpoints.gguf.writer import LOSSLESS, Entries, is_writable
from gllm_ext._checkpoints.identity import Identities, identities_of
from gllm_ext._checkpoints.json_files import check_small_file, read_json_object
from gllm_ext._checkpoints.stored import StoredExperts, StoredTensor
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.gguf.metadata import Metadata
from gllm_ext._models.sources import POOLING_FILE, PROCESSOR_FILES, VOCABULARY_FILES, Source
from gllm_ext._models.tokenizer.files import tokenizer_paths
from gllm_ext._models.tokenizer.from_folder import folder_tokenizer
from gllm_ext._models.tokenizer.from_gguf import tokenizer_of

_ATTRIBUTE = "_gllm_origin"  # Pickled models hold this name, and those of SourceInfo's fields.


@dataclass(frozen=True)
class SourceInfo:
    path: Path = Path()
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # a folder's tokenizer
    header: bytes = field(default=b"", repr=False)  # a GGUF file's, unparsed, which is far smaller
    types: frozenset[str] = frozenset()  # of a GGUF file's tensors
    identities: Identities = frozenset()  # of the files that hold the weights, which saving spares
    pooling: str | None = None  # of a folder's embeddings, by sentence-transformers' name
    processor_files: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)
    special_tokens: tuple[tuple[str, str], ...] = ()  # that the processor of a GGUF model asks its tokenizer for

    @property
    def name(self) -> str | None:
        """The hub's cache calls a model's folder after its commit, within one that is called after the model."""
        if self.path.parent.name == "snapshots":
            return self.path.parent.parent.name.rpartition("--")[2]
        return (self.path.stem if self.header else self.path.name) or None

    def entries(self) -> Entries:
        """Returns the GGUF metadata that a new file can take over."""
        entries = parse_metadata(self.header, self.path, LOSSLESS) if self.header else {}
        return {key: entry for key, entry in entries.items() if is_writable(entry)}

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        entries = parse_metadata(self.header, self.path) if self.header else {}
        values = {key: entry.value for key, entry in entries.items() if is_writable(entry)}
        if "tokenizer.ggml.tokens" in values:
            return tokenizer_of(Metadata(self.path, values), dict(self.special_tokens))
        if not self.files:
            return None
        with tempfile.TemporaryDirectory(prefix="gllm_ext-") as folder:
            self.write_files(Path(folder))
            return folder_tokenizer(Path(folder), blamed=self.path)

    def write_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def read_source_info(checkpoint: Checkpoint) -> SourceInfo:
    path = checkpoint.path.absolute()
    if path.is_dir():
        return _folder_source_info(path)
    tensors = [
        member
        for tensor in checkpoint.tensors.values()
        for member in (tensor.members if isinstance(tensor, StoredExperts) else [tensor])
        if isinstance(member, StoredTensor) and member.path != (checkpoint.mmproj and checkpoint.mmproj.absolute())
    ]
    if any(tensor.path != path for tensor in tensors):  # Only the first shard has the metadata.
        path = path.with_name(shard_names(path.name)[0])
    with path.open("rb") as file:
        header = file.read(min((tensor.offset for tensor in tensors if tensor.path == path), default=-1))
    types = frozenset(tensor.type for tensor in tensors)
    identities = identities_of([path, *{tensor.path for tensor in checkpoint.tensors.values()}])
    source_info = SourceInfo(path, header=header, types=types, identities=identities)
    if checkpoint.mmproj is None:
        return source_info
    settings = PROCESSOR_FILES[0], json.dumps(checkpoint.processor, indent=2).encode()
    return replace(source_info, processor_files=(settings,), special_tokens=tuple(checkpoint.special_tokens.items()))


def attach_source_info(model: PreTrainedModel, source_info: SourceInfo) -> None:
    setattr(model, _ATTRIBUTE, source_info)


def name_model(model: PreTrainedModel, source: Source, path: Path) -> None:
    """Records the name by which PEFT and trainers open a model again. A hub id cannot tell them a revision."""
    snapshot = next((folder for folder in (path, *path.parents) if folder.parent.name == "snapshots"), None)
    name = str(path.absolute())
    if snapshot is not None and source.revision is None and not Path(source.name).expanduser().exists():
        repo_id = snapshot.parent.parent.name.removeprefix("models--").replace("--", "/")
        name = repo_id if path == snapshot else f"{repo_id}:{path.relative_to(snapshot).as_posix()}"
    model.name_or_path = model.config.name_or_path = name
    model.config.architectures = [type(model).__name__]


def source_info_of(model: PreTrainedModel) -> SourceInfo:
    """For a model that transformers loaded, this reads the folder that the model names."""
    if (source_info := getattr(model, _ATTRIBUTE, None)) is not None:
        return source_info  # type: ignore[no-any-return]
    found = _folder_source_info(Path(model.name_or_path)) if model.name_or_path else SourceInfo()
    # Our quantizer has seen the very files, also in a subfolder or in the hub's cache.
    loaded = getattr(getattr(model, "hf_quantizer", None), "source_identities", None)
    return found if loaded is None else replace(found, identities=loaded)


def _folder_source_info(folder: Path) -> SourceInfo:
    has_tokenizer = any((folder / name).is_file() for name in VOCABULARY_FILES)
    paths = tokenizer_paths(folder) if has_tokenizer else []
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    identities = identities_of(folder.glob("*.safetensors"))
    return SourceInfo(
        folder, files, identities=identities, pooling=_pooling(folder), processor_files=_processor(folder)
    )


def _processor(folder: Path) -> tuple[tuple[str, bytes], ...]:
    paths = [path for name in PROCESSOR_FILES if (path := folder / name).is_file()]
    for path in paths:
        check_small_file(path)
    return tuple((path.name, path.read_bytes()) for path in paths)


def _pooling(folder: Path) -> str | None:
    """Older files have a flag for each mode, and join the results if several are set."""
    if not (path := folder / POOLING_FILE).is_file():
        return None
    settings = read_json_object(path)
    flagged = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    modes = [key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token") for key in flagged]
    return "+".join(modes) or str(settings.get("pooling_mode", "mean"))
