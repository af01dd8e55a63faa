"""Keeps a model's KV cache with the tokens that it holds, and computes only what a new text does not share."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from gllm_ext._models.plan.arguments import CACHE
from gllm_ext._models.plan.forward import base_of
from gllm_ext._models.plan.generation import capped, runner_with_head
from gllm_ext._models.plan.paged_layer import PagedLayer
from gllm_ext._models.plan.runner import Runner
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.runtime.rotary_lock import has_changing_frequencies


def obstacle_to_steps(model: Any) -> str:
    """Says what a model lacks to have a Context, if anything.

    Such a model may need more than ids and a cache, which only its own `generate` knows.
    """
    if base_of(model) is None:
        return f"a family with a plan, not {model.config.model_type!r}"
    if any(map(has_changing_frequencies, model.modules())):
        return "RoPE frequencies that do not change with the length, as those of dynamic RoPE and LongRoPE do"
    return ""


def shared_length(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    return shorter if first[:shorter] == second[:shorter] else len(os.path.commonprefix([first, second]))  # type: ignore[type-var]  # noqa: RUF071


class Context:
    _ids: list[int]
    _cache: Any
    _drafts: int  # The last call had so many. It is negative while a change is under way.

    def __init__(self, model: Any) -> None:
        self._model, like = model, torch.empty(0, device=model.device)
        self._runner: Runner | None = None
        self.is_exact = False
        """If it is true, drafts get exactly the logits of plain decoding."""
        with suppress(UnplannableError), torch.no_grad():
            Runner(base_of(model), None, like)
            self.is_exact = like.is_cpu
            self._runner = runner_with_head(model, like)
        self._saved: tuple[list[int], Any] = [], DynamicCache(config=model.config)
        self._restore()
        # A sliding window or a recurrence can take back only the drafts that it was told of.
        self._keeps_all = all(type(layer) in (DynamicLayer, PagedLayer) for layer in self._cache.layers)
        self.computed = 0
        """This counts the tokens that have gone through the model."""

    def logits(self, ids: list[int], drafts: Sequence[int] = (), outputs: int = 1) -> Tensor:
        """Returns f32 logits for the last `outputs` tokens of the text and its drafts."""
        text, was_recording = [*ids, *drafts], self._drafts != 0
        self._rewind(text[: len(text) - outputs if self._keeps_all else min(len(text) - outputs, len(ids))])
        new = torch.tensor([text[len(self._ids) :]], device=self._model.device)
        if drafts and not self._keeps_all:
            self._cache.activate_past_recording(recurrent_states_to_keep=len(drafts))
        if self._runner is not None and (drafts or was_recording) and not self._keeps_all:
            self._runner.close()
        past, self._ids = len(self._ids), [-1]  # After an error, the cache fits no text.
        self._drafts = -1
        if self._runner is None:
            logits = self._model(new, **{CACHE: self._cache}, use_cache=True, logits_to_keep=outputs).logits
        else:
            rope = self._runner.rope_tables(torch.arange(past, len(text), device=new.device)[None])
            logits = capped(self._model, self._runner.run(new, self._cache, (0,), rope, outputs, outputs - 1))
        self._ids, self._drafts = text, len(drafts)
        self.computed += len(text) - past
        return logits[0, -outputs:].float()  # type: ignore[no-any-return]

    def save(self, ids: list[int]) -> None:
        """Makes sure that the cache can come back to this text, whatever follows it."""
        is_passed = shared_length(self._ids, ids) == len(ids) or self._saved[0] == ids
        if not self._keeps_all and ids and not is_passed:
            self.logits(ids)
            self._saved = ids, copy.deepcopy(self._cache)

    def _rewind(self, text: list[int]) -> None:
        """Leaves the cache with as much of the text as it can, and nothing else."""
        kept = shared_length(self._ids, text)
        excess = len(self._ids) - kept
        if self._drafts < 0 or not kept or (excess > self._drafts and not self._keeps_all):
            if shared_length(self._saved[0], text) < len(self._saved[0]):
                self._saved = [], DynamicCache(config=self._model.config)
            self._restore()
        elif excess or (self._drafts and not self._keeps_all):
            self._drafts = -1
            self._cache.crop(-excess)
            for layer in self._cache.layers:
                if hasattr(layer, "record_past"):
                    layer.record_past = False
            self._ids, self._drafts = self._ids[:kept], 0

    def _restore(self) -> None:
        self._ids, self._cache = copy.deepcopy(self._saved)
        self._drafts = 0
