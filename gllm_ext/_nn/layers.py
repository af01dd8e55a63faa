"""Implements the modules of `gllm_ext.nn`."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from gllm_ext._core.options import ACTIVATION_FUNCTIONS, check_activation, check_precision
from gllm_ext._tensor import ops
from gllm_ext._tensor.experts import check_experts, grouped_linear
from gllm_ext._tensor.linear import embedding, linear
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import as_parameter, frozen_matrix


class _Packed(torch.nn.Module):
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """With `assign=True`, torch would put floats in a packed weight's place, and the layer could not run."""
        errors = arguments[-1]
        for name, weight in self._parameters.items():
            value = state_dict.get(prefix + name, weight)
            if isinstance(weight, QuantizedTensor) and not isinstance(value, QuantizedTensor):
                errors.append(f"{prefix}{name} is packed in {weight.format}; load floats before quantizing a model")
                return
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class Linear(_Packed, torch.nn.Linear):
    """A `torch.nn.Linear` over a QuantizedTensor. `activation` and `precision` are those of `gllm_ext.linear`."""

    weight: QuantizedTensor

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        precision: str = "auto",
    ) -> None:
        torch.nn.Module.__init__(self)  # torch's Linear would allocate float weights.
        check_activation(activation)
        check_precision(precision)
        self.weight = frozen_matrix(weight)
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {list(bias.shape)}, but the weight gives {self.out_features} features")
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)
        self.activation = activation
        self.precision = precision

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation, precision=self.precision)

    def extra_repr(self) -> str:
        activation = f", activation={self.activation}" if self.activation else ""
        return f"{super().extra_repr()}, format={self.weight.format}, precision={self.precision}{activation}"


class Embedding(_Packed, torch.nn.Embedding):
    """A `torch.nn.Embedding` over a QuantizedTensor. Only the rows that are looked up get dequantized."""

    weight: QuantizedTensor

    def __init__(self, weight: QuantizedTensor, padding_idx: int | None = None) -> None:
        weight = frozen_matrix(weight)
        super().__init__(weight.shape[0], weight.shape[1], padding_idx, _weight=weight, _freeze=True)
        self.weight = weight

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weight.format}"


class Experts(_Packed):
    """A mixture of gated MLPs, `down(activation(gate(x)) * up(x))`, whose weights are `[experts, out, in]`.

    It is called as transformers calls its own: with `[tokens, hidden]`, and `[tokens, top_k]` of ids and of weights.
    """

    # The LoRA adapters of the call under way are each a projection's name, and its factors as `[experts, out, in]`.
    _adapters: Sequence[tuple[str, Tensor, Tensor]] = ()

    def __init__(
        self,
        gate_proj: QuantizedTensor,
        up_proj: QuantizedTensor,
        down_proj: QuantizedTensor,
        *,
        activation: str = "silu",
        precision: str = "auto",
    ) -> None:
        super().__init__()
        check_activation(activation or "")
        check_precision(precision)
        weights = {"gate_proj": gate_proj, "up_proj": up_proj, "down_proj": down_proj}
        gate, up, down = (check_experts(weight, name) for name, weight in weights.items())
        if up != gate or down != (gate[0], gate[2], gate[1]):
            raise ValueError(
                f"gate_proj, up_proj and down_proj are {list(gate)}, {list(up)} and {list(down)}, which disagree"
            )
        for name, weight in weights.items():
            self.register_parameter(name, cast(torch.nn.Parameter, as_parameter(weight)))
        self.activation, self.precision = activation, precision

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_weights.shape != top_k_index.shape:
            raise ValueError(
                f"top_k_weights is {list(top_k_weights.shape)}, but top_k_index is {list(top_k_index.shape)}"
            )
        gate, up = (self._project(hidden_states, name, top_k_index) for name in ("gate_proj", "up_proj"))
        gated = ops.swiglu(gate, up) if self.activation == "silu" else ACTIVATION_FUNCTIONS[self.activation](gate) * up
        each = self._project(gated, "down_proj", top_k_index)
        return (each * top_k_weights[..., None].float()).sum(1).to(hidden_states.dtype)

    def _project(self, x: Tensor, name: str, ids: Tensor) -> Tensor:
        y = self._multiply(x, name, ids)
        for projection, down, up in self._adapters:
            if projection == name:
                y = y + _low_rank_product(x, down, up, ids).to(y.dtype)
        return y

    def _multiply(self, x: Tensor, name: str, ids: Tensor) -> Tensor:
        return grouped_linear(x, getattr(self, name), ids, precision=self.precision)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={weight}" for name, weight in self._parameters.items())


def _low_rank_product(x: Tensor, down: Tensor, up: Tensor, ids: Tensor) -> Tensor:
    """Multiplies each token by the factors of its experts, and returns `[tokens, top_k, out]`."""
    order = ids.flatten().argsort(stable=True)
    rows = x.flatten(0, -2)[order if x.dim() == 3 else order // ids.shape[1]].to(down.dtype)
    runs = rows.split(ids.flatten().bincount(minlength=len(down)).tolist())
    products = [run @ a.T @ b.T for run, a, b in zip(runs, down, up, strict=True) if len(run) or not len(rows)]
    return torch.unflatten(torch.cat(products)[order.argsort()], 0, ids.shape)


class RMSNorm(torch.nn.RMSNorm):
    """A `torch.nn.RMSNorm` in one kernel. It scales by `weight + weight_offset`, which starts at 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
    ) -> None:
        if weight_offset and not elementwise_affine:
            raise ValueError("weight_offset needs a weight, and so elementwise_affine")
        self.weight_offset = weight_offset  # This comes first, since torch's constructor resets the parameters.
        super().__init__(cast(int, normalized_shape), eps, elementwise_affine, device, dtype)

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        shape, weight = self.normalized_shape, self.weight
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"x has shape {list(x.shape)}, which does not end in {list(shape)}")
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        if len(shape) == 1:
            return ops.rms_norm(x, weight, eps, weight_offset=self.weight_offset)
        flat_weight = weight.flatten() if self.elementwise_affine else None
        return ops.rms_norm(x.flatten(-len(shape)), flat_weight, eps, weight_offset=self.weight_offset).view(x.shape)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", weight_offset={self.weight_offset}" if self.weight_offset else "")
