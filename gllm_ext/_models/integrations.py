"""Extends PEFT, and transformers' Auto classes and embeddings, once the user has imported them."""

import importlib
from functools import partial

from gllm_ext._core.import_hooks import when_imported

_AUTO = "transformers.models.auto"


def extend_when_imported() -> None:
    when_imported("peft", partial(importlib.import_module, "gllm_ext._models.adapters.patches"))
    when_imported("transformers.modeling_utils", partial(importlib.import_module, "gllm_ext._models.hf.resizing"))
    for module in ("modeling_auto", "tokenization_auto", "processing_auto"):
        when_imported(f"{_AUTO}.{module}", partial(_extend_auto_classes, f"{_AUTO}.{module}"))


def _extend_auto_classes(module: str) -> None:
    from gllm_ext._models.hf.auto import extend

    extend(importlib.import_module(module))
