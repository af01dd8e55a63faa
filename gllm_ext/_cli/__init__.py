"""Implements `gllm-ext`. Each subcommand is a module with `add_arguments` and `run`, whose docstring is its help."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from gllm_ext._cli import bench, calibrate, chat, check, compile, generate, info, perplexity, quantize, serve
from gllm_ext._cli.terminal import escaped_logs, printable
from gllm_ext._core.errors import Error

__all__ = ["main"]

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "quantize": quantize,
    "calibrate": calibrate,
    "perplexity": perplexity,
    "bench": bench,
    "info": info,
    "check": check,
    "compile": compile,
}
_KILLED_BY = 128  # Shells report this plus the signal's number.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), escaped_logs():
            warnings.showwarning = lambda message, *_: _report("warning", message)
            _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _KILLED_BY + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python flushes once more at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _KILLED_BY + signal.SIGPIPE
    except (Error, ValueError, OSError, ImportError) as error:
        _report("error", error)
        return 1
    return 0


def _report(severity: str, message: object) -> None:
    line = " ".join(str(message).splitlines())
    print(f"gllm-ext: {severity}: {printable(line, sys.stderr)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gllm-ext", description="Run language models on packed weights in PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser
