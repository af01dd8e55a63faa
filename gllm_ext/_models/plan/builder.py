"""Collects a plan's operators, and turns the modules that all families share into them: projections and norms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from gllm_ext._formats.info import LAYOUTS
from gllm_ext._models.parallel.modules import ShardedEmbedding, ShardedExperts, ShardedLinear
from gllm_ext._models.plan import operators as op
from gllm_ext._models.plan.operators import Matrix, View
from gllm_ext._models.plan.snapshot import Snapshot, UnplannableError
from gllm_ext._models.runtime import stock
from gllm_ext._nn.layers import Experts, Linear
from gllm_ext._tensor.tensor import QuantizedTensor

_LORA = "peft.tuners.lora.layer.Linear"
# A new module starts in training mode, which means nothing to these.
_ALIKE_IN_TRAINING = (torch.nn.Linear, torch.nn.Identity, Experts, ShardedEmbedding, ShardedExperts, ShardedLinear)


class _Weight(NamedTuple):
    matrix: Matrix
    perm: int | None


class _Adapter(NamedTuple):
    down: Module
    up: Module
    scale: float


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


class Builder:
    def __init__(self, snapshot: Snapshot, names: dict[Module, str]) -> None:
        self.snapshot = snapshot
        self.operators: list[op.Operator] = []
        self.widths = [0]
        self.tensors: list[tuple[int, str]] = []
        """Each is an index among the snapshot's weights, and the attribute of that weight which holds the memory."""
        self.kinds: dict[type, None] = {}
        """The plan stands in for the `forward` of these classes."""
        self.base_settings: dict[str, object] = {}
        self.home = ""
        """The full names of the model's own classes begin with this."""
        self._names = names
        self._buffers: dict[tuple[str, int], int] = {}

    def refusal(self, module: Module, reason: str) -> UnplannableError:
        return UnplannableError(f"{self._names.get(module, 'model')} {reason}")

    def visit(self, module: Any, *kinds: type | str) -> Any:
        """Returns the module, if it has one of these classes and nobody would notice that it is never called."""
        if module is None:
            raise UnplannableError("a module has been removed")
        self.snapshot.watch_module(module)
        kind = getattr(type(module), "_original", type(module))
        if kind not in kinds and full_name(kind) not in kinds:
            raise self.refusal(module, f"is a {kind.__name__}, which plans do not know")
        if reason := stock.why_it_must_run(module):
            raise self.refusal(module, reason)
        if module.training and not isinstance(module, _ALIKE_IN_TRAINING) and full_name(kind) != _LORA:
            raise self.refusal(module, "is in training mode")
        self.kinds |= {kind: None, type(module): None}
        return module

    def child(self, parent: Module, name: str, *kinds: type | str) -> Any:
        if (module := parent._modules.get(name)) is None:  # An older transformers may have another name for it.
            raise self.refusal(parent, f"has no module {name!r}")
        return self.visit(module, *kinds)

    def own_kinds(self, *endings: str) -> list[str]:
        """A family with a vision tower marks some of its language model's classes."""
        return [f"{self.home}{mark}{ending}" for ending in endings for mark in ("", "Text")]

    def own(self, parent: Module, name: str, *endings: str) -> Any:
        """Returns a child that has one of the model's own classes."""
        return self.child(parent, name, *self.own_kinds(*endings))

    def visit_called(self, module: Module) -> None:
        """Watches all within a module that a plan calls with other shapes than the model would, and no gradient."""
        for each in module.modules():
            self.visit(each, type(each))
            for name in each._parameters:
                self.snapshot.watch_weight(each._parameters, name)

    def number(self, module: Module, name: str) -> float:
        value = getattr(module, name)
        if type(value) not in (int, float):
            raise self.refusal(module, f"has a {name} that is not a number")
        return float(value)

    def buffer(self, name: str, width: int) -> View:
        """All layers share the buffers of one name and width."""
        if name == "result":
            self.widths[op.RESULT] = width
            return View(op.RESULT, 0, width)
        if (name, width) not in self._buffers:
            self._buffers[name, width] = len(self.widths)
            self.widths.append(width)
        return View(self._buffers[name, width], 0, width)

    def vector(self, module: Module, name: str, size: int, table: str = "_parameters") -> int:
        weights = vars(module)[table]
        index, weight = self.snapshot.watch_weight(weights, name), weights.get(name)
        if type(weight) not in (Tensor, torch.nn.Parameter) or weight.dim() > 1 or weight.numel() != size:
            raise self.refusal(module, f"has no {name} of {size} floats")
        return self._tensor(index, "data")

    def floats(self, module: Module, name: str, *shape: int) -> int:
        index, weight = self.snapshot.watch_weight(module._parameters, name), module._parameters.get(name)
        if weight is None or type(weight) not in (Tensor, torch.nn.Parameter) or weight.shape != shape:
            raise self.refusal(module, f"has no {name} of {list(shape)} floats")
        return self._tensor(index, "data")

    def optional_floats(self, module: Module, name: str, *shape: int) -> int | None:
        self.snapshot.watch_weight(module._parameters, name)
        return None if getattr(module, name, None) is None else self.floats(module, name, *shape)

    def norm(
        self,
        parent: Module,
        name: str,
        x: View,
        out: View,
        size: int | None = None,
        offset: float = 0.0,
        *,
        kind: str = "RMSNorm",
        has_weight_per_group: bool = False,
    ) -> op.RmsNorm:
        """Returns the operator for a norm of each `size` columns, and leaves it to the caller to append it."""
        module, size = self.own(parent, name, kind), size or x.columns
        eps = self.number(module, "eps" if offset or "variance_epsilon" not in vars(module) else "variance_epsilon")
        has_weight = getattr(module, "with_scale", True)
        weight = self.vector(module, "weight", x.columns if has_weight_per_group else size) if has_weight else None
        return op.RmsNorm(x, None, weight, size, eps, offset, "f32", out, has_weight_per_group, False)

    def scale(self, x: View, factor: float) -> None:
        self.operators.append(op.ScaleAdd(x, factor, None, None, x))

    def matrix(self, module: Module, name: str = "weight", dimensions: int = 2) -> Matrix:
        """Returns a weight whose columns are stored in their own order."""
        weight = self._weight(module, name, dimensions)
        if weight.perm is not None:
            raise self.refusal(module, "has reordered or padded columns")
        if weight.matrix.layout not in (None, *LAYOUTS):
            raise self.refusal(module, f"has a weight in {module._parameters[name].format}, which plans do not read")  # type: ignore[union-attr]
        return weight.matrix

    def project(self, modules: Sequence[Module | None], x: View, names: Sequence[str]) -> list[View]:
        """Multiplies `x` by each of the linear layers, into buffers of these names."""
        layers, adapters = zip(*map(self._unwrap, modules), strict=True)
        projections = [self._projection(layer, x, name) for layer, name in zip(layers, names, strict=True)]
        self._multiply(projections)
        self._add_adapters(adapters, x, projections)
        return [projection.out for projection in projections]

    def project_children(self, parent: Module, x: View, *names: str) -> list[View]:
        return self.project(list(map(parent._modules.get, names)), x, names)

    def project_gated(self, gate: Module | None, up: Module | None, activation: str, x: View) -> View:
        """Returns `activation(gate(x)) * up(x)`. If it can, the product is taken in the matmuls' epilogue."""
        layers, adapters = zip(*map(self._unwrap, (gate, up)), strict=True)
        first, second = self._projection(layers[0], x, "gate"), self._projection(layers[1], x, "up")
        is_packed = first.weight.layout and second.weight.layout
        if is_packed and isinstance(first, op.Projection) and isinstance(second, op.Projection) and not any(adapters):
            self.operators.append(op.PackedMatmuls([first, second._replace(out=first.out)], activation))
        else:
            self._multiply([first, second])
            self._add_adapters(adapters, x, [first, second])
            self.operators.append(op.Gate(activation, first.out, second.out, first.out))
        return first.out

    def project_with_weight(self, module: Module, x: View, name: str) -> View:
        """Multiplies by the weight of a module that is no linear layer, and has been visited."""
        weight = self.matrix(module)
        bias = self.optional_floats(module, "bias", weight.rows)
        self._multiply([projection := op.Projection(weight, bias, "auto", x, self.buffer(name, weight.rows))])
        return projection.out

    def _tensor(self, index: int, attribute: str) -> int:
        self.tensors.append((index, attribute))
        return len(self.tensors) - 1

    def _weight(self, module: Any, name: str, dimensions: int) -> _Weight:
        index, weight = self.snapshot.watch_weight(module._parameters, name), module._parameters.get(name)
        if type(weight) is QuantizedTensor and len(weight._sizes) == dimensions:
            matrix = Matrix(self._tensor(index, "_packed"), weight._layout, weight._sizes[-2], weight._matrix[1])
            return _Weight(matrix, None if weight._perm is None else self._tensor(index, "_perm"))
        if weight is None or type(weight) not in (Tensor, torch.nn.Parameter) or not weight.dim() == dimensions == 2:
            raise self.refusal(module, f"has a {name} of a kind that plans do not read")
        return _Weight(Matrix(self._tensor(index, "data"), None, weight.shape[0], weight.shape[1]), None)

    def _projection(self, layer: Any, x: View, name: str) -> op.Projection | op.CallModule:
        if getattr(layer, "activation", None) is not None:
            raise self.refusal(layer, "has an activation of its own")
        matrix, perm = self._weight(layer, "weight", 2)
        self.snapshot.watch_weight(layer._parameters, "bias")
        bias = None if layer.bias is None else self.vector(layer, "bias", matrix.rows)
        if type(layer) is ShardedLinear:
            return op.CallModule(x, self.buffer(name, sum(layer.style.output_sizes or [matrix.rows])), layer, matrix)
        if matrix.layout not in (None, *LAYOUTS):
            return op.CallModule(x, self.buffer(name, matrix.rows), layer, matrix)
        if perm is not None:
            if layer.weight._sizes[1] != x.columns:
                raise self.refusal(layer, f"does not take {x.columns} features")
            gathered = self.buffer(f"gathered for {name}", matrix.columns)
            self.operators.append(op.GatherColumns(x, perm, gathered))
            x = gathered
        precision = layer.precision if type(layer) is Linear else "auto"
        return op.Projection(matrix, bias, precision, x, self.buffer(name, matrix.rows))

    def _multiply(self, matmuls: Sequence[op.Projection | op.CallModule]) -> None:
        self.operators += [each for each in matmuls if isinstance(each, op.CallModule)]
        projections = [each for each in matmuls if isinstance(each, op.Projection)]
        if packed := [each for each in projections if each.weight.layout]:
            self.operators.append(op.PackedMatmuls(packed))
        if dense := [each for each in projections if not each.weight.layout]:
            self.operators.append(op.DenseMatmuls(dense))

    def _unwrap(self, module: Any) -> tuple[Module, list[_Adapter]]:
        """Returns a linear layer, and the LoRA adapters that PEFT would add to it."""
        if full_name(type(self.visit(module, Linear, torch.nn.Linear, ShardedLinear, _LORA))) != _LORA:
            return module, []
        layer = self.child(module, "base_layer", Linear, torch.nn.Linear)
        for container in (module.scaling, module.lora_variant, module.merged_adapters, module.active_adapters):
            self.snapshot.watch(container)
        for table in (module.lora_A, module.lora_B, module.lora_dropout):
            self.snapshot.watch(table._modules)
        if module.merged:
            raise self.refusal(module, "has a merged adapter")
        adapters = []
        for name in [] if module.disable_adapters else filter(module.lora_A.__contains__, module.active_adapters):
            if name in module.lora_variant or type(module.scaling[name]) not in (int, float):
                raise self.refusal(module, "has an adapter that is not plain LoRA")
            self.child(module.lora_dropout, name, torch.nn.Identity, torch.nn.Dropout)
            down, up = (self.child(table, name, torch.nn.Linear) for table in (module.lora_A, module.lora_B))
            adapters.append(_Adapter(down, up, module.scaling[name]))
        return layer, adapters

    def _add_adapters(
        self, adapters: Sequence[list[_Adapter]], x: View, targets: Sequence[op.Projection | op.CallModule]
    ) -> None:
        """Two adapters of one layer add to the same output, so they take turns."""
        for turn in range(max(map(len, adapters))):
            chosen = [(own[turn], each.out) for own, each in zip(adapters, targets, strict=True) if turn < len(own)]
            downs: list[Any] = []
            ups: list[Any] = []
            for index, (adapter, out) in enumerate(chosen):
                downs.append(self._projection(adapter.down, x, f"adapter {index}"))
                ups.append(self._projection(adapter.up, downs[-1].out, "up")._replace(out=out))
            self._multiply(downs)
            self.operators.append(op.DenseMatmuls(ups, [adapter.scale for adapter, _ in chosen]))
