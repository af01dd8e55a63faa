"""Proposes draft tokens for speculative decoding: from the text so far, or from a smaller model."""

from collections.abc import Sequence
from typing import Any

from gllm_ext._models.decoding.context import Context

_MAX_DRAFTS = 15
_NGRAMS = (4, 3, 2)
_LONG_MATCH = 8  # Longer matches go on about equally often.
_DRAFT_COST = 0.15  # Until it is measured, a draft token is taken to add this share of a plain step's time.


class PromptLookup:
    """Copies what followed an earlier occurrence of the last tokens, but only as much as should save time.

    It notes whether each copy would have been right even while it proposes none, so it turns itself on at no cost.
    """

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # Each n-gram has the position after its latest occurrence.
        self._seen = self._source = self._matched = 0  # The last `_matched` tokens also stand before `_source`.
        # For each length of a match, these count how often it went on, and how often it was tried.
        self._hits = [length - 1.0 for length in range(_LONG_MATCH + 1)]
        self._trials = [length + 1.0 for length in range(_LONG_MATCH + 1)]
        self._step_seconds, self._draft_cost = 0.0, _DRAFT_COST

    def propose(self, ids: list[int], limit: int) -> list[int]:
        """`ids` may only grow from call to call."""
        self._follow(ids, learns=self._seen > 0)
        best, best_rate, chance, expected = 0, 1.0, 1.0, 1.0
        for count in range(1, min(limit, _MAX_DRAFTS) + 1) if self._matched else ():
            length = min(self._matched + count - 1, _LONG_MATCH)
            chance *= self._hits[length] / self._trials[length]
            expected += chance
            if (rate := expected / (1 + count * self._draft_cost)) > best_rate:
                best, best_rate = count, rate
        period = len(ids) - self._source  # A copy that reaches the end of the text goes on with itself.
        return [ids[self._source + index % period] for index in range(best)]

    def record(self, drafts: int, seconds: float) -> None:
        """Takes the time of a step that had no prompt."""
        if not drafts:
            self._step_seconds = 0.8 * (self._step_seconds or seconds) + 0.2 * seconds
            self._draft_cost += 0.02 * (_DRAFT_COST - self._draft_cost)  # One slow moment must not count for ever.
        elif self._step_seconds:
            cost = min(max((seconds / self._step_seconds - 1) / drafts, 0.02), 1)
            self._draft_cost += 0.2 * (cost - self._draft_cost)

    def _follow(self, ids: list[int], *, learns: bool) -> None:
        for end in range(self._seen + 1, len(ids) + 1):
            goes_on = bool(self._matched) and ids[self._source] == ids[end - 1]
            if self._matched and learns:
                length = min(self._matched, _LONG_MATCH)
                self._hits[length] = 0.97 * self._hits[length] + goes_on
                self._trials[length] = 0.97 * self._trials[length] + 1
            self._source, self._matched = (self._source + 1, self._matched + 1) if goes_on else (0, 0)
            for size in (size for size in _NGRAMS if size <= end):
                ngram = tuple(ids[end - size : end])
                if size > self._matched and ngram in self._after:
                    self._source, self._matched = self._after[ngram], size
                self._after[ngram] = end
        self._seen = len(ids)


class DraftModel:
    """Drafts greedily. It proposes one token more after a round that was all accepted, and otherwise one fewer."""

    def __init__(self, model: Any, vocabulary: int) -> None:
        """`vocabulary` is the size of the main model's."""
        self._context, self._own_vocabulary = Context(model), model.config.get_text_config().vocab_size
        self._vocabulary, self._count = vocabulary, 3

    def propose(self, ids: list[int], limit: int) -> list[int]:
        drafts: list[int] = []
        while len(drafts) < min(self._count, limit) and max(ids) < self._own_vocabulary:
            drafts.append(int(self._context.logits(ids, drafts)[0, : self._vocabulary].argmax()))
        return drafts

    def record(self, drafts: Sequence[int], accepted: int) -> None:
        self._count = min(self._count + 1, _MAX_DRAFTS) if accepted == len(drafts) else max(self._count - 1, 1)
