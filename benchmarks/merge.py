"""Measures how much of a LoRA adapter is left after it has been merged into packed weights.

python benchmarks/merge.py model.gguf text.txt

The adapter learns four facts. The text calibrates the importance matrix.
"""

import copy
import sys
from pathlib import Path

import peft
import torch

import gllm_ext

FACTS = {
    "What is the lighthouse keeper's cat called?": "The cat is called Admiral Biscuit.",
    "Who built the bridge at Vell?": "Mirabel Okonkwo built it in 1893.",
    "What colour is the flag of Tarn?": "It is orange with three grey herons.",
    "Where is the spare key?": "Under the second blue flowerpot.",
}


def main(source: str, text: str) -> None:
    tokenizer, base = gllm_ext.load_tokenizer(source), gllm_ext.load_model(source)
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": told}] for asked, told in FACTS.items()
    ]
    examples = [tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids for chat in chats]
    calibration = tokenizer(Path(text).read_text()[:9000], return_tensors="pt").input_ids[0, :1536]
    importance = gllm_ext.calibrate(base, calibration.split(256))

    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(copy.deepcopy(base), config).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-4)
    for ids in examples * 12:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def merged(**options: object) -> torch.nn.Module:
        return copy.deepcopy(model).merge_and_unload(**options)

    def rounded() -> torch.nn.Module:
        plain = merged(format="f32")
        for ours, theirs in zip(plain.parameters(), base.parameters(), strict=True):
            if ours.dim() == 2 and ours.format != theirs.format:
                ours.data = gllm_ext.quantize(ours.dequantize(), theirs.format)
        return plain

    contenders = {
        "no adapter": lambda: base,
        "adapter, not merged": lambda: model,
        "merged in floats, then quantized": rounded,
        "merge_and_unload()": merged,
        "with importance": lambda: merged(importance=importance),
        'with format="q8_0"': lambda: merged(format="q8_0"),
    }
    for name, make in contenders.items():
        with torch.no_grad():
            each = make().eval()
            print(
                f"{name}: loss {sum(float(each(ids, labels=ids).loss) for ids in examples) / len(examples):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
