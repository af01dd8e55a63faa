"""Tells the device where the states of recurrences lie."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, chain

import torch

from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda import streams
from gllm_ext._models.plan.schedule import Segment
from gllm_ext._models.plan.state_versions import StepStates
from gllm_ext._models.plan.workspace import Workspace

_DECODE_VERSIONS = 3  # No decode step has more, so all fit the table that a graph has.


class Transitions:
    """Serves the same steps as a Batch. csrc/cuda/recurrent/step.h says what the kernels read."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._described: object = None

    def update(self, segments: Sequence[Segment], states: StepStates) -> None:
        turns, earlier = list[list[tuple[int, ...]]](), Counter[int]()
        firsts = accumulate([each.tokens for each in segments], initial=0)
        for first, each, versions in zip(firsts, segments, states.transitions, strict=False):
            if earlier[each.sequence] == len(turns):
                turns.append([])
            row = first, each.tokens, each.length == 0, each.sequence, *versions, each.first
            turns[earlier[each.sequence]].append(row)
            earlier[each.sequence] += 1
        rows = list(chain(*turns))
        table = streams.upload(rows, self._workspace.get("transitions", (len(rows), len(rows[0])), torch.int32))
        longest = [max(tokens for _, tokens, *_ in turn) for turn in turns]
        self.turns = list(zip(table.split_with_sizes(list(map(len, turns))), longest, strict=True))
        """Each is one launch, which has the next segment of every sequence, and the most tokens of any of those."""

        if states.states is self._described:
            return
        describe = cuda.native().state_addresses
        words = [describe(record, versions, versions[0].numel()) for versions, record, _ in states.states]
        width = max(len(words[0]), 1 + _DECODE_VERSIONS)
        self.addresses = self._workspace.get("addresses of states", (len(words), width), torch.int64)
        streams.upload([own + [0] * (width - len(own)) for own in words], self.addresses)
        self._described = states.states
