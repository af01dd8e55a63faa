"""Applies a checkpoint's chat template. transformers' sandbox limits what it can reach, but not what it can spend."""

from __future__ import annotations

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gllm_ext._core.errors import FormatError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_CPU_SECONDS = 5.0
MAX_MEMORY_BYTES = 1 << 29
MAX_ADDED_CHARACTERS = 1 << 20
_MEMORY_IN_USE = Path("/proc/self/statm")


class _OutOfTime(BaseException):
    """This is not an Exception, because Jinja swallows those while it folds constants."""


def as_chat(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]]) -> str:
    try:
        with _limited_memory(), _limited_time():
            chat = str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
            chat.encode()  # Tokenizers cannot take half of a surrogate pair.
    except _OutOfTime:
        raise _failure(f"it ran for more than {MAX_CPU_SECONDS:g} s") from None
    except MemoryError:
        raise _failure(f"it needs more than {MAX_MEMORY_BYTES >> 20} MiB") from None
    except Exception as error:  # A template is a program: it can raise anything.
        raise _failure(str(error)) from error
    if not 0 < len(chat) <= sum(len(message["content"]) for message in messages) + MAX_ADDED_CHARACTERS:
        raise _failure(f"it wrote {len(chat)} characters")
    return chat


def _failure(cause: str) -> FormatError:
    return FormatError(f"the model's chat template failed ({cause}); `gllm-ext generate --raw` does without it")


@contextmanager
def _limited_time() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@contextmanager
def _limited_memory() -> Iterator[None]:
    """The limit is the whole process's, which is why only the command sets one. Only Linux enforces it."""
    if not _MEMORY_IN_USE.exists():
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = int(_MEMORY_IN_USE.read_text().split()[0]) * resource.getpagesize() + MAX_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
