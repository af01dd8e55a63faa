"""Declares what a back end provides. Both protocols are implemented by modules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Shortcut = Callable[..., Tensor | None]


class Weight(NamedTuple):
    """A packed matrix, as everything below the operators' schemas takes it."""

    packed: Tensor  # These bytes are arranged as the back end of their device wants them.
    layout: str
    rows: int
    columns: int


make_weight: Callable[[tuple[Tensor, str, int, int]], Weight] = partial(tuple.__new__, Weight)
"""It is `Weight._make` without a call of Python code, for the paths that run for every token."""


class Routing(NamedTuple):
    """Holds the options of `route_experts`. The CUDA module reads them by position."""

    is_sigmoid: bool
    renormalizes: bool
    eps: float
    scale: float
    bias: Tensor | None
    groups: int
    top_groups: int
    expert_scales: Tensor | None

    def scores(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.is_sigmoid else logits.float().softmax(1)

    def weights(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Weighs the chosen experts in torch's own operations, which have derivatives."""
        weights = self.scores(logits).gather(1, ids)
        if self.renormalizes:
            weights = weights / (weights.sum(1, keepdim=True) + self.eps)
        return self.scale * (weights if self.expert_scales is None else weights * self.expert_scales.float()[ids])


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    capability: str
    """The instruction set in use, such as "avx2", or the GPU's architecture, such as "sm_90" or "metal"."""
    total_memory: int
    free_memory: int
    architectures: tuple[str, ...]
    """The instruction sets built in, or the CUDA targets that the install compiled kernels for."""


class Device(Protocol):
    """Answers questions about the hardware of one device type."""

    NAME: str
    """Messages call the device type by this name."""

    def check(self, device: torch.device) -> None:
        """Raises if kernels cannot be launched on the device."""

    def describe(self, device: torch.device) -> DeviceInfo: ...

    def default_dtype(self, device: torch.device) -> torch.dtype: ...


class Backend(Protocol):
    """Runs the kernels of one device type. It may leave out those that only unsupported operations would call."""

    LAYOUT_TAG: str
    """Back ends with the same tag arrange packed bytes alike. A weight that moves between two tags is repacked."""
    CHECKS_INDICES: bool
    """If true, an index out of range raises. Otherwise it gives NaN, so that nothing waits for the device."""
    WIDEST_FLOAT: torch.dtype
    """Random numbers and long sums have this type. Apple's GPUs have no f64."""

    @property
    def SHORTCUTS(self) -> Mapping[str, Shortcut]:
        """These are quicker ways to the results of some operators, by name. Each takes the operator's arguments.

        An operator tries its shortcut on a plain eager call whose first tensor is contiguous. If that returns None, or
        raises a TypeError or a ValueError, the general path gives the result or a clear error.
        """

    def supports(self, operation: str) -> bool:
        """`operation` is the name of an operator in `torch.ops.gllm_ext`, or "plan" for a whole step of a model.

        An operator asks once, when it is defined, and is registered only for the back ends that support it.
        """

    # These take weights that are made of blocks.

    def packed_bytes(self, layout: str, rows: int, columns: int, /) -> int: ...

    def pack(self, blocks: Tensor, weight: Weight) -> None: ...

    def unpack(self, weight: Weight, blocks: Tensor) -> None: ...

    def forget(self, packed: Tensor) -> None:
        """Drops whatever the back end remembers of these bytes, which have been overwritten."""

    def dequantize_rows(self, weight: Weight, indices: Tensor | None, out: Tensor) -> None: ...

    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, precision: str, out: Tensor
    ) -> None: ...

    def transposed_linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        """`x @ weight`, of contiguous matrices, for a weight that has rows."""

    def grouped_linear(
        self, x: Tensor, weight: Weight, experts: int, ids: Tensor, repeats: int, precision: str, out: Tensor
    ) -> None:
        """`weight.rows` are those of one expert. Each row of `x` goes to `repeats` consecutive `ids`."""

    # These take 2:4 weights. `packed` is only the metadata's bytes, and `nibbles` is contiguous [rows, columns / 8].

    def metadata_bytes(self, rows: int, columns: int, /) -> int: ...

    def pack_metadata(self, nibbles: Tensor, packed: Tensor, rows: int, columns: int, /) -> None: ...

    def unpack_metadata(self, packed: Tensor, rows: int, columns: int, nibbles: Tensor, /) -> None: ...

    def dequantize_sparse_rows(self, weight: Weight, indices: Tensor | None, out: Tensor) -> None: ...

    def sparse_linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None, activation: str | None, precision: str, out: Tensor
    ) -> None: ...

    # These take LUT weights.

    def dequantize_lut(
        self, packed: Tensor, bits: int, rows: int, columns: int, indices: Tensor | None, first: int, out: Tensor, /
    ) -> None:
        """Without `indices`, it fills `out` with the rows from `first` on."""

    def lut_gemv(
        self,
        x: Tensor,
        packed: Tensor,
        bits: int,
        rows: int,
        columns: int,
        bias: Tensor | None,
        activation: str | None,
        out: Tensor,
        /,
    ) -> None: ...

    # These quantize contiguous tensors. `importance` is on the CPU.

    def quantize(self, weight: Tensor, format: str, importance: Tensor | None, blocks: Tensor) -> None: ...

    def quantize_groups(
        self, weight: Tensor, format: str, group_size: int, importance: Tensor | None, codes: Tensor, scales: Tensor
    ) -> None: ...

    def quantize_activations(self, x: Tensor, precision: str, group_size: int, out: Tensor) -> None:
        """Writes the values that the codes stand for. `x` and `out` may each have any float type."""

    # These take ordinary tensors.

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        key_lengths: Tensor | None,
        causal: bool,
        scale: float,
        window: int,
        softcap: float,
        sinks: Tensor | None,
        out: Tensor,
        /,
    ) -> None: ...

    def elementwise(self, function: str, a: Tensor, b: Tensor | None, factor: float, out: Tensor, /) -> None: ...

    def reduce(self, reduction: str, a: Tensor, b: Tensor | None, out: Tensor, /) -> None: ...

    def gemv(self, a: Tensor, x: Tensor, out: Tensor, /) -> None: ...

    def softmax(self, x: Tensor, out: Tensor, /) -> None: ...

    def norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        weight_offset: float,
        is_centered: bool,
        out: Tensor,
        sum: Tensor | None,
        /,
    ) -> None: ...

    def rope(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
        offset: int,
        interleaved: bool,
        out: Tensor,
        /,
    ) -> None: ...

    # These carry a state, which is zeros if it is None. States and weights are contiguous, and so are the other rows.

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor | None,
        scale: float,
        l2_norm: bool,
        out: Tensor,
        final_state: Tensor,
        /,
    ) -> None: ...

    def ssm_scan(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor | None,
        state: Tensor | None,
        out: Tensor,
        final_state: Tensor,
        /,
    ) -> None: ...

    def causal_conv1d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor | None,
        has_silu: bool,
        dilation: int,
        out: Tensor,
        final_state: Tensor,
        /,
    ) -> None: ...

    # These take a paged KV cache, and contiguous tensors. Indices are int64, and an option of 0 stands for none.

    def append_kv(self, k: Tensor, v: Tensor | None, pages: Tensor, slots: Tensor) -> None: ...

    def paged_attention(
        self,
        q: Tensor,
        pages: Tensor,
        page_table: Tensor,
        key_lengths: Tensor,
        cu_seqlens: Tensor | None,
        scale: float,
        window: int,
        softcap: float,
        sinks: Tensor | None,
        value_dim: int,
        out: Tensor,
    ) -> None: ...

    # These choose by logits. Among equals the lowest id wins, and NaN counts as the largest.

    def route_experts(self, logits: Tensor, routing: Routing, weights: Tensor, ids: Tensor) -> None: ...

    def sample(
        self, logits: Tensor, uniforms: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, out: Tensor
    ) -> None:
        """Each row's random number in [0, 1) picks from the cumulative distribution, in the order of the ids."""
