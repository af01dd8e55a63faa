"""Holds the states of recurrences while `generate` runs ahead on a GPU."""

from collections.abc import Sequence

import torch

from gllm_ext._models.plan.changes import Change, apply_changes
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.plan.state_versions import StepStates
from gllm_ext._models.plan.states import Call, Outcome, State


class AlternatingStates:
    """Gives each state two versions, which steps write in turn. A step too many thus spoils only the older one.

    The cache's states are out of date until `commit`, which spares each token all work on them.
    """

    @torch.inference_mode(False)  # A cache that a call in inference mode has extended may go on outside it.
    def __init__(self, states: Sequence[State], call: Call) -> None:
        held = [each for state in states if (each := state.read(call)) is not None]
        if len(held) < len(states) or any(call.layers[state.layer].record_past for state in states):
            raise UnplannableError("the cache has no states yet, or must be able to take tokens back")
        self._states, self._call = states, call
        # A tensor that the user passed in is never overwritten. The cache lets go of it before the second is allocated.
        self._versions = [
            [each.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)] for each in held
        ]
        del held
        self.commit(call.past)
        for own in self._versions:
            own.append(torch.empty_like(own[0]))
        fields, batch = [(own, None, None) for own in self._versions], len(call.padding)
        self._steps = StepStates(fields, [(0, 1)] * batch), StepStates(fields, [(1, 0)] * batch)

    def step_after(self, length: int) -> StepStates:
        return self._steps[(length - self._call.past) % 2]

    @torch.inference_mode(False)
    def commit(self, length: int) -> None:
        """The KV cache has this many tokens."""
        call = self._call._replace(tokens=length - self._call.past)
        changes: list[Change] = []
        for state, own in zip(self._states, self._versions, strict=True):
            changes += state.changes(call, Outcome(None, own[call.tokens % 2], (), None, None))
        apply_changes(changes)
