"""Lists the families of models whose GGUF files are read and written."""

from typing import Any

from gllm_ext._models.gguf.families import (
    bert,
    deepseek,
    gemma,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    inkling2,
    lfm,
    llama,
    mistral3,
    muse_glimmer,
    nemotron_h,
    olmo,
    phi3,
    qwen,
    qwen4,
    qwen35,
    smollm3,
)
from gllm_ext._models.gguf.family import Family

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
LANGUAGE_MODEL = "model.language_model."  # A multimodal model has this in the place of `model.`.

_MODULES = (
    *(deepseek, gemma, gemma4, glm4_moe, gpt_oss, granite, inkling2, lfm, llama, mistral3, nemotron_h, olmo, phi3),
    *(qwen, qwen35, qwen4, smollm3, bert, muse_glimmer),
)
# The keys are values of `general.architecture`.
FAMILIES: dict[str, Family] = {family.architecture: family for module in _MODULES for family in module.FAMILIES}


def family_of(config: Any) -> Family | None:
    """Returns the family that a transformers config's language model is written as."""
    config = config.get_text_config()
    suitable = (each for each in FAMILIES.values() if config.model_type in each.model_types and each.suits(config))
    return next(suitable, None)
