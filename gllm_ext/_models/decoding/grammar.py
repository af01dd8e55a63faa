"""Holds an answer to a JSON schema, with llguidance."""

import functools
import json
import math
from typing import Any

import torch
from torch import Tensor

from gllm_ext._core.errors import Error
from gllm_ext._models.extra import require_extra
from gllm_ext._models.tokenizer.stop_tokens import as_ids

# A model that may put any whitespace between values can go on doing so for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    """Indexes a vocabulary once, when the first schema comes."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer, self._stops = tokenizer, as_ids(model.generation_config.eos_token_id)
        self._size = max(model.config.get_text_config().vocab_size, len(tokenizer))

    @functools.cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        if not self._stops:
            raise ValueError("a JSON schema needs a model that has a stop token")
        return from_tokenizer(self._tokenizer, self._size, self._stops)

    def of_schema(self, schema: Any) -> "Grammar":
        require_extra("json")
        from llguidance import LLMatcher

        if not isinstance(schema, dict):
            raise ValueError(f"a JSON schema must be an object, not {type(schema).__name__}")
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)  # type: ignore[arg-type]
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"cannot use the JSON schema: {_cause(matcher)}")
        return Grammar(matcher)


class Grammar:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def mask(self, logits: Tensor) -> None:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise Error(f"cannot follow the JSON schema: {_cause(self._matcher)}")
        logits.masked_fill_(allowed[: len(logits)].to(logits.device) == 0, -math.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


def _cause(matcher: Any) -> str:
    return str(matcher.get_error()).strip().partition("\n")[0]
