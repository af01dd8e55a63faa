"""Picks the tokens of one answer, so that answers with different settings can share a batch."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gllm_ext._core.errors import Error
from gllm_ext._tensor import ops


@dataclass(frozen=True)
class Settings:
    temperature: float = 0.0  # 0 stands for greedy decoding.
    top_k: int = 0  # 0 stands for all.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # As in transformers, it covers the prompt too.
    presence_penalty: float = 0.0  # As in OpenAI's API, these two cover only the answer.
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class Picker:
    """Each token takes one random number, so drafts and other answers do not change what a seed gives."""

    def __init__(self, settings: Settings, prompt: Sequence[int], model: Any, grammar: Any = None) -> None:
        """`grammar` is a `Grammar`, which this uses up."""
        self._settings, self._prompt, self._grammar = settings, prompt, grammar
        self._counts = Counter[int]()
        self._bias = {**settings.logit_bias, **dict.fromkeys(model.generation_config.suppress_tokens or (), -math.inf)}
        self._generator = torch.Generator(model.device)
        if settings.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(settings.seed % 2**64)

    def __call__(self, logits: Tensor) -> int:
        """Takes a row of f32, which it may overwrite."""
        if not logits.amax().isfinite():  # The maximum is NaN if any logit is.
            count = len(self._prompt) + self._counts.total()
            raise Error(f"the model's logits after {count} tokens hold NaN or infinity")
        self._penalize(logits)
        if self._grammar is not None:
            self._grammar.mask(logits)
        settings = self._settings
        filters = {"top_k": settings.top_k or None, "top_p": settings.top_p, "min_p": settings.min_p}
        token = int(ops.sample(logits[None], temperature=settings.temperature, generator=self._generator, **filters))  # type: ignore[arg-type]
        if token < 0:
            raise Error("the settings rule out every token")
        self._counts[token] += 1
        if self._grammar is not None:
            self._grammar.accept(token)
        return token

    def _penalize(self, logits: Tensor) -> None:
        settings, counts = self._settings, self._counts
        if (penalty := settings.repetition_penalty) != 1:
            seen = torch.tensor([*{*self._prompt, *counts}], device=logits.device)
            logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        added = {token: bias for token, bias in self._bias.items() if 0 <= token < len(logits)}
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in counts.items():
                added[token] = added.get(token, 0) - settings.presence_penalty - count * settings.frequency_penalty
        if added:
            logits[list(added)] += logits.new_tensor(list(added.values()))
