"""Lists the vision towers that are read, and checks that one belongs to its language model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gllm_ext._models.gguf.family import ConfigDict
from gllm_ext._models.tokenizer.vocabulary import Vocabulary
from gllm_ext._models.vision import gemma3, gemma4, qwen35
from gllm_ext._models.vision.mmproj import Mmproj, Tower

# Each type of projector has its reader, and the types of the language models that it fits.
_TOWERS: dict[str, tuple[Callable[[Mmproj, ConfigDict], Tower], tuple[str, ...]]] = {
    "gemma3": (gemma3.read, ("gemma3_text",)),
    "gemma4v": (gemma4.read, ("gemma4_text",)),
    "gemma4uv": (gemma4.read_unified, ("gemma4_text",)),
    "qwen3vl_merger": (qwen35.read, ("qwen3_5_text", "qwen3_5_moe_text")),
}


def read_tower(file: Mmproj, model: Path, text: ConfigDict, vocabulary: Vocabulary) -> Tower:
    """`text` and `vocabulary` are those of the language model in the file `model`."""
    if file.type not in _TOWERS:
        raise file.metadata.error(
            f"projector type {file.type!r:.60} is not supported; those of Gemma 3, Gemma 4 and Qwen3.5 are: "
            + ", ".join(_TOWERS)
        )
    read, model_types = _TOWERS[file.type]
    misfit = f"it does not fit {model}"
    if text["model_type"] not in model_types:
        raise file.metadata.error(f"{misfit}: a {file.type} projector is not for a {text['model_type']} model")
    if (width := file.size("projection_dim")) != text["hidden_size"]:
        raise file.metadata.error(f"{misfit}: it gives {width} features, and that model takes {text['hidden_size']}")
    tower = read(file, text)
    file.check_unread_keys()

    ids = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    if tower.model_type == "gemma3" and ids:  # llama.cpp needs no placeholder, and some files end just before it.
        ids.setdefault(tower.special_tokens["image_token"], len(vocabulary.tokens))
    if missing := [token for token in tower.special_tokens.values() if token not in ids]:
        raise file.metadata.error(f"{misfit}, whose vocabulary lacks {', '.join(missing)}")
    token_ids = {_config_key(tower.model_type, name): ids[token] for name, token in tower.special_tokens.items()}
    return replace(tower, settings=tower.settings | token_ids)


def _config_key(model_type: str, token: str) -> str:
    return f"{token}_index" if model_type == "gemma3" or token == "eoa_token" else f"{token}_id"
