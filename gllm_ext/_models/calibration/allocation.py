"""Spends a budget of bytes on the formats that remove the most error."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple


class Option(NamedTuple):
    format: str
    size: int  # in bytes
    error: float


def allocate(options: Mapping[str, list[Option]], budget: int) -> dict[str, Option]:
    """Starts from each item's smallest option, even if those exceed the budget.

    It then keeps making the change that removes the most error for each byte, among those that still fit. That is
    optimal until the first one that does not fit, so little more than one matrix's bytes can be badly spent.
    """
    chosen = {name: min(each, key=lambda option: (option.size, option.error)) for name, each in options.items()}
    left = budget - sum(option.size for option in chosen.values())
    changes: list[tuple[float, str, Option, Option]] = []

    def offer_changes(name: str) -> None:
        old = chosen[name]
        for new in options[name]:
            if new.size > old.size and new.error < old.error:
                heapq.heappush(changes, ((new.error - old.error) / (new.size - old.size), name, old, new))

    for name in options:
        offer_changes(name)
    while changes:
        _, name, old, new = heapq.heappop(changes)
        if chosen[name] == old and new.size - old.size <= left:
            chosen[name], left = new, left - (new.size - old.size)
            offer_changes(name)
    return chosen
