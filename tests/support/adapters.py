"""Random PEFT adapters, which fit a packed model and its float twin alike."""

import peft
import torch

from support.tiny_models import token_ids

IDS = token_ids(length=9)
# Each has a kind of small model, the adapter's targets, and its other options.
ADAPTERS = {
    "LoRA": ("llama", "all-linear", {}),
    "embeddings": ("llama", ["embed_tokens", "lm_head"], {}),
    "DoRA": ("llama", "all-linear", {"use_dora": True}),
    "DoRA on embeddings": ("llama", ["embed_tokens"], {"use_dora": True}),
    "tokens": ("llama", ["v_proj"], {"trainable_token_indices": [int(IDS[0, 3]), int(IDS[0, 1])]}),
    "experts": ("mixtral", "all-linear", {}),
}


def with_lora(model, targets="all-linear", **options):
    """Its weights are random, so that it changes the model from the start."""
    options = {"r": 4, "task_type": "CAUSAL_LM", "init_lora_weights": False} | options
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))
    with torch.no_grad():
        for _, weight in sorted((name, weight) for name, weight in model.named_parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight), alpha=0.01)
    return model


@torch.no_grad()
def logits_of(model):
    return model.eval()(IDS).logits
