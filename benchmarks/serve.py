"""Measures `gllm-ext serve` beside llama-server, with several clients at once. Only one server has work at a time.

python benchmarks/serve.py model.gguf --llama-server path/to/llama-server
"""

import argparse
import contextlib
import random
import socket
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import openai
import torch

import gllm_ext


@contextlib.contextmanager
def client_of(command: list[str]) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            http = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=http
            )
            while server.poll() is None:
                with contextlib.suppress(openai.APIError):
                    client.completions.create(model="model", prompt="Hello", max_tokens=2)
                    break
                time.sleep(0.5)
            else:
                sys.exit(f"{command[0]} has stopped with status {server.returncode}")
            yield client
        finally:
            server.terminate()


def throughput(client: openai.OpenAI, prompts: list[str], clients: int, new_tokens: int) -> float:
    """Returns generated tokens a second, over a time that includes the prompts."""

    def ask(prompt: str) -> int:
        options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        *_, last = client.completions.create(
            model="model", prompt=prompt, max_tokens=new_tokens, temperature=0, **options
        )
        return last.usage.completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        counts = list(pool.map(ask, prompts))
    assert set(counts) == {new_tokens}, counts
    return sum(counts) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--llama-server", required=True, metavar="PATH", help="a native build")
    for name, default in [("clients", 8), ("requests", 8), ("prompt-tokens", 64), ("new-tokens", 64), ("rounds", 3)]:
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    options = parser.parse_args()
    warnings.simplefilter(
        "ignore", DeprecationWarning
    )  # The client would rather chat, but templates add shared tokens.

    tokenizer, threads = gllm_ext.load_tokenizer(options.model), str(torch.get_num_threads())
    words = [
        text for token in range(1000, 5000) if (text := tokenizer.decode([token]))[:1] == " " and text[1:].isalpha()
    ]
    context = options.clients * (options.prompt_tokens + options.new_tokens + 256)
    ours = [sys.executable, "-m", "gllm_ext", "serve", options.model, "--name", "model", "--threads", threads]
    theirs = [options.llama_server, "--model", options.model, "--threads", threads]
    theirs += ["--parallel", str(options.clients), "--ctx-size", str(context)]
    with client_of(ours) as our_client, client_of(theirs) as their_client:
        ratios = []
        for round in range(options.rounds):
            draw = random.Random(round).choices  # No two prompts share a prefix, which both servers would reuse.
            prompts = ["".join(draw(words, k=options.prompt_tokens)) for _ in range(options.requests)]
            rates = [
                throughput(each, prompts, options.clients, options.new_tokens) for each in (our_client, their_client)
            ]
            ratios.append(rates[0] / rates[1])
            print(f"gllm-ext {rates[0]:.1f} tokens/s, llama-server {rates[1]:.1f}: {ratios[-1]:.2f}x", flush=True)
    print(f"Median: {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    main()
