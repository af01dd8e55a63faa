"""`gllm-ext serve` on loopback, through the `openai` client."""

import http.client
import json
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch

import gllm_ext
from gllm_ext._cli import main
from support import families
from support.server import serving
from support.small_models import config, gguf_file, run_example
from support.tiny_models import SHARED, random_model, save_tokenizer, workspace

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
HELLO = [{"role": "user", "content": "Hello"}]
PLACE = {"type": "object", "properties": {"place": {"$ref": "#/$defs/place"}}, "required": ["place"]}
PLACE |= {"additionalProperties": False, "$defs": {"place": {"enum": ["Oslo", "Lima"]}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PLACE}} for name in ("weather", "time")]


class Served:
    """Holds a server, and the same model in this process."""

    def __init__(self, server, source):
        self.server, self.client = server, server.client()
        self.model, self.tokenizer = gllm_ext.load_model(source, precision="exact"), gllm_ext.load_tokenizer(source)

    def expected(self, ids, limit, first=None):
        tokens = self.model.generate(torch.tensor([ids]), max_new_tokens=limit, do_sample=False)[0]
        return self.tokenizer.decode(tokens[len(ids) if first is None else first :], skip_special_tokens=True)

    def continued(self, prompt, limit):
        return self.expected(self.tokenizer.encode(prompt), limit, 0).lstrip()

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(**{"model": "m", "messages": messages, "max_tokens": 12} | options)

    def post(self, body, route="/v1/chat/completions", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=60)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("POST", route, body, {"Content-Type": "application/json"} | headers)
        with connection.getresponse() as reply:
            result = reply.status, reply.read().decode()
        connection.close()
        return result


@pytest.fixture(scope="module", params=["in batches", "in turn"])
def served(request):
    sizes = {"vocab_size": SHARED["vocab_size"], "max_position_embeddings": 100_000, "tie_word_embeddings": False}
    model = families.model_of("qwen35", **sizes) if request.param == "in turn" else random_model(config(**sizes))
    model.save_pretrained(source := workspace() / f"served {request.param}")
    save_tokenizer(source)
    # A random model would write broken UTF-8, whose text depends on how the bytes are grouped.
    high_bytes = gllm_ext.load_tokenizer(source).convert_tokens_to_ids([f"<0x{byte:X}>" for byte in range(128, 256)])
    model.generation_config.update(suppress_tokens=high_bytes)
    model.generation_config.save_pretrained(source)
    with serving(source, "--name", "m", "--precision", "exact", "--threads", 1, "--cache-tokens", 16384) as server:
        assert request.param in server.banner
        yield Served(server, source)


def test_the_server(served):
    """These share one test, since each worker of pytest would otherwise start servers of its own."""
    for check in (
        chats_and_completions,
        sampling,
        schemas_and_calls,
        refusals,
        nothing_is_fetched,
        clients_that_leave,
        many_requests,
    ):
        check(served)
        assert set(served.server.idle_health().values()) == {"ok", 0}, check.__name__


def chats_and_completions(served):
    assert [model.id for model in served.client.models.list()] == ["m"]
    ids = served.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    reply = served.chat(max_tokens=30)
    text = reply.choices[0].message.content
    assert text == served.expected(ids, 30) and len(text) > 30
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.choices[0].finish_reason) == (
        len(ids),
        30,
        "length",
    )

    *chunks, last = served.chat(max_tokens=30, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text and last.usage == reply.usage
    assert served.post({"messages": HELLO, "max_tokens": 1, "stream": True})[1].endswith("data: [DONE]\n\n")

    stop = re.findall("[a-z]{2}", text)[2]
    stopped = served.chat(max_tokens=30, stop=["never", stop]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(stop)], "stop")

    ask = {"model": "m", "prompt": "The source", "max_tokens": 20}
    text = served.client.completions.create(**ask).choices[0].text
    assert "The source" + text == served.continued("The source", 20)
    assert "".join(chunk.choices[0].text for chunk in served.client.completions.create(**ask, stream=True)) == text


def sampling(served):
    def text(options):
        return served.chat(**options).choices[0].message.content

    wild = {"temperature": 2.0, "seed": 5}
    alone = [text(each) for each in ({}, wild, wild | {"seed": 6})]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(text, [{}, wild, wild | {"seed": 6}, wild | {"top_p": 0}]))
    assert together == [*alone, alone[0]] and len(set(alone)) == 3
    (token,) = served.tokenizer.encode("the", add_special_tokens=False)
    assert text({"logit_bias": {token: 100}, "max_tokens": 3}).split() == ["the"] * 3
    end = served.chat(logit_bias={served.tokenizer.eos_token_id: 100}, max_tokens=1).choices[0]
    assert (end.message.content, end.finish_reason) == ("", "stop")


def schemas_and_calls(served):
    format = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    assert json.loads(served.chat(response_format=format, max_tokens=99).choices[0].message.content)["place"] in (
        "Oslo",
        "Lima",
    )
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "time"}}, "max_tokens": 99}
    choice = served.chat(**options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "time")
    assert json.loads(call.function.arguments)["place"] in ("Oslo", "Lima")
    streamed = [
        each for chunk in served.chat(**options, stream=True) for each in chunk.choices[0].delta.tool_calls or ()
    ]
    assert [each.function.arguments for each in streamed] == [call.function.arguments]

    history = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    assert served.chat(history, tools=TOOLS).usage.prompt_tokens > served.chat(tools=TOOLS).usage.prompt_tokens + 20
    assert run_example("openai_client.py", served.client.base_url)["call"].function.name == "weather"


MALFORMED = [
    (b"{", "JSON object"),
    (b"[1]", "JSON object"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "surrogate"),
    (b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', "temperature"),
    ({}, "messages"),
    ({"messages": [{"content": "a"}]}, "messages.0.role"),
    ({"messages": HELLO, "max_tokens": 0}, "max_tokens"),
    ({"messages": HELLO, "n": 2}, "n: "),
    ({"messages": HELLO, "logit_bias": {"99999": 1}}, "token 99999"),
    ({"messages": HELLO, "generation_config": "{}"}, "generation_config: this server does not support it"),
    ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}}, "may not set"),
    ({"messages": HELLO, "tool_choice": "required"}, "no such function"),
    (
        {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
        "JSON schema",
    ),
]


def refusals(served):
    for body, cause in MALFORMED:
        status, text = served.post(body)
        assert status == 400 and cause in json.loads(text)["error"]["message"], body
    with pytest.raises(openai.NotFoundError, match="only the model 'm'"):
        served.chat(model=str(gguf_file()))
    with pytest.raises(openai.BadRequestError, match="fills the context of 16384"):
        served.chat([{"role": "user", "content": "a " * 17000}])
    assert served.post(b"{", **{"Content-Length": str(10**10)})[0] == 413  # The answer comes before the body does.
    assert served.post(iter([b" " * (1 << 19), b"{"]))[0] == 413
    assert served.post({"messages": HELLO}, Host="pages.example")[0] == 403
    for route in ("/load_model", "/reset", "/v1/responses", "/v1/audio/transcriptions"):
        assert served.post({"model": str(gguf_file())}, route)[0] == 404


def nothing_is_fetched(served):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        for place in (url, str(gguf_file())):
            for kind in ("image_url", "audio_url", "video_url"):
                with pytest.raises(openai.BadRequestError, match=r"content\.0\.type|content"):
                    served.chat([{"role": "user", "content": [{"type": kind, kind: {"url": place}}]}])
        with pytest.raises(openai.BadRequestError, match="JSON schema"):
            served.chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": url}}})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def clients_that_leave(served):
    """Left alone, these answers would go on until the context is full."""
    endless = {"max_tokens": None, "extra_body": {"ignore_eos": True}}
    with served.chat(**endless, stream=True) as stream:
        next(stream), next(stream)
        assert served.server.health()["running"] == 1
    assert served.server.idle_health()["running"] == 0
    with pytest.raises(openai.APITimeoutError):
        served.chat(**endless, timeout=0.2)


def many_requests(served):
    draw = random.Random(0)
    words = ["the", "source", "of", "a", "model", "is", "not", "text"]
    prompts = [" ".join(words * draw.choice([0, 10]) + draw.choices(words, k=draw.randrange(3, 30))) for _ in range(40)]
    expected = {prompt: served.continued(prompt, 6).removeprefix(prompt) for prompt in prompts}
    assert len(set(expected.values())) > 20

    def ask(index):
        options = {"model": "m", "prompt": (prompt := prompts[index % len(prompts)]), "max_tokens": 6}
        if index % 7 == 0:
            assert served.post(MALFORMED[index % len(MALFORMED)][0])[0] == 400
        elif index % 7 == 1:
            with served.client.completions.create(**options | {"max_tokens": 9999}, stream=True) as stream:
                next(stream)
        else:
            assert served.client.completions.create(**options).choices[0].text == expected[prompt]

    def held():
        served.server.idle_health()
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    process, count = psutil.Process(served.server.process.pid), 500 if "batches" in served.server.banner else 50
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(count // 5)))
        before = held()
        list(pool.map(ask, range(count)))
    memory, threads, files = (after - earlier for after, earlier in zip(held(), before, strict=True))
    assert memory < 20e6 and threads <= 0 and files <= 8  # Each client may have kept one more connection open.


def test_a_port_in_use_is_reported_before_anything_is_loaded(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "absent.gguf", "--port", str(taken.getsockname()[1])]) == 1
    assert "already in use" in capsys.readouterr().err
