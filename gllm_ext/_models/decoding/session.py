"""Answers one prompt after another. What a prompt shares with the last text is not computed again."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from gllm_ext._models.decoding.context import Context, obstacle_to_steps, shared_length
from gllm_ext._models.decoding.drafts import DraftModel, PromptLookup
from gllm_ext._models.decoding.picker import Picker
from gllm_ext._models.plan.arguments import CACHE
from gllm_ext._models.tokenizer.stop_tokens import as_ids

Emit = Callable[[int], bool]
"""It takes each new token, a stop token too, and returns whether to stop there."""

# A chat template may write a turn's opening otherwise once the turn is past, as Qwen's drops `<think>`.
_OPENING_TOKENS = 16


def unwrapped(model: Any) -> Any:
    """Returns the model within a PeftModel, whose layers have the adapter, unless that is a learned prompt."""
    is_wrapper = hasattr(type(model), "get_base_model") and not model.active_peft_config.is_prompt_learning
    return model.get_base_model() if is_wrapper else model


class Session:
    def __init__(self, model: Any, *, draft: Any = None, prompt_lookup: bool = True, has_turns: bool = True) -> None:
        self._model = model = unwrapped(model)
        self._stops = set(as_ids(model.generation_config.eos_token_id))
        self._context, self._has_turns = None if obstacle_to_steps(model) else Context(model), has_turns
        for each in (model, draft) if draft is not None else ():
            if obstacle := obstacle_to_steps(each):
                raise ValueError(f"speculative decoding here needs {obstacle}")
        self._draft = None if draft is None else DraftModel(draft, model.config.get_text_config().vocab_size)
        self._looks_up = prompt_lookup and self._context is not None and self._context.is_exact
        self._earlier: tuple[list[int], Any] = [], None  # `generate` has left this cache of these tokens.
        self.computed = self.drafted = 0
        """These count the last answer's tokens of the prompt that were not cached, and its accepted drafts."""

    @torch.no_grad()
    def answer(self, prompt: list[int], picker: Picker, limit: int, emit: Emit) -> None:
        """Ends after a stop token, after `limit` tokens, or when `emit` says so."""
        self.drafted = 0
        if (context := self._context) is None:
            return self._generate(prompt, picker, limit, emit)
        ids, end, before = list(prompt), len(prompt) + limit, context.computed
        lookup = PromptLookup() if self._looks_up else None
        if self._has_turns:
            context.save(ids[:-_OPENING_TOKENS])
        while True:
            # A prompt goes alone, since the tokens beside it would decide which kernels it gets.
            room = 0 if len(ids) == len(prompt) else end - len(ids) - 1
            drafts = lookup.propose(ids, room) if lookup else []
            draft_model = None if drafts or not room else self._draft
            drafts = draft_model.propose(ids, room) if draft_model else drafts
            start = time.perf_counter()
            logits = context.logits(ids, drafts, 1 + len(drafts))
            if len(ids) == len(prompt):
                self.computed = context.computed - before
            elif lookup:
                lookup.record(len(drafts), time.perf_counter() - start)
            for accepted, (row, draft) in enumerate(zip(logits, [*drafts, None], strict=True)):  # noqa: B007
                ids.append(token := picker(row))
                if emit(token) or token in self._stops or len(ids) == end:
                    return None
                if token != draft:
                    break
                self.drafted += 1
            if draft_model:
                draft_model.record(drafts, accepted)

    def _generate(self, prompt: list[int], picker: Picker, limit: int, emit: Emit) -> None:
        """transformers' loop decodes greedily, from scores in which only the picked token is left."""
        (held, cache), self._earlier = self._earlier, ([], None)
        if not 0 < shared_length(held, prompt[:-1]) == len(held):
            held, cache = [], None
        self.computed = len(prompt) - len(held)

        def pick(_: Tensor, scores: Tensor) -> Tensor:
            token = torch.tensor([picker(scores[0])], device=scores.device)
            return torch.full_like(scores, -math.inf).index_fill_(1, token, 0)

        def is_done(ids: Tensor, _: Tensor, **__: Any) -> Tensor:
            return torch.tensor([emit(token := int(ids[0, -1])) or token in self._stops], device=ids.device)

        # Of the checkpoint's preferences only its special tokens count, and it would fill in all that is left unset.
        model, own = self._model, self._model.generation_config
        holder = model.get_base_model() if hasattr(type(model), "get_base_model") else model
        kept = "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"
        holder.generation_config = GenerationConfig(**{name: getattr(own, name) for name in kept}, max_new_tokens=limit)
        try:
            result = model.generate(
                input_ids=(ids := torch.tensor([prompt], device=model.device)),
                attention_mask=torch.ones_like(ids),
                logits_processor=LogitsProcessorList([pick]),
                stopping_criteria=StoppingCriteriaList([is_done]),
                return_dict_in_generate=True,
                **{} if cache is None else {CACHE: cache},
            )
        finally:
            holder.generation_config = own
        if type(cache := result.get(CACHE)) is DynamicCache and holder is model and self._has_turns:
            self._earlier = result.sequences[0, :-1].tolist(), cache
