"""One tiny model as safetensors, for tests that need none of llama.cpp's files."""

import copy

import transformers

from support.tiny_models import SHARED, SPECS, _save_tokenizer, random_model


def save_small_model(name, folder, **changes):
    model_type, settings = SPECS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SHARED | settings | changes))
    random_model(config).save_pretrained(folder)
    _save_tokenizer(folder)
    return folder
