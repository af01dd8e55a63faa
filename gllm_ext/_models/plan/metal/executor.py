"""Runs the steps of one call on Metal, and keeps the dispatches of a decode step for the next tokens."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, tee
from typing import NamedTuple

import torch
from torch import Tensor

from gllm_ext._backends.metal import streams
from gllm_ext._backends.metal.dispatch import Dispatch
from gllm_ext._models.plan import operators as op
from gllm_ext._models.plan.metal.batch import Batch, table_widths
from gllm_ext._models.plan.metal.launcher import Launcher, Program, StepInputs
from gllm_ext._models.plan.metal.sampler import MetalSampler
from gllm_ext._models.plan.paged_cache import Pools
from gllm_ext._models.plan.pages import Pages
from gllm_ext._models.plan.schedule import RopeTables, Segment
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.plan.state_versions import StepStates
from gllm_ext._models.plan.workspace import Workspace, check_weights
from gllm_ext._native import PAGE_TOKENS

_MAX_RECORDINGS = 2  # Steps write two versions of the states in turn.
_DISPATCHES_PER_COMMIT = 128
_WITHOUT_KERNELS = {op.Input: "n-gram embeddings", op.KeyScores: "n-gram embeddings", op.CompressKeys: "an indexer"}


class _Recording(NamedTuple):
    batch: Batch
    dispatches: list[Dispatch]


class MetalExecutor:
    max_step_tokens = 1024  # This bounds the f32 activations of an 8B model to 250 MB.

    def __init__(self, program: Program, tensors: list[Tensor], device: torch.device) -> None:
        for each in program.operators:
            if type(each) in _WITHOUT_KERNELS:
                raise UnplannableError(f"on Metal, plans have no kernel for {_WITHOUT_KERNELS[type(each)]}")
            if isinstance(each, op.Embed) and each.sharded is not None:
                raise UnplannableError("on Metal, a plan takes no sharded model")
        check_weights(tensors, device)
        self._program, self._tensors, self._device = program, tensors, device
        self._workspace, self._batch_size = Workspace(device), 0
        self._recordings: dict[Hashable, _Recording] = {}
        self._event = torch.mps.Event()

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
        if inputs.shape == (len(segments), 1) and not inputs.is_floating_point():
            self._decode_workspace(len(segments)).get("inputs", (len(segments),), torch.int64).copy_(inputs[:, 0])
            out.copy_(self._decode(segments, rope, paged, pages, states))
            return
        rows = torch.cat([inputs.flatten(0, 1)[each.first : each.first + each.tokens] for each in segments])
        step = StepInputs(rows if rows.is_floating_point() else rows.long(), rope, paged, states, out)
        batch = Batch(segments, pages, self._device)
        self._run(Launcher(self._program, self._tensors, Workspace(self._device), batch, step).dispatches())

    def sampler(self, batch: int, paged: Pools) -> MetalSampler:
        """Returns the sampler that `decode_and_sample` ends in, and takes its tokens from."""
        self._sampler = MetalSampler(self._decode_workspace(batch), batch, self._program.widths[op.RESULT])
        return self._sampler

    def decode_and_sample(
        self, segments: list[Segment], rope: RopeTables, paged: Pools, pages: list[list[Pages]], states: StepStates
    ) -> None:
        self._sampler.launch(self._decode(segments, rope, paged, pages, states))

    def _run(self, dispatches: Iterable[Dispatch]) -> None:
        """Recording an event commits the command buffer. The GPU so starts early, and macOS sees no endless buffer."""
        for count, dispatch in enumerate(dispatches, 1):
            dispatch()
            if count % _DISPATCHES_PER_COMMIT == 0:
                self._event.record()
        self._event.record()

    def _own_rope(self, segments: Sequence[Segment], rope: RopeTables) -> RopeTables:
        """Copies each token's row into tables that stay, since a caller may make new ones for every step."""
        rows = streams.uploaded([each.rope_row for each in segments], torch.int64, self._device)

        def gathered(name: Hashable, table: Tensor) -> Tensor:
            own = self._workspace.get(name, (len(rows), table.shape[1]), table.dtype)
            return own.copy_(table.index_select(0, rows))

        pairs = enumerate(rope.tables)
        return RopeTables([(gathered(("cos", i), cos), gathered(("sin", i), sin)) for i, (cos, sin) in pairs], 1)

    def _decode_workspace(self, size: int) -> Workspace:
        if size != self._batch_size:
            self._workspace, self._batch_size, self._recordings = Workspace(self._device), size, {}
        return self._workspace

    def _decode(
        self, segments: list[Segment], rope: RopeTables, paged: Pools, pages: list[list[Pages]], states: StepStates
    ) -> Tensor:
        size, workspace, pools = len(segments), self._decode_workspace(len(segments)), paged.pools()
        result = workspace.get("result", (size, self._program.widths[op.RESULT]), self._program.dtype)
        rope = self._own_rope(segments, rope)
        segments = [each._replace(rope_row=row) for row, each in enumerate(segments)]
        # A recording holds its tensors, so no other can have one of their addresses.
        held = chain(pools, *[(*versions, record) for versions, record, _ in states.states])
        addresses = tuple([None if each is None else each.data_ptr() for each in held])
        turns = tuple([(each.sequence, each.length > 0) for each in segments]), tuple(states.transitions)
        key = addresses, tuple(paged.table_of_layer), tuple(table_widths(segments, pages)), turns
        if (recording := self._recordings.pop(key, None)) is None:
            step = StepInputs(workspace.get("inputs", (size,), torch.int64), rope, paged, states, result)
            batch = Batch(segments, pages, self._device)
            now, later = tee(Launcher(self._program, self._tensors, workspace, batch, step).dispatches())
            self._run(now)
            recording = _Recording(batch, list(later))
        else:
            recording.batch.update(segments, pages)
            self._run(recording.dispatches)

        self._recordings = dict([*self._recordings.items(), (key, recording)][-_MAX_RECORDINGS:])
        if _may_grow(segments):  # Otherwise all the old pools would outlive the new ones' allocation.
            self._recordings = {}
        return result


def _may_grow(segments: Sequence[Segment]) -> bool:
    """Tells whether the next token of a sequence begins a page."""
    return any(each.length % PAGE_TOKENS == 0 for each in segments)
