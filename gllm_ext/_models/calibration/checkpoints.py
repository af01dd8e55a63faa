"""Calibrates a checkpoint a layer at a time, and quantizes its weights with what was measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gllm_ext._checkpoints.staging import Staging
from gllm_ext._models.calibration.budget import Budget
from gllm_ext._models.calibration.hooks import observing
from gllm_ext._models.calibration.inputs import MeanSquares, progress_bar, run_to_output_layer
from gllm_ext._models.calibration.moments import Moments
from gllm_ext._models.calibration.sensitivity import Sensitivity
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.importance import Importance, column_importance, importance_of
from gllm_ext._models.packing import Quantizers, read_packed
from gllm_ext._models.streaming import StreamedModel
from gllm_ext._tensor.feedback import Feedback, takes_feedback
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import blame_weight, floats_of

# A batch reads the whole model once. The backward pass holds more for each token, the logits above all.
_FORWARD_TOKENS, _BACKWARD_TOKENS, _BACKWARD_LOGITS = 4096, 1024, 1 << 26


def importance_of_checkpoint(checkpoint: Checkpoint, chunks: Tensor, device: torch.device) -> Importance:
    streamed = StreamedModel(checkpoint, device)
    _run(streamed, chunks, squares := MeanSquares(streamed.model))
    return importance_of(streamed.model, squares.entries, *chunks.shape)


def feedback_quantizers(checkpoint: Checkpoint, chunks: Tensor, device: torch.device, folder: Path) -> Quantizers:
    """The result keeps its data in `folder`."""
    streamed = StreamedModel(checkpoint, device)
    _run(streamed, chunks, moments := Moments(streamed.model, folder, chunks.shape[1]))
    return FeedbackQuantizers(moments)


class FeedbackQuantizers(Quantizers):
    def __init__(self, moments: Moments) -> None:
        entries = moments.entries.items()
        super().__init__({name: column_importance(name, entry, name in moments.experts) for name, entry in entries})
        self._moments = moments
        self._latest: dict[tuple[Path, bool], Feedback] = {}  # Matrices that share an input follow each other.

    def quantize(
        self, name: str, label: str, weight: Tensor, format: str, order: Tensor | None = None
    ) -> QuantizedTensor:
        moments = self._moments.inputs.get(name)
        if moments is None or not moments.tokens or not takes_feedback(format):
            return super().quantize(name, label, weight, format, order)
        if order is not None and torch.equal(order, order.sort().values):
            order = None
        if (key := (moments.path, order is None)) not in self._latest:
            self._latest.clear()
            hessian = moments.hessian()
            self._latest[key] = Feedback(hessian if order is None else hessian[order[:, None], order])
        with blame_weight(label):
            return self._latest[key].quantize(weight, format, self._importance[name] if weight.dim() == 3 else None)


def measure_divergences(
    checkpoint: Checkpoint,
    chunks: Tensor,
    quantizers: Quantizers,
    budget: Budget,
    device: torch.device,
    folder: Path,
) -> dict[str, dict[str, float]]:
    """Returns the KL divergence that each weight would add in each of its candidate formats."""
    stored, candidates, sensitivity = budget.matrices, budget.candidates, Sensitivity(folder)

    def rounded(name: str, format: str, rows: Tensor) -> Tensor:
        if format == stored[name].type:  # It would be copied.
            return rows
        return quantizers.quantize(name, f"tensor {stored[name].name!r}", rows, format).dequantize()

    with progress_bar("Trying formats", sum(stored[name].shape[-1] for name in candidates)) as bar:
        for name, formats in candidates.items():
            weight = floats_of(
                read_packed(checkpoint, name, stored[name], None, Staging(), check=True, quantizers=quantizers)
            )
            sensitivity.sample(name, weight, {format: partial(rounded, name, format) for format in formats})
            bar.update(stored[name].shape[-1])
    streamed = StreamedModel(checkpoint, device)
    tokens = min(_BACKWARD_TOKENS, _BACKWARD_LOGITS // streamed.model.config.get_text_config().vocab_size)
    with _batches(streamed, chunks, tokens, "Measuring sensitivity", passes=2) as batches:
        for batch in batches:
            sensitivity.measure(streamed.model, batch)
    return sensitivity.divergences()


def _run(streamed: StreamedModel, chunks: Tensor, observer: MeanSquares) -> None:
    with observing(streamed.model, observer), _batches(streamed, chunks, _FORWARD_TOKENS, "Calibrating") as batches:
        for batch in batches:
            run_to_output_layer(streamed.model, batch)


@contextmanager
def _batches(
    streamed: StreamedModel, chunks: Tensor, tokens: int, what: str, passes: int = 1
) -> Iterator[Iterator[Tensor]]:
    """Splits the chunks into batches of about so many tokens, and shows progress as the layers run."""

    def batches() -> Iterator[Tensor]:
        for batch in chunks.split(max(tokens // chunks.shape[1], 1)):
            end = bar.n + len(batch)
            streamed.on_layer = partial(bar.update, len(batch) / (passes * streamed.layers + 1))
            yield batch
            bar.update(end - bar.n)

    with progress_bar(what, len(chunks)) as bar:
        yield batches()
