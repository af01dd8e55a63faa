"""Picks tokens on an NVIDIA GPU."""

import torch
from torch import Tensor

from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda import streams
from gllm_ext._models.plan.device_sampler import DeviceSampler
from gllm_ext._models.plan.workspace import Workspace


class CudaSampler(DeviceSampler):
    streams = streams

    def __init__(self, workspace: Workspace, batch: int, vocabulary: int) -> None:
        super().__init__(workspace, batch, vocabulary)
        self._scores = workspace.get("scores", tuple(self._flags.shape), torch.float32)

    def launch(self, logits: Tensor) -> None:
        use_pdl = cuda.uses_pdl(cuda.native().describe_device(logits)[0])
        operands = self._settings, self._uniforms, self._flags, self._scores, self._picked, self.next_ids
        cuda.native().sample(logits, *operands, use_pdl)
