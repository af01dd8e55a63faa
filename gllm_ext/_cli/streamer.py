"""Prints an answer's tokens as they come, and times them. Importing this needs the `models` extra."""

import sys
import time
from collections.abc import Collection, Sequence

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer

from gllm_ext._cli.terminal import printable
from gllm_ext._models.decoding.stops import StopStrings


class TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int], stops: Sequence[str]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._stop_ids, self._stops, self._is_stopped = stop_ids, StopStrings(stops), False
        self._start = self._first = self._last = time.perf_counter()
        self.text, self.count = "", 0
        self.has_ended = False
        """It is true if the model itself has ended the answer."""

    def add(self, token: int) -> bool:
        """Returns whether to stop."""
        self._last, self.count = time.perf_counter(), self.count + 1
        self._first = self._last if self.count == 1 else self._first
        # A stop token is no part of the answer, even if the tokenizer does not call it special.
        self.has_ended = token in self._stop_ids
        if not self.has_ended:
            self.put(torch.tensor([token]))
        return self._is_stopped or self._stops.is_stopped

    def stop(self) -> None:
        self._is_stopped = True

    def break_off(self) -> None:
        """Ends the line, if one was begun, so that an error has its own."""
        if self.count:
            self.end()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += (text := self._stops.feed(text, is_last=stream_end))
        print(printable(text, sys.stdout), end="\n" if stream_end else "", flush=True)

    def summary(self, prompt: int, computed: int, drafted: int) -> str:
        cached = f" ({prompt - computed} cached)" if computed < prompt else ""
        summary = f"Prompt: {prompt} tokens{cached}, {computed / (self._first - self._start):.1f} tokens/s."
        if self.count == 1:
            return f"{summary} Generated: 1 token."
        # The first token comes out of prefill, so it has no part in the rate of decode.
        summary += f" Generated: {self.count} tokens, {(self.count - 1) / (self._last - self._first):.1f} tokens/s."
        return summary + (f" Accepted drafts: {drafted}." if drafted else "")
