"""Tensor parallelism: each rank of a DeviceMesh holds a share of every matrix. docs/parallel.md has the scheme."""

from gllm_ext._models.parallel.sharding import Sharding, is_sharded, refuse_to_save

__all__ = ["Sharding", "is_sharded", "refuse_to_save"]
