"""Builds a model's plan, keeps it while the model stays the same, and binds it to the weights for one call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gllm_ext import _native
from gllm_ext._backends import BACKENDS, backend_of
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.metal import backend as metal
from gllm_ext._core.torch_compat import any_requires_grad, global_forward_hooks, global_forward_pre_hooks
from gllm_ext._models.plan.builder import Builder
from gllm_ext._models.plan.cpu_executor import CpuExecutor
from gllm_ext._models.plan.cuda.executor import CudaExecutor, IdleGraphs
from gllm_ext._models.plan.cuda.program import Program
from gllm_ext._models.plan.decoder import Decoder
from gllm_ext._models.plan.metal import launcher as metal_launcher
from gllm_ext._models.plan.metal.executor import MetalExecutor
from gllm_ext._models.plan.operators import Experts
from gllm_ext._models.plan.snapshot import Snapshot, UnplannableError
from gllm_ext._models.runtime import stock

PLANS = "_gllm_plans"  # A base model keeps its plans under this name.

Executor = CpuExecutor | CudaExecutor | MetalExecutor
"""It runs the steps of one call. It holds the weights' memory, so nothing that happens to the model pulls that away."""


class StepPlan:
    """Holds the operators of a base model, and perhaps of its head, or else the reason why there are none."""

    def __init__(self, base: Any, head: Module | None) -> None:
        self._snapshot, self._obstacle = Snapshot(), None
        self._config, self._head, self._original = base.config, head, base._original
        named = [*base.named_modules(prefix="model"), *(() if head is None else head.named_modules(prefix="lm_head"))]
        # The base model holds this plan, so the plan must not hold it, or the weights would outlive their model.
        builder = Builder(self._snapshot, {module: name for name, module in named[1:]})
        self._dtype, self._settings = _embedding_dtype(base), builder.base_settings
        try:
            decoder: Decoder = base._family(builder, base, head)
            self.decoder = decoder
            self._operators, self._native = builder.operators, None
            if not any(isinstance(each, Experts) and each.sharded is not None for each in builder.operators):
                operators = [(type(operator).__name__, operator) for operator in builder.operators]
                self._native = _native.build_plan(builder.widths, decoder.kv_layers, operators)
        # A module may have lost an attribute, and the native module refuses sizes that disagree.
        except (UnplannableError, AttributeError, LookupError, ZeroDivisionError, ValueError, TypeError) as error:
            self._obstacle = str(error)
            return
        self.result_width = builder.widths[0]
        self._for_metal = metal_launcher.Program(builder.operators, builder.widths, decoder.kv_layers, decoder.dtype)
        self._program = Program(builder.operators, builder.widths, decoder.kv_layers, decoder.dtype)
        self._graphs = IdleGraphs()
        self._weights, self._attributes = zip(*builder.tensors, strict=True)
        self._kinds = (type(base), *builder.kinds)

    def current_weights(self, base: Module, head: Module | None) -> list[Any] | None:
        is_same = base.config is self._config and head is self._head and _embedding_dtype(base) == self._dtype
        is_same = is_same and self._settings.items() <= vars(base).items()
        return self._snapshot.current_weights() if is_same else None

    def bind(self, weights: list[Any], like: Tensor) -> Executor:
        if self._obstacle is not None:
            raise UnplannableError(self._obstacle)
        implementation = self.decoder.attention_implementation
        if implementation not in ("sdpa", "eager"):
            raise UnplannableError(f"attention is implemented by {implementation!r}")
        if not (
            stock.is_stock_model(self._original, self._kinds, implementation)
            and stock.has_causal_masks(self._original, implementation)
        ):
            raise UnplannableError("code of transformers or torch has been patched")
        if torch.is_grad_enabled() and any_requires_grad(*weights):
            raise UnplannableError("a weight needs a gradient, which torch.no_grad() would turn off")
        tensors = self._tensors(weights)
        if backend_of(like) is cuda:
            return CudaExecutor(self._program, self._graphs, tensors, like.device)
        if backend_of(like) is metal:
            return MetalExecutor(self._for_metal, tensors, like.device)
        if self._native is None:
            raise UnplannableError("on the CPU, a plan takes no sharded experts")
        self._graphs = IdleGraphs()  # The model may have left a GPU, whose memory they hold.
        return CpuExecutor(self._native, self._operators, self.decoder.dtype, tensors)

    def cuda_program(self) -> tuple[Program, list[Tensor]] | None:
        """Returns what would run on CUDA, and on which tensors, for a plan that has just been built."""
        weights = self._snapshot.current_weights()
        if weights is None or self._obstacle is not None or self._program.obstacle is not None:
            return None
        return self._program, self._tensors(weights)

    def _tensors(self, weights: list[Any]) -> list[Tensor]:
        return list(map(getattr, map(weights.__getitem__, self._weights), self._attributes))


def _embedding_dtype(base: Module) -> torch.dtype | None:
    return getattr(getattr(base._modules.get("embed_tokens"), "weight", None), "dtype", None)


def check_device(like: Tensor) -> None:
    if not ((like.is_cpu or like.device.type in BACKENDS) and backend_of(like).supports("plan")):
        raise UnplannableError("plans run only on a GPU, and on the CPU's tuned kernels")
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnplannableError("a graph of the user's is being captured, which would freeze the KV cache's length")


def bound_plan(base: Any, head: Module | None, like: Tensor) -> tuple[StepPlan, Executor]:
    """Checks the whole model. `like` is any tensor on the device that is to run it."""
    plans, ending = vars(base).setdefault(PLANS, {}), "hidden states" if head is None else "logits"
    plan: StepPlan | None = plans.get(ending)
    weights = None if plan is None else plan.current_weights(base, head)
    if plan is not None and weights is None:
        plans.clear()  # Both plans may hold modules that the model has lost.
    check_device(like)
    if global_forward_hooks or global_forward_pre_hooks:
        raise UnplannableError("a hook is registered for all modules")
    if base.training:
        raise UnplannableError("the model is in training mode")
    while plan is None or weights is None:
        plans[ending] = plan = StepPlan(base, head)
        weights = plan.current_weights(base, head)
    return plan, plan.bind(weights, like)
