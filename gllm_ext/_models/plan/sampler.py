"""Picks tokens as `generate` would, with its commonest logits processors done natively."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as hf

from gllm_ext import _native
from gllm_ext._backends import backend_of
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.metal import backend as metal
from gllm_ext._models.plan.cuda.sampler import CudaSampler
from gllm_ext._models.plan.device_sampler import DeviceSampler
from gllm_ext._models.plan.metal.sampler import MetalSampler
from gllm_ext._models.plan.sampling import Sampling
from gllm_ext._models.plan.workspace import Workspace
from gllm_ext._models.runtime import stock

# The native code applies these in this order, which is the one in which `generate` lists them.
_NATIVE = (
    hf.RepetitionPenaltyLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.TemperatureLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.MinPLogitsWarper,
)
_FILTERS = _NATIVE[3:]
_ON_DEVICE: dict[object, type[DeviceSampler]] = {cuda: CudaSampler, metal: MetalSampler}


class Sampler:
    def __init__(self, processors: Any, *, do_sample: bool, shows_scores: bool) -> None:
        """The longest tail of the list that the native code knows is left to it, and the rest runs in Python."""
        self._in_python = processors
        native: dict[type, Any] = {}
        if type(processors) is hf.LogitsProcessorList and not shows_scores:
            self._in_python = rest = hf.LogitsProcessorList(processors)
            for kind in reversed(_NATIVE):
                if rest and type(rest[-1]) is kind and (do_sample or kind not in _FILTERS) and _is_usual(rest[-1]):
                    native[kind] = rest.pop()

        penalty = native.get(hf.RepetitionPenaltyLogitsProcessor)
        ignored = getattr(penalty, "prompt_ignore_length", None)
        min_lengths = [
            (getattr(each, "min_length", None) or _length_after(each), each.eos_token_id.flatten().tolist())
            for kind, each in native.items()
            if kind in (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor)
        ]
        defaults = {"temperature": float(do_sample), "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        filters: Any = [
            getattr(native.get(kind), name, default)
            for kind, (name, default) in zip(_FILTERS, defaults.items(), strict=True)
        ]
        starts = ignored.flatten().tolist() if isinstance(ignored, Tensor) else [ignored or 0]
        self.sampling = Sampling(getattr(penalty, "penalty", 1.0), starts, min_lengths, *filters)
        self.is_native = not self._in_python

    def scores(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Applies the processors that run in Python. That is all of them, if the scores are to be shown."""
        return self._in_python(ids, logits) if self._in_python else logits

    def skip_a_draw(self, logits: Tensor) -> None:
        """A GPU that runs ahead draws once too often. Doing likewise leaves the generator in the same state."""
        if (backend := backend_of(logits)) in _ON_DEVICE and self.sampling.temperature:
            _ON_DEVICE[backend].streams.fill_uniform(logits.new_empty(len(logits), dtype=backend.WIDEST_FLOAT))

    def pick(self, ids: Tensor, scores: Tensor, *, may_overwrite: bool) -> list[int]:
        if on_device := _ON_DEVICE.get(backend_of(scores)):
            sampler = on_device(Workspace(scores.device), *scores.shape)
            sampler.start(self.sampling, ids)
            sampler.prepare(ids.shape[1])
            sampler.launch(scores.float().contiguous())
            return checked(sampler.download().wait())

        if self._in_python or not may_overwrite:  # A processor may keep what it returns.
            scores = scores.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        penalty, starts, min_lengths, temperature, top_k, top_p, min_p = self.sampling
        if penalty != 1:
            _native.penalize_repetition(scores, ids.long().contiguous(), starts * (len(ids) // len(starts)), penalty)
        if min_lengths and (suppressed := self.sampling.suppressed(ids.shape[1], scores.shape[1])):
            scores[:, suppressed] = -math.inf
        if not temperature:
            return _native.argmax(scores)
        uniforms = torch.rand(len(scores), dtype=torch.float64).tolist()
        return checked(_native.sample(scores, temperature, top_k, top_p, min_p, uniforms))


def checked(tokens: list[Any]) -> list[int]:
    """The CPU reports a failure as None, and a GPU as -1."""
    if None in tokens or -1 in tokens:
        raise RuntimeError("cannot sample: the scores hold NaN or infinity, or rule out every token")
    return tokens


def _is_usual(processor: Any) -> bool:
    return (
        getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "filter_value", -math.inf) == -math.inf
        and 1e-30 < getattr(processor, "temperature", 1.0) < 1e30
        and stock.is_stock_class(type(processor))
    )


def _length_after(processor: Any) -> int:
    return int(getattr(processor, "prompt_length_to_skip", 0) + getattr(processor, "min_new_tokens", 0))
