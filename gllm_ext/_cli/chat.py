"""Talk with a model. /clear forgets the conversation, and /exit or Ctrl-D leaves."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gllm_ext._cli.answers import Answers, add_answer_arguments, check_text

_ANSWER_ROOM = 8  # Old turns make way once less than one part in so many of the context is left for the answer.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_answer_arguments(parser, max_new_tokens=4096)
    parser.add_argument("--history", type=Path, metavar="FILE", help="keep the lines that you type in this file too")


def run(arguments: argparse.Namespace) -> None:
    answers = Answers(arguments)
    if not answers.tokenizer.chat_template:
        raise ValueError(f"{arguments.source} has no chat template; `gllm-ext generate` continues a text with it")
    answers.load(has_turns=True)
    is_interactive, messages = sys.stdin.isatty(), list[dict[str, str]]()
    with _line_editing(arguments.history, is_interactive):
        for text in _messages(is_interactive):
            if text.strip() == "/clear":
                messages.clear()
                continue
            try:
                asked = [*messages, {"role": "user", "content": check_text(text, "the message")}]
                answer = answers.print_answer(_fitting_prompt(answers, asked), is_interactive=is_interactive)
                messages = [*asked, {"role": "assistant", "content": answer}]
            except (ValueError, KeyboardInterrupt) as error:  # The conversation is worth more than this one message.
                if not is_interactive:
                    raise
                print(f"\nThe message was dropped. {error}", file=sys.stderr)


def _fitting_prompt(answers: Answers, messages: list[dict[str, str]]) -> list[int]:
    """Removes the oldest turns from `messages` if need be. Half of them go, since the cache is lost each time."""
    limit = answers.context - answers.context // _ANSWER_ROOM
    while len(prompt := answers.encode_chat(messages)) > limit and len(messages) > 1:
        turns = max(len(messages) // 4, 1)
        del messages[: 2 * turns]
        print(f"The context is full, so the model forgets its oldest turns ({turns}).", file=sys.stderr)
    return prompt


def _messages(is_interactive: bool) -> Iterator[str]:
    """A line that ends in a backslash goes on in the next."""
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "> ") if is_interactive else "").removesuffix("\r")
        except EOFError:
            yield from ["\n".join(lines)] if lines else []
            return
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            lines.clear()
            print("\nCtrl-D or /exit leaves.", file=sys.stderr)
            continue
        lines.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        text, lines = "\n".join(lines), []
        if text.strip() == "/exit":
            return
        if text.strip():
            yield text


@contextmanager
def _line_editing(history: Path | None, is_interactive: bool) -> Iterator[None]:
    if not is_interactive:
        yield
        return
    import readline  # That is all that `input` needs.

    if history is not None:
        (history := history.expanduser()).touch(0o600)
        readline.read_history_file(history)
    earlier = readline.get_current_history_length()
    try:
        yield
    finally:
        if history is not None:  # Appending spares what the file holds, and what another chat has added since.
            readline.append_history_file(readline.get_current_history_length() - earlier, history)
