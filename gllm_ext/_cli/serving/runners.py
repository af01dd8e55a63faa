"""Runs the model for the server: all requests in one batch if it can, and otherwise each in its turn."""

from collections.abc import Callable
from typing import Any, cast

import torch
from transformers import ContinuousBatchingConfig
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner

from gllm_ext._cli.serving.answer import Job
from gllm_ext._models.decoding.session import Session
from gllm_ext._models.plan.batching import PlannedBatchProcessor
from gllm_ext._models.tokenizer.stop_tokens import as_ids
from gllm_ext._native import PAGE_TOKENS

_MAX_BATCH = 64  # Further requests wait, since they would only slow these down.


class Batched(CBGenerateRunner):
    def __init__(self, model: Any, send_results: Callable[..., None], cache_tokens: int) -> None:
        self._stop_ids = as_ids(model.generation_config.eos_token_id)
        pages = -(-cache_tokens // PAGE_TOKENS)
        config = ContinuousBatchingConfig(page_size=PAGE_TOKENS, num_blocks=pages, max_requests_per_batch=_MAX_BATCH)
        super().__init__(model, None, send_results, config)
        self._processor = cast(PlannedBatchProcessor, self.manager.batch_processor)
        self._pickers: dict[str, Any] = {}
        self._processor.pickers = self._pickers

    def answer(self, request_id: int, job: Job) -> None:
        if self._fail_if_worker_died(request_id):
            return
        with self.lock:
            self.active_requests[request_id] = [True, 0]
        self._pickers[key := str(request_id)] = job.picker
        self.manager.add_request(job.prompt, key, job.limit, streaming=True, eos_token_id=self._stop_ids)

    def cancel(self, request_id: int) -> None:
        super().cancel(request_id)
        self._pickers.pop(str(request_id), None)

    def load(self) -> dict[str, int]:
        running, waiting, _ = self.state()
        return {"running": running, "waiting": waiting, "pages_in_use": self._processor.cache.pages_in_use()}

    def close(self) -> None:
        self.manager.stop(hard_stop=True)
        # Only a fatal error ends the thread that passes the outputs on. It would otherwise spin, and hog the GIL.
        self.send_results = lambda *_: None
        if (status := self.manager.background_thread_status).fatal_error is None:
            status.record_fatal_error(RuntimeError("the server has stopped"))

    def _collect_output(self, output: Any, *args: Any) -> None:
        if output.is_finished():
            self._pickers.pop(output.request_id, None)
        super()._collect_output(output, *args)


class InTurn(GenerateRunner):
    def __init__(self, model: Any, send_results: Callable[..., None]) -> None:
        super().__init__(model, None, send_results)
        self._session = Session(model)

    def answer(self, request_id: int, job: Job) -> None:
        def run(*_: Any, streamer: Any) -> None:
            def emit(token: int) -> bool:
                streamer.put(torch.tensor([token]))  # It raises if the request has been cancelled.
                return False

            streamer.put(None)  # It passes over what comes first, which in `generate` is the prompt.
            self._session.answer(job.prompt, job.picker, job.limit, emit)

        self.submit(request_id, run, (), stream=True)

    def load(self) -> dict[str, int]:
        running, waiting, _ = self.state()
        return {"running": running, "waiting": waiting}

    def close(self) -> None:
        """Its thread is a daemon, and the server has cancelled every request."""
