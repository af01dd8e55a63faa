"""Tiny models of the kinds that `from_pretrained` and `quantize_model` must take."""

import copy

import torch
import transformers

from support.tiny_models import SHARED, SPECS, random_model, token_ids

MIXTURES = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
}
OTHERS = {
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 512, "n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "eos_token_id": 2},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 512, "d_model": 64, "d_kv": 8, "d_ff": 96, "num_layers": 2, "decoder_start_token_id": 0},
    ),
    "vit": (
        "ViTForImageClassification",
        {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
        | {"image_size": 16, "patch_size": 4, "num_labels": 10},
    ),
}


def float_model(name, **changes):
    if name not in OTHERS:
        model_type, settings = (SPECS | MIXTURES)[name]
        return random_model(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SHARED | settings | changes)))
    torch.manual_seed(0)
    kind = getattr(transformers, OTHERS[name][0])
    model = kind(kind.config_class(**OTHERS[name][1] | changes))
    for key, parameter in model.named_parameters():
        if key.endswith(".bias"):  # They start as zeros, which would hide a lost one.
            parameter.data.normal_(std=0.1)
    return model.eval()


@torch.no_grad()
def logits(model):
    if model.main_input_name == "pixel_values":
        return model(torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(1))).logits
    ids = token_ids(length=12)
    return model(ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}).logits
