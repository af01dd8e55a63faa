"""Defines what a family of models has to say for its GGUF files to be read and written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gllm_ext._checkpoints.stored import StoredTensor
from gllm_ext._core.warn import warn
from gllm_ext._models.gguf.layout import Layout
from gllm_ext._models.gguf.metadata import Metadata

ConfigDict = dict[str, Any]  # It holds the arguments of a transformers config.
Keys = dict[str, Any]  # It holds a file's keys, without the architecture's prefix. None stands for no key.


@dataclass(frozen=True)
class ModelFile:
    """A file that is being read. A family takes out the tensors that are no parameters, such as RoPE's factors."""

    metadata: Metadata
    tensors: dict[str, StoredTensor]
    layers: int
    buffers: dict[str, Tensor] = field(default_factory=dict)  # A family adds those that the metadata holds.

    def has(self, name: str) -> bool:
        """Tells whether any layer has the tensor."""
        return any(f"blk.{layer}.{name}" in self.tensors for layer in range(self.layers))

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a positive size, which may also be given for each layer if all are equal."""
        return self.metadata.layer_size(f"{{arch}}.{key}", self.layers, default)

    def sizes(self, key: str, default: int | None = None) -> list[int]:
        """Returns a size for each layer."""
        if isinstance(self.metadata.raw(key := f"{{arch}}.{key}"), list):
            return self.metadata.by_layer(key, self.layers)
        return [self.metadata.size(key, default)] * self.layers

    def common(self, key: str, sizes: list[int]) -> int:
        """Returns the size that several layers must share."""
        if len(set(sizes)) != 1 or sizes[0] <= 0:
            raise self.unsupported(key, "must be positive and the same in every layer of one kind")
        return sizes[0]

    def get(self, key: str, kind: type, default: Any) -> Any:
        return self.metadata.get(f"{{arch}}.{key}", kind, default)

    def number(self, key: str) -> float:
        return self.metadata.require(f"{{arch}}.{key}", float)

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuses any other value of a key. It may be absent."""
        if self.get(key, type(allowed[0]), allowed[0]) not in allowed:
            raise self.unsupported(key, f"must be {allowed[0]!r}")

    def unsupported(self, key: str, demand: str) -> Exception:
        name = f"{self.metadata.architecture}.{key}"
        return self.metadata.error(f"metadata key {name!r} {demand}, but is {self.metadata.raw(name)!r:.60}")


@dataclass(frozen=True)
class ModelToSave:
    """A model that is being written. A family adds the tensors that are no parameters."""

    architecture: str
    config: Any
    shapes: dict[str, tuple[int, ...]]  # of the parameters and buffers that are to become tensors
    read: Callable[[str], Tensor]
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def take(self, name: str) -> Tensor:
        """Returns a buffer that is to be written as a key, and so not as a tensor."""
        del self.shapes[name]
        return self.read(name)

    def require(self, attribute: str, *allowed: object) -> None:
        if (value := getattr(self.config, attribute, allowed[0])) not in allowed:
            raise self.inexpressible(f"{attribute} = {value!r}, where it implies {allowed[0]!r}")

    def inexpressible(self, what: str) -> ValueError:
        return ValueError(f"a GGUF file of {self.architecture} cannot record {what}; save to a folder instead")

    def warn_if_only_we_load(self, surprises: Mapping[str, object]) -> None:
        """llama.cpp expects of each architecture only the tensors that its published models have."""
        if found := [what for what, is_there in surprises.items() if is_there]:
            warn(f"llama.cpp cannot load a {self.architecture} with {' or '.join(found)}; gllm_ext can")

    def warn_if_only_we_apply(self, surprises: Mapping[str, object]) -> None:
        if found := [what for what, is_there in surprises.items() if is_there]:
            warn(f"llama.cpp ignores {' and '.join(found)} in this file; gllm_ext does not")


@dataclass(frozen=True)
class Family:
    architecture: str  # This is the value of `general.architecture`.
    model_types: tuple[str, ...]  # A file is of the first, unless `read` returns another.
    read: Callable[[ModelFile], ConfigDict]
    write: Callable[[ModelToSave], Keys]
    layout: Callable[[Any], Layout]  # It takes the transformers config.
    has_mtp: bool = False  # The last layers of a file may be there only for multi-token prediction.
    is_causal: bool = True
    outer_type: str | None = None  # transformers has an output layer only in the multimodal model of this type.
    suits: Callable[[Any], bool] = lambda config: True  # It decides between families that share a model type.
