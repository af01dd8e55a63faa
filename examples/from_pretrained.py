"""Quantizes a model as transformers loads it, saves it, loads it again, and generates with prompt lookup."""

import sys
import tempfile

from transformers import AutoModelForCausalLM

import gllm_ext

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(source, quantization_config=gllm_ext.GllmConfig("q4_k_m"))
tokenizer = gllm_ext.load_tokenizer(source)

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)  # or gllm_ext.load_model(folder)
    print(model.lm_head)

    chat = [{"role": "user", "content": "Repeat this sentence: The 12 packed weights stay packed."}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=20, prompt_lookup_num_tokens=4)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
