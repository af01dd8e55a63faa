"""Serve a model through OpenAI's chat and completion routes."""

import argparse
import socket

from gllm_ext._cli.chat_template import as_chat
from gllm_ext._cli.options import add_model_arguments, load, positive_int, source_of
from gllm_ext._models.extra import require_extra
from gllm_ext._models.load import open_tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", metavar="H", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=_port, default=8000, metavar="P", help="0 takes any free one (default: %(default)s)"
    )
    parser.add_argument("--name", metavar="NAME", help="what requests call the model (default: SOURCE)")
    parser.add_argument(
        "--cache-tokens",
        type=positive_int,
        metavar="N",
        help="the size of the KV cache, which all requests share (default: the model's context, if memory allows)",
    )


def run(arguments: argparse.Namespace) -> None:
    require_extra("serve")
    family, *_, address = socket.getaddrinfo(arguments.host, arguments.port, type=socket.SOCK_STREAM)[0]
    with socket.create_server(address, family=family) as listener:  # A port in use is reported before the long load.
        tokenizer = open_tokenizer(source_of(arguments))
        if tokenizer.chat_template:  # Only the main thread can stop a template that never ends.
            as_chat(tokenizer, [{"role": "user", "content": "Hello"}])

        from gllm_ext._cli.serving.app import serve
        from gllm_ext._cli.serving.engine import Engine

        serve(Engine(arguments.name or arguments.source, load(arguments), tokenizer, arguments.cache_tokens), listener)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)
