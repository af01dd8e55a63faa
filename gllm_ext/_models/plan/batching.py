"""Importing this module runs transformers' continuous batching as a plan, on the models that have one.

transformers still schedules the requests, hands out pages and finds shared prefixes. It does so on a stand-in for the
KV cache with one number for each token, and the plan's own pools hold the keys and values under the same page numbers.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, FIFOScheduler
from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown

from gllm_ext._core.torch_compat import is_plain_eager
from gllm_ext._core.wrapping import Wrapper, wraps_method
from gllm_ext._models.plan.generation import capped, runner_with_head
from gllm_ext._models.plan.runner import Runner
from gllm_ext._models.plan.sampler import Sampler
from gllm_ext._models.plan.shared_pools import Chunk, SharedPools
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._native import PAGE_TOKENS

_MAX_PAGES = 1 << 15  # transformers keeps a list of the free ones.


@torch.no_grad()
def batching_runner(model: Any) -> Runner:
    """Raises UnplannableError unless requests can share the steps of a plan."""
    if not is_plain_eager(like := torch.empty(0, device=model.device)):
        raise UnplannableError("a mode of torch's is active")
    runner = runner_with_head(model, like)
    if runner.decoder.states or runner.decoder.is_sharded:
        raise UnplannableError("transformers' scheduler knows neither recurrent states nor our shards")
    if runner.decoder.has_changing_rope:
        raise UnplannableError("RoPE depends on the longest text, which would be another request's")
    return runner


def affordable_tokens(runner: Runner, share: float) -> int:
    """Returns how many tokens a KV cache holds in that share of the device's free memory."""
    _, total, reserved, allocated = get_device_and_memory_breakdown()
    return int((total - max(reserved, allocated)) * share) // runner.spec.page_bytes() * PAGE_TOKENS


@wraps_method(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn")
def _choose_attention(original: Wrapper, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """A plan has attention of its own, and another implementation would turn it off."""
    try:
        batching_runner(model)
    except UnplannableError:
        original(manager, model, *args, **kwargs)


@wraps_method(continuous_api.ContinuousBatchingManager, "_get_batch_processor")
def _get_batch_processor(original: Wrapper, manager: Any) -> Any:
    config = manager.continuous_batching_config
    if manager.batch_processor is not None:
        return original(manager)
    if config.varlen_compile_config is None and config.decode_compile_config is None:
        with suppress(UnplannableError):
            return PlannedBatchProcessor(manager, batching_runner(manager.model))
    if manager.model.config._attn_implementation == "eager":  # It was left so for the plan.
        manager.model.set_attn_implementation("paged|eager")
        manager._original_attn_impl = "eager"
    return original(manager)


class _PageBook(PagedAttentionCache):
    def __init__(self, config: Any, settings: Any, pools: SharedPools) -> None:
        one_number = torch.Size((1, 1, 1, 1)), torch.float16, (cpu := torch.device("cpu"))
        super().__init__(config, settings, cpu, {0: [one_number] * 2}, torch.float16)
        (self._allocator,), self.pools = self.cache_allocators.values(), pools

    def pages_of(self, request_id: str) -> tuple[int, ...]:
        return self._pages(self._allocator.block_table[request_id])

    def pages_in_use(self) -> int:
        """This leaves out those that are kept only in case another prompt begins alike."""
        return (
            self.num_sectors
            - round(self.compute_free_capacity() * self.num_sectors)
            - len(self._allocator.ledger.cached_blocks)
        )

    def perform_cache_copy(self, copy_src_and_dst: Any) -> None:
        for sources, destinations in copy_src_and_dst.values():
            self.pools.copy(self._pages(sources), self._pages(destinations))

    def release_memory(self) -> int:
        raise NotImplementedError("a plan's KV cache cannot leave its device during a pause; stop the manager instead")

    def _pages(self, blocks: list[int]) -> tuple[int, ...]:
        """transformers hands out its last blocks first, and the pools grow only as far as they are used."""
        last = self.num_sectors + self.pool.num_reserved_sectors - 1
        return tuple([last - block for block in blocks])


class _Batch:
    """Stands for transformers' inputs and outputs, whose masks and indices a plan has no use for."""

    compute_stream = None

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.requests: list[Any] = []
        self.tokens: list[int] = []
        self.logprobs: list[float] | None = None

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        self.requests = requests_in_batch

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[float] | None]:
        return self.requests, self.tokens, self.logprobs


class PlannedBatchProcessor(continuous_api.ContinuousBatchProcessor):
    cache: _PageBook
    inputs_and_outputs: Any

    def __init__(self, manager: Any, runner: Runner) -> None:
        given, model = manager.continuous_batching_config, manager.model
        blocks = given.num_blocks or given.num_sectors
        tokens = blocks * given.page_size if blocks else affordable_tokens(runner, given.max_memory_percent)
        if (pages := min(-(-tokens // PAGE_TOKENS), _MAX_PAGES)) < 1:
            raise MemoryError("no memory is left for the KV cache")
        settings = copy.copy(given)
        vars(settings).update(page_size=PAGE_TOKENS, num_sectors=pages, max_blocks_per_request=0, cpu_offload_space=0)
        vars(settings).update(use_async_batching=False, use_cuda_graph=(False, False))
        settings.max_batch_tokens = min(given.max_batch_tokens, runner.executor.max_step_tokens)
        settings.max_requests_per_batch = min(given.max_requests_per_batch, settings.max_batch_tokens)

        stand_in = PreTrainedConfig.from_dict({"num_hidden_layers": 1})
        cache = _PageBook(stand_in, settings, SharedPools(runner.spec, pages))
        scheduler: Any = SCHEDULER_MAPPING.get(settings.scheduler_type, FIFOScheduler)
        super().__init__(
            cache=cache,
            config=stand_in,
            generation_config=manager.generation_config,
            continuous_batching_config=settings,
            logit_processor=manager.logit_processor,
            input_queue=manager.input_queue,
            cancel_queue=manager.cancel_queue,
            output_router=manager.output_router,
            background_thread_status=manager.background_thread_status,
            model_device=cache.device,
            model_dtype=model.dtype,
            scheduler=scheduler(cache, settings.safety_margin, settings.max_requests_per_batch),
            distributed_helper=manager.distributed_helper,
        )
        self.inputs_and_outputs = _Batch()
        self.pickers: dict[str, Callable[[Tensor], int]] | None = None
        """If it is set, every request has its own, which takes the place of the generation config."""

    def __repr__(self) -> str:
        return f"<PlannedBatchProcessor with {len(self.scheduler.active_requests)} active requests>"

    @torch.no_grad()
    def _generation_step(self, model: Any) -> None:
        batch, chunks = self.inputs_and_outputs, []
        for request in batch.requests:
            state = request.state
            pages = self.cache.pages_of(state.request_id)
            chunks.append(Chunk(state.tokens_to_process, state.position_offset, pages, request.has_new_token))
            state.position_offset += request.query_length
        try:
            runner = batching_runner(model)  # The model may have changed during a pause.
        except UnplannableError as error:
            raise RuntimeError(f"continuous batching began on a plan, but now {error}; start it anew") from None
        logits = capped(model, self.cache.pools.run(runner, chunks)).float()
        answered = [request for request in batch.requests if request.has_new_token]
        batch.tokens, batch.logprobs = [], None
        if self.pickers is not None:
            self._pick(answered, logits, self.pickers)
        elif answered:
            self._sample(answered, logits)

    def _pick(self, requests: list[Any], logits: Tensor, pickers: dict[str, Callable[[Tensor], int]]) -> None:
        """One request's failure must leave the others alone. A request without a picker has been cancelled."""
        batch = self.inputs_and_outputs
        for request, row in zip(requests, logits, strict=True):
            try:
                batch.tokens.append(pickers[request.state.request_id](row))
            except Exception as error:
                batch.requests.remove(request)
                self._handle_request_error(error, request.state)
                self.scheduler.finish_request(request.state.request_id)
                self.scheduler.block_new_requests = False

    def _sample(self, requests: list[Any], logits: Tensor) -> None:
        batch, processors = self.inputs_and_outputs, self.logit_processor
        last: Any = torch.tensor([request.state.tokens_to_process[-1] for request in requests], device=logits.device)
        sampler = Sampler(processors.logits_processor, do_sample=self.do_sample, shows_scores=self.return_logprobs)
        if sampler.is_native and sampler.sampling.repetition_penalty == 1 and not sampler.sampling.min_lengths:
            scores = logits
        else:
            arguments = last.new_empty(processors.tensors_required, len(requests), dtype=torch.int32)
            scores = processors(last, logits, processors.prepare_tensor_args(requests, arguments))
            sampler = Sampler([], do_sample=self.do_sample, shows_scores=False)
        batch.tokens = sampler.pick(last[:, None], scores, may_overwrite=not self.return_logprobs)
        if self.return_logprobs:
            batch.logprobs = scores.log_softmax(1)[range(len(scores)), batch.tokens].tolist()
