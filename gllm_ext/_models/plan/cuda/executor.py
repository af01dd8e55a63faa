"""Runs the steps of one call on CUDA, and keeps a graph of the decode step for later calls."""

import weakref
from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import attrgetter

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends import Weight
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda import streams
from gllm_ext._backends.cuda.graph import Graph
from gllm_ext._backends.cuda.planner import forced_path
from gllm_ext._core.options import switch
from gllm_ext._models.plan.cuda.batch import Batch
from gllm_ext._models.plan.cuda.launcher import Launcher
from gllm_ext._models.plan.cuda.program import Program
from gllm_ext._models.plan.cuda.sampler import CudaSampler
from gllm_ext._models.plan.paged_cache import Pools
from gllm_ext._models.plan.pages import Pages
from gllm_ext._models.plan.schedule import RopeTables, Segment
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.plan.state_versions import StepStates
from gllm_ext._models.plan.workspace import Workspace, check_weights

_MAX_GRAPHS = 16
_dtype_of = attrgetter("dtype")


class DecodeGraph:
    """Holds a decode step for one batch size. It knows the weights only by address, and no KV cache at all."""

    def __init__(self, program: Program, batch: int, device: torch.device, samples: bool) -> None:
        self.workspace = workspace = Workspace(device)
        self.inputs = workspace.get("inputs", (batch,), torch.int64)
        self.result = workspace.get("result", (batch, program.widths[0]), program.dtype)
        self.sampler = CudaSampler(workspace, batch, program.widths[0]) if samples else None
        self.graph: Graph | None = None
        self.has_run = False


class IdleGraphs:
    """Holds a plan's idle graphs, the last used last. A call takes its own out, so threads can share a model."""

    def __init__(self) -> None:
        self._weights: Hashable = None
        self._idle: dict[Hashable, DecodeGraph] = {}

    def take(self, weights: Hashable, key: Hashable) -> DecodeGraph | None:
        if weights != self._weights:
            self._weights, self._idle = weights, {}
        return self._idle.pop((weights, key), None)

    def put(self, weights: Hashable, key: Hashable, graph: DecodeGraph) -> None:
        self._idle[weights, key] = graph
        for oldest in list(self._idle)[:-_MAX_GRAPHS]:
            self._idle.pop(oldest, None)


class CudaExecutor:
    max_step_tokens = 2048  # This fills the GPU, and bounds the activations of an 8B model to 250 MB.

    def __init__(self, program: Program, graphs: IdleGraphs, tensors: list[Tensor], device: torch.device) -> None:
        if program.obstacle is not None:
            raise UnplannableError(program.obstacle)
        check_weights(tensors, device)
        self._program, self._graphs, self._tensors, self._device = program, graphs, tensors, device
        self._borrowed: dict[Hashable, tuple[DecodeGraph, Batch]] = {}

    def run(
        self,
        inputs: Tensor,
        segments: list[Segment],
        rope: RopeTables,
        paged: Pools,
        pages: list[list[Pages]],
        out: Tensor,
        states: StepStates,
    ) -> None:
        if inputs.shape == (len(segments), 1) and not inputs.is_floating_point():
            graph, batch = self._borrow(len(segments), paged, samples=False)
            graph.inputs.copy_(inputs[:, 0])
            self._decode(graph, batch, segments, rope, paged, pages, states)
            out.copy_(graph.result)
            return

        workspace, rows = Workspace(self._device), inputs.flatten(0, 1)
        batch = Batch(self._program, workspace, len(segments))
        batch.update(segments, rope, paged, pages, states)
        outputs = None
        if len(out) != batch.tokens:
            ends = accumulate(each.tokens for each in segments)
            kept = [row for end, each in zip(ends, segments, strict=True) for row in range(end - each.outputs, end)]
            outputs = streams.uploaded(kept, torch.int64, self._device)
        rows = torch.cat([rows[each.first : each.first + each.tokens] for each in segments])
        Launcher(self._program, self._tensors, workspace, batch).run(rows, paged.pools(), outputs, out)

    def sampler(self, batch: int, paged: Pools) -> CudaSampler:
        """Returns the sampler that `decode_and_sample` ends in, and takes its tokens from."""
        sampler = self._borrow(batch, paged, samples=True)[0].sampler
        assert sampler is not None
        return sampler

    def decode_and_sample(
        self, segments: list[Segment], rope: RopeTables, paged: Pools, pages: list[list[Pages]], states: StepStates
    ) -> None:
        self._decode(*self._borrow(len(segments), paged, samples=True), segments, rope, paged, pages, states)

    def _decode(
        self,
        graph: DecodeGraph,
        batch: Batch,
        segments: list[Segment],
        rope: RopeTables,
        paged: Pools,
        pages: list[list[Pages]],
        states: StepStates,
    ) -> None:
        batch.update(segments, rope, paged, pages, states)
        if graph.graph is not None:
            graph.graph.replay()
            return

        def launch() -> None:
            launcher = Launcher(self._program, self._tensors, graph.workspace, batch)
            launcher.run(graph.inputs, paged.pools(), None, graph.result)
            if graph.sampler is not None:
                graph.sampler.launch(graph.result)

        launch()  # This run allocates the workspace and loads the kernels, which the capture may not.
        had_run, graph.has_run = graph.has_run, True
        if not switch("GLLM_CUDA_GRAPHS", True):
            return
        if self._program.is_sharded:  # Its graph lasts for one call, which may have only this step.
            if not had_run:
                return
            torch.cuda.empty_cache()  # Nothing else frees the memory of earlier calls' graphs.
        graph.graph = Graph(launch, self._device)

    def _borrow(self, size: int, paged: Pools, *, samples: bool) -> tuple[DecodeGraph, Batch]:
        """The graph goes back when this executor does. Its work may still be under way, so it keeps to one stream."""
        stream = torch.cuda.current_stream(self._device).cuda_stream
        shape = size, samples, stream, tuple(map(_dtype_of, paged.pools()))
        if shape not in self._borrowed:
            weights = tuple(map(Tensor.data_ptr, self._tensors)), tuple(map(_dtype_of, self._tensors))
            key = shape, self._choices(size)
            graph = self._graphs.take(weights, key) or DecodeGraph(self._program, size, self._device, samples)
            if not self._program.is_sharded:  # destroy_process_group hangs for as long as a graph has its collectives.
                weakref.finalize(self, self._graphs.put, weights, key, graph)
            self._borrowed[shape] = graph, Batch(self._program, graph.workspace, size)
        return self._borrowed[shape]

    def _choices(self, size: int) -> Hashable:
        """Returns all else that decides which kernels a step launches."""
        settings = forced_path(), *(switch(f"GLLM_CUDA_{name}", True) for name in ("GRAPHS", "PDL", "CLUSTERS"))
        has_f16_gemms = self._program.dtype == torch.float16 and (size > 1 or settings[0])
        fits = tuple(cuda.fits_f16(*each) for each in self._packed_weights()) if has_f16_gemms else ()
        return settings, torch.backends.cuda.matmul.fp32_precision, fits

    def _packed_weights(self) -> Sequence[tuple[Weight, int]]:
        """Returns each with its number of experts, whose padded rows it has."""
        program, tensors = self._program, self._tensors
        matrices = [each.weight for each in program.packed] + [each.weight for each in program.calls]
        weights = [(Weight(tensors[index], layout, *size), 1) for index, layout, *size in matrices if layout]
        for each in program.mixtures:
            for index, layout, rows, columns in (each.gate, each.up, each.down):
                stored = each.logits.columns * (rows + -rows % _native.TILE_ROWS)
                weights.append((Weight(tensors[index], str(layout), stored, columns), each.logits.columns))
        return weights
