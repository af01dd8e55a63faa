"""Has a model write its own calibration text."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from gllm_ext._backends.devices import default_dtype
from gllm_ext._checkpoints.stored import TORCH_DTYPES
from gllm_ext._models.calibration.inputs import progress_bar
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.load_weights import Recipe, load_weights

_BATCH = 16


class _Progress:
    """This is a streamer for `generate`."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def put(self, ids: Tensor) -> None:
        self._bar.update(ids.numel())

    def end(self) -> None:
        pass


def sampled_chunks(checkpoint: Checkpoint, count: int, length: int, bos: list[int], device: torch.device) -> Tensor:
    """Returns `[count, length]` ids. Each chunk starts from a random token, so that they differ in kind and topic."""
    if checkpoint.config.is_encoder_decoder:
        raise ValueError("a model with an encoder cannot sample a text from nothing, so pass --calibration")
    is_float = all(tensor.type in TORCH_DTYPES for tensor in checkpoint.tensors.values())
    # Each token reads the whole model, so it has to be in memory. At 4 bits it is about as large as the result.
    recipe = Recipe("q4_k_m" if is_float else None)
    options: Any = {"device": device, "dtype": default_dtype(device), "precision": "auto", "progress": True}
    model: Any = load_weights(checkpoint, recipe=recipe, **options)
    # With no stop tokens, the model goes on to another text.
    suppressed = checkpoint.generation_config.suppress_tokens
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length, suppress_tokens=suppressed)
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.no_grad(),
        progress_bar("Sampling text", count * length) as bar,
    ):
        torch.manual_seed(0)
        starts = torch.randint(model.config.get_text_config().vocab_size, (count, 1))
        prompts = torch.cat([starts.new_tensor(bos).expand(count, -1), starts], 1).to(device)
        chunks = [
            model.generate(batch, attention_mask=torch.ones_like(batch), streamer=_Progress(bar))
            for batch in prompts.split(_BATCH)
        ]
    return torch.cat(chunks).cpu()
