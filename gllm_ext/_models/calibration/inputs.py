"""Runs a model over a text, and sums the squares of each matrix's inputs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from gllm_ext._checkpoints.imatrix import Entry
from gllm_ext._models.calibration.hooks import Observer, observing
from gllm_ext._models.importance import Importance, importance_of
from gllm_ext._nn.convert import named_weights


class _FinishedError(Exception):
    """The output layer has its input. Its logits would only take time and memory."""


class MeanSquares(Observer):
    def __init__(self, model: Module) -> None:
        self.experts = {names[0]: len(weight) for weight, names in named_weights(model).items() if weight.dim() == 3}
        self._totals: dict[str, Entry] = {}

    def before(self, name: str, x: Tensor, ids: Tensor | None) -> None:
        squares = x.detach().float().square()
        if ids is None:
            squares = squares.reshape(-1, x.shape[-1])
            sums, counts = squares.sum(0, keepdim=True), squares.new_full((1,), len(squares))
        else:
            sums = squares.new_zeros(self.experts[name], x.shape[-1])
            for slot in range(ids.shape[1]):
                sums.index_add_(0, ids[:, slot], squares[:, slot] if x.dim() == 3 else squares)
            counts = ids.flatten().bincount(minlength=len(sums)).float()
        if not sums.isfinite().all():
            raise ValueError(f"the inputs of {name} hold NaN or infinity, so the model cannot be calibrated")
        earlier = self._totals.get(name, (0, 0))
        self._totals[name] = Entry(earlier[0] + sums.cpu(), earlier[1] + counts.cpu())

    @property
    def entries(self) -> dict[str, Entry]:
        if not self._totals:
            raise ValueError("the model called no Linear, Conv1D or expert layer, so there is nothing to calibrate")
        return self._totals


def calibrate(model: Module, token_ids: Iterable[Tensor], *, progress: bool = False) -> Importance:
    """Runs a model over a text, and measures how much each input column of its matrices matters.

    Args:
        model: any module that takes `[1, tokens]` ids, with float or packed weights. It is left as it was.
        token_ids: 1-D tensors, each a piece of text that fits the model's context.
        progress: whether to show a progress bar, if standard error is a terminal.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    from gllm_ext._models.parallel.modules import ShardedLinear

    if any(isinstance(module, ShardedLinear) for module in model.modules()):
        raise ValueError("a sharded model cannot be calibrated, since each rank sees only some of the columns")
    chunks = list(_checked(token_ids, model))
    if not chunks:
        raise ValueError("the calibration text is empty: token_ids holds no tokens")
    squares, tokens = MeanSquares(model), sum(map(len, chunks))
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        bar = stack.enter_context(progress_bar("Calibrating", tokens, progress))
        stack.enter_context(observing(model, squares))
        for chunk in chunks:
            run_to_output_layer(model, chunk[None])
            bar.update(len(chunk))
    return importance_of(model, squares.entries, len(chunks), max(map(len, chunks)))


def progress_bar(what: str, total: float, is_shown: bool = True) -> Any:
    """It shows the share that is done and the time left."""
    layout = "{l_bar}{bar}| {elapsed} elapsed, {remaining} left"
    return tqdm(desc=what, total=total, bar_format=layout, smoothing=0, leave=False, disable=None if is_shown else True)


def run_model(model: Any, ids: Tensor, **options: Any) -> Any:
    ids = ids.to(next((weight.device for weight in model.parameters() if not weight.is_meta), ids.device))
    if not hasattr(config := getattr(model, "config", None), "get_text_config"):
        return model(ids)
    if getattr(config, "is_encoder_decoder", False):
        options["decoder_input_ids"] = ids
    return model(input_ids=ids, use_cache=False, **options)


@torch.no_grad()
def run_to_output_layer(model: Any, ids: Tensor) -> None:
    """Observers must be in place already, so that they see that layer's input first."""

    def finish(*_: Any) -> None:
        raise _FinishedError

    with ExitStack() as stack, suppress(_FinishedError):
        if (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
            stack.enter_context(head.register_forward_pre_hook(finish))
        run_model(model, ids)


def _checked(token_ids: Iterable[Tensor], model: Any) -> Iterator[Tensor]:
    embedding = None
    with suppress(AttributeError, NotImplementedError):
        embedding = model.get_input_embeddings()
    count = getattr(embedding, "num_embeddings", None)
    for ids in token_ids:
        if not isinstance(ids, Tensor) or ids.dim() != 1 or ids.dtype not in (torch.int32, torch.int64):
            given = f"{ids.dtype} of shape {list(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
            raise TypeError(f"token_ids must hold 1-D tensors of int32 or int64, not {given}")
        if count is not None and len(bad := ids[(ids < 0) | (ids >= count)]):
            raise ValueError(f"token_ids holds {int(bad[0])}, but the model has {count} tokens")
        if len(ids):
            yield ids.long()
