"""Opens an mmproj file, in which llama.cpp keeps a model's vision tower and its projector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor

from gllm_ext._checkpoints.gguf.reader import index_gguf
from gllm_ext._checkpoints.stored import TORCH_DTYPES, Stored, StoredResult, check_shape
from gllm_ext._core.text import abridged
from gllm_ext._models.config import check_size
from gllm_ext._models.gguf.family import ConfigDict
from gllm_ext._models.gguf.metadata import Metadata
from gllm_ext._tensor.weights import floats_of

_AUDIO_TENSORS = ("a.", "mm.a.")
# The first are for other towers, and the tensors show the sizes. Some towers have no use for the last ones.
_HARMLESS_KEYS = (
    *("has_*", "audio.*", "projector_type", "vision.embedding_length", "vision.feed_forward_length"),
    *("vision.block_count", "vision.attention.head_count", "vision.image_size"),
)


@dataclass(frozen=True)
class Tower:
    """Says what an mmproj file adds to a language model, in transformers' terms."""

    model_type: str
    settings: ConfigDict  # These go into the vision-language model's config.
    names: Mapping[str, str]  # This gives the tensor of each parameter that the tower may have.
    special_tokens: Mapping[str, str]  # The keys are attributes of the tokenizer.
    processor: ConfigDict  # This is what processor_config.json would hold.
    text_settings: ConfigDict = field(default_factory=dict)


class Mmproj:
    def __init__(self, path: Path) -> None:
        values, tensors = index_gguf(path)
        self.metadata = metadata = Metadata(path, values)
        if metadata.architecture != "clip":
            raise metadata.error(f"it is no mmproj file, but a model of architecture {metadata.architecture!r:.60}")
        if not metadata.get("clip.has_vision_encoder", bool, False):
            raise metadata.error("this mmproj file holds no vision tower")
        # A file that also has an audio tower gives each tower's type apart.
        self.type = metadata.get("clip.vision.projector_type", str, "") or metadata.require("clip.projector_type", str)
        self.tensors: dict[str, Stored] = {
            name: tensor for name, tensor in tensors.items() if not name.startswith(_AUDIO_TENSORS)
        }
        self.has_audio = len(self.tensors) < len(tensors)

    def size(self, key: str, default: int | None = None) -> int:
        return self.metadata.size(f"clip.vision.{key}", default)

    def shape(self, name: str, dimensions: int) -> tuple[int, ...]:
        if name not in self.tensors:
            raise self.metadata.error(f"tensor {name!r} is missing")
        if len(shape := self.tensors[name].shape) != dimensions:
            raise self.metadata.error(f"tensor {name!r} has shape {list(shape)}, but needs {dimensions} dimensions")
        return shape

    def encoder(self) -> ConfigDict:
        """Returns the sizes of the tower's transformer."""
        layers, width, heads = map(self.size, ("block_count", "embedding_length", "attention.head_count"))
        if layers > len(self.tensors):
            raise self.metadata.error(f"it declares {layers} layers, but holds {len(self.tensors)} tensors")
        check_size(self.metadata.path, "num_hidden_layers", layers)
        if width % heads:
            raise self.metadata.error(f"{heads} attention heads cannot share {width} dimensions evenly")
        return {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "num_attention_heads": heads,
            "intermediate_size": self.size("feed_forward_length"),
            "patch_size": self.size("patch_size"),
        }

    def epsilon(self) -> float:
        if not 0 <= (epsilon := self.metadata.require("clip.vision.attention.layer_norm_epsilon", float)) <= 1:
            raise self.metadata.error(f"its norms' epsilon must be from 0 to 1, not {epsilon}")
        return epsilon

    def normalization(self) -> ConfigDict:
        """Returns the image processor's settings for it."""
        mean, std = (self.metadata.array(f"clip.vision.image_{key}", float) for key in ("mean", "std"))
        if len(mean) != 3 or len(std) != 3 or not all(abs(x) < 1e6 for x in mean + std) or min(std) <= 0:
            raise self.metadata.error(
                f"it needs a mean and a positive deviation for each of 3 colours, but has {mean!r:.60} and {std!r:.60}"
            )
        return {"image_mean": mean, "image_std": std, "do_normalize": (mean, std) != ([0] * 3, [1] * 3)}

    def undo(
        self, names: Sequence[str], stored: Sequence[int], shape: Sequence[int], compute: Callable[..., Tensor]
    ) -> None:
        """Puts the parameter that the converter started from in the place of the tensors, under the first name.

        Each tensor has the shape `stored`. `compute` takes their floats, and returns the values of one of `shape`.
        """
        for name in names:
            self.shape(name, len(stored))
            check_shape(self.tensors[name], stored)
        sources = tuple(self.tensors.pop(name) for name in names)
        if any(each.type in TORCH_DTYPES and not TORCH_DTYPES[each.type].is_floating_point for each in sources):
            raise self.metadata.error(f"tensor {names[0]!r} holds integers, not weights")
        is_16_bit = len(stored) > 1 and {each.type for each in sources} in ({"f16"}, {"bf16"})
        kind = sources[0].type if is_16_bit else "f32"

        def read(*values: Tensor) -> Tensor:
            return compute(*(floats_of(value).to(TORCH_DTYPES[kind]) for value in values)).reshape(shape)

        self.tensors[names[0]] = StoredResult(names[0], kind, tuple(shape), sources, read)

    def check_unread_keys(self) -> None:
        neutral: dict[str, Any] = {"use_gelu": True, "use_silu": False}
        refused = [
            f"{f'clip.{key}'!r:.100} = {value!r:.40}"
            for key, value in self.metadata.unread().items()
            if not any(fnmatchcase(key, pattern) for pattern in _HARMLESS_KEYS) and value != neutral.get(key)
        ]
        if refused:
            raise self.metadata.error(
                f"settings that may change the model's results are not supported: {abridged(refused, 8)}"
            )


def module_names(modules: Mapping[str, str]) -> dict[str, str]:
    """Takes the names of modules, and returns those of their weights and biases."""
    return {f"{ours}.{kind}": f"{theirs}.{kind}" for ours, theirs in modules.items() for kind in ("weight", "bias")}


def in_each_layer(stack: str, layers: int, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{stack}.{n}.{ours}": f"v.blk.{n}.{theirs}" for n in range(layers) for ours, theirs in names.items()}
