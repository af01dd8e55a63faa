"""Runs the steps of one call on the CPU, each as one native call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._models.plan import operators as op
from gllm_ext._models.plan.paged_cache import Pools
from gllm_ext._models.plan.pages import Pages
from gllm_ext._models.plan.schedule import RopeTables, Segment
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.plan.state_versions import StepStates


class _ModuleCalls:
    """Does a plan's CallModules, between the parallel regions of a native step."""

    def __init__(self, operators: Sequence[op.Operator], dtype: torch.dtype) -> None:
        self._operators, self._dtype = operators, dtype
        self.results: dict[int, Tensor] | None = None
        """If a step keeps these, it can start over without repeating a collective, which no other rank would join."""

    def __call__(self, index: int, x: memoryview, out: memoryview) -> None:
        call = self._operators[index]
        assert isinstance(call, op.CallModule)
        results = {} if self.results is None else self.results
        if index not in results:
            rows = torch.frombuffer(x, dtype=torch.float32).view(-1, call.x.columns)
            results[index] = call.module.forward(rows.to(self._dtype, copy=True))
        torch.frombuffer(out, dtype=torch.float32).view(-1, call.out.columns).copy_(results[index])


class CpuExecutor:
    max_step_tokens = _native.MAX_STEP_TOKENS

    def __init__(
        self, plan: object, operators: Sequence[op.Operator], dtype: torch.dtype, tensors: list[Tensor]
    ) -> None:
        embed = operators[0]
        assert isinstance(embed, op.Embed)
        self._sharded_embedding, self._calls = embed.sharded, _ModuleCalls(operators, dtype)
        try:
            self._bound = _native.bind_plan(plan, tensors, self._calls)
        except (ValueError, TypeError) as error:  # A weight is on another device, or has gaps or an odd type.
            raise UnplannableError(str(error)) from None

    def run(
        self,
        inputs: Tensor,
        segments: list[Segment],
        rope: RopeTables,
        paged: Pools,
        pages: list[list[Pages]],
        out: Tensor,
        states: StepStates,
    ) -> None:
        if self._sharded_embedding is not None:
            self._calls.results = {}
            inputs = inputs if inputs.is_floating_point() else self._sharded_embedding.forward(inputs)
        floats = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        tables, threads = paged.table_of_layer, torch.get_num_threads()
        while (
            layer := _native.run_step(
                self._bound, inputs, segments, rope.tables, paged.pools(), tables, pages, floats, threads, *states
            )
        ) is not None:
            paged.widen(layer)
        if floats is not out:
            out.copy_(floats)
