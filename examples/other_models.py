"""Packs a tiny GPT-2, T5 and ViT, and shows how far their logits move."""

import torch
import transformers

import gllm_ext

torch.manual_seed(0)
ids = torch.randint(256, (1, 8))
gpt2 = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
t5 = transformers.T5Config(vocab_size=256, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4)
vit = transformers.ViTConfig(
    hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128, image_size=16, patch_size=4
)

for model, inputs, skip in [
    (transformers.GPT2LMHeadModel(gpt2), {"input_ids": ids}, []),
    # The rows of T5's table of position biases have a value for each head, which is too few for a block.
    (transformers.T5ForConditionalGeneration(t5), {"input_ids": ids, "decoder_input_ids": ids}, ["*attention_bias"]),
    (transformers.ViTForImageClassification(vit), {"pixel_values": torch.randn(1, 3, 16, 16)}, []),
]:
    before = model.eval()(**inputs).logits
    gllm_ext.quantize_model(model, "q8_0", skip=skip)
    after = model(**inputs).logits
    print(f"{type(model).__name__}: the logits moved by {(after - before).norm() / before.norm():.1%}")
