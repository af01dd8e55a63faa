"""Small, sound checkpoints of every kind that we read, for damaging. Each has a folder to itself."""

import copy
import json
import shutil

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import gllm_ext
from support import tiny_models as tiny
from support.gguf_files import rewrite_gguf, write_gguf
from support.parts import awq_layer, fp4, gptq_layer, squeeze_parts

SIZES = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_MODELS = {
    "llama": {"rope_parameters": tiny.LLAMA3, "max_position_embeddings": 65_536, "tie_word_embeddings": True},
    "qwen2": {"rope_parameters": tiny.YARN},
    "gemma2": tiny.GEMMA,
    "gemma3_text": tiny.GEMMA | {"rope_parameters": tiny.GEMMA3_ROPE},
    "phi3": {
        "rope_parameters": tiny.LONGROPE | {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6},
        "original_max_position_embeddings": 64,
    },
    "mixtral": _EXPERTS,
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
}


def write_originals(root):
    """Returns their folders."""
    for model_type, settings in _MODELS.items():
        folder = write_floats(root / model_type, model_type, **settings)
        (root / f"{model_type}-gguf").mkdir()
        gllm_ext.save_model(gllm_ext.load_model(folder, quantize="q8_0"), root / f"{model_type}-gguf" / "m.gguf")
    for model_type, format in (("llama", "q4_0"), ("qwen2", "nvfp4"), ("mixtral", "int4"), ("gemma2", "fp8_e5m2")):
        gllm_ext.save_model(gllm_ext.load_model(root / model_type, quantize=format), root / f"packed-{format}")
    pruned = transformers.AutoModelForCausalLM.from_pretrained(root / "llama")
    for name, parameter in pruned.named_parameters():
        parameter.data = gllm_ext.sparse.prune(parameter.data) if "_proj" in name else parameter.data
    gllm_ext.quantize_model(pruned, "f16_2of4", skip=["embed_tokens", "lm_head"])
    gllm_ext.save_model(pruned, root / "packed-2of4")
    for name, (settings, tensors) in _quantized_layers().items():
        _write_quantized(shutil.copytree(root / "qwen2", root / name), settings, tensors)
    _write_split_sentencepiece(root / "llama-gguf" / "m.gguf", root / "split-gguf")
    return sorted(root.iterdir())


def write_floats(folder, model_type="llama", **settings):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(tiny.SHARED | SIZES | settings))
    tiny.random_model(config).half().save_pretrained(folder, max_shard_size="60KB")
    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Hi", "Hit"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("H", "i"), ("Hi", "t")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def _quantized_layers():
    codes, scales, *_ = fp4(64, 64, 16)
    mx_codes, mx_scales, *_ = fp4(64, 64, 32)
    lookup = squeeze_parts(64, 64, 4, 0.02)[0]
    names = {"tables": "lookup_table", "outlier_starts": "rows", "outlier_columns": "cols", "outlier_values": "vals"}
    return {
        "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, awq_layer(64, 64, 32)[0]),
        "gptq": ({"bits": 4, "group_size": 32, "desc_act": True}, gptq_layer(64, 64, 32, 4, act_order=True)[0]),
        "compressed": (
            {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": 4}}}},
            {
                "weight_packed": torch.randint(2**31, (64, 8)).int(),
                "weight_shape": torch.tensor([64, 64]),
                "weight_scale": torch.rand(64, 1) / 50,
                "weight_zero_point": torch.randint(2**31, (8, 1)).int(),
            },
        ),
        "fp8": (
            {"quant_method": "fp8", "weight_block_size": [64, 32]},
            {"weight": torch.randn(64, 64).to(torch.float8_e4m3fn), "weight_scale_inv": torch.rand(1, 2)},
        ),
        "modelopt": (
            {"quantization": {"quant_algo": "NVFP4"}},
            {"weight": codes, "weight_scale": scales.view(torch.float8_e4m3fn), "weight_scale_2": torch.tensor(0.02)},
        ),
        "mxfp4": ({"quant_method": "mxfp4"}, {"weight_blocks": mx_codes.view(64, 2, 16), "weight_scales": mx_scales}),
        "squeeze": (
            {"wbits": 4},
            {"qweight": lookup["codes"].view(torch.int32).T} | {name: lookup[part] for part, name in names.items()},
        ),
    }


def _write_quantized(folder, settings, parts):
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= load_file(shard)
    for name in [name for name in tensors if ".mlp." in name]:
        del tensors[name]
        tensors |= {name.removesuffix("weight") + key: part.contiguous().clone() for key, part in parts.items()}
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    edit_json(folder / "config.json", quantization_config=settings)


def _write_split_sentencepiece(source, folder):
    folder.mkdir()
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "H", "i", "Hi"]
    vocabulary = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3, *[6] * 256, 1, 1, 1, 1],
        "scores": [-float(rank) for rank in range(len(tokens))],
        "merges": None,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    whole = rewrite_gguf(source, folder / "whole", metadata=metadata)
    reader = gguf.GGUFReader(whole)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith(("GGUF", "general"))}
    tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    write_gguf(folder / "m.gguf", tensors, keys, architecture="llama", split_max_tensors=7)
    whole.unlink()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
