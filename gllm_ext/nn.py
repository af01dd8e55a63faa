"""Modules over this package's kernels."""

from gllm_ext import _public
from gllm_ext._layers import Embedding, Experts, Linear, RMSNorm

__all__ = ["Embedding", "Experts", "Linear", "RMSNorm"]
_public.publish(__name__)
