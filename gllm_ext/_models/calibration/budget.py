"""Chooses the format of each of a checkpoint's matrices, so that the saved model has a given size."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from gllm_ext._checkpoints.gguf.writer import gguf_size
from gllm_ext._checkpoints.stored import TORCH_DTYPES
from gllm_ext._formats.info import format_info
from gllm_ext._models.calibration.allocation import Option, allocate
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.export import Contents, contents_of_checkpoint
from gllm_ext._models.export.to_gguf import gguf_file_of
from gllm_ext._models.importance import file_tensors
from gllm_ext._models.load_weights import aliases_of, empty_model, match_tensors, packable_tensors
from gllm_ext._models.packing import Quantizers, Recipe, already_quantized
from gllm_ext._nn.mixes import Matrix, kept_in_floats

# A matrix chooses from the first list that fits its rows. ggml's newer formats would need a recent llama.cpp.
_CANDIDATES = (
    "iq1_s iq1_m iq2_xxs iq2_xs iq2_s q2_k iq3_xxs iq3_s q3_k iq4_xs q4_k q5_k q6_k q8_0",
    "iq4_nl q4_0 q4_1 q5_0 q5_1 q8_0",
)
_UNMEASURED_BITS = 4  # A matrix that the text did not reach, such as a vision tower's, gets at least so many.


@dataclass(frozen=True)
class Choice:
    format: str
    size: int  # in bytes
    divergence: float | None


class Budget:
    """`bits` is the file's size for each of its weights. In a folder, only the tensors count."""

    def __init__(self, checkpoint: Checkpoint, bits: float, *, is_gguf: bool, requantize: bool) -> None:
        self._checkpoint, self._bits, self._is_gguf = checkpoint, bits, is_gguf
        model = empty_model(checkpoint.config, checkpoint.path, torch.device("cpu"), torch.float32)
        if not model.can_generate():
            raise ValueError(f"a size is met by comparing predictions, but a {type(model).__name__} makes none")
        self.matrices = matrices = packable_tensors(model, match_tensors(model, checkpoint))
        aliases, tensors = aliases_of(model), file_tensors(model) if is_gguf else {}
        floats = kept_in_floats([Matrix(aliases[name], tensor.shape) for name, tensor in matrices.items()])

        self.candidates: dict[str, list[str]] = {}
        self._fixed: dict[str, str] = {}
        self._groups: dict[str, list[str]] = {}  # The members of each share a format.
        for name, tensor in matrices.items():
            if tensor.type not in TORCH_DTYPES and not requantize:
                raise already_quantized(tensor, f"{bits:g} bits")
            place = tensors.get(name)
            if is_gguf and place is None:  # The file has no vision tower.
                continue
            lists = (each.split() for each in _CANDIDATES)
            formats = next((each for each in lists if format_info(each[0]).divides(tensor.shape[-1])), None)
            if name in floats or (place is not None and place.rule.f32):
                self._fixed[name] = "f32"
            elif formats is None:
                self._fixed[name] = tensor.type if tensor.type in ("f16", "bf16") else "f16"
            elif place is not None and any(piece.transposed for piece in place.rule.pieces):
                self._fixed[name] = "q8_0"  # Its blocks run along the outputs, so its error cannot be measured here.
            else:
                self.candidates[name] = formats
                self._groups.setdefault((place and place.must_join) or name, []).append(name)

        self.smallest = self._contents({name: formats[0] for name, formats in self.candidates.items()})
        self._least, weights = self._size(self.smallest)
        self._limit = math.floor(bits * weights / 8)
        if self._least > self._limit:
            raise ValueError(
                f"{bits:g} bits for each weight is too few: in the smallest formats that fit its rows, this model "
                f"takes {math.ceil(800 * self._least / weights) / 100:.2f}"
            )

    def choose(self, divergences: Mapping[str, Mapping[str, float]]) -> dict[str, Choice]:
        options = {group: self._options(names, divergences) for group, names in self._groups.items()}
        budget = self._limit - self._least + sum(each[0].size for each in options.values())
        while True:
            chosen = allocate(options, budget)
            formats = {name: option.format for group, option in chosen.items() for name in self._groups[group]}
            # The file may pad, join or widen tensors, depending on their formats.
            if (excess := self._size(self._contents(formats))[0] - self._limit) <= 0:
                break
            if budget < 0:
                formats = {name: each[0] for name, each in self.candidates.items()}
                break
            budget = min(budget, sum(option.size for option in chosen.values())) - excess
        formats |= self._fixed
        return {
            name: Choice(formats[name], self._bytes(name, formats[name]), divergences.get(name, {}).get(formats[name]))
            for name in self.matrices
            if name in formats
        }

    def _options(self, names: list[str], divergences: Mapping[str, Mapping[str, float]]) -> list[Option]:
        def error(name: str, format: str) -> float:
            if name in divergences:
                return divergences[name][format]
            return float(format_info(format).bits_per_weight < max(self._bits, _UNMEASURED_BITS))

        return [
            Option(format, sum(self._bytes(name, format) for name in names), sum(error(name, format) for name in names))
            for format in self.candidates[names[0]]
        ]

    def _bytes(self, name: str, format: str) -> int:
        shape = self.matrices[name].shape
        return math.prod(shape[:-1]) * format_info(format).row_bytes(shape[-1])

    def _contents(self, formats: dict[str, str]) -> Contents:
        return contents_of_checkpoint(self._checkpoint, Recipe(formats=formats | self._fixed), Quantizers({}))

    def _size(self, contents: Contents) -> tuple[int, int]:
        """Returns the bytes and the number of weights."""
        if not self._is_gguf:
            weights = contents.weights.values()
            return sum(weight.nbytes for weight in weights), sum(weight.count for weight in weights)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Writing gives them.
            architecture, entries, tensors = gguf_file_of(contents)
        return gguf_size(architecture, entries, tensors), sum(math.prod(tensor.shape) for tensor in tensors)
