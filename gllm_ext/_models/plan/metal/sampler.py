"""Picks tokens on Apple's GPU."""

from torch import Tensor

from gllm_ext._backends.metal import choice, streams
from gllm_ext._backends.metal.dispatch import run
from gllm_ext._models.plan.device_sampler import DeviceSampler


class MetalSampler(DeviceSampler):
    streams = streams

    def launch(self, logits: Tensor) -> None:
        run(choice.sample(logits, self._settings, self._uniforms, self._flags, self.next_ids, self._picked))
