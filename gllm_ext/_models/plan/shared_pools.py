"""Holds the keys and values of many requests, whose pages a scheduler hands out, and runs steps over them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gllm_ext._models.plan.paged_cache import CacheSpec
from gllm_ext._models.plan.paged_layer import grown_pool, new_pool, widened_pool
from gllm_ext._models.plan.pages import Pages
from gllm_ext._models.plan.runner import Runner
from gllm_ext._models.plan.schedule import Segment
from gllm_ext._models.plan.state_versions import StepStates


class Chunk(NamedTuple):
    """Holds one request's part of a step."""

    tokens: list[int]
    past: int
    pages: Pages
    needs_logits: bool


class SharedPools:
    """All layers have one page table, so a sliding window keeps what it has passed, and a prefix can be shared."""

    def __init__(self, spec: CacheSpec, max_pages: int) -> None:
        self._spec, self._max_pages = spec, max_pages
        self._pools = [new_pool(layer, 1, spec.type_for(i), spec.device) for i, layer in enumerate(spec.layers)]
        self.table_of_layer = [0] * len(spec.layers)

    def pools(self) -> list[Tensor]:
        return self._pools

    def widen(self, index: int) -> None:
        self._pools[index] = widened_pool(self._pools[index], self._spec.layers[index])

    def copy(self, sources: Pages, destinations: Pages) -> None:
        self._reserve(max(destinations, default=0) + 1)
        for pool in self._pools:
            pool[:, :, list(destinations)] = pool[:, :, list(sources)]

    def run(self, runner: Runner, chunks: Sequence[Chunk]) -> Tensor:
        """Returns the last logits of the chunks that need them."""
        self._reserve(max([max(chunk.pages) for chunk in chunks]) + 1)
        ids, device = [token for chunk in chunks for token in chunk.tokens], self._spec.device
        positions = [position for chunk in chunks for position in range(chunk.past, chunk.past + len(chunk.tokens))]
        is_decode = len(ids) == len(chunks)  # CUDA then replays a graph, which gives every token its logits.
        starts = accumulate([len(chunk.tokens) for chunk in chunks], initial=0)
        segments = [
            Segment(index, first, len(tokens), past + len(tokens), int(needs_logits or is_decode), first)
            for index, (first, (tokens, past, _, needs_logits)) in enumerate(zip(starts, chunks, strict=False))
        ]
        inputs = torch.tensor(ids, device=device).view((-1, 1) if is_decode else (1, -1))
        rope = runner.rope_tables(torch.tensor([positions], device=device))
        logits = runner.new_results(sum([segment.outputs for segment in segments]))
        runner.executor.run(inputs, segments, rope, self, [[chunk.pages for chunk in chunks]], logits, StepStates())
        needed = [chunk.needs_logits for chunk in chunks]
        return logits[needed] if is_decode and not all(needed) else logits

    def _reserve(self, pages: int) -> None:
        if pages > self._pools[0].shape[2]:
            pages = min(pages + pages // 4, self._max_pages)  # This makes the copies linear in the cache's size.
            for index, layer in enumerate(self._spec.layers):
                self._pools[index] = grown_pool(self._pools[index], layer, pages)
