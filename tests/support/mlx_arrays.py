"""Copies arrays between torch and MLX. They travel as bytes, since numpy has no bf16."""

import mlx.core as mx
import numpy as np
import torch


def to_mlx(tensor):
    dtype = getattr(mx, str(tensor.dtype).removeprefix("torch."))
    return mx.array(tensor.contiguous().view(torch.uint8).numpy()).view(dtype)


def to_torch(array):
    dtype = getattr(torch, str(array.dtype).rpartition(".")[2])
    return torch.from_numpy(np.array(mx.contiguous(array).view(mx.uint8))).view(dtype)
