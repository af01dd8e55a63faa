"""Importing this module wraps the methods in which PEFT computes with a layer's weight itself.

PEFT has a fixed list of quantized layers that it knows. Each wrapper goes straight on to PEFT's own code unless the
weight is packed.
"""

from gllm_ext._models.adapters import experts, layers, merging, state

__all__ = ["experts", "layers", "merging", "state"]
