"""Picks tokens on a GPU. Its settings are data there, so one graph serves any."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gllm_ext._backends import backend_for
from gllm_ext._models.plan.sampling import Sampling
from gllm_ext._models.plan.workspace import Workspace

_SEEN, _SUPPRESSED = 1, 2  # These are the flags of csrc/cuda/ops/choice.h and csrc/metal/sample.metal.
_VEC_ELEMS = 8


class DeviceSampler(ABC):
    streams: Any
    """This is the back end's module of that name."""

    def __init__(self, workspace: Workspace, batch: int, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        # The rows have at least one spare column, which takes the flags of ids that are to be ignored.
        shape = batch, (vocabulary // _VEC_ELEMS + 1) * _VEC_ELEMS
        self._flags = workspace.get("flags", shape, torch.uint8)
        self._settings = workspace.get("settings", (6,), torch.float32)
        self._uniforms = workspace.get("uniforms", (batch,), backend_for(workspace.device).WIDEST_FLOAT)
        self._picked = workspace.get("picked", (batch,), torch.int64)
        self.next_ids = workspace.get("inputs", (batch,), torch.int64)

    def start(self, sampling: Sampling, history: Tensor, softcap: float = 0.0) -> None:
        """From here on, the kernel itself notes the tokens that it picks."""
        self._sampling, self._suppressed = sampling, list[int]()
        filters = sampling.temperature, min(sampling.top_k, self._vocabulary), sampling.top_p, sampling.min_p
        self.streams.upload([softcap, sampling.repetition_penalty, *filters], self._settings)
        self._flags.zero_()
        if sampling.repetition_penalty != 1:
            starts = self.streams.uploaded(sampling.penalty_starts, torch.int64, history.device)[:, None]
            is_late = torch.arange(history.shape[1], device=history.device) >= starts
            counts = is_late & (history >= 0) & (history < self._vocabulary)
            self._flags.scatter_(1, history.long().where(counts, self._vocabulary), _SEEN)

    def set_softcap(self, softcap: float) -> None:
        self.streams.upload([softcap], self._settings[:1])

    def prepare(self, length: int) -> None:
        """Comes before each pick. The text has `length` tokens so far."""
        if (suppressed := self._sampling.suppressed(length, self._vocabulary)) != self._suppressed:
            self._flags &= _SEEN
            for token in suppressed:
                self._flags[:, token] |= _SUPPRESSED
            self._suppressed = suppressed
        if self._sampling.temperature:
            self.streams.fill_uniform(self._uniforms)

    @abstractmethod
    def launch(self, logits: Tensor) -> None: ...

    def download(self) -> Any:
        """Its `wait` returns the tokens. A token is -1 where none could be sampled."""
        return self.streams.Download(self._picked)

    def force(self, rows: Sequence[bool], token: int) -> None:
        """Replaces what these rows feed to the next step."""
        self.next_ids.masked_fill_(self.streams.uploaded(rows, torch.bool, self.next_ids.device), token)
