"""The operators behind `gllm_ext.ops`."""
