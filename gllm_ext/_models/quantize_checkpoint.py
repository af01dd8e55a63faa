"""Quantizes a checkpoint into a file or a folder, without holding the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gllm_ext._checkpoints.atomic import scratch_folder
from gllm_ext._checkpoints.gguf.reader import is_gguf_name
from gllm_ext._models.calibration.budget import Budget, Choice
from gllm_ext._models.calibration.checkpoints import feedback_quantizers, measure_divergences
from gllm_ext._models.calibration.tuning import MIN_STEPS, tuner
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.export import check_writable, contents_of_checkpoint, write_model
from gllm_ext._models.importance import Importance, importance_by_weight
from gllm_ext._models.load_weights import empty_model, match_tensors
from gllm_ext._models.packing import Quantizers, Recipe

_HELD_OUT_SHARE, _MAX_HELD_OUT_TOKENS = 4, 4096


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    path: Path
    importance: Importance | None
    device: torch.device
    requantize: bool
    overwrite: bool

    def to_format(self, format: str, chunks: Tensor | None) -> list[str]:
        """Returns each matrix's format. `chunks` is the calibration text, as `[chunks, tokens]` ids."""
        is_weighted = chunks is not None or self.importance is not None
        recipe = Recipe(format, is_weighted=is_weighted, requantize=self.requantize)
        if chunks is None:
            return self._write(recipe, self._plain_quantizers())
        check_writable(
            lambda: contents_of_checkpoint(self.checkpoint, recipe, Quantizers({})), self.path, self.overwrite
        )
        with scratch_folder(self.path) as folder:
            fitted, held_out = split_chunks(chunks)
            quantizers = feedback_quantizers(self.checkpoint, fitted, self.device, folder)
            return self._write(recipe, quantizers, tuner(self.checkpoint, held_out, self.device, folder))

    def to_size(
        self, bits: float, text: Callable[[], Tensor], report: Callable[[Mapping[str, Choice]], None]
    ) -> list[str]:
        """Whatever can be refused is refused before `text` is called, since sampling and calibrating take long."""
        budget = Budget(self.checkpoint, bits, is_gguf=is_gguf_name(self.path.name), requantize=self.requantize)
        check_writable(lambda: budget.smallest, self.path, self.overwrite)
        quantizers, chunks = self._plain_quantizers(), text()
        fitted, held_out = split_chunks(chunks) if self.importance is None else (chunks, chunks)
        with scratch_folder(self.path) as folder:
            if self.importance is None:
                quantizers = feedback_quantizers(self.checkpoint, fitted, self.device, folder)
            divergences = measure_divergences(self.checkpoint, held_out, quantizers, budget, self.device, folder)
            report(choices := budget.choose(divergences))
            recipe = Recipe(formats={name: choice.format for name, choice in choices.items()})
            return self._write(recipe, quantizers, tuner(self.checkpoint, held_out, self.device, folder))

    def _plain_quantizers(self) -> Quantizers:
        if self.importance is None:
            return Quantizers({})
        model = empty_model(self.checkpoint.config, self.checkpoint.path, torch.device("cpu"), torch.float32)
        match_tensors(model, self.checkpoint)
        return Quantizers(importance_by_weight(self.importance, model))

    def _write(self, recipe: Recipe, quantizers: Quantizers, finish: Callable[[Path], None] | None = None) -> list[str]:
        contents = contents_of_checkpoint(self.checkpoint, recipe, quantizers)
        write_model(contents, self.path, progress=True, overwrite=self.overwrite, finish=finish)
        return [weight.format for weight in contents.weights.values() if len(weight.shape) > 1]


def split_chunks(chunks: Tensor) -> tuple[Tensor, Tensor]:
    """Sets aside evenly spaced chunks to compare formats and to tune on. Feedback looks too good on its own text.

    Long ones are cut short, so that there are enough of them for tuning's steps.
    """
    count = max(min(len(chunks) // _HELD_OUT_SHARE, max(_MAX_HELD_OUT_TOKENS // chunks.shape[1], MIN_STEPS)), 1)
    is_held_out = torch.zeros(len(chunks), dtype=torch.bool)
    is_held_out[(2 * torch.arange(count) + 1) * len(chunks) // (2 * count)] = True
    return chunks[~is_held_out] if len(chunks) > 1 else chunks, chunks[is_held_out, : _MAX_HELD_OUT_TOKENS // count]
