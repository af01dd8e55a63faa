"""Turns the operators of one step into dispatches. Activations are f32, and nothing here waits for the device."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gllm_ext._backends import Weight
from gllm_ext._backends.interface import Routing
from gllm_ext._backends.metal import attention, choice, matmul, recurrent, rows, streams
from gllm_ext._backends.metal.dispatch import Dispatches
from gllm_ext._backends.metal.matmul import Epilogue
from gllm_ext._core.options import DTYPE_OF_FORMAT, FORMAT_OF_DTYPE
from gllm_ext._models.plan import operators as op
from gllm_ext._models.plan.metal.batch import Batch
from gllm_ext._models.plan.paged_cache import Pools
from gllm_ext._models.plan.schedule import RopeTables
from gllm_ext._models.plan.state_versions import StepStates
from gllm_ext._models.plan.workspace import Workspace


class Program(NamedTuple):
    operators: Sequence[op.Operator]
    widths: Sequence[int]
    layers: Sequence[op.KvLayer]
    dtype: torch.dtype


class StepInputs(NamedTuple):
    tokens: Tensor  # Each token has its id or its embedding.
    rope: RopeTables
    paged: Pools
    states: StepStates
    result: Tensor


class _Run(NamedTuple):
    """Names neighbouring sequences of a step that one dispatch of a recurrence takes together."""

    tokens: slice
    sequences: slice
    first_input: int  # This is the first token's place among those that its sequence has in the call.
    versions: tuple[int, int]
    is_padding: bool


class Launcher:
    def __init__(
        self, program: Program, tensors: Sequence[Tensor], workspace: Workspace, batch: Batch, step: StepInputs
    ) -> None:
        self._program, self._tensors, self._workspace = program, tensors, workspace
        self._batch, self._step = batch, step
        self._aliases = {op.RESULT: step.result}
        self._embedded = 0  # Earlier operators have taken this many columns of the embeddings that the step is given.

    def dispatches(self) -> Dispatches:
        for each in self._program.operators:
            if isinstance(each, op.SelectOutputs) and len(self._step.result) == 0:
                return
            yield from self._of(each)

    def _of(self, each: op.Operator) -> Dispatches:
        match each:
            case op.Embed():
                yield from self._embed(each)
            case op.RmsNorm():
                yield from self._normalize(each)
            case op.GatherColumns():
                source, order, destination = self._at(each.x), self._tensors[each.perm][0], self._at(each.out)
                yield lambda: destination.copy_(source.index_select(1, order))
            case op.PackedMatmuls() | op.DenseMatmuls():
                yield from self._multiply(each)
            case op.HeadMatmuls():
                yield from self._multiply_heads(each)
            case op.Gate():
                yield from self._gate(each)
            case op.ScaleAdd(x, factor, addend, out_scale, out, rounding):
                yield from rows.elementwise(
                    self._at(x),
                    self._at(out),
                    scale=factor,
                    addend=None if addend is None else self._at(addend),
                    out_scale=self._optional(out_scale),
                    rounding=DTYPE_OF_FORMAT[rounding],
                )
            case op.SplitHeads(whole, heads, parts) | op.JoinHeads(whole, heads, parts):
                pieces = self._heads(whole, heads).split([part.columns // heads for part in parts], 2)
                for piece, part in zip(pieces, parts, strict=True):
                    own = self._heads(part, heads)
                    yield from rows.elementwise(*((own, piece) if isinstance(each, op.JoinHeads) else (piece, own)))
            case op.RotateHeads():
                yield from self._rotate(each)
            case op.RopeAppend(layer, q, k, v):
                for view in (q, k):
                    own_layer = self._program.layers[layer]
                    yield from self._rotate(op.RotateHeads(view, own_layer.rope_table, own_layer.head_dim))
                yield from self._append(op.AppendKv(layer, k, v))
            case op.AppendKv():
                yield from self._append(each)
            case op.PagedAttention():
                yield from self._attend(each)
            case op.CausalConv():
                yield from self._convolve(each)
            case op.DeltaRule():
                yield from self._delta_rule(each)
            case op.Experts():
                yield from self._experts(each)
            case op.CallModule():
                source, destination, dtype, module = (
                    self._at(each.x),
                    self._at(each.out),
                    self._program.dtype,
                    each.module,
                )
                yield lambda: destination.copy_(module.forward(source.to(dtype)))
            case op.SelectOutputs():
                self._select(each)
            case _:
                raise AssertionError(f"no kernel does a {type(each).__name__}")

    def _at(self, view: op.View) -> Tensor:
        if (buffer := self._aliases.get(view.buffer)) is None:
            buffer = self._scratch(view.buffer, self._program.widths[view.buffer])
        return buffer if view.columns == buffer.shape[1] else buffer[:, view.first : view.first + view.columns]

    def _scratch(self, name: object, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._workspace.get((name, columns), (self._batch.tokens, columns), dtype)

    def _heads(self, view: op.View, heads: int) -> Tensor:
        return self._at(view).view(-1, heads, view.columns // heads)

    def _optional(self, index: int | None) -> Tensor | None:
        return None if index is None else self._tensors[index]

    def _weight(self, matrix: op.Matrix) -> Weight:
        """On Metal, an ordinary matrix has the very bytes of a packed weight in its type."""
        tensor = self._tensors[matrix.tensor]
        if matrix.layout is None:
            return Weight(tensor.view(-1).view(torch.uint8), FORMAT_OF_DTYPE[tensor.dtype], matrix.rows, matrix.columns)
        return Weight(tensor, matrix.layout, matrix.rows, matrix.columns)

    def _embed(self, embed: op.Embed) -> Dispatches:
        tokens, out = self._step.tokens, self._at(embed.out)
        if tokens.is_floating_point():
            first, self._embedded = self._embedded, self._embedded + embed.out.columns
            yield from rows.elementwise(tokens[:, first : self._embedded], out)
            return
        yield from matmul.dequantize_rows(self._weight(embed.weight), tokens, out)
        if embed.scale is not None:
            yield from rows.elementwise(out, out, out_scale=self._tensors[embed.scale])

    def _normalize(self, norm: op.RmsNorm) -> Dispatches:
        groups, weight = norm.x.columns // norm.size, self._optional(norm.weight)
        residual = None if norm.residual is None else self._heads(norm.residual, groups)
        yield from rows.norm(
            self._heads(norm.x, groups),
            self._heads(norm.out, groups),
            None if weight is None else weight.view(-1, norm.size),
            norm.eps,
            norm.weight_offset,
            residual=residual,
            sum=residual,
            rounding=DTYPE_OF_FORMAT[norm.rounding],
        )

    def _multiply(self, matmuls: op.PackedMatmuls | op.DenseMatmuls) -> Dispatches:
        for index, each in enumerate(matmuls.projections):
            epilogue = Epilogue(self._optional(each.bias))
            if isinstance(matmuls, op.DenseMatmuls) and matmuls.scales:
                epilogue = epilogue._replace(scale=matmuls.scales[index], combination="add")
            elif isinstance(matmuls, op.PackedMatmuls) and matmuls.gate is not None:
                epilogue = epilogue._replace(combination="multiply") if index else Epilogue(epilogue.bias, matmuls.gate)
            precision = "exact" if each.weight.layout is None else each.precision
            yield from matmul.linear(
                self._at(each.x), self._weight(each.weight), epilogue, precision, self._at(each.out)
            )

    def _multiply_heads(self, matmuls: op.HeadMatmuls) -> Dispatches:
        x, out = (self._heads(view, matmuls.heads).transpose(0, 1) for view in (matmuls.x, matmuls.out))
        weight, stack = (
            self._weight(matmuls.weight),
            matmul.Stack(matmuls.heads, matmuls.first_row, matmuls.head_stride),
        )
        if not matmuls.is_transposed:
            yield from matmul.batched_linear(x, weight, stack, Epilogue(), matmuls.precision, out)
            return
        whole = self._workspace.get(("dequantized", *weight[2:]), (weight.rows, weight.columns), torch.float32)
        yield from matmul.dequantize_rows(weight, None, whole)
        of_heads = whole[stack.first_row :].unfold(0, matmuls.rows, stack.stride)[: stack.matrices].mT
        yield lambda: out.copy_(torch.bmm(x, of_heads))

    def _gate(self, gate: op.Gate) -> Dispatches:
        heads = gate.gate.columns if gate.gate.columns < gate.out.columns else 1
        out = self._heads(gate.out, heads)
        yield from rows.elementwise(
            self._heads(gate.gate, heads).expand_as(out),
            out,
            gate.activation,
            up=None if gate.up is None else self._heads(gate.up, heads),
            addend=out if gate.accumulates else None,
            x_scale=gate.gate_scale,
            scale=gate.scale,
        )

    def _rotate(self, rotate: op.RotateHeads) -> Dispatches:
        # A table has each angle twice, once for each member of a pair.
        cos, sin = (table[:, : table.shape[1] // 2] for table in self._step.rope.tables[rotate.rope_table])
        source = out = self._heads(rotate.x, rotate.x.columns // rotate.head_dim)
        if rotate.deinterleaves:  # A thread would overwrite what another has still to read.
            source = self._scratch("interleaved", rotate.x.columns).view(out.shape)
            yield from rows.elementwise(out, source)
        positions = self._batch.rope_rows[None]
        yield from rows.rope(source[None], cos, sin, positions, 0, (rotate.deinterleaves, False), out[None])

    def _append(self, append: op.AppendKv) -> Dispatches:
        paged, heads = self._step.paged, self._program.layers[append.layer].num_kv_heads
        k, v = self._heads(append.k, heads), None if append.v is None else self._heads(append.v, heads)
        slots = self._batch.slots[paged.table_of_layer[append.layer]]
        yield from attention.append_kv(k, v, paged.pools()[append.layer], slots)

    def _attend(self, attend: op.PagedAttention) -> Dispatches:
        batch, paged, layer = self._batch, self._step.paged, self._program.layers[attend.layer]
        cache = paged.pools()[attend.layer], batch.tables[paged.table_of_layer[attend.layer]], batch.lengths
        starts = None if batch.tokens == len(batch.segments) else batch.starts
        options = attention.Options(attend.scale, layer.window, attend.softcap, self._optional(attend.sinks))
        q, out = self._heads(attend.q, layer.heads), self._heads(attend.out, layer.heads)
        yield from attention.paged_attention(q, *cache, starts, options, out)

    def _runs(self) -> Iterator[_Run]:
        """A sequence's segments keep their order. Those of a decode step form one run."""
        segments, transitions = self._batch.segments, self._step.states.transitions
        first, count = segments[0], len(segments)
        kinds = {(each.sequence - i, each.first - i, each.tokens, each.length > 0) for i, each in enumerate(segments)}
        if len(kinds) == len(set(transitions)) == first.tokens == 1 < count:
            sequences = slice(first.sequence, first.sequence + count)
            yield _Run(slice(0, count), sequences, first.first, transitions[0], first.length == 0)
            return
        starts = accumulate([each.tokens for each in segments], initial=0)
        for start, each, versions in zip(starts, segments, transitions, strict=False):
            sequences = slice(each.sequence, each.sequence + 1)
            yield _Run(slice(start, start + each.tokens), sequences, each.first, versions, each.length == 0)

    def _of_run(self, view: op.View, run: _Run, *shape: int) -> Tensor:
        return self._at(view)[run.tokens].view(run.sequences.stop - run.sequences.start, -1, *shape)

    def _states(self, state: int, run: _Run) -> tuple[Tensor | None, Tensor]:
        versions, (source, destination) = self._step.states.states[state][0], run.versions
        return None if source < 0 else versions[source][run.sequences], versions[destination][run.sequences]

    def _convolve(self, conv: op.CausalConv) -> Dispatches:
        channels, record, rounding = (
            conv.x.columns,
            self._step.states.states[conv.state][1],
            DTYPE_OF_FORMAT[conv.rounding],
        )
        weights = self._tensors[conv.weight].view(channels, conv.width), self._optional(conv.bias)
        for run in self._runs():
            x, out = self._of_run(conv.x, run, channels), self._of_run(conv.out, run, channels)
            if run.is_padding:  # It gives zeros, and hands the state on as it is.
                yield from (x.zero_, out.zero_)
            if record is not None:
                kept = record.view(-1, channels)[run.first_input :][: x.shape[:2].numel()]
                yield from rows.elementwise(x, kept.view(x.shape), rounding=rounding)
            x, out = (each[:, :0] if run.is_padding else each for each in (x, out))
            before, after = self._states(conv.state, run)
            yield from recurrent.causal_conv1d(x, *weights, before, conv.has_silu, conv.dilation, out, after, rounding)

    def _delta_rule(self, rule: op.DeltaRule) -> Dispatches:
        heads, key_dim = rule.a.columns, rule.k.columns // rule.key_heads
        of_keys, of_values = (rule.key_heads, key_dim), (heads, rule.v.columns // heads)
        shapes = of_keys, of_keys, of_values, (heads,), (heads,), of_values
        rates = self._tensors[rule.a_log], self._tensors[rule.dt_bias]
        for run in self._runs():
            views = zip((rule.q, rule.k, rule.v, rule.a, rule.b, rule.out), shapes, strict=True)
            operands = [self._of_run(view, run, *shape) for view, shape in views]
            if run.is_padding:
                yield operands[-1].zero_
            q, k, v, a, b, out = (each[:, :0] if run.is_padding else each for each in operands)
            before, after = self._states(rule.state, run)
            kind = recurrent.DELTA_RULE_OF_LOGITS
            yield from recurrent.scan(kind, (q, k, v, a, b), *rates, before, key_dim**-0.5, True, out, after)

    def _experts(self, experts: op.Experts) -> Dispatches:
        routing, x = experts.routing, self._at(experts.x)
        ids, weights = self._scratch("ids", routing.top_k, torch.int64), self._scratch("weights", routing.top_k)
        scoring = routing.is_sigmoid, routing.renormalizes, routing.eps, routing.scale, self._optional(routing.bias)
        fields = Routing(*scoring, routing.groups, routing.top_groups, self._optional(routing.expert_scales))
        yield from choice.route_experts(self._at(experts.logits), fields, weights, ids)

        def multiply(x: Tensor, matrix: op.Matrix, epilogue: Epilogue, out: Tensor) -> Dispatches:
            operands = self._weight(matrix), experts.logits.columns, ids.view(-1)
            return matmul.grouped_linear(x, *operands, epilogue, experts.precision, out)

        gate_bias, up_bias, down_bias = map(self._optional, experts.biases)
        gated, *more = self._at(experts.gated).view(-1, experts.gate.rows).split(ids.numel())
        if experts.clamped is None:
            yield from multiply(x, experts.gate, Epilogue(gate_bias, experts.activation), gated)
            yield from multiply(x, experts.up, Epilogue(up_bias, combination="multiply"), gated)
        else:
            yield from multiply(x, experts.gate, Epilogue(gate_bias), gated)
            yield from multiply(x, experts.up, Epilogue(up_bias), more[0])
            yield from rows.elementwise(gated, gated, up=more[0], x_scale=experts.clamped[0], limit=experts.clamped[1])
        products = self._heads(experts.products, routing.top_k)
        yield from multiply(gated, experts.down, Epilogue(down_bias), products.view(ids.numel(), -1))
        yield from choice.mix_experts(products, weights, self._at(experts.out))

    def _select(self, select: op.SelectOutputs) -> None:
        """A decode step selects every token. Any other step is not recorded, so this may copy at once."""
        takes_all = len(self._step.result) == self._batch.tokens
        kept = None if takes_all else streams.uploaded(self._batch.output_rows(), torch.int64, self._workspace.device)
        for source, destination in select.copies:
            self._aliases[destination.buffer] = self._at(source) if kept is None else self._at(source)[kept]
        self._batch = self._batch if takes_all else self._batch.of_outputs()
