"""Holds what `generate` and `chat` share: the options for an answer, and the printing of one."""

from __future__ import annotations

import argparse
import json
import math
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from gllm_ext._cli.chat_template import as_chat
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
from gllm_ext._models.load import load_model, load_tokenizer, open_tokenizer

# Each has its letter, its least and its greatest value, and its help.
_SAMPLING = {
    "temperature": ("T", 0, math.inf, "sample at this temperature; 0 is greedy"),
    "top_p": ("P", math.ulp(0), 1, "sample among the likeliest tokens that add up to P"),
    "min_p": ("P", 0, 1, "sample among the tokens that are at least P times as likely as the best"),
    "repetition_penalty": ("R", 1e-3, 1e3, "divide the logits of the tokens so far by R"),
    "presence_penalty": ("X", -1e3, 1e3, "subtract X from the logits of the answer's tokens so far"),
    "frequency_penalty": ("X", -1e3, 1e3, "subtract X from them for each time that they came"),
}


def add_answer_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--max-new-tokens", type=positive_int, default=max_new_tokens, metavar="N", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end an answer before this text; may be repeated"
    )
    parser.add_argument(
        "--json-schema", metavar="SCHEMA", help="answer in JSON that fits this schema, or the one in this file"
    )
    group = parser.add_argument_group(
        "sampling", "Decoding is greedy without --temperature, --top-k, --top-p or --min-p."
    )
    group.add_argument("--top-k", type=positive_int, metavar="K", help="sample among the K likeliest tokens")
    for name, (letter, _, _, meaning) in _SAMPLING.items():
        flags = [f"--{name.replace('_', '-')}", *(["--repeat-penalty"] if name == "repetition_penalty" else [])]
        group.add_argument(*flags, type=float, metavar=letter, help=meaning)
    group.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    group = parser.add_argument_group("speculative decoding")
    group.add_argument(
        "--draft", metavar="SOURCE", help="a smaller model with the same vocabulary, which drafts tokens"
    )
    group.add_argument("--no-prompt-lookup", action="store_true", help="never take drafts from the text so far")


def check_text(text: str, what: str) -> str:
    from gllm_ext._models.tokenizer.chat_templates import BYTE_ORDER_MARK

    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python passes on undecodable input, which tokenizers cannot take.
        raise ValueError(f"{what} is not valid UTF-8") from error
    return text.removeprefix(BYTE_ORDER_MARK)  # The shell passes it on from a file.


class Answers:
    """Making one checks the options and opens the tokenizer, so that their faults show before the model is loaded."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._sampling = arguments, _sampling(arguments)
        self._schema = None if arguments.json_schema is None else _read_schema(arguments.json_schema)
        self.tokenizer = open_tokenizer(source_of(arguments))
        system = arguments.system
        self.opening = [] if system is None else [{"role": "system", "content": check_text(system, "--system")}]
        if arguments.draft is not None:
            _check_vocabulary(self.tokenizer, arguments.draft)
        self._turns = 0

    def load(self, *, has_turns: bool) -> None:
        from gllm_ext._models.decoding.grammar import Grammars
        from gllm_ext._models.decoding.session import Session

        arguments, draft = self._arguments, None
        self._model = model = load(arguments)
        self.context, self._grammars = context_length(model.config), Grammars(self.tokenizer, model)
        self._new_grammar()
        if arguments.draft is not None:
            draft = load_model(arguments.draft, device=arguments.device, precision=arguments.precision, progress=True)
        self._session = Session(model, draft=draft, prompt_lookup=not arguments.no_prompt_lookup, has_turns=has_turns)

    def encode_chat(self, messages: Sequence[dict[str, str]]) -> list[int]:
        from gllm_ext._models.tokenizer.chat_templates import missing_bos

        chat = as_chat(self.tokenizer, [*self.opening, *messages])
        return missing_bos(self.tokenizer, chat) + encode(self.tokenizer, chat, add_special_tokens=False)

    def print_answer(self, prompt: list[int], *, is_interactive: bool = False) -> str:
        """Returns the answer too. If it is interactive, Ctrl-C ends only the answer, and the cache stays whole."""
        from gllm_ext._cli.streamer import TimedStreamer
        from gllm_ext._models.decoding.picker import Picker, Settings
        from gllm_ext._models.tokenizer.stop_tokens import as_ids

        check_tokens(self._model.config, torch.tensor(prompt))
        if (remaining := self.context - len(prompt)) <= 0:
            raise ValueError(f"the prompt has {len(prompt)} tokens, which fills the model's context of {self.context}")
        seed, self._turns = (
            None if self._arguments.seed is None else self._arguments.seed + self._turns,
            self._turns + 1,
        )
        picker = Picker(Settings(**self._sampling, seed=seed), prompt, self._model, self._new_grammar())
        streamer = TimedStreamer(
            self.tokenizer, as_ids(self._model.generation_config.eos_token_id), self._arguments.stop
        )
        with ExitStack() as stack:

            def emit(token: int) -> bool:
                if is_interactive and not streamer.count:
                    earlier = signal.signal(signal.SIGINT, lambda *_: streamer.stop())
                    stack.callback(signal.signal, signal.SIGINT, earlier)
                return streamer.add(token)

            try:
                self._session.answer(prompt, picker, min(self._arguments.max_new_tokens, remaining), emit)
            except Error:
                streamer.break_off()
                raise
        streamer.end()
        print(streamer.summary(len(prompt), self._session.computed, self._session.drafted), file=sys.stderr)
        if self._schema is not None and not streamer.has_ended and not is_interactive:
            raise Error("the JSON is incomplete, since the answer was cut off; raise --max-new-tokens")
        return streamer.text

    def _new_grammar(self) -> Any:
        return None if self._schema is None else self._grammars.of_schema(self._schema)


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in (*_SAMPLING, "top_k") if (value := getattr(arguments, name)) is not None}
    for name, (_, least, most, _) in _SAMPLING.items():
        if name in given and not (least <= given[name] <= most and math.isfinite(given[name])):
            lower = "above 0" if least == math.ulp(0) else f"at least {least:g}"
            upper = "finite" if most == math.inf else f"at most {most:g}"
            raise ValueError(f"--{name.replace('_', '-')} must be {lower} and {upper}, not {given[name]}")
    return {"temperature": float(not given.keys().isdisjoint(("top_k", "top_p", "min_p")))} | given


def _read_schema(argument: str) -> Any:
    is_inline = argument.lstrip().startswith("{")
    try:
        return json.loads(argument if is_inline else Path(argument).expanduser().read_bytes())
    except ValueError as error:
        raise ValueError(f"{'--json-schema' if is_inline else argument} is not JSON: {error}") from None


def _check_vocabulary(tokenizer: Any, draft: str) -> None:
    """Sizes of one family differ in a few added tokens, and a wrong draft costs only time."""
    ours, theirs = tokenizer.get_vocab().items(), load_tokenizer(draft).get_vocab().items()
    if len(ours & theirs) < 0.98 * min(len(ours), len(theirs)):
        raise ValueError(f"{draft} has another vocabulary than the model, so it cannot draft for it")
