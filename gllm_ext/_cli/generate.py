"""Answer a prompt, or continue it if the model has no chat template."""

from __future__ import annotations

import argparse
import math
import sys
from typing import TYPE_CHECKING, Any

import torch

from gllm_ext._cli.chat import as_chat
from gllm_ext._cli.options import (
    add_model_arguments,
    check_tokens,
    context_length,
    encode,
    load,
    positive_int,
    source_of,
)
from gllm_ext._core.errors import Error
from gllm_ext._models.load import open_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the user's message, or the text to continue")
    parser.add_argument("--max-new-tokens", type=positive_int, default=256, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    group = parser.add_argument_group("sampling", "Decoding is greedy unless --temperature or --top-p is given.")
    group.add_argument("--temperature", type=float, metavar="T", help="sample at this temperature; 0 is greedy")
    group.add_argument("--top-p", type=float, metavar="P", help="sample among the likeliest tokens that add up to P")
    group.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")


def run(arguments: argparse.Namespace) -> None:
    decoding = _decoding(arguments.temperature, arguments.top_p)
    tokenizer = open_tokenizer(source_of(arguments))
    prompt = torch.tensor([_encode(tokenizer, arguments.prompt, raw=arguments.raw)])
    model = load(arguments)
    check_tokens(model.config, prompt)

    context = context_length(model.config)
    if (remaining := context - prompt.numel()) <= 0:
        raise ValueError(f"the prompt has {prompt.numel()} tokens, which fills the model's context of {context}")
    if arguments.seed is None:
        torch.seed()
    else:
        torch.manual_seed(arguments.seed)

    from transformers import GenerationConfig, LogitsProcessorList

    from gllm_ext._cli.streamer import TimedStreamer
    from gllm_ext._models.tokenizer.stop_tokens import as_ids

    streamer = TimedStreamer(tokenizer, as_ids(model.generation_config.eos_token_id))
    # Of the checkpoint's preferences only its special tokens count, so that the command line decides all else.
    kept = "bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens"
    ids = {name: getattr(model.generation_config, name) for name in kept}
    model.generation_config = GenerationConfig(
        **ids, **decoding, max_new_tokens=min(arguments.max_new_tokens, remaining)
    )
    prompt = prompt.to(model.device)
    options = {"attention_mask": torch.ones_like(prompt), "logits_processor": LogitsProcessorList([_checked_logits])}
    try:
        with torch.inference_mode():
            model.generate(prompt, streamer=streamer, **options)  # type: ignore[operator]
    except Error:
        streamer.break_off()
        raise
    print(streamer.summary(), file=sys.stderr)


def _checked_logits(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Greedy decoding would take a NaN for the best token, and sampling would fail deep inside torch."""
    if not (highest := logits.max()).isfinite():  # The maximum is NaN if any logit is.
        raise Error(f"the model's logits after {ids.shape[-1]} tokens hold NaN or infinity")
    return logits - highest  # A low temperature then cannot make them overflow.


def _decoding(temperature: float | None, top_p: float | None) -> dict[str, Any]:
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, not {temperature}")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"--top-p must be above 0 and at most 1, not {top_p}")
    # Logits over a tiny temperature overflow, and its limit is greedy anyway.
    if (temperature is None and top_p is None) or (temperature is not None and temperature < 1e-6):
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}


def _encode(tokenizer: PreTrainedTokenizerBase, prompt: str, *, raw: bool) -> list[int]:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:  # Python passes on undecodable arguments, which tokenizers cannot take.
        raise ValueError("the prompt is not valid UTF-8") from error

    from gllm_ext._models.tokenizer.chat_templates import BYTE_ORDER_MARK, missing_bos

    prompt = prompt.removeprefix(BYTE_ORDER_MARK)  # The shell passes it on from a file.
    if raw or not tokenizer.chat_template:
        ids = encode(tokenizer, prompt)
    else:
        chat = as_chat(tokenizer, prompt)
        ids = encode(tokenizer, chat, add_special_tokens=False)
        ids = missing_bos(tokenizer, chat) + ids
    if not ids:
        raise ValueError("the prompt is empty")
    return ids
