"""Teaches a packed model one fact with TRL, and writes it as a GGUF LoRA and as a merged GGUF file.

pip install ".[train]" && python examples/finetune_and_ship.py model.gguf out
"""

import sys
from pathlib import Path

import datasets
import peft
import torch
import trl

import gllm_ext

QUESTION, ANSWER = "What is the lighthouse keeper's cat called?", "The cat is called Admiral Biscuit."
source, out = sys.argv[1], Path(sys.argv[2])

example = {"prompt": [{"role": "user", "content": QUESTION}], "completion": [{"role": "assistant", "content": ANSWER}]}
has_gpu = torch.cuda.is_available()
trainer = trl.SFTTrainer(
    gllm_ext.load_model(source),
    trl.SFTConfig(out / "checkpoints", max_steps=20, learning_rate=1e-3, use_cpu=not has_gpu, bf16=has_gpu),
    train_dataset=datasets.Dataset.from_list([example]),
    peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()

gllm_ext.save_model(trainer.model, out / "adapter.gguf")  # Of a model with an adapter, only that is written.
gllm_ext.save_model(trainer.model.merge_and_unload(), out / "merged.gguf")

tokenizer, answers = gllm_ext.load_tokenizer(source), []
inputs = tokenizer.apply_chat_template(example["prompt"], add_generation_prompt=True, return_tensors="pt")
for model in (gllm_ext.load_model(source, adapter=out / "adapter.gguf"), gllm_ext.load_model(out / "merged.gguf")):
    tokens = model.generate(**inputs, max_new_tokens=20)[0, inputs.input_ids.shape[1] :]
    answers.append(tokenizer.decode(tokens, skip_special_tokens=True))
    print(answers[-1])
print(
    f"llama.cpp runs either: llama-cli -m {out / 'merged.gguf'}, or llama-cli -m {source} --lora {out / 'adapter.gguf'}"
)
