"""Checks a request's body. A field that would change the answer is either obeyed or refused."""

import json
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Field

# These change nothing in an answer.
_IGNORED = ("user", "metadata", "store", "service_tier", "parallel_tool_calls", "prompt_cache_key", "safety_identifier")

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(max_length=1024)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(_Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: _Count | None = None
    stop: Annotated[list[_Stop], Field(max_length=64)] | _Stop = []
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] = {}
    seed: int | None = None
    ignore_eos: bool = False
    n: Literal[1] = 1
    logprobs: Literal[False] = False


class CompletionRequest(Request):
    prompt: str | tuple[str]
    best_of: Literal[1] = 1
    echo: Literal[False] = False


class TextPart(BaseModel):
    type: Literal["text"]  # Any other part may name a URL or a file, and none is ever opened.
    text: str


class Call(BaseModel):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Call


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(BaseModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class JsonSchema(BaseModel):
    content: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1, max_length=1 << 14)]
    max_completion_tokens: _Count | None = None
    tools: Annotated[list[Tool], Field(max_length=512)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}
    modalities: tuple[Literal["text"]] = ("text",)


AnyRequest = TypeVar("AnyRequest", bound=Request)


def parse(kind: type[AnyRequest], body: dict[str, Any]) -> AnyRequest:
    try:
        json.dumps(body, ensure_ascii=False).encode()
        return kind.model_validate(
            {key: value for key, value in body.items() if value is not None and key not in _IGNORED}
        )
    except UnicodeEncodeError:
        raise ValueError("the request holds half of a surrogate pair, which is no text") from None
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))  # Those are kinds of a union.
        cause = "this server does not support it" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise ValueError(f"{place:.200}: {cause}") from None
