"""How a model is told of tools, and how its calls are found. The answers are scripted, since the models are random."""

import json

import pytest

import gllm_ext
from gllm_ext._cli.serving.answer import Answer
from gllm_ext._cli.serving.bodies import ChatRequest, parse
from gllm_ext._cli.serving.engine import Engine
from gllm_ext._cli.serving.handlers import ChatHandler
from support.small_models import gguf_file

TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"days": {"type": "integer"}}}}}
]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}\n{% endfor %}<|im_start|>assistant\n"
JSON_CALL = '<tool_call>{"name": "weather", "arguments": {"days": 3}}</tool_call>'
XML_CALL = "<tool_call><function=weather><parameter=days>3</parameter></function></tool_call>"


@pytest.fixture(scope="module")
def engine():
    source = gguf_file(max_position_embeddings=100_000)
    engine = Engine("m", gllm_ext.load_model(source), gllm_ext.load_tokenizer(source), 4096)
    yield engine
    engine.runner.close()


def reply_to(engine, template, text, **body):
    """Returns the prompt, and the message that is made of an answer."""
    tokenizer = engine.tokenizer
    tokenizer.chat_template = template
    handler = ChatHandler(engine)
    job = handler.job(parse(ChatRequest, {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS} | body))
    answer = Answer(job, tokenizer, [2])
    for token in [*tokenizer.encode(text, add_special_tokens=False), 2]:
        answer.put_token(token)
    answer.end()
    pieces = list(iter(answer.queue.get_nowait, None))
    return tokenizer.decode(job.prompt), handler.reply("id", pieces, "stop", None)["choices"][0]["message"]


@pytest.mark.parametrize(
    ("template", "call", "told"),
    [
        (TURNS, JSON_CALL, "You can call these functions"),
        ("Use <tool_call> for {{ tools[0].function.name }}." + TURNS, JSON_CALL, "for weather."),
        ("Use <function= for {{ tools[0].function.name }}." + TURNS, XML_CALL, "for weather."),
    ],
    ids=["no tools", "Qwen3", "Qwen3.5"],
)
def test_calls_are_found_in_each_dialect(engine, template, call, told):
    prompt, message = reply_to(engine, template, f"<think>Hm.</think>Let me see.{call}{call}")
    assert told in prompt and "weather" in prompt
    assert (message["reasoning_content"].strip(), message["content"].strip()) == ("Hm.", "Let me see.")
    calls = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in message["tool_calls"]]
    assert calls == [("weather", {"days": 3})] * 2 and len({each["id"] for each in message["tool_calls"]}) == 2


@pytest.mark.parametrize(
    "text", ["So: <tool_call>no JSON</tool_call> and on", '<tool_call>{"name": "wea', "<tool_call>[1]</tool_call>"]
)
def test_what_is_no_call_stays_text(engine, text):
    _, message = reply_to(engine, TURNS, text)
    assert message["content"].replace(" ", "") == text.replace(" ", "") and "tool_calls" not in message


def test_a_model_that_may_not_call_is_told_of_no_tools(engine):
    prompt, message = reply_to(engine, TURNS, JSON_CALL, tool_choice="none")
    assert "weather" not in prompt and message["content"] == JSON_CALL


def test_characters_of_several_tokens_arrive_whole(engine):
    text = "Grüße, 世界 🙂🙂 end"
    assert reply_to(engine, TURNS, text, tools=[])[1]["content"].strip() == text
