"""Eight threads answer a question each, from one copy of a model's weights."""

import sys
from concurrent.futures import ThreadPoolExecutor

import gllm_ext

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = gllm_ext.load_model(source, quantize="q8_0")
tokenizer = gllm_ext.load_tokenizer(source)

countries = ["France", "Japan", "Egypt", "Peru", "Canada", "Kenya", "Italy", "Norway"]
prompts = [tokenizer(f"The capital of {country} is", return_tensors="pt") for country in countries]


def answer(prompt):
    return model.generate(**prompt, max_new_tokens=6, do_sample=False)[0]


with ThreadPoolExecutor(8) as pool:
    for tokens in pool.map(answer, prompts):
        print(repr(tokenizer.decode(tokens, skip_special_tokens=True)))
