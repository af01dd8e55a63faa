"""Runs Flux's attention, with its norms and RoPE, and its single-stream blocks' MLP in our CPU kernels.

Beside packed matmuls these are half of a block's time, and diffusers makes a new tensor for each small step of them.
"""

import copy
from typing import Any

import torch
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from diffusers.models.transformers import transformer_flux as flux
from torch import Tensor
from torch.nn import Module

from gllm_ext._core.options import COMPUTE_DTYPES
from gllm_ext._core.torch_compat import is_plain_eager
from gllm_ext._tensor import ops

_TEXT_NORMS = ("norm_added_q", "norm_added_k")
# The MLP's tensors for this many tokens stay under 32 MB. glibc reuses such memory, but maps larger tensors anew, and
# the faults of their pages take 6% of a block's time.
_CHUNK_TOKENS = 384


class GllmFluxAttnProcessor(flux.FluxAttnProcessor):
    """It serves plain inference on the CPU, and leaves every other call to diffusers' code."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Any = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        image, text = hidden_states, encoder_hidden_states
        backend = self._attention_backend or _AttentionBackendRegistry.get_active_backend()[0]
        is_usual = backend == "native" and self._parallel_config is None and attention_mask is None
        if not (is_usual and _is_plain(attn, image, text) and _turns_pairs(image_rotary_emb, attn, image, text)):
            return super().__call__(attn, image, text, attention_mask, image_rotary_emb)

        def heads(x: Tensor, projection: Module) -> Tensor:
            return projection(x).unflatten(-1, (-1, attn.head_dim))  # type: ignore[no-any-return]

        # Queries, keys and values have the text's tokens first.
        start = 0 if text is None else text.shape[1]
        value = heads(image, attn.to_v)
        value = value if text is None else torch.cat([heads(text, attn.add_v_proj), value], 1)
        query, key = torch.empty_like(value), torch.empty_like(value)
        cos, sin = (table[:, ::2].contiguous() for table in image_rotary_emb)
        for name, joint in (("q", query), ("k", key)):
            _normalize(heads(image, getattr(attn, f"to_{name}")), getattr(attn, f"norm_{name}"), joint[:, start:])
            if text is not None:
                norm = getattr(attn, f"norm_added_{name}")
                _normalize(heads(text, getattr(attn, f"add_{name}_proj")), norm, joint[:, :start])
            ops.rope(joint, cos, sin, interleaved=True, out=joint)

        mixed = ops.attention(*(x.transpose(1, 2) for x in (query, key, value))).transpose(1, 2).flatten(2)
        if text is None:
            return mixed
        return attn.to_out[1](attn.to_out[0](mixed[:, start:])), attn.to_add_out(mixed[:, :start])


class FluxSingleTransformerBlock(flux.FluxSingleTransformerBlock):
    """Takes the MLP a chunk of tokens at a time. It keeps its name, by which diffusers finds blocks to compile."""

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        image, text = hidden_states, encoder_hidden_states
        mlp = (part for layer in (self.proj_mlp, self.act_mlp, self.proj_out) for part in layer.modules())
        is_usual = type(self.act_mlp) is torch.nn.GELU and image.dtype != torch.float16  # diffusers clips f16.
        if not (is_usual and _is_cpu_inference(image) and not any(map(_is_observed, mlp))):
            return super().forward(image, text, temb, image_rotary_emb, joint_attention_kwargs)

        residual = torch.cat([text, image], 1)
        normed, gate = self.norm(residual, emb=temb)
        attended = self.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {})
        result, tokens = torch.empty_like(residual), max(_CHUNK_TOKENS // max(len(residual), 1), 1)
        for chunk in (slice(start, start + tokens) for start in range(0, residual.shape[1], tokens)):
            hidden = ops.gelu(self.proj_mlp(normed[:, chunk]), self.act_mlp.approximate)
            update = self.proj_out(torch.cat([attended[:, chunk], hidden], 2))
            torch.addcmul(residual[:, chunk], gate[:, None], update, out=result[:, chunk])
        return result[:, : text.shape[1]], result[:, text.shape[1] :]


def use_flux_kernels(module: Module) -> None:
    """A processor of another class, such as an IP-Adapter's, stays."""
    for layer in module.modules():
        processor: Any = layer.processor if isinstance(layer, flux.FluxAttention) else None
        if type(processor) is flux.FluxAttnProcessor:
            processor.__class__ = GllmFluxAttnProcessor  # It keeps its back end.
        elif type(layer) is flux.FluxSingleTransformerBlock:
            layer.__class__ = FluxSingleTransformerBlock


def _is_cpu_inference(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in COMPUTE_DTYPES and is_plain_eager(x) and not torch.is_grad_enabled()


def _is_plain(attn: Any, image: Tensor, text: Tensor | None) -> bool:
    if not _is_cpu_inference(image) or attn.fused_projections or (text is None) != (attn.added_kv_proj_dim is None):
        return False
    norms = [getattr(attn, name) for name in ("norm_q", "norm_k", *(() if text is None else _TEXT_NORMS))]
    return all(type(norm) is torch.nn.RMSNorm and norm.eps is not None and not _is_observed(norm) for norm in norms)


def _turns_pairs(tables: Any, attn: Any, image: Tensor, text: Tensor | None) -> bool:
    """Flux's tables have each angle twice, once for each element of a pair."""
    shape = image.shape[1] + (0 if text is None else text.shape[1]), attn.head_dim
    return tables is not None and all(
        table.is_cpu and table.dtype == torch.float32 and table.shape == shape and table[:, ::2].equal(table[:, 1::2])
        for table in tables
    )


def _normalize(x: Tensor, norm: Any, out: Tensor) -> None:
    ops.rms_norm(x, norm.weight, norm.eps, out=out)


def _is_observed(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


# diffusers' caches of blocks' outputs look a block up by its exact class.
_METADATA = copy.copy(TransformerBlockRegistry.get(flux.FluxSingleTransformerBlock))
TransformerBlockRegistry.register(FluxSingleTransformerBlock, _METADATA)
