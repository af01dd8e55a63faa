"""Connects transformers' request handlers to the one model, which runs on a thread of this process."""

import asyncio
import math
import queue
from types import SimpleNamespace
from typing import Any

from fastapi import HTTPException
from transformers import PreTrainedConfig
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import GenerationState, _StreamError

from gllm_ext._cli.options import context_length
from gllm_ext._cli.serving.answer import Answer, Job
from gllm_ext._cli.serving.bodies import Request
from gllm_ext._cli.serving.runners import Batched, InTurn
from gllm_ext._models.decoding.grammar import Grammars
from gllm_ext._models.decoding.picker import Picker, Settings
from gllm_ext._models.plan.batching import affordable_tokens, batching_runner
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.tokenizer.stop_tokens import as_ids

MAX_PENDING = 256
_MEMORY_SHARE = 0.4  # By default, the KV cache takes at most this share of the free memory.
_LEAST_CACHE_TOKENS = 8192  # Several requests must fit, even if the model's context is short.
_ENDLESS_CONTEXT = 1 << 20  # A model without positions has no limit of its own.


class Engine(EngineClient):
    def __init__(self, name: str, model: Any, tokenizer: Any, cache_tokens: int | None) -> None:
        self._model, self._grammars = model, Grammars(tokenizer, model)
        self._stop_ids = as_ids(model.generation_config.eos_token_id)
        self.context = min(context_length(model.config), _ENDLESS_CONTEXT)
        results: queue.Queue[Any] = queue.Queue()
        self.runner: Batched | InTurn
        try:
            affordable = affordable_tokens(batching_runner(model), _MEMORY_SHARE)
        except UnplannableError as error:
            self.runner, self.description = InTurn(model, lambda *each: results.put(each)), f"in turn, since {error}"
        else:
            cache_tokens = cache_tokens or min(max(self.context, _LEAST_CACHE_TOKENS), affordable)
            self.runner = Batched(model, lambda *each: results.put(each), cache_tokens)
            self.description = f"in batches, with a KV cache of {cache_tokens} tokens"
        self.context = min(self.context, cache_tokens or self.context)

        # The handlers get a bare config and tokenizer, so that they leave the parsing of an answer to its job.
        bare: Any = SimpleNamespace(load_config=lambda _: (PreTrainedConfig(), None), load_processor=lambda _: None)
        state = GenerationState(max_model_len=self.context)
        super().__init__(name, bare, state, connection=(SimpleNamespace(put=self._dispatch), results, 0))
        self.tokenizer = tokenizer

    def job(self, request: Request, prompt: list[int], limit: int | None, schema: Any = None, **options: Any) -> Job:
        vocabulary = self._model.config.get_text_config().vocab_size
        if not prompt:
            raise ValueError("the prompt is empty")
        if len(prompt) >= self.context:
            raise ValueError(f"the prompt has {len(prompt)} tokens, which fills the context of {self.context}")
        if unknown := [token for token in (max(prompt), *request.logit_bias) if not 0 <= token < vocabulary]:
            raise ValueError(f"token {unknown[0]} is not among the model's {vocabulary}")
        grammar = None if schema is None else self._grammars.of_schema(schema)
        picker = Picker(self._settings(request), prompt, self._model, grammar)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        return Job(prompt, picker, min(limit or self.context, self.context - len(prompt)), stops, **options)

    def generate_streaming(self, inputs: Any, generation_kwargs: Any, response_parser: Any = None) -> Any:
        if len(self.pending_requests) >= MAX_PENDING:
            raise HTTPException(503, f"{MAX_PENDING} requests are waiting already; try again later")
        answer: Any = Answer(job := generation_kwargs["job"], self.tokenizer, self._stop_ids)

        async def run() -> None:
            try:
                await self._send_request("answer", (job,), answer)
                answer.end()
            except Exception as error:
                answer.queue.put_nowait(_StreamError(str(error)))

        answer.task = asyncio.create_task(run())
        return answer.queue, answer

    def _dispatch(self, message: tuple[Any, ...]) -> None:
        method, request_id, *arguments = message
        if method == "cancel":
            self.runner.cancel(request_id)
        else:
            self.runner.answer(request_id, arguments[0])

    def _settings(self, request: Request) -> Settings:
        """What a request leaves out comes from the checkpoint, if that asks for sampling."""
        own, names = self._model.generation_config, ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        values = {name: value for name in names if own.do_sample and (value := getattr(own, name)) is not None}
        values |= {name: value for name in names if (value := getattr(request, name)) is not None}
        samples = own.do_sample or not values.keys().isdisjoint(names[1:4])
        values = {"temperature": float(bool(samples))} | values | {"top_k": max(values.get("top_k", 0), 0)}
        values["top_p"] = max(values.get("top_p", 1), math.ulp(1))  # 0 keeps only the likeliest token.
        bias = request.logit_bias | dict.fromkeys(self._stop_ids if request.ignore_eos else (), -math.inf)
        penalties = {"presence_penalty": request.presence_penalty, "frequency_penalty": request.frequency_penalty}
        return Settings(**values, **penalties, logit_bias=bias, seed=request.seed)  # type: ignore[arg-type]
