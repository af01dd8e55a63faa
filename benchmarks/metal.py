"""Times a random Llama with 4-bit weights on Apple's GPU, beside MLX on the same folder; see docs/metal.md."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx.nn
import torch
import transformers
from ceilings import seconds
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.models import llama

import gllm_ext

SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
LLAMA_3B, REHEARSAL = ((28, 3072, 8192, 24, 8), 128256), ((2, 128, 256, 2, 1), 512)
QUANTIZATION = {"group_size": 64, "bits": 4}  # These are MLX's defaults.


def write_model(folder: Path, sizes: tuple[int, ...], vocabulary: int) -> llama.Model:
    """Returns MLX's own model, which has the weights that it saves."""
    config = transformers.LlamaConfig(**dict(zip(SIZES, sizes, strict=True)), vocab_size=vocabulary).to_dict()
    config |= {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True, "eos_token_id": None}
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(mx.float16)
    mlx.nn.quantize(model, **QUANTIZATION)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization": QUANTIZATION}))
    return model


def rates(generate: Callable[[list[int], int], None], prompt: list[int], steps: int) -> tuple[float, float]:
    """Returns the tokens a second of the prompt, and of decoding after its first quarter."""

    def time(ids: list[int], count: int) -> float:
        generate(ids, count)
        return statistics.median(seconds(lambda: generate(ids, count)) for _ in range(3))

    context = prompt[: len(prompt) // 4]
    return len(prompt) / time(prompt, 1), steps / (time(context, 1 + steps) - time(context, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="try this script out on the CPU, with a tiny model")
    rehearses = parser.parse_args().rehearse
    (sizes, vocabulary), device = (REHEARSAL, "cpu") if rehearses else (LLAMA_3B, "mps")
    name = "A rehearsal: no GPU ran, and the figures mean nothing" if rehearses else gllm_ext.device_info(device).name
    with tempfile.TemporaryDirectory() as folder:
        theirs = write_model(Path(folder), sizes, vocabulary)
        ours = gllm_ext.load_model(folder, device=device, dtype=torch.float16)

    def generate_ours(ids: list[int], count: int) -> None:
        prompt = torch.tensor([ids], device=device)
        options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
        assert (
            len(ours.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].cpu()) == len(ids) + count
        )

    def generate_theirs(ids: list[int], count: int) -> None:
        assert len(list(generate_step(mx.array(ids), theirs, max_tokens=count))) == count
        mx.synchronize()

    prompt, steps = torch.randint(vocabulary, (16 if rehearses else 512,)).tolist(), 8 if rehearses else 128
    with torch.inference_mode():
        logits = ours(torch.tensor([prompt[:16]], device=device)).logits.float().cpu()
        expected = torch.tensor(theirs(mx.array([prompt[:16]])).astype(mx.float32).tolist())
        error = float((logits - expected).norm() / expected.norm())
        if not error < 0.05:  # MLX rounds every activation to f16.
            raise SystemExit(f"the logits differ from MLX's by {error:.1%}, so there is nothing to time")
        measured = [rates(generate, prompt, steps) for generate in (generate_ours, generate_theirs)]
    print(f"{name}. The logits differ from MLX's by {error:.2%}.\n")
    print("| tokens/s | gllm_ext | MLX | ratio |\n|---|---|---|---|")
    for what, own, peer in zip((f"a prompt of {len(prompt)}", "decode"), *measured, strict=True):
        print(f"| {what} | {own:.0f} | {peer:.0f} | {own / peer:.2f}x |")


if __name__ == "__main__":
    main()
