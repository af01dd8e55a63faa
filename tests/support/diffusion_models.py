"""Tiny random Flux and Wan transformers, and GGUF files of them that the gguf package has quantized."""

import functools

import diffusers
import gguf
import torch
import transformers

from support.families import perturbed
from support.gguf_files import write_gguf
from support.tiny_models import workspace

FLUX = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 32, "in_channels": 32}
FLUX |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (8, 12, 12)}
WAN = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "text_dim": 32, "ffn_dim": 96}
MODELS = {"flux": (diffusers.FluxTransformer2DModel, FLUX), "wan": (diffusers.WanTransformer3DModel, WAN)}


def float_model(name):
    kind, settings = MODELS[name]
    return perturbed(kind.from_config, settings)


def inputs_of(name, dtype=torch.float32):
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(1), dtype=dtype)
    if name == "wan":
        return random(2, 16, 3, 4, 4), torch.tensor([500, 20]), random(2, 5, 32)
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(3.0), torch.arange(4.0))
    return random(2, 12, 32), random(2, 5, 32), random(2, 32), torch.tensor([0.5, 0.1]), grid, torch.zeros(5, 3)


@torch.no_grad()
def output_of(model, name, dtype=torch.float32):
    return model(*inputs_of(name, dtype)).sample


@functools.cache
def folder_of(name):
    """It holds the float model, and `model.gguf`, whose matrices take turns at four formats."""
    (model := float_model(name)).save_pretrained(folder := workspace() / f"diffusion-{name}")
    kinds, tensors = [gguf.GGMLQuantizationType[kind] for kind in ("Q8_0", "Q4_1", "BF16", "Q5_0")], {}
    for key, value in model.state_dict().items():
        kind = kinds[sum(isinstance(each, tuple) for each in tensors.values()) % len(kinds)]
        tensors[key] = (gguf.quantize(value.numpy(), kind), kind) if value.dim() == 2 else value.numpy()
    write_gguf(folder / "model.gguf", tensors, architecture=name)
    return folder


def dequantized_model(name):
    """Returns diffusers' float model with the file's values, as the gguf package reads them."""
    model = float_model(name)
    for tensor in gguf.GGUFReader(folder_of(name) / "model.gguf").tensors:
        model.get_parameter(tensor.name).copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    return model


def from_gguf(name, config=None, **options):
    config, folder = config or diffusers.GGUFQuantizationConfig(options.get("dtype")), folder_of(name)
    path = str(folder / "model.gguf")
    return MODELS[name][0].from_single_file(path, config=str(folder), quantization_config=config, **options)


def pipeline_of(transformer, **parts):
    parts = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")) | parts
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=transformer, **parts)


def whole_pipeline(tokenizer):
    """Has a tiny stand-in for each of Flux's parts, so that `from_pretrained` finds them all."""
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 32}
    return pipeline_of(
        float_model("flux"),
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, intermediate_size=32)),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**sizes)),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
    )
