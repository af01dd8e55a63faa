"""Turns a request into a job, and has transformers' handlers write the reply."""

import inspect
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from openai.types import Completion, CompletionChoice, CompletionUsage
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving import chat_completion, completion
from transformers.cli.serving.utils import BaseHandler, ReasoningText, ToolCall, _StreamError
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from gllm_ext._cli.serving.answer import Job
from gllm_ext._cli.serving.bodies import ChatRequest, CompletionRequest, Request, parse
from gllm_ext._cli.serving.engine import Engine
from gllm_ext._cli.serving.tools import Dialect, schema_of_call

_OPENING_TOKENS = 64  # A template writes no more than this of the answer's turn.
# A template's variables share their keywords with these, one of which would bring a template of the client's own.
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}


class _Handler(BaseHandler):
    kind: type[Request]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        engine, request = self._engine, await self.run_in_thread(parse, self.kind, body)
        if request.model not in (None, engine.model_id):
            raise HTTPException(404, f"this server has only the model {engine.model_id!r}")
        job = await self.run_in_thread(self.job, request)
        arguments = request_id, engine, {"input_ids": job.prompt}, {"job": job}
        if request.stream:
            options = request.stream_options and request.stream_options.model_dump()
            response = self._streaming(*arguments, None, options)  # type: ignore[attr-defined]
            response.body_iterator = _ended(response.body_iterator)
            return response

        pieces, answer = engine.generate_streaming(*arguments[2:])
        try:
            found = []
            while (piece := await pieces.get()) is not None:
                if isinstance(piece, _StreamError):
                    raise HTTPException(500, piece.msg)
                found.append(piece)
        finally:
            answer.cancel()
        counts = {"prompt_tokens": len(job.prompt), "completion_tokens": answer.total_tokens}
        usage = CompletionUsage(**counts, total_tokens=sum(counts.values()))  # type: ignore[arg-type]
        reason = self._get_finish_reason(arguments[3], answer.total_tokens, ToolCall in map(type, found))
        return JSONResponse(self.reply(request_id, found, reason, usage))

    def job(self, request: Any) -> Job:
        raise NotImplementedError

    def reply(self, request_id: str, pieces: list[Any], reason: Any, usage: CompletionUsage) -> dict[str, Any]:
        raise NotImplementedError

    @staticmethod
    def _get_finish_reason(generation_kwargs: dict[str, Any], completion_tokens: int, tool_calls: bool = False) -> str:
        return "tool_calls" if tool_calls else "stop" if generation_kwargs["job"].has_ended else "length"


async def _ended(events: Any) -> AsyncIterator[str]:
    """Many clients wait for OpenAI's last event, which transformers leaves out."""
    try:
        async for event in events:
            yield event
        yield "data: [DONE]\n\n"
    finally:
        await events.aclose()


class ChatHandler(_Handler, chat_completion.ChatCompletionHandler):
    kind = ChatRequest

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._dialect = Dialect(engine.tokenizer)

    def job(self, request: ChatRequest) -> Job:
        tokenizer, dialect = self._engine.tokenizer, self._dialect
        if not tokenizer.chat_template:
            raise ValueError("this model has no chat template, so use /v1/completions")
        variables = dict(request.chat_template_kwargs)
        if reserved := sorted(_RESERVED.intersection(variables)):
            raise ValueError(f"chat_template_kwargs may not set {reserved[0]!r}")
        variables |= {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        messages, tools = dialect.conversation(request.messages, [] if request.tool_choice == "none" else request.tools)
        try:
            prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, **variables)[
                "input_ids"
            ]
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None

        call, format, parser = schema_of_call(request), request.response_format, None
        schema = call
        if call is None and format is not None and format.type != "text":
            schema = {"type": "object"} if format.json_schema is None else format.json_schema.content
        if schema is None and dialect.own_template is not None:
            # Without its anchor, the parser would take the whole prompt for the start of the answer.
            template = load_response_template(dialect.own_template)
            opening = prompt[-_OPENING_TOKENS:]
            opening = opening if template.start_anchor_re.search(tokenizer.decode(opening)) else []
            parser = ResponseParser(template, opening, tools=tools, tokenizer=tokenizer)
        elif schema is None and request.tools and request.tool_choice != "none":
            parser = ResponseParser(dialect.asked_template, [], tokenizer=tokenizer)  # type: ignore[arg-type]
        limit = request.max_completion_tokens or request.max_tokens
        return self._engine.job(request, prompt, limit, schema, parser=parser, is_call=call is not None)

    def reply(self, request_id: str, pieces: list[Any], reason: Any, usage: CompletionUsage) -> dict[str, Any]:
        text, reasoning = ("".join(piece for piece in pieces if type(piece) is kind) for kind in (str, ReasoningText))
        calls = [
            {"id": f"{request_id}_tool_call_{index}", "type": "function", "function": vars(call)}
            for index, call in enumerate(piece for piece in pieces if isinstance(piece, ToolCall))
        ]
        return self._build_completion(
            request_id, text, self._engine.model_id, reason, usage, calls or None, reasoning or None
        )


class CompletionHandler(_Handler, completion.CompletionHandler):
    kind = CompletionRequest

    def job(self, request: CompletionRequest) -> Job:
        text = request.prompt if isinstance(request.prompt, str) else request.prompt[0]
        prompt = self._engine.tokenizer.encode(text, verbose=False)
        return self._engine.job(request, prompt, request.max_tokens, is_continuation=True)

    def reply(self, request_id: str, pieces: list[Any], reason: Any, usage: CompletionUsage) -> dict[str, Any]:
        choices = [CompletionChoice(text="".join(pieces), index=0, finish_reason=reason)]
        identity: Any = {"id": request_id, "created": int(time.time()), "model": self._engine.model_id}
        return Completion(**identity, object="text_completion", choices=choices, usage=usage).model_dump(
            exclude_none=True
        )
