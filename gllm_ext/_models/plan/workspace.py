"""Holds the memory of a step on a GPU. A graph has its own, since it remembers every address."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from gllm_ext._core.options import COMPUTE_DTYPES
from gllm_ext._models.plan.snapshot import UnplannableError

_DTYPES = {*COMPUTE_DTYPES, torch.uint8, torch.int32}


def check_weights(tensors: Sequence[Tensor], device: torch.device) -> None:
    if set(map(attrgetter("device"), tensors)) != {device}:
        raise UnplannableError("a weight is on another device")
    if not (all(map(Tensor.is_contiguous, tensors)) and _DTYPES.issuperset(map(attrgetter("dtype"), tensors))):
        raise UnplannableError("a weight has gaps, or an odd type")


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._tensors: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable, shape: tuple[int, ...], dtype: torch.dtype, *, is_zeroed: bool = False) -> Tensor:
        """Allocates at the first request. A later one may ask for fewer rows."""
        if (tensor := self._tensors.get(name)) is None:
            with torch.inference_mode(False):  # A graph that inference mode made may be replayed outside it.
                tensor = (torch.zeros if is_zeroed else torch.empty)(shape, dtype=dtype, device=self.device)
            self._tensors[name] = tensor
        return tensor if tensor.shape == shape else tensor[: shape[0]]

    def constant(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """Calls `make` at the first request, which comes before any capture."""
        if name not in self._tensors:
            self._tensors[name] = make()
        return self._tensors[name]
