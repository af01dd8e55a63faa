"""Replaces the loop in which `generate` decodes greedily or samples. Each token is then one step of a plan.

If there is no plan, the loop calls the model's forward, and still picks the tokens. So a hook does not change what a
seed gives.
"""

import functools
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PrefixConstrainedLogitsProcessor
from transformers.generation import stopping_criteria as hf
from transformers.generation.utils import GenerateDecoderOnlyOutput

from gllm_ext._core.torch_compat import is_plain_eager
from gllm_ext._models.parallel.modules import ShardedLinear
from gllm_ext._models.plan.alternating_states import AlternatingStates
from gllm_ext._models.plan.arguments import CACHE, check_options
from gllm_ext._models.plan.cpu_executor import CpuExecutor
from gllm_ext._models.plan.masks import left_padding
from gllm_ext._models.plan.paged_cache import PagedCache
from gllm_ext._models.plan.runner import Runner
from gllm_ext._models.plan.sampler import Sampler, checked
from gllm_ext._models.plan.schedule import RopeTables, schedule
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.plan.state_versions import StepStates
from gllm_ext._models.plan.states import Call
from gllm_ext._models.plan.step_plan import check_device
from gllm_ext._models.runtime import stock

_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "logits_to_keep", "use_cache", CACHE}
_RECORDS = ("scores", "logits", "attentions", "hidden_states")
_NO_STATES = StepStates()
_ROPE_STEPS = 64  # The RoPE tables are made for this many tokens at a time.
# These read only the tokens, and take them on any device.
_HOST_CRITERIA = {hf.MaxLengthCriteria, hf.MaxTimeCriteria, hf.EosTokenCriteria, hf.StopStringCriteria}


def check_loop(model: Any, like: Tensor) -> None:
    """Raises unless this loop can stand in for transformers'."""
    if not hasattr(base := model._modules.get("model"), "_family") or type(model).__module__ != type(base).__module__:
        raise UnplannableError(f"plans do not know {type(model).__name__}")
    check_device(like)
    if model.device != like.device:
        raise UnplannableError("the model is on another device than its input")
    if not stock.generates_as_stock(model):
        raise UnplannableError("a method that it calls has been replaced")


def runner_with_head(model: Any, like: Tensor) -> Runner:
    """Checks that a plan can stand in for all that `generate` would call to get a token's logits."""
    check_loop(model, like)
    for name, module in {"the model": model, "the base model": model.model}.items():
        if reason := stock.why_it_must_run(module):
            raise UnplannableError(f"{name} {reason}")
    return Runner(model.model, model.lm_head, like)


def softcap_of(model: Any) -> float | None:
    return model.config.final_logit_softcapping if model.model._family.caps_logits else None  # type: ignore[no-any-return]


def capped(model: Any, logits: Tensor) -> Tensor:
    """Does to a plan's logits what the model's forward does after its head."""
    return logits if (softcap := softcap_of(model)) is None else torch.tanh(logits / softcap) * softcap


class Generation:
    """Takes the arguments of transformers' `_sample`, and raises UnplannableError before it has changed anything."""

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> None:
        config = generation_config
        check_loop(model, input_ids)
        # The ranks of a sharded model must all draw tokens in one way, even if only one of them is being profiled.
        is_eager, is_sharded = is_plain_eager(input_ids), type(model.lm_head) is ShardedLinear
        if synced_gpus or not (is_eager or is_sharded) or model._valid_auto_compile_criteria(model_kwargs, config):
            raise UnplannableError("generate is traced, or is kept in step with other processes")
        self._model, self._ids, self._config, self._kwargs = model, input_ids, config, model_kwargs
        self._runner: Runner | None = None
        self._has_plain_inputs = False
        with suppress(UnplannableError):
            self._padding = self._checked_padding()
            self._has_plain_inputs = is_eager
        self._criteria, self._streamer = stopping_criteria, streamer
        shows_scores = bool(config.return_dict_in_generate and config.output_scores)
        self._sampler = Sampler(logits_processor, do_sample=config.do_sample, shows_scores=shows_scores)
        # A user's own processor or criterion may change the model between tokens, as steering does.
        packages = {
            getattr(each, "__module__", "").partition(".")[0] for each in (*logits_processor, *stopping_criteria)
        }
        calls_back = PrefixConstrainedLogitsProcessor in map(type, logits_processor)
        self._checks_each_token = calls_back or not packages <= {"transformers", "gllm_ext"}

        family = model.model._family
        limit = getattr(model.config, "original_max_position_embeddings", None)
        self._restart_length = limit if family.restarts_long_contexts else None
        self._rope: RopeTables | None = None
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        self._finished = [False] * len(input_ids)
        self._pending = 0  # The mask and the positions in `_kwargs` are short of this many tokens.

    def _checked_padding(self) -> tuple[int, ...]:
        kwargs, positions = self._kwargs, self._kwargs.get("position_ids")
        check_options({name: value for name, value in kwargs.items() if name not in _INPUTS}, self._model.config)
        if not kwargs["use_cache"] or type(positions) is not Tensor or positions.dim() != 2:
            raise UnplannableError("generate has no cache or no positions")
        return left_padding(kwargs.get("attention_mask"), len(self._ids))

    def run(self) -> Any:
        config = self._config
        records: dict[str, Any] = {
            name: () for name in _RECORDS if config.return_dict_in_generate and getattr(config, f"output_{name}")
        }
        # Reading these later would wait for the GPU. What needs no reading comes after the prompt, while the GPU works.
        self._host_ids = self._ids.cpu()
        for criterion in self._criteria:
            if type(criterion) is hf.EosTokenCriteria:
                criterion.eos_token_id = criterion.eos_token_id.cpu()
        logits = self._logits_of(
            self._model._prefill(self._ids, config, self._kwargs, is_first_iteration=not config.is_assistant)
        )
        with suppress(UnplannableError):
            self._runner = runner_with_head(self._model, self._ids) if self._has_plain_inputs else None
        if records or (opened := self._cache_for_running_ahead()) is None:
            ids = self._run_in_step(logits, records)
        else:
            paged, states = opened
            try:
                ids = self._run_ahead(logits, paged, states)
            finally:  # Even after an interrupt, the states must be those of the KV cache's tokens.
                if states is not None:
                    states.commit(paged.length)

        if self._streamer is not None:
            self._streamer.end()
        if not config.return_dict_in_generate:
            return ids
        return GenerateDecoderOnlyOutput(ids, **records | {CACHE: self._outputs.get(CACHE, self._kwargs.get(CACHE))})

    def _run_in_step(self, logits: Tensor, records: dict[str, Any]) -> Any:
        """The host sees each token before the next step begins."""
        ids = self._ids
        while True:
            scores = self._sampler.scores(ids, logits)
            for name in records:
                records[name] += (
                    scores if name == "scores" else logits if name == "logits" else self._outputs.get(name),
                )
            ids = self._append(ids, self._sampler.pick(ids, scores, may_overwrite=not records), records.get("scores"))
            if all(self._finished):
                self._sampler.skip_a_draw(logits)
                return ids
            logits = self._decode(ids)

    def _cache_for_running_ahead(self) -> tuple[PagedCache, AlternatingStates | None] | None:
        """Opens the KV cache, unless some Python must see a token before the GPU may go on from it."""
        runner, criteria, length = self._runner, self._criteria, self._ids.shape[1]
        if runner is None or isinstance(runner.executor, CpuExecutor) or not self._can_run_plan:
            return None
        if runner.decoder.is_sharded:  # A rank without a plan would never join the collectives of a step too many.
            return None
        limit = self._restart_length
        if (
            self._sampler.is_native
            and max(self._sampler.sampling.penalty_starts) <= length
            and type(criteria) is hf.StoppingCriteriaList
            and _HOST_CRITERIA.issuperset(map(type, criteria))
            and not runner.decoder.has_changing_rope
            and (limit is None or not self._outputs[CACHE].get_seq_length() <= limit < (criteria.max_length or 1 << 62))
            and len(self._ids) <= runner.executor.max_step_tokens
        ):
            with suppress(UnplannableError):
                cache, decoder = self._outputs[CACHE], runner.decoder
                paged = runner.open(cache, self._padding)
                call = Call(cache.layers, self._padding, paged.length, 1, decoder.dtype, self._ids.device)
                return paged, AlternatingStates(decoder.states, call) if decoder.states else None
        return None

    def _run_ahead(self, logits: Tensor, paged: PagedCache, states: AlternatingStates | None) -> Any:
        """Each step samples the next one's token on the device, and the host reads it while that one runs.

        So the last step may be one too many. The KV cache gains a step's token only once that has passed the stop test.
        """
        runner, max_length = self._runner, self._criteria.max_length
        assert runner is not None
        executor = runner.executor
        assert not isinstance(executor, CpuExecutor)
        sampler, length = executor.sampler(len(logits), paged), self._ids.shape[1]
        sampler.start(self._sampler.sampling, self._ids)
        sampler.prepare(length)
        sampler.launch(logits)
        sampler.set_softcap(
            softcap_of(self._model) or 0.0
        )  # The first logits came from the model, which has capped them.
        following, ids = sampler.download(), self._host_ids
        while True:
            tokens, length = following, length + 1
            sampler.prepare(length)
            if max_length is None or length < max_length:
                if self._pads and True in self._finished:
                    sampler.force(self._finished, self._pad)
                self._pending += 1
                rope = self._next_rope(runner)
                steps = schedule(paged.length, 1, self._padding, 1, 0, rope, len(ids))
                versions = _NO_STATES if states is None else states.step_after(paged.length)
                executor.decode_and_sample(
                    steps[0], rope, paged, paged.allocate(steps, is_temporary=False)[0], versions
                )
                following = sampler.download()
            ids = self._append(ids, checked(tokens.wait()), None)
            if all(self._finished):
                return ids.to(self._ids.device)
            paged.commit(1)

    @functools.cached_property
    def _pad(self) -> int:
        return int(self._config._pad_token_tensor)

    def _append(self, ids: Tensor, tokens: list[int], scores: Any) -> Tensor:
        """Adds a token to each text, streams it, and notes which texts end with it."""
        if self._pads and True in self._finished:
            tokens = [self._pad if is_done else token for token, is_done in zip(tokens, self._finished, strict=True)]
        ids = torch.cat([ids, (new := torch.tensor(tokens, device="cpu"))[:, None].to(ids.device)], 1)
        self._finished = list(map(max, self._finished, self._criteria(ids, scores).tolist()))
        if self._streamer is not None:
            self._streamer.put(new)
        return ids

    def _logits_of(self, outputs: Any) -> Tensor:
        """Returns the last logits of a call of the model's own forward, and notes where that left the cache."""
        self._outputs, self._pending, self._rope = outputs, 0, None
        mask, cache = self._kwargs.get("attention_mask"), outputs.get(CACHE)
        self._can_run_plan = type(cache) is DynamicCache and (
            mask is None or mask.shape[1] == int(cache.get_seq_length())
        )
        logits: Tensor = outputs.logits[:, -1].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return logits

    def _decode(self, ids: Tensor) -> Tensor:
        self._pending += 1
        new = ids[:, -1:].contiguous()  # A stopping criterion may have edited it.
        if self._runner is not None and self._can_run_plan and not self._restarts(ids):
            with suppress(UnplannableError):
                return self._run_plan(
                    runner_with_head(self._model, new) if self._checks_each_token else self._runner, new
                )
        model = self._model
        self._kwargs = model._update_model_kwargs_for_generation(
            self._outputs, self._kwargs, num_new_tokens=self._pending
        )
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=1 if self._kwargs["use_cache"] else None, **self._kwargs
        )
        return self._logits_of(model(**inputs, return_dict=True))

    def _restarts(self, ids: Tensor) -> bool:
        limit = self._restart_length
        return limit is not None and self._outputs[CACHE].get_seq_length() <= limit < ids.shape[1]

    def _next_rope(self, runner: Runner) -> RopeTables:
        rope = self._rope
        steps = 1 if self._checks_each_token or runner.decoder.has_changing_rope else _ROPE_STEPS
        if rope is None or rope.first_row + 1 == steps:
            last = self._kwargs["position_ids"][:, -1:]
            self._rope = runner.rope_tables(last + self._pending + torch.arange(steps, device=last.device))
        else:
            self._rope = RopeTables(rope.tables, rope.sequence_rows, rope.first_row + 1)
        return self._rope

    def _run_plan(self, runner: Runner, new: Tensor) -> Tensor:
        logits = runner.run(new, self._outputs[CACHE], self._padding, self._next_rope(runner), 1)[:, 0]
        return capped(self._model, logits).float()
