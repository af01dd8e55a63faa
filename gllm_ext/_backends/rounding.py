"""Rounds activations ahead of the kernels that do not round them themselves."""

from typing import Protocol

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._formats import kept_layout

_WITHOUT_GROUPS = ("squeeze3", "squeeze4")


class Rounder(Protocol):
    def round_activations(self, x: Tensor, precision: str, run: int, out: Tensor) -> None:
        """Of contiguous `[..., columns]` tensors, each of any float type. A token's last run may be short."""


def run_length(precision: str, layout: str) -> int:
    """How many activations share a scale when they meet a weight in that layout."""
    kept = kept_layout(layout) or layout
    return _native.run_length(precision, "f32" if kept in _WITHOUT_GROUPS else kept, kept != layout)


def rounded(backend: Rounder, x: Tensor, precision: str, layout: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that stand for `x` in a product. `precision` is not "auto"."""
    out = x.new_empty(x.shape, dtype=dtype)
    backend.round_activations(x.contiguous(), precision, run_length(precision, layout), out)
    return out
