"""Shows an observer what each of a model's matrices is multiplied by, whatever kind of layer holds it."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from gllm_ext._nn.convert import can_pack, named_weights, packable_matrices
from gllm_ext._nn.experts import BIAS, expert_sources, expert_weights, swap_experts
from gllm_ext._nn.layers import Experts


class Observer:
    """A weight goes by its first name. For experts, `ids` is `[tokens, top_k]`, and `x` has a row for each or all."""

    def before(self, name: str, x: Tensor, ids: Tensor | None) -> None:
        """Sees a matmul's input."""

    def after(self, name: str, x: Tensor, ids: Tensor | None, y: Tensor) -> Tensor:
        """Sees its output too, and returns what the model goes on with."""
        return y

    def after_lookup(self, name: str, ids: Tensor, y: Tensor) -> Tensor:
        return y


@contextmanager
def observing(model: Module, observer: Observer) -> Iterator[None]:
    holders = named_weights(model)
    first_names = {name: holders[weight][0] for weight in packable_matrices(model, holders) for name in holders[weight]}
    with ExitStack() as stack:
        for prefix, layer in model.named_modules():
            keys = ["weight"] if can_pack(layer) else list(expert_weights(layer))
            names = {key: first_names[name] for key in keys if (name := f"{prefix}.{key}".lstrip(".")) in first_names}
            if names and can_pack(layer):
                _observe_layer(stack, layer, names["weight"], observer)
            elif names:
                _observe_experts(stack, layer, names, observer)
        yield


def _observe_layer(stack: ExitStack, layer: Module, name: str, observer: Observer) -> None:
    def before(_: Module, args: Any, kwargs: Any) -> None:
        observer.before(name, (*args, *kwargs.values())[0], None)

    def after(_: Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        x: Any = (*args, *kwargs.values(), None)[0]
        if not isinstance(layer, torch.nn.Embedding):
            return observer.after(name, x, None, y)
        # A subclass, such as a table of positions, may take other arguments.
        is_lookup = isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape[:-1]
        return observer.after_lookup(name, x, y) if is_lookup and not x.is_floating_point() else y

    if not isinstance(layer, torch.nn.Embedding):
        stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(layer.register_forward_hook(after, with_kwargs=True))


def _observe_experts(stack: ExitStack, layer: Any, names: Mapping[str, str], observer: Observer) -> None:
    """transformers' experts hide the inputs of their down projection, so one of our layers repeats their work."""
    twin = _float_twin(layer) if expert_sources(layer) else layer
    assert isinstance(twin, Experts)
    project = twin._project if twin is layer else partial(_project_floats, twin)

    def observed(x: Tensor, key: str, ids: Tensor) -> Tensor:
        if key not in names:  # Its experts have formats of their own.
            return project(x, key, ids)
        observer.before(names[key], x, ids)
        return observer.after(names[key], x, ids, project(x, key, ids))

    def before(_: Module, args: Any, kwargs: Any) -> None:
        if twin is not layer:
            twin.forward(*args, **kwargs)

    vars(twin)["_project"] = observed
    stack.callback(vars(twin).pop, "_project")
    stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))  # It also keeps a plan away.


def _float_twin(layer: Module) -> Module:
    twin = copy.copy(layer)
    vars(twin).update(
        {key: copy.copy(value) for key, value in vars(layer).items() if type(value) in (dict, OrderedDict)}
    )
    swap_experts(twin, {}, "auto")
    return twin


def _project_floats(layer: Module, x: Tensor, key: str, ids: Tensor) -> Tensor:
    weights, bias = getattr(layer, key), getattr(layer, key + BIAS, None)
    x = x if x.dim() == 3 else x[:, None].expand(-1, ids.shape[1], -1)
    y = x.new_zeros(*ids.shape, weights.shape[1])
    for expert in ids.unique().tolist():
        y[ids == expert] = F.linear(x[ids == expert], weights[expert], None if bias is None else bias[expert])
    return y
