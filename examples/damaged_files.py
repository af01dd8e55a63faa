"""A checkpoint either loads or raises gllm_ext.FormatError, which says what is wrong with it."""

import json
import os
import tempfile
from pathlib import Path

import transformers

import gllm_ext


def try_loading(label, folder):
    try:
        gllm_ext.load_model(folder)
    except gllm_ext.FormatError as error:
        print(f"{label}: {error}")
    else:
        print(f"{label}: loads")


with tempfile.TemporaryDirectory() as folder:
    config = transformers.LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    try_loading("As saved", folder)

    Path(folder, "config.json").write_text(json.dumps(config.to_dict() | {"num_hidden_layers": 2**31}))
    try_loading("With two billion layers", folder)

    config.save_pretrained(folder)
    os.truncate(Path(folder, "model.safetensors"), 10_000)
    try_loading("After a broken download", folder)
