"""Runs a video model that diffusers has loaded from GGUF on gllm_ext's kernels. Needs diffusers and accelerate."""

import tempfile
from pathlib import Path

import gguf
import torch
from diffusers import GGUFQuantizationConfig, WanTransformer3DModel

import gllm_ext

CONFIG = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2, "text_dim": 32, "ffn_dim": 128}


def write_gguf(model, path):
    """Stands in for a download: matrices in Q8_0, and the rest in F32."""
    writer = gguf.GGUFWriter(path, "diffusion")
    for name, tensor in model.state_dict().items():
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.dim() == 2 and tensor.shape[1] % 32 == 0 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


torch.manual_seed(0)
original = WanTransformer3DModel(**CONFIG).requires_grad_(False).eval()
with tempfile.TemporaryDirectory() as folder:
    write_gguf(original, path := str(Path(folder, "wan.gguf")))
    original.save_config(folder)  # For a published model, diffusers finds the config by itself.
    model = WanTransformer3DModel.from_single_file(path, config=folder, quantization_config=GGUFQuantizationConfig())

gllm_ext.quantize_model(model, None)  # The weights keep their formats, and are no longer dequantized for each call.

inputs = torch.randn(1, 16, 3, 8, 8), torch.tensor([500]), torch.randn(1, 12, 32)  # latent frames, a step and a prompt
expected, result = original(*inputs).sample, model(*inputs).sample
print(model.blocks[0].attn1.to_q.weight)
print(f"The result is within {(result - expected).norm() / expected.norm():.1%} of the float model's")
