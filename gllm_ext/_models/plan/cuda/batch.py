"""Tells the device what changes from step to step: the segments, and where each layer's KV cache is now."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda import streams
from gllm_ext._core.options import FORMAT_OF_DTYPE
from gllm_ext._models.plan.cuda.program import Program
from gllm_ext._models.plan.cuda.states import Transitions
from gllm_ext._models.plan.operators import KvLayer
from gllm_ext._models.plan.paged_cache import Pools
from gllm_ext._models.plan.pages import Pages
from gllm_ext._models.plan.schedule import RopeTables, Segment
from gllm_ext._models.plan.state_versions import StepStates
from gllm_ext._models.plan.workspace import Workspace


def layer_fields(
    layer: KvLayer, pool: Tensor, scale: float = 1.0, softcap: float = 0.0
) -> tuple[int, int, int, int, str, float, float]:
    cache_type = FORMAT_OF_DTYPE.get(pool.dtype, "q8_0")
    return layer.heads, layer.num_kv_heads, layer.head_dim, layer.window, cache_type, scale, softcap


class Batch:
    """Serves one call's steps of one number of segments. It holds no pool, so one that grows is freed at once."""

    def __init__(self, program: Program, workspace: Workspace, segments: int) -> None:
        self._layers, self._rotations = program.layers, program.rotations
        self.segments = workspace.get("segments", (segments, 5), torch.int32)
        rows = len(program.layers) + len(program.rotations)
        self.addresses = workspace.get("addresses", (rows, cuda.native().ADDRESS_WORDS), torch.int64)
        """Each KV layer has a row, and then each of the program's rotations."""
        self.transitions = Transitions(workspace)
        self._described: object = None

    def update(
        self,
        segments: Sequence[Segment],
        rope: RopeTables,
        paged: Pools,
        pages: list[list[Pages]],
        states: StepStates,
    ) -> None:
        self._segments = segments
        if states.states:
            self.transitions.update(segments, states)
        counts, lowest = [each.tokens for each in segments], segments[0].sequence
        sequences = segments[-1].sequence + 1 - lowest
        self.tokens, self.longest = sum(counts), max(counts)
        self.is_decode = self.tokens == len(segments) == len({each.sequence for each in segments})
        """No token of the step sees another."""
        rows = [
            (first, each.tokens, each.length, each.sequence - lowest, each.rope_row)
            for first, each in zip(accumulate(counts, initial=0), segments, strict=False)
        ]
        streams.upload(rows, self.segments)

        # These change once in 64 tokens. The old RoPE tables are still held, so no new ones can have their identity.
        pages, pools = [table[lowest : lowest + sequences] for table in pages], paged.pools()
        extents = list(map(Tensor.data_ptr, pools)), list(map(Tensor.numel, pools))
        if (described := (extents, paged.table_of_layer, pages, id(rope.tables))) == self._described:
            return
        tables, describe = list(map(self._uploaded_table, pages)), cuda.native().layer_addresses
        self.tables = list(map(tables.__getitem__, paged.table_of_layer))
        no_rope = (self.segments.new_empty((0, 0), dtype=torch.float32),) * 2  # Latent keys come already rotated.
        words = [
            describe(
                pool,
                table,
                *(no_rope if layer.latent_dim else rope.tables[layer.rope_table]),
                layer_fields(layer, pool),
                layer.latent_dim,
            )
            for layer, pool, table in zip(self._layers, pools, self.tables, strict=True)
        ]
        words += [cuda.native().rope_addresses(*rope.tables[table], head_dim) for table, head_dim in self._rotations]
        streams.upload(words, self.addresses)
        self._described, self._rope_tables = described, rope.tables

    def output_segments(self) -> tuple[Tensor, int]:
        """Returns the segments of the tokens that get a result, and the most tokens of any."""
        kept, lowest = [each for each in self._segments if each.outputs], self._segments[0].sequence
        counts = [each.outputs for each in kept]
        rows = [
            (first, each.outputs, each.length, each.sequence - lowest, each.rope_row + each.tokens - each.outputs)
            for first, each in zip(accumulate(counts, initial=0), kept, strict=False)
        ]
        return streams.uploaded(rows, torch.int32, self.segments.device), max(counts)

    def _uploaded_table(self, pages: list[Pages]) -> Tensor:
        width = max(1, *map(len, pages))
        return streams.uploaded([own + (0,) * (width - len(own)) for own in pages], torch.int32, self.segments.device)
