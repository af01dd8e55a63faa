"""The CUDA kernels that route experts, sort their choices, and sample."""

import math

import pytest
import torch

from gllm_ext import ops
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.graph import Graph
from gllm_ext._backends.cuda.routing import SortedChoices
from support import choice
from support.choice import BF16, FILTERS, VOCABULARY, random_logits, sampled


class TestEachCard(choice.EveryDevice):
    @pytest.fixture
    def run(self, card):
        return card.run


@pytest.mark.parametrize("filters", FILTERS, ids=lambda filters: "-".join(filters) or "plain")
def test_the_same_random_numbers_give_the_tokens_of_the_cpu(card, filters):
    operands = random_logits(2, VOCABULARY, BF16), torch.rand(2, dtype=torch.float64)
    on_cpu = sampled(lambda function, *arguments: function(*arguments), *operands, **filters)
    assert torch.equal(sampled(card.run, *operands, **filters), on_cpu)


def test_a_row_without_a_distribution_gives_minus_one(card):
    logits = torch.full((4, 21), -math.inf)
    logits[0, 20], logits[1, 3], logits[3, 7] = math.nan, math.inf, 0
    assert card.run(ops.sample, logits).tolist() == [-1, -1, -1, 7]


@pytest.mark.parametrize(
    ("ids", "experts", "tile"),
    [
        (torch.randint(-1, 8, (201, 3), generator=torch.Generator().manual_seed(0)), 7, 5),
        (torch.tensor([[2**32, 258], [3, 255], [256, 258]]), 259, 1),
        (torch.arange(4).repeat(9)[:, None], 4, 8),  # Each expert needs the most padding, so no row is left over.
        (torch.tensor([[5]]), 3, 64),
    ],
    ids=["random", "many-experts", "most-padding", "none-in-range"],
)
def test_choices_are_sorted_into_whole_tiles(card, ids, experts, tile):
    flat, rows = ids.flatten().tolist(), []
    for expert in range(experts):
        rows += [choice for choice, own in enumerate(flat) if own == expert]
        rows += [None] * (-len(rows) % tile)
    with card.active():
        choices = SortedChoices(cuda.native(), ids.to(card.device), experts, ids.shape[1], tile, use_pdl=False)
    rows += [None] * (len(choices.expert_of_row) - len(rows))
    assert choices.expert_of_row.tolist() == [experts if choice is None else flat[choice] for choice in rows]
    assert choices.token_of_row.tolist() == [(choice or 0) // ids.shape[1] for choice in rows]
    assert choices.row_of_choice.tolist() == [rows.index(i) if i in rows else 0 for i in range(len(flat))]


def test_too_few_rows_for_the_sort(card):
    with card.active():
        ids, rows = (torch.zeros(size, dtype=torch.int64, device=card.device) for size in (2, 15))
        with pytest.raises(ValueError, match="too few"):
            cuda.native().sort_choices(ids, 2, 1, 8, rows, rows, ids, False)


def test_a_graph_captures_both(card):
    def replayed(logits):
        def step():
            out[0] = ops.sample(logits, top_k=1)
            out[1] = ops.route_experts(logits, 1)[1][:, 0]

        out = logits.new_empty((2, 1), dtype=torch.int64)
        step()
        graph = Graph(step, logits.device)
        logits[0, 5] = 100
        graph.replay()
        return out

    assert card.run(replayed, torch.randn(1, 20)).tolist() == [[5], [5]]
