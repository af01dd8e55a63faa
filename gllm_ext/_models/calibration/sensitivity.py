"""Measures how much KL divergence each matrix would add in each format.

To second order, an error E in a weight adds half the mean square of g . E x, where x is the matrix's input, and g the
gradient at its output of the log-probability of tokens drawn from the model. Quantizing every matrix in every format
would take too long. So the errors of a few rows stand for those of all, in proportion to each row's size.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gllm_ext._models.calibration.hooks import Observer, observing
from gllm_ext._models.calibration.inputs import run_model

_SAMPLED_ROWS = 64
_LOGITS_AT_ONCE = 1 << 22


class _Tap(torch.autograd.Function):
    """Passes `y` on, and shows its gradient to a function, along with tensors that it has kept."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, anchor: Tensor, show: Callable[..., None], *kept: Tensor | None) -> Tensor:
        ctx.show = show
        ctx.save_for_backward(*kept)
        return y.clone()  # The model may change it in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        kept = ctx.saved_tensors
        ctx.show(grad.float(), *kept)
        return grad, None, None, *[None] * len(kept)


class Sensitivity(Observer):
    """The sampled errors stay on disk, like the model."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._tokens = folder, 0
        self._samples: dict[str, tuple[Path, list[str]]] = {}
        self._sums: dict[str, Tensor] = {}
        self._anchor = torch.zeros((), requires_grad=True)  # No parameter asks for a gradient.
        self._generator = torch.Generator().manual_seed(0)

    def sample(self, name: str, weight: Tensor, quantizers: Mapping[str, Callable[[Tensor], Tensor]]) -> None:
        """Keeps the errors of some of a weight's rows. `quantizers` round rows to each format, and dequantize them."""
        rows = weight.flatten(0, -2)
        sizes = torch.cat([part.float().square().mean(1).sqrt() for part in rows.split(1024)])
        chosen = torch.randperm(len(rows), generator=self._generator)[:_SAMPLED_ROWS]
        exact, scale = rows[chosen].float(), sizes[chosen, None].clamp(min=torch.finfo(torch.float32).tiny)
        errors = torch.stack([(quantize(exact) - exact) / scale for quantize in quantizers.values()])
        self._samples[name] = self._folder / f"errors-{len(self._samples)}", list(quantizers)
        torch.save((errors, sizes.view(weight.shape[:-1])), self._samples[name][0])

    def measure(self, model: torch.nn.Module, ids: Tensor) -> None:
        with observing(model, self), torch.enable_grad():
            logits = run_model(model, ids).logits.flatten(0, -2)
            grad = torch.empty_like(logits)
            rows = max(_LOGITS_AT_ONCE // logits.shape[1], 1)
            for part, out in zip(logits.detach().split(rows), grad.split(rows), strict=True):
                probabilities = part.float().softmax(1)
                if not probabilities.isfinite().all():
                    raise ValueError("the model's logits hold NaN or infinity, so it cannot be calibrated")
                drawn = torch.multinomial(probabilities.cpu(), 1, generator=self._generator).to(part.device)
                out.copy_(probabilities.scatter_add_(1, drawn, probabilities.new_full(drawn.shape, -1)))
            logits.backward(grad)
        self._tokens += ids.numel()

    def divergences(self) -> dict[str, dict[str, float]]:
        """Returns the KL divergence for each token, by weight and format. A weight that was never used is left out."""
        return {
            name: dict(zip(self._samples[name][1], (sums / (2 * self._tokens)).tolist(), strict=True))
            for name, sums in self._sums.items()
        }

    def after(self, name: str, x: Tensor, ids: Tensor | None, y: Tensor) -> Tensor:
        return self._tapped(name, y, self._add_matmul, x.detach(), ids)

    def after_lookup(self, name: str, ids: Tensor, y: Tensor) -> Tensor:
        return self._tapped(name, y, self._add_lookup, ids)

    def _tapped(self, name: str, y: Tensor, add: Callable[..., Tensor], *kept: Tensor | None) -> Tensor:
        if name not in self._samples:
            return y
        tapped: Tensor = _Tap.apply(y, self._anchor, partial(self._add, name, add), *kept)
        return tapped

    def _add(self, name: str, add: Callable[..., Tensor], grad: Tensor, *kept: Tensor | None) -> None:
        errors, sizes = (each.to(grad.device) for each in torch.load(self._samples[name][0]))
        squares = add(errors.flatten(0, 1).T, sizes, grad, *kept).view(len(errors), -1).mean(1).cpu().double()
        if not squares.isfinite().all():
            raise ValueError(f"the gradient at {name} holds NaN or infinity, so its sensitivity cannot be measured")
        self._sums[name] = self._sums.get(name, 0) + squares

    @staticmethod
    def _add_matmul(errors: Tensor, sizes: Tensor, grad: Tensor, x: Tensor, ids: Tensor | None) -> Tensor:
        """Returns a sum of squares for each sampled row. `errors` has those rows as its columns."""
        changes = x.float() @ errors
        if ids is not None:
            weights = (grad * sizes[ids]).square().sum(2)
            return (weights if x.dim() == 3 else weights.sum(1)).flatten() @ changes.flatten(0, -2).square()
        # A sequence's tokens are summed before squaring, since their effects may add up or cancel, as in attention.
        sequences = len(x) if x.dim() > 2 else 1
        pairs = zip(grad.reshape(sequences, -1, len(sizes)), changes.view(sequences, -1, errors.shape[1]), strict=True)
        return torch.stack([sizes.square() @ (each.T @ change).square_() for each, change in pairs]).sum(0)

    @staticmethod
    def _add_lookup(errors: Tensor, sizes: Tensor, grad: Tensor, ids: Tensor) -> Tensor:
        rows, places = ids.flatten().unique(return_inverse=True)
        by_row = grad.new_zeros(len(rows), len(errors)).index_add_(0, places, grad.flatten(0, -2))
        return sizes[rows].square() @ (by_row @ errors).square_()
