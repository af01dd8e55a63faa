"""Sorts the choices of experts, and pads each expert's to whole tiles, as vLLM's `moe_align_block_size` does.

No size depends on the routing, so nothing waits for the device.
"""

from typing import Any

from torch import Tensor


class SortedChoices:
    """Gives each choice a row. csrc/cuda/ops/choice.h says what the three arrays hold."""

    def __init__(self, kernels: Any, ids: Tensor, experts: int, top_k: int, tile_tokens: int, use_pdl: bool) -> None:
        choices = ids.numel()
        rows = (choices + min(experts, choices) * (tile_tokens - 1)) // tile_tokens * tile_tokens
        arrays = ids.new_empty(2 * rows + choices).split_with_sizes([rows, rows, choices])
        kernels.sort_choices(ids, experts, top_k, tile_tokens, *arrays, use_pdl)
        self.expert_of_row, self.token_of_row, self.row_of_choice = arrays
        self._by_tile: dict[int, Tensor] = {}

    def expert_of_tile(self, tile_tokens: int) -> Tensor:
        """`tile_tokens` must divide that of the sort. A tile of nothing but padding has no expert."""
        if tile_tokens not in self._by_tile:
            self._by_tile[tile_tokens] = self.expert_of_row[::tile_tokens].contiguous()
        return self._by_tile[tile_tokens]
