"""Tells the device what changes from step to step: each token's position and slot, and each segment's pages."""

from collections.abc import Sequence
from itertools import accumulate, chain

import torch

from gllm_ext._backends.metal import streams
from gllm_ext._models.plan.pages import FREED, Pages
from gllm_ext._models.plan.schedule import Segment
from gllm_ext._native import PAGE_TOKENS

_TABLE_STEP = 4  # A page table grows by this many columns at a time.


def table_widths(segments: Sequence[Segment], pages: list[list[Pages]]) -> list[int]:
    longest = [max(len(table[each.sequence]) for each in segments) for table in pages]
    return [max(count + -count % _TABLE_STEP, _TABLE_STEP) for count in longest]


class Batch:
    """Each segment is a sequence of its own to the kernels. Later steps of the same sizes may use the same tensors."""

    def __init__(self, segments: Sequence[Segment], pages: list[list[Pages]], device: torch.device) -> None:
        self.tokens, count = sum(each.tokens for each in segments), len(segments)
        sizes = [self.tokens, count + 1, count, *[self.tokens] * len(pages)]
        self._numbers = torch.empty(sum(sizes), dtype=torch.int64, device=device)
        self.rope_rows, self.starts, self.lengths, *self.slots = self._numbers.split(sizes)
        self.tables = [self._numbers.new_empty((count, width)) for width in table_widths(segments, pages)]
        self._held: list[list[Pages]] = [[] for _ in pages]
        self.update(segments, pages)

    def update(self, segments: Sequence[Segment], pages: list[list[Pages]]) -> None:
        self.segments, self.pages = segments, pages
        numbers = [*chain(*[range(each.rope_row, each.rope_row + each.tokens) for each in segments])]
        numbers += [*accumulate([each.tokens for each in segments], initial=0), *[each.length for each in segments]]
        for index, (table, on_device) in enumerate(zip(pages, self.tables, strict=True)):
            rows = [table[each.sequence] for each in segments]
            # Padding has a negative position, and gets a slot that the kernel skips.
            numbers += [
                own[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS if position >= 0 else -1
                for own, each in zip(rows, segments, strict=True)
                for position in range(each.length - each.tokens, each.length)
            ]
            if rows != self._held[index]:
                streams.upload([own + (FREED,) * (on_device.shape[1] - len(own)) for own in rows], on_device)
                self._held[index] = rows
        streams.upload(numbers, self._numbers)

    def output_rows(self) -> list[int]:
        ends = accumulate(each.tokens for each in self.segments)
        return [row for end, each in zip(ends, self.segments, strict=True) for row in range(end - each.outputs, end)]

    def of_outputs(self) -> "Batch":
        """Returns the batch of only those tokens that get a result."""
        kept = [
            each._replace(tokens=each.outputs, rope_row=each.rope_row + each.tokens - each.outputs)
            for each in self.segments
            if each.outputs
        ]
        return Batch(kept, self.pages, self._numbers.device)
