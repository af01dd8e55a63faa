"""Sums the second moments of each matrix's inputs. Together they are as large as the model, so they stay on disk."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from gllm_ext._models.calibration.inputs import MeanSquares

_STRIP = 256  # Only strips of this many rows, up to the diagonal, are computed and stored.
# All later tokens attend to a sequence's first, so an error there counts as if it were in each of them.
_FIRST_TOKEN_WEIGHT = 1000
# Other texts have other correlations, and some of those in a short text are chance. Growing the diagonal weakens them.
_DAMPING, _DAMPING_FOR_FEW_TOKENS = 0.3, 4
_LARGEST_DAMPED = 1.5  # A column far above the median owes that to directions that all texts share.
_FLOOR = 1e-3  # Some columns are always zero.


@dataclass
class InputMoments:
    """Describes one input. Each chunk's first token is kept apart, since attention treats it like no other."""

    path: Path
    columns: int
    tokens: int = 0

    def add(self, x: Tensor, chunk_length: int) -> None:
        if len(x) % chunk_length == 0:  # Otherwise the layer has been given only some of the tokens.
            with self.path.with_suffix(".first").open("ab") as file:
                file.write(x[::chunk_length].cpu().contiguous().numpy().data)
            x = x.clone()
            x[::chunk_length] = 0
        with self.path.open("r+b" if self.tokens else "wb") as file:
            for rows in self._strips():
                strip = (x[:, rows].T @ x[:, : rows.stop]).cpu()
                if self.tokens:
                    strip += _read_strip(file, rows)
                    file.seek(-strip.nbytes, os.SEEK_CUR)
                file.write(strip.numpy().data)
        self.tokens += len(x)

    def read(self) -> tuple[Tensor, Tensor]:
        """Returns the sum of x x^T over all but the first tokens, and those as rows."""
        sums = torch.empty(self.columns, self.columns)
        with self.path.open("rb") as file:
            for rows in self._strips():
                strip = _read_strip(file, rows)
                sums[: rows.stop, rows] = strip.T
                sums[rows, : rows.stop] = strip
        path = self.path.with_suffix(".first")
        firsts = torch.from_numpy(np.fromfile(path, np.float32)) if path.exists() else torch.empty(0)
        return sums, firsts.view(-1, self.columns)

    def hessian(self) -> Tensor:
        """Returns the matrix under which feedback minimizes a weight's error. docs/internals/calibration.md has why."""
        sums, firsts = self.read()
        diagonal = sums.diagonal()
        typical = float(diagonal.median()) or float(diagonal.mean()) or 1.0
        # A first token that is far longer than the others is a massive activation, which has weight enough already.
        relative_squares = firsts.square().sum(1) / (float(diagonal.sum()) / self.tokens or 1.0)
        weights = (_FIRST_TOKEN_WEIGHT / relative_squares).clamp(1, _FIRST_TOKEN_WEIGHT)
        damping = _DAMPING + _DAMPING_FOR_FEW_TOKENS * self.columns / self.tokens
        diagonal += damping * diagonal.clamp(max=_LARGEST_DAMPED * typical) + _FLOOR * typical
        return sums.addmm_(firsts.T, firsts * weights[:, None]).div_(self.tokens)

    def _strips(self) -> Iterator[slice]:
        return (slice(start, min(start + _STRIP, self.columns)) for start in range(0, self.columns, _STRIP))


def _read_strip(file: Any, rows: slice) -> Tensor:
    strip = torch.empty(rows.stop - rows.start, rows.stop)
    if file.readinto(strip.numpy()) != strip.nbytes:
        raise OSError(f"the temporary file {file.name} has been cut short")
    return strip


class Moments(MeanSquares):
    """Matrices that multiply the same input, such as Q, K and V, share its moments. So do a projection's experts."""

    def __init__(self, model: Module, folder: Path, chunk_length: int) -> None:
        super().__init__(model)
        self._folder, self._chunk_length = folder, chunk_length
        self.inputs: dict[str, InputMoments] = {}  # by weight
        self._leaders: set[str] = set()  # These weights are the first to multiply their input.
        self._last: tuple[weakref.ref[Tensor], str] | None = None

    def before(self, name: str, x: Tensor, ids: Tensor | None) -> None:
        super().before(name, x, ids)
        if ids is not None and x.dim() == 3:  # Each expert has inputs of its own, and too few to tell correlations.
            return
        if name not in self.inputs:
            if self._last is not None and self._last[0]() is x:
                self.inputs[name] = self.inputs[self._last[1]]
            else:
                self.inputs[name] = InputMoments(self._folder / f"moments-{len(self.inputs)}", x.shape[-1])
                self._leaders.add(name)
        if name in self._leaders and x.numel():
            self._last = weakref.ref(x), name
            self.inputs[name].add(x.detach().reshape(-1, x.shape[-1]).float(), self._chunk_length)
