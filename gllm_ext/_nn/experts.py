"""Turns transformers' modules of experts, whatever their layout, into layers over packed weights.

Here experts always have `gate_proj`, `up_proj` and `down_proj`, as `[experts, out, in]`. Gate and up stay apart, since
their formats may differ. Experts without a gate lack the first, and a bias is named like `up_proj_bias`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter, ParameterList

from gllm_ext._nn.layers import Experts
from gllm_ext._tensor import ops
from gllm_ext._tensor.linear import linear
from gllm_ext._tensor.weights import floats_of

BIAS = "_bias"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "weight")


class Source(NamedTuple):
    """Says where a projection or its bias lies among the parameters of transformers' module."""

    name: str
    rows: slice = slice(None)
    is_transposed: bool = False
    flattened_experts: int = 0  # If it is not 0, that many experts share the first dimension with their rows.

    def view(self, tensor: Tensor) -> Tensor:
        """Takes the whole parameter, or one expert's share of it."""
        if self.flattened_experts:
            tensor = torch.unflatten(tensor, 0, (self.flattened_experts, -1))
        tensor = tensor.mT if self.is_transposed else tensor
        if self.rows == slice(None):
            return tensor
        return tensor[..., self.rows] if self.name.endswith(BIAS) else tensor[..., self.rows, :]


class ModelExperts(Experts):
    """Experts with a model's own activation, biases and norm.

    A projection is a list of matrices if these differ in their formats or in the order of their columns.
    """

    original: Any = None  # This is transformers' class, unless the experts are plain SwiGLU.

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        each = self._outputs(hidden_states.reshape(-1, hidden_states.shape[-1]), top_k_index)
        return (each * top_k_weights[..., None].float()).sum(1).to(hidden_states.dtype).view(hidden_states.shape)

    def _outputs(self, x: Tensor, ids: Tensor) -> Tensor:
        """Returns `[tokens, top_k, hidden]`."""
        layer: Any = self
        up = self._project(x, "up_proj", ids)
        if not hasattr(self, "gate_proj"):
            inner = layer.act_fn(up)
        else:
            inner = self._gate(self._project(x, "gate_proj", ids).flatten(0, 1), up.flatten(0, 1)).view(up.shape)
        each = self._project(inner, "down_proj", ids)
        if getattr(self, "has_post_expert_norm", False):
            each = self.original._apply_post_expert_norm(self, each.flatten(0, 1), ids.flatten()).view(each.shape)
        return each

    def _gate(self, gate: Tensor, up: Tensor) -> Any:
        layer: Any = self
        if self.original is None:
            return ops.swiglu(gate, up)
        if not hasattr(self.original, "_apply_gate"):
            return layer.act_fn(gate) * up
        is_concatenated = getattr(self, "is_concatenated", True)
        return self.original._apply_gate(self, torch.stack([gate, up], 1 if is_concatenated else 2).flatten(1))

    def _multiply(self, x: Tensor, name: str, ids: Tensor) -> Tensor:
        weights = getattr(self, name)
        if isinstance(weights, ParameterList):
            x = x if x.dim() == 3 else x[:, None].expand(-1, ids.shape[1], -1)
            y = x.new_empty(*ids.shape, weights[0].shape[0])
            for expert in ids.unique().tolist():
                if not 0 <= expert < len(weights):
                    raise IndexError(f"expert {expert} is not among the {len(weights)}")
                y[ids == expert] = linear(x[ids == expert], weights[expert], precision=self.precision).to(y.dtype)
        else:
            y = super()._multiply(x, name, ids)
        bias = getattr(self, name + BIAS, None)
        return y if bias is None else y + bias[ids].to(y.dtype)

    def _count(self) -> int:
        weights: Any = self.down_proj
        return len(weights)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={weight}" for name, weight in self._parameters.items() if name in _PROJECTIONS)


class BatchedExperts(ModelExperts):
    """Llama 4 gives each expert an equal run of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        ids = torch.arange(self._count(), device=hidden_states.device)
        return self._outputs(hidden_states, ids.repeat_interleave(len(hidden_states) // len(ids))[:, None])[:, 0]


class SharedExperts(ModelExperts):
    """Inkling sends every token to each of these."""

    def forward(self, hidden_states: Tensor, gammas: Tensor) -> Tensor:  # type: ignore[override]
        weights = gammas.reshape(-1, self._count())
        ids = torch.arange(self._count(), device=gammas.device).repeat(len(weights), 1)
        return super().forward(hidden_states, ids, weights)


class SortedExperts(ModelExperts):
    """JetMoE has a module for each projection, which takes the tokens sorted by expert."""

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:  # type: ignore[override]
        ids = torch.repeat_interleave(torch.tensor(expert_size, device=inputs.device))
        return self._project(inputs, "weight", ids[:, None])[:, 0]


# These classes do not use transformers' interface for experts.
_OWN_CALLS = {
    "DbrxExperts": ModelExperts,
    "InklingSharedExperts": SharedExperts,
    "JetMoeParallelExperts": SortedExperts,
    "Llama4TextExperts": BatchedExperts,
}


def expert_sources(module: Module) -> dict[str, Source]:
    """Describes one of transformers' modules of experts, by our names. Any other module gives nothing."""
    layer: Any = module
    kind, own = type(module).__name__, module._parameters
    if not type(module).__module__.startswith("transformers.models."):
        return {}
    if kind == "DbrxExperts":
        names = {"gate_proj": "mlp.w1", "up_proj": "mlp.v1", "down_proj": "mlp.w2"}
        return {key: Source(name, slice(None), key == "down_proj", layer.num_experts) for key, name in names.items()}
    if kind not in _OWN_CALLS and not (hasattr(module, "is_transposed") and "down_proj" in own):
        return {}

    is_transposed = getattr(module, "is_transposed", kind == "Llama4TextExperts")
    sources = {}
    if "gate_up_proj" in own:
        gate, up = _halves(module, layer.gate_up_proj.shape[2 if is_transposed else 1] // 2)
        sources["gate_proj"] = Source("gate_up_proj", gate, is_transposed)
        sources["up_proj"] = Source("gate_up_proj", up, is_transposed)
    sources |= {name: Source(name, is_transposed=is_transposed) for name in _PROJECTIONS if name in own}
    biases = {key + BIAS: Source(source.name + BIAS, source.rows) for key, source in sources.items()}
    return sources | {key: source for key, source in biases.items() if own.get(source.name) is not None}


def expert_views(module: Module) -> dict[str, Tensor]:
    """Returns the projections and biases of one of transformers' modules of experts, by our names."""
    return {
        key: source.view(module.get_parameter(source.name).detach()) for key, source in expert_sources(module).items()
    }


def expert_weights(module: Module) -> dict[str, Tensor]:
    """Returns the projections of a module of experts, ours or transformers'. Any other module has none."""
    own = dict(module.named_parameters()) if isinstance(module, Experts) else expert_views(module)
    return {name: weight for name, weight in own.items() if name.partition(".")[0] in _PROJECTIONS}


def original_sources(module: Module) -> dict[str, Source]:
    """Says where transformers keeps each projection of a module of experts, which may be ours or its own."""
    if not isinstance(module, Experts):
        return expert_sources(module)
    is_transposed = getattr(module, "is_transposed", isinstance(module, BatchedExperts))
    sources = {name: Source(name, is_transposed=is_transposed) for name in _PROJECTIONS if hasattr(module, name)}
    if "gate_proj" in sources and not isinstance(module, SharedExperts):
        halves = _halves(module, _shape_of(module.gate_proj)[1])
        sources |= {
            key: Source("gate_up_proj", rows, is_transposed) for key, rows in zip(_PROJECTIONS, halves, strict=False)
        }
    return sources


def original_shapes(experts: Experts) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of transformers' parameters, in its order."""
    shapes: dict[str, tuple[int, ...]] = {}
    for key, source in original_sources(experts).items():
        count, rows, columns = _shape_of(getattr(experts, key))
        rows *= 1 if source.rows == slice(None) else 2
        shapes[source.name] = (count, columns, rows) if source.is_transposed else (count, rows, columns)
    return shapes


def original_floats(experts: Experts, name: str, dtype: torch.dtype, empty: Module | None = None) -> Tensor:
    """Returns one of transformers' parameters, as its module `empty` has it if that is given."""
    shape = original_shapes(experts)[name] if empty is None else empty.get_parameter(name).shape
    floats = torch.empty(shape, dtype=dtype, device=next(experts.parameters()).device)
    for key, source in original_sources(experts if empty is None else empty).items():
        if source.name == name:
            held = getattr(experts, key)
            for view, weight in (
                [(source.view(floats), held)]
                if isinstance(held, Tensor)
                else zip(source.view(floats), held, strict=True)
            ):
                view.copy_(floats_of(weight))
    return floats


@contextmanager
def with_parameters(experts: Experts, parameters: Mapping[str, Parameter]) -> Iterator[None]:
    """Shows other code these parameters in the place of the packed projections that they stand for."""
    own, lists = experts._parameters, experts._modules
    hidden = {key for key, source in original_sources(experts).items() if source.name in parameters}
    experts._parameters = {**parameters, **{name: each for name, each in own.items() if name not in hidden}}
    experts._modules = {name: each for name, each in lists.items() if name not in hidden}
    try:
        yield
    finally:
        experts._parameters, experts._modules = own, lists


def _shape_of(projection: Any) -> tuple[int, ...]:
    return tuple(projection.shape if isinstance(projection, Tensor) else (len(projection), *projection[0].shape))


def _halves(module: Module, inner: int) -> tuple[slice, slice]:
    """Returns the rows of gate and of up, in a matrix that holds both."""
    if getattr(module, "is_concatenated", True):
        return slice(0, inner), slice(inner, 2 * inner)
    return slice(0, None, 2), slice(1, None, 2)


def swap_experts(module: Module, weights: Mapping[str, Tensor], precision: str) -> None:
    """Gives a module of experts packed projections in place. It keeps the biases that are not among `weights`."""
    layer: Any = module
    if sources := expert_sources(module):
        _adopt(layer, sources)
    for name, weight in weights.items():
        key, _, expert = name.partition(".")
        if expert:
            keep_apart(layer, key)
        setattr(getattr(layer, key) if expert else layer, expert or key, weight)
    layer.precision = precision


def keep_apart(layer: Any, name: str) -> None:
    """Replaces a projection that has no values yet by a list of matrices, such as "up_proj.0" and "up_proj.1"."""
    if (stacked := layer._parameters.pop(name, None)) is not None:
        experts, *shape = stacked.shape
        empty = (Parameter(torch.empty(shape, dtype=stacked.dtype, device="meta"), False) for _ in range(experts))
        setattr(layer, name, ParameterList(empty))
        if type(layer) is Experts:
            layer.__class__ = ModelExperts


def _adopt(layer: Any, sources: Mapping[str, Source]) -> None:
    kind, views = type(layer), expert_views(layer)
    is_trained = {key: layer.get_parameter(source.name).requires_grad for key, source in sources.items()}
    is_plain = (
        sources.keys() == {"gate_proj", "up_proj", "down_proj"}
        and getattr(getattr(kind, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
        and type(layer.act_fn).__name__ in ("SiLU", "SiLUActivation")
        and not getattr(layer, "has_post_expert_norm", False)
    )
    if kind.__name__ == "DbrxExperts":
        layer.act_fn = layer._modules.pop("mlp").activation_fn
    for source in sources.values():
        layer._parameters.pop(source.name, None)
    if is_plain:
        del layer.act_fn
    else:
        layer.original = kind
    layer.__class__ = Experts if is_plain else _OWN_CALLS.get(kind.__name__, ModelExperts)
    layer.activation = "silu" if is_plain else None
    for key, view in views.items():
        is_bias = key.endswith(BIAS)
        value = view.clone(memory_format=torch.contiguous_format) if is_bias else view
        layer.register_parameter(key, Parameter(value, is_bias and is_trained[key]))
