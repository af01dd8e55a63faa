"""Runs a plan on batches of tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gllm_ext._models.plan.cpu_executor import CpuExecutor
from gllm_ext._models.plan.paged_cache import CacheSpec, PagedCache
from gllm_ext._models.plan.schedule import RopeTables, schedule
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.plan.state_versions import StateVersions, StepStates
from gllm_ext._models.plan.states import Call
from gllm_ext._models.plan.step_plan import bound_plan
from gllm_ext._models.runtime import stock

CACHE_DTYPE = "_gllm_cache_dtype"  # A base model keeps `load_model`'s argument under this name.


class Runner:
    """Serves one call from the user, and has a workspace of its own, so threads can share a model."""

    def __init__(self, base: Module, head: Module | None, like: Tensor) -> None:
        self._plan, self.executor = bound_plan(base, head, like)
        if not stock.are_caches_stock():
            raise UnplannableError("code of transformers' caches has been patched")
        self.decoder = decoder = self._plan.decoder
        narrowed = decoder.quantizes_queries if isinstance(self.executor, CpuExecutor) else ()
        types = decoder.dtype, vars(base).get(CACHE_DTYPE)
        self.spec = CacheSpec(decoder.kv_layers, narrowed, *types, like.device, decoder.rereads_kv)
        self._paged: PagedCache | None = None
        self._versions = StateVersions(decoder.states, decoder.histories) if decoder.states else None

    def rope_tables(self, positions: Tensor) -> RopeTables:
        """`positions` is `[batch or 1, tokens]`, or for multimodal RoPE has three of those."""
        pairs = self.decoder.rope_tables(positions.to(self.spec.device))
        tables = [(cos.flatten(0, 1).contiguous(), sin.flatten(0, 1).contiguous()) for cos, sin in pairs]
        return RopeTables(tables, positions.shape[-1] if positions.shape[-2] > 1 else 0)

    def new_results(self, rows: int) -> Tensor:
        return torch.empty(rows, self._plan.result_width, dtype=self.decoder.dtype, device=self.spec.device)

    def open(self, cache: Any, padding: tuple[int, ...]) -> PagedCache:
        if self._paged is None or not self._paged.is_unchanged(cache, padding):
            self._paged = PagedCache(cache, self.spec, padding)
        return self._paged

    def close(self) -> None:
        """The next call opens its cache anew, as it must if that has begun or ceased to record its past."""
        self._paged = None

    def run(
        self,
        inputs: Tensor,
        cache: Any,
        padding: tuple[int, ...],
        rope: RopeTables,
        outputs: int,
        drafts: int = 0,
        *,
        is_temporary: bool = False,
        ids: Tensor | None = None,
    ) -> Tensor:
        """Appends contiguous token ids or embeddings to the cache, and returns results for the last `outputs`.

        A model with n-grams looks those up by `ids`, if there are any.
        """
        (batch, tokens), limit = inputs.shape[:2], self.executor.max_step_tokens
        # Every rank's collectives must be those of transformers' forward, which takes all tokens at once.
        if self.decoder.is_sharded and batch * tokens > limit:
            if isinstance(self.executor, CpuExecutor):
                raise UnplannableError(f"on the CPU, a plan takes at most {limit} tokens of a sharded model")
            limit = batch * tokens
        paged, versions = self.open(cache, padding), self._versions
        if versions is not None:
            call = Call(cache.layers, padding, paged.length, tokens, self.decoder.dtype, self.spec.device)
            drafts = max(drafts, versions.open(call, inputs if ids is None else ids))
        steps = schedule(paged.length, tokens, padding, outputs, drafts, rope, limit)
        if versions is not None:
            versions.allocate(steps)
        result, done = self.new_results(batch * outputs), 0
        for index, pages in enumerate(paged.allocate(steps, is_temporary=is_temporary)):
            segments = steps[index]
            count = sum([segment.outputs for segment in segments])
            rows = result if count == batch * outputs else result[done : done + count]
            states = StepStates() if versions is None else versions.of_step(index, segments)
            self.executor.run(inputs, segments, rope, paged, pages, rows, states)
            done += count
        paged.commit(tokens, () if versions is None else versions.changes())
        return result.view(batch, outputs, -1)
