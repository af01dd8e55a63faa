"""Runs a model that need not fit in memory, by reading each layer's matrices when the layer is called."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import Module, ModuleList
from torch.utils.checkpoint import checkpoint as recomputed

from gllm_ext._backends.devices import default_dtype
from gllm_ext._core.heap import trim_heap
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.hf.recurrent import use_recurrent_kernels
from gllm_ext._models.load_weights import Recipe, WeightLoader


class StreamedModel:
    """Holds a transformers model with only its vectors, its embeddings and its output layer in memory.

    A backward pass runs each layer again, so that neither its matrices nor its activations have to be kept.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device, precision: str = "exact") -> None:
        self._loader = loader = WeightLoader(checkpoint, Recipe(), device, default_dtype(device), precision)
        self.model, self.stored, self.layers = loader.model, loader.stored, 0
        self.on_layer: Callable[[], object] = lambda: None  # It is called after each run of a layer.
        resident = dict.fromkeys(loader.stored)
        for prefix, layer in _layers(self.model, ""):
            names = [
                name
                for name in resident
                if all(alias.startswith(prefix) and alias in loader.packable for alias in loader.aliases[name])
            ]
            if names:
                resident = {name: None for name in resident if name not in names}
                layer.forward = partial(self._forward, partial(self._run, names, layer.forward))
                self.layers += 1
        self.streamed = {name: tensor for name, tensor in loader.stored.items() if name not in resident}
        for name in resident:
            loader.load(name)
        use_recurrent_kernels(self.model)
        self.model.eval()

    @staticmethod
    def _forward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        return recomputed(partial(run, **kwargs), *args, use_reentrant=False)

    def _run(self, names: Sequence[str], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for name in names:
            self._loader.load(name)
        try:
            return forward(*args, **kwargs)
        finally:
            for name in names:
                self._loader.unload(name)
            trim_heap()  # The autograd graph's small objects end up between the layer's freed activations.
            self.on_layer()


def _layers(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    """Yields the members of the outermost lists of transformers' layers, with the prefix of their parameters."""
    for name, child in module.named_children():
        if isinstance(module, ModuleList) and type(child).__module__.startswith("transformers.models."):
            yield f"{prefix}{name}.", child
        else:
            yield from _layers(child, f"{prefix}{name}.")
