"""Turns one request's tokens into the pieces of its reply: text, reasoning and tool calls."""

import asyncio
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.cli.serving.utils import ToolCall, response_events_to_chunks

from gllm_ext._models.decoding.picker import Picker
from gllm_ext._models.decoding.stops import StopStrings

_CHARACTER_TOKENS = 4  # A character has at most this many bytes.
_MAX_HELD_TOKENS = 32  # Tokens may cut several characters in a row.


@dataclass
class Job:
    prompt: list[int]
    picker: Picker
    limit: int
    stops: Sequence[str]
    parser: Any = None  # transformers' ResponseParser, if the answer may hold reasoning or calls
    is_call: bool = False  # The whole answer is then the JSON of one call.
    is_continuation: bool = False
    has_ended: bool = False  # A stop token or a stop string has come.


class Answer:
    """Stands for transformers' Detokenizer, which knows no stop strings, and fails on a call that is not JSON."""

    def __init__(self, job: Job, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._job, self._tokenizer, self._stop_ids = job, tokenizer, stop_ids
        # Sentencepiece drops the space before a text's first word, which a continuation needs.
        self._sent = job.prompt[-_CHARACTER_TOKENS:] if job.is_continuation else []  # These gave the last piece.
        self._parser, self._stops = job.parser, StopStrings(job.stops)
        self._unsent: list[int] = []  # These tokens have given no piece yet.
        self.queue: asyncio.Queue[Any] = asyncio.Queue()
        self.task: asyncio.Task[None] | None = None
        self.total_tokens = 0
        if job.parser is not None:
            self._send(response_events_to_chunks(job.parser.initial_events))

    def put_token(self, token: int) -> None:
        if self._job.has_ended:  # The model may be a step or two ahead.
            return
        self.total_tokens += 1
        self._job.has_ended = token in self._stop_ids
        if not self._job.has_ended:
            self._unsent.append(token)
            self._send(self._pieces(token))
        if self._stops.is_stopped:
            self._job.has_ended = True
            self.queue.put_nowait(None)
            self.cancel()

    def end(self) -> None:
        if self._job.is_call and self._job.has_ended:
            call = json.loads(self._decoded())
            self._send([ToolCall(call["name"], json.dumps(call["arguments"], ensure_ascii=False))])
        else:
            self._send(self._pieces(None))
        if held := self._stops.feed("", is_last=True):
            self.queue.put_nowait(held)
        self.queue.put_nowait(None)

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def _pieces(self, token: int | None) -> Sequence[Any]:
        """None stands for the end."""
        if self._parser is not None:
            try:
                return response_events_to_chunks(
                    self._parser.finalize()[1] if token is None else self._parser.feed([token])
                )
            except Exception:  # What is no valid call is text. For broken UTF-8, tokenizers has no narrower type.
                self._parser = None
                return [self._decoded()]
        if token is not None and self._job.is_call:
            return []
        text = self._decoded()
        may_go_on = text.endswith("\ufffd") and len(self._unsent) < _MAX_HELD_TOKENS  # A character may be incomplete.
        return [text] if text and (token is None or not may_go_on) else []

    def _decoded(self) -> str:
        """Returns the text of the unsent tokens. tokenizers' own stream fails on bytes that are not UTF-8."""
        texts = [self._sent, self._sent + self._unsent, self._unsent]
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, both, alone = (str(self._tokenizer.decode(ids, **options)) for ids in texts)
        return both[len(before) :] if both.startswith(before) else alone

    def _send(self, pieces: Sequence[Any]) -> None:
        for piece in pieces:
            self._sent, self._unsent = self._unsent or self._sent, []
            if piece := self._stops.feed(piece) if type(piece) is str else piece:
                self.queue.put_nowait(piece)
