"""Answer a prompt, or continue it if the model has no chat template."""

import argparse
import sys

from gllm_ext._cli.answers import Answers, add_answer_arguments, check_text
from gllm_ext._cli.options import encode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_answer_arguments(parser, max_new_tokens=256)
    meaning = "the user's message, or the text to continue; without it, or with -, standard input is read"
    # With nargs="?", older versions of argparse would find no prompt after an option.
    parser.add_argument("prompt", metavar="[PROMPT]", help=meaning).required = False
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")


def run(arguments: argparse.Namespace) -> None:
    answers = Answers(arguments)
    is_raw = arguments.raw or not answers.tokenizer.chat_template
    if is_raw and arguments.system is not None:
        raise ValueError("--system needs a chat template, and does not go with --raw")
    text = check_text(_read_input() if arguments.prompt in (None, "-") else arguments.prompt, "the prompt")
    prompt = encode(answers.tokenizer, text) if is_raw else answers.encode_chat([{"role": "user", "content": text}])
    if not prompt:
        raise ValueError("the prompt is empty")
    answers.load(has_turns=False)
    answers.print_answer(prompt)


def _read_input() -> str:
    """As in a shell's `$(...)`, the last line ends are dropped."""
    if sys.stdin.isatty():
        print("Type the prompt, and end it with Ctrl-D.", file=sys.stderr)
    if not (text := sys.stdin.read().replace("\r\n", "\n").rstrip("\n")):
        raise ValueError("there is no PROMPT, and standard input is empty")
    return text
