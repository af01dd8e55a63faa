"""Tunes one factor for each quantized matrix, so that the whole model's predictions come closer to the float model's.

Rounding leaves each matrix's outputs a little too large or too small, in a way that no single layer's error shows. The
factor goes into the blocks' scales, so the file keeps its size and its formats.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._checkpoints.stored import Stored, StoredParts, StoredTensor
from gllm_ext._formats.info import format_info
from gllm_ext._models.calibration.hooks import Observer, observing
from gllm_ext._models.calibration.inputs import progress_bar, run_model
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.from_gguf import gguf_checkpoint
from gllm_ext._models.from_safetensors import safetensors_checkpoint
from gllm_ext._models.streaming import StreamedModel
from gllm_ext._tensor.feedback import takes_feedback

MIN_STEPS = 8  # Each chunk gives one step. With fewer, chance would decide the factors.
# The best factors differ from 1 in proportion to the weights' errors, and so to the square root of the divergence.
_RATE = 0.01
_NOT_TUNED = ("mxfp4", "q8_1", "q8_k")  # Their scales are not f16, or they also store sums of their weights.
_RUN_BLOCKS = 1 << 18


class _Factors(Observer):
    def __init__(self, names: list[str], device: torch.device) -> None:
        self.changes = {name: torch.zeros((), device=device, requires_grad=True) for name in names}

    def after(self, name: str, x: Tensor, ids: Tensor | None, y: Tensor) -> Tensor:
        # In 16 bits, one plus a small change would round to one.
        return (y.float() * (1 + self.changes[name])).to(y.dtype) if name in self.changes else y


def tuner(reference: Checkpoint, chunks: Tensor, device: torch.device, folder: Path) -> Callable[[Path], None] | None:
    """Returns a function that tunes a saved model in place, or None if there are too few predictions to tune on.

    The reference's predictions are kept in `folder`.
    """
    if len(chunks) < MIN_STEPS or not (model := StreamedModel(reference, device).model).can_generate():
        return None
    files = [folder / f"predictions-{number}" for number in range(len(chunks))]
    with torch.no_grad(), progress_bar("Predicting", len(chunks)) as bar:
        for chunk, file in zip(chunks, files, strict=True):
            torch.save(run_model(model, chunk[None]).logits[0].float().log_softmax(1).half().cpu(), file)
            bar.update()
    return lambda path: _tune(path, dict(zip(files, chunks, strict=True)), device)


def _tune(path: Path, chunks: Mapping[Path, Tensor], device: torch.device) -> None:
    checkpoint = safetensors_checkpoint(path, vision=False) if path.is_dir() else gguf_checkpoint(path)
    streamed = StreamedModel(checkpoint, device, precision="auto")
    # A bias is added before a hook sees the output, and would be scaled with it.
    biased = {name.removesuffix("bias").rstrip("._") for name in streamed.stored if name.endswith("bias")}
    blocks = {
        name: place
        for name, tensor in streamed.streamed.items()
        if name.removesuffix(".weight") not in biased and (place := _blocks_of(tensor)) is not None
    }
    if not blocks:
        return
    factors = _Factors(list(blocks), device)
    optimizer, total = torch.optim.Adam(factors.changes.values(), betas=(0.5, 0.99)), 0.0
    with observing(streamed.model, factors), torch.enable_grad(), progress_bar("Tuning", len(chunks)) as bar:
        for step, (file, chunk) in enumerate(chunks.items()):
            total += _backward(run_model(streamed.model, chunk[None]).logits[0], torch.load(file).to(device))
            if not math.isfinite(total):
                raise ValueError("the quantized model's logits hold NaN or infinity")
            rate = _RATE * math.sqrt(max(total, 0) / (step + 1)) * (1 - 0.8 * step / len(chunks))
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
            bar.update()
    for name, change in factors.changes.items():
        _rescale(blocks[name], streamed.streamed[name].type, 1 + change.item())


def _backward(logits: Tensor, expected: Tensor) -> float:
    """Returns the mean KL divergence. Its gradient is the difference of the probabilities, which takes less memory."""
    grad, total = torch.empty_like(logits), 0.0
    for ours, theirs, out in zip(logits.detach().split(64), expected.split(64), grad.split(64), strict=True):
        log_q, log_p = ours.float().log_softmax(1), theirs.float().log_softmax(1)
        total += float((log_p.exp() * (log_p - log_q)).where(~log_p.isneginf(), 0).sum())
        out.copy_((log_q.exp() - log_p.exp()) / len(logits))
    if logits.requires_grad:
        logits.backward(grad)
    return total / len(logits)


def _blocks_of(tensor: Stored) -> StoredTensor | None:
    """Returns a matrix's blocks, if they lie in one piece and their scales can take a factor."""
    place = tensor.parts.get("blocks") if isinstance(tensor, StoredParts) else tensor
    if not isinstance(place, StoredTensor) or not takes_feedback(tensor.type) or tensor.type in _NOT_TUNED:
        return None
    return place


def _rescale(place: StoredTensor, format: str, factor: float) -> None:
    run, end = _RUN_BLOCKS * format_info(format).block_bytes, place.offset + place.nbytes
    with place.path.open("r+b") as file:
        for start in range(place.offset, end, run):
            file.seek(start)
            data = bytearray(file.read(min(run, end - start)))
            _native.rescale_blocks(torch.frombuffer(data, dtype=torch.uint8), format, factor)
            file.seek(start)
            file.write(data)
