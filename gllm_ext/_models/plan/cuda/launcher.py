"""Launches the kernels of one step. Nothing here waits for the device, so a graph can capture all of it.

A few tokens go through joined GEMVs, which also do the norms, the gate and the residuals. More go through the matmuls
that the planner chooses, with the small operators as kernels of their own.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gllm_ext import _native
from gllm_ext._backends import Weight
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.paged import SPLIT_KV_BLOCKS_PER_SM
from gllm_ext._backends.cuda.planner import forced_path, plan_for, target_of
from gllm_ext._backends.cuda.routing import SortedChoices
from gllm_ext._backends.interface import Routing
from gllm_ext._core.options import FORMAT_OF_DTYPE
from gllm_ext._formats.kv_pages import dequantized
from gllm_ext._models.plan import operators as op
from gllm_ext._models.plan.cuda.batch import Batch, layer_fields
from gllm_ext._models.plan.cuda.fusion import AddNorm, Attention, Branch, Fused, GatedConv, GatedNorm, Rotation
from gllm_ext._models.plan.cuda.program import EXACT, MAX_JOINED, Program, are_heads_like_experts
from gllm_ext._models.plan.workspace import Workspace

# In f32 the GEMV's work grows with each token. An H100 took longer over 4 tokens in that loop, timed in bf16, than
# over 32 in the GEMMs.
_MAX_F32_GEMV_TOKENS = 3


class Launcher:
    def __init__(self, program: Program, tensors: Sequence[Tensor], workspace: Workspace, batch: Batch) -> None:
        self._program, self._tensors, self._workspace, self._batch = program, tensors, workspace, batch
        self._kernels = cuda.native()
        self._sm, self._sm_count = self._kernels.describe_device(tensors[0])
        self._use_pdl = cuda.uses_pdl(self._sm)
        self._tokens = batch.tokens  # After SelectOutputs, only the output tokens count.
        self._segments = batch.segments, batch.longest
        self._dequantized: op.Matrix | None = None
        self._joins = program.is_exact and self._prefers_gemv()
        self._dtype = cuda.gemv_dtype(program.dtype) if self._joins else program.dtype
        self._aliases: dict[int, Tensor] = {}
        # All layers use the same few views and sizes of matmul, and the host must stay ahead of the GPU.
        self._views: dict[op.View, Tensor] = {}
        self._linears: dict[Hashable, cuda.Linear] = {}
        self._deferred: dict[int, tuple[Tensor, int, float] | None] = {}
        """A buffer that is listed here still lacks the normalizer of an RMS norm."""

    def run(self, inputs: Tensor, pools: list[Tensor], outputs: Tensor | None, result: Tensor) -> None:
        """`inputs` has each token's id or embedding. `outputs` lists the tokens with a result, unless all have one."""
        self._inputs, self._pools, self._outputs, self._aliases[op.RESULT] = inputs, pools, outputs, result
        for each in self._program.operators:
            if isinstance(each, op.SelectOutputs) and len(result) == 0:
                return
            self._launch(each)

    def _prefers_gemv(self) -> bool:
        program, tokens = self._program, self._tokens
        if tokens > _native.MAX_GEMV_TOKENS or forced_path() not in ("", "gemv"):
            return False
        if tokens == 1 or not program.packed:
            return True
        if self._sm >= 80 and program.dtype == torch.float16:  # The planner does not know that its GEMVs take f32.
            return tokens <= _MAX_F32_GEMV_TOKENS
        _, layout, rows, columns = program.packed[0].weight
        target = target_of(self._sm, self._sm_count)
        return plan_for(target, str(layout), tokens, rows, columns, program.dtype).kernel == "gemv"

    def _launch(self, each: Fused) -> None:
        match each:
            case op.Embed():
                self._embed(each)
            case op.RmsNorm():
                self._normalize(each, None)
            case GatedNorm():
                self._normalize(*each)
            case AddNorm():
                self._add_norm(each)
            case op.GatherColumns():
                torch.index_select(self._at(each.x), 1, self._tensors[each.perm][0], out=self._at(each.out))
                self._deferred[each.out.buffer] = self._deferred.get(each.x.buffer)
            case op.PackedMatmuls() | op.DenseMatmuls():
                self._multiply(each, None)
            case Branch(op.Experts() as experts, then):
                self._experts(experts, then)
            case Branch(op.PackedMatmuls() | op.DenseMatmuls() as matmuls, then):
                self._multiply(matmuls, then)
            case op.Experts():
                self._experts(each, AddNorm(each.out, None, None, None, each.out))
            case op.HeadMatmuls():
                self._multiply_heads(each)
            case op.Gate(activation, gate, up, out, gate_scale, scale, accumulates):
                operands = self._at(gate), self._at_optional(up), self._at(out)
                self._gate(activation, *operands, (gate_scale, scale), self._at(out) if accumulates else None)
            case op.ScaleAdd(x, factor, addend, out_scale, out):
                rest = (1.0, factor), self._at_optional(addend), self._optional(out_scale)
                self._gate("identity", self._at(x), None, self._at(out), *rest)
            case op.SplitHeads(whole, heads, parts) | op.JoinHeads(whole, heads, parts):
                joins = isinstance(each, op.JoinHeads)
                self._kernels.copy_heads(self._at(whole), heads, list(map(self._at, parts)), joins, self._use_pdl)
            case Rotation():
                self._rotate(each)
            case GatedConv():
                self._convolve(*each)
            case op.DeltaRule():
                self._delta_rule(each)
            case Attention():
                self._attend(each)
            case op.CallModule():
                self._at(each.out).copy_(each.module.forward(self._at(each.x).to(self._program.dtype)))
            case op.SelectOutputs():
                self._select(each)
            case _:
                raise AssertionError(f"no kernel does a {type(each).__name__} alone")

    def _at(self, view: op.View) -> Tensor:
        if (tensor := self._views.get(view)) is None:
            tensor = self._views[view] = self._new_view(view)
        return tensor

    def _new_view(self, view: op.View) -> Tensor:
        if (buffer := self._aliases.get(view.buffer)) is None:
            dtype = torch.float32 if view.buffer in self._program.residuals else self._dtype
            buffer = self._workspace.get(view.buffer, (self._tokens, self._program.widths[view.buffer]), dtype)
        return buffer if view.columns == buffer.shape[1] else buffer[:, view.first : view.first + view.columns]

    def _at_optional(self, view: op.View | None) -> Tensor | None:
        return None if view is None else self._at(view)

    def _optional(self, index: int | None) -> Tensor | None:
        return None if index is None else self._tensors[index]

    def _weight(self, matrix: op.Matrix) -> Weight:
        return Weight(self._tensors[matrix.tensor], str(matrix.layout), matrix.rows, matrix.columns)

    def _norm_fields(self, norm: op.RmsNorm | None) -> tuple[Tensor, float, float] | None:
        return (
            None if norm is None or norm.weight is None else (self._tensors[norm.weight], norm.eps, norm.weight_offset)
        )

    def _embed(self, embed: op.Embed) -> None:
        inputs, out = self._inputs, self._at(embed.out)
        if inputs.is_floating_point():
            out.copy_(inputs[:, : embed.out.columns])
            self._inputs = inputs[:, embed.out.columns :]  # The rest belongs to the next embedding.
        elif embed.sharded is not None:
            out.copy_(embed.sharded.forward(inputs))
        else:
            if embed.weight.layout:
                cuda.dequantize_rows(self._weight(embed.weight), inputs, out)
            else:
                out.copy_(F.embedding(inputs, self._tensors[embed.weight.tensor]))
            if embed.scale is not None:
                out.mul_(self._tensors[embed.scale])

    def _add_norm_fields(self, norms: AddNorm, x: Tensor | None = None, mixture: Tensor | None = None) -> Any:
        self._deferred[norms.out.buffer] = None
        x, residual = self._at(norms.x) if x is None else x, self._at_optional(norms.residual)
        first, second = map(self._norm_fields, (norms.branch_norm, norms.norm))
        return x, mixture, first, residual, second, self._at(norms.out)

    def _add_norm(self, norms: AddNorm, x: Tensor | None = None, mixture: Tensor | None = None) -> None:
        self._kernels.add_norm(self._add_norm_fields(norms, x, mixture), self._use_pdl)

    def _normalize(self, norm: op.RmsNorm, gate: op.Gate | None) -> None:
        self._deferred[norm.out.buffer] = None
        weight = self._optional(norm.weight), norm.eps, norm.weight_offset
        gating = ("identity", None) if gate is None else (gate.activation, self._at(gate.gate))
        self._kernels.group_norm(self._at(norm.x), norm.size, *weight, *gating, self._at(norm.out), self._use_pdl)

    def _gate(
        self,
        function: str,
        gate: Tensor,
        up: Tensor | None,
        out: Tensor,
        scales: tuple[float, float] = (1.0, 1.0),
        addend: Tensor | None = None,
        out_scale: Tensor | None = None,
        biases: tuple[Tensor, int, Tensor | None, Tensor | None] | None = None,
        clamped: tuple[float, float] | None = None,
    ) -> None:
        self._kernels.gate(function, gate, up, addend, out_scale, out, scales, biases, clamped, self._use_pdl)

    def _multiply(self, matmuls: op.PackedMatmuls | op.DenseMatmuls, then: AddNorm | None) -> None:
        if self._joins:
            self._join(matmuls, then)
            return
        if isinstance(matmuls, op.PackedMatmuls):
            self._multiply_packed(matmuls)
        else:
            self._multiply_dense(matmuls)
        if then is not None:
            self._add_norm(then)

    def _multiply_packed(self, matmuls: op.PackedMatmuls) -> None:
        outs = [self._at(each.out) for each in matmuls.projections]
        if matmuls.gate is not None:
            outs[1] = self._workspace.get(("up", outs[0].shape[1]), outs[0].shape, self._dtype)
        for each, out in zip(matmuls.projections, outs, strict=True):
            x, key = self._at(each.x), (each.x, each.weight[1:], each.precision)
            if (linear := self._linears.get(key)) is None:
                linear = self._linears[key] = cuda.prepared_linear(x, self._weight(each.weight), each.precision)
            linear(x, self._tensors[each.weight.tensor], self._optional(each.bias), out)
        if matmuls.gate is not None:
            self._gate(matmuls.gate, outs[0], outs[1], outs[0])

    def _multiply_dense(self, matmuls: op.DenseMatmuls) -> None:
        for index, each in enumerate(matmuls.projections):
            weight, bias = self._tensors[each.weight.tensor], self._optional(each.bias)
            y = F.linear(self._at(each.x).to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))
            if matmuls.scales:
                self._at(each.out).add_(y, alpha=matmuls.scales[index])
            else:
                self._at(each.out).copy_(y)

    def _join(self, matmuls: op.PackedMatmuls | op.DenseMatmuls, then: AddNorm | None) -> None:
        projections, scales = matmuls.projections, getattr(matmuls, "scales", ())
        matrices = [
            self._joined_fields(each.weight, self._at(each.x), self._at(each.out), each.bias, scale)
            for each, scale in zip(projections, scales or [1.0] * len(projections), strict=True)
        ]
        deferred, folded, tail = self._deferred.get(projections[0].x.buffer), None, None
        if then is not None and then.branch_norm is not None:
            tail = self._add_norm_fields(then), self._workspace.get("counter", (1,), torch.int32, is_zeroed=True)
        elif then is not None and then.norm is not None and self._program.can_defer(then.norm):
            folded = self._fold(then.norm)
        gate = getattr(matmuls, "gate", None)
        for first in range(0, len(matrices), MAX_JOINED):
            some = matrices[first : first + MAX_JOINED]
            self._kernels.joined_gemv(some, gate, bool(scales), None, deferred, folded, tail, self._use_pdl)
        if then is not None and folded is None and tail is None:
            self._add_norm(then)

    def _joined_fields(
        self, weight: op.Matrix, x: Tensor, y: Tensor, bias: int | None = None, scale: float = 1.0
    ) -> tuple[Any, ...]:
        return self._tensors[weight.tensor], *weight[1:], x, self._optional(bias), y, scale

    def _fold(self, norm: op.RmsNorm) -> tuple[Any, ...]:
        assert norm.residual is not None
        squares = self._workspace.get("squares", (self._tokens, -(-norm.size // _native.TILE_ROWS)), torch.float32)
        self._deferred[norm.out.buffer] = squares, norm.size, norm.eps
        return self._at(norm.residual), self._norm_fields(norm), self._at(norm.out), squares

    def _multiply_heads(self, matmuls: op.HeadMatmuls) -> None:
        x, out, heads, matrix = self._at(matmuls.x), self._at(matmuls.out), matmuls.heads, matmuls.weight
        if self._joins and are_heads_like_experts(matmuls):
            first, stride = matmuls.first_row // matmuls.rows, matmuls.head_stride // matmuls.rows
            ids = self._workspace.constant(
                ("heads", first, stride, heads, len(x)),
                lambda: (first + stride * torch.arange(heads, device=x.device)).repeat(len(x)),
            )
            fields = self._joined_fields(matrix._replace(rows=matmuls.rows), x.view(len(ids), -1), out)
            experts = ids, matrix.rows // matmuls.rows
            self._kernels.joined_gemv([fields], None, False, experts, None, None, None, self._use_pdl)
            return
        weight = self._tensors[matrix.tensor]
        if matrix.layout is not None:
            weight = self._workspace.get(("dequantized", *matrix[2:]), (matrix.rows, matrix.columns), self._dtype)
            if self._dequantized != matrix:
                cuda.dequantize_rows(self._weight(matrix), None, weight)
            self._dequantized = matrix
        of_heads = weight[matmuls.first_row :].unfold(0, matmuls.rows, matmuls.head_stride)[:heads]
        x = x.unflatten(1, (heads, -1)).transpose(0, 1).to(weight.dtype)
        products = torch.bmm(x, of_heads.mT if matmuls.is_transposed else of_heads)
        out.unflatten(1, (heads, -1)).copy_(products.transpose(0, 1))

    def _route(self, routing: op.Routing, logits: Tensor) -> tuple[Tensor, Tensor]:
        shape = self._tokens, routing.top_k
        ids = self._workspace.get(("ids", routing.top_k), shape, torch.int64)
        weights = self._workspace.get(("weights", routing.top_k), shape, torch.float32)
        scoring = routing.is_sigmoid, routing.renormalizes, routing.eps, routing.scale, self._optional(routing.bias)
        fields = Routing(*scoring, routing.groups, routing.top_groups, self._optional(routing.expert_scales))
        self._kernels.route_experts(logits, fields, ids, weights, self._use_pdl)
        return ids, weights

    def _experts(self, experts: op.Experts, then: AddNorm) -> None:
        count, x = experts.logits.columns, self._at(experts.x)
        ids, weights = self._route(experts.routing, self._at(experts.logits))
        if experts.sharded is not None:
            self._add_norm(then, experts.sharded.forward(x.to(self._program.dtype), ids, weights))
            return

        products = self._at(experts.products).view(ids.numel(), -1)
        # If few tokens share an expert, sorting them would not pay.
        is_sparse = ids.numel() <= count and experts.precision in EXACT and x.dtype == cuda.gemv_dtype(x.dtype)
        if self._joins or is_sparse:
            self._joined_experts(experts, x, ids, products)
        else:
            self._sorted_experts(experts, x, ids, products)
        if (down_bias := self._optional(experts.biases[2])) is not None:
            self._gate("identity", products, None, products, biases=(ids, count, down_bias, None))
        self._add_norm(then, products, weights)

    def _joined_experts(self, experts: op.Experts, x: Tensor, ids: Tensor, products: Tensor) -> None:
        count, gated = experts.logits.columns, self._at(experts.gated).view(-1, experts.gate.rows)[: len(products)]
        # The GEMV's epilogue has only the plain gates.
        is_gate_joined = experts.clamped is None and experts.biases[0] is None and experts.biases[1] is None
        up = gated if is_gate_joined else self._workspace.get(("up of experts", *gated.shape), gated.shape, gated.dtype)

        def multiply(x: Tensor, pairs: list[tuple[op.Matrix, Tensor]], gate: str | None, deferred: Any) -> None:
            matrices = [self._joined_fields(weight, x, out) for weight, out in pairs]
            self._kernels.joined_gemv(matrices, gate, False, (ids, count), deferred, None, None, self._use_pdl)

        deferred = self._deferred.get(experts.x.buffer)
        multiply(x, [(experts.gate, gated), (experts.up, up)], experts.activation if is_gate_joined else None, deferred)
        if not is_gate_joined:
            self._gate_experts(experts, gated, up, ids)
        multiply(gated, [(experts.down, products)], None, None)

    def _sorted_experts(self, experts: op.Experts, x: Tensor, ids: Tensor, products: Tensor) -> None:
        """The rows stay sorted through all three matmuls."""
        count = experts.logits.columns
        gate, up, down = (
            cuda.GroupedLinear(self._weight(matrix), count, ids.numel(), x.dtype, experts.precision)
            for matrix in (experts.gate, experts.up, experts.down)
        )
        tile_tokens = math.lcm(gate.tile_tokens, up.tile_tokens, down.tile_tokens)
        choices = SortedChoices(self._kernels, ids, count, experts.routing.top_k, tile_tokens, self._use_pdl)
        x = x.index_select(0, choices.token_of_row)
        self._gate_experts(experts, gated := gate(x, choices), up(x, choices), choices.expert_of_row)
        torch.index_select(down(gated, choices), 0, choices.row_of_choice, out=products)

    def _gate_experts(self, experts: op.Experts, gated: Tensor, up: Tensor, ids: Tensor) -> None:
        biases = ids, experts.logits.columns, self._optional(experts.biases[0]), self._optional(experts.biases[1])
        self._gate(experts.activation, gated, up, gated, biases=biases, clamped=experts.clamped)

    def _rotate(self, rotation: Rotation) -> None:
        program, (norm, rotate) = self._program, rotation
        row = len(program.layers) + program.rotations.index((rotate.rope_table, rotate.head_dim))
        operands = self._norm_fields(norm), self._segments[0], self._batch.addresses[row]
        self._kernels.rotate_heads(self._at(rotate.x), rotate.head_dim, rotate.deinterleaves, *operands, self._use_pdl)

    def _attend(self, attention: Attention) -> None:
        batch, kernels, (q_norm, k_norm, append, attend) = self._batch, self._kernels, attention
        layer, pool = self._program.layers[attend.layer], self._pools[attend.layer]
        q, out, segments, addresses = (
            self._at(attend.q),
            self._at(attend.out),
            self._segments,
            batch.addresses[attend.layer],
        )
        fields, appended = layer_fields(layer, pool, attend.scale, attend.softcap), None
        options = self._optional(attend.sinks), layer.latent_dim
        if append is not None:
            appended = self._at(append.k), self._at_optional(append.v), *map(self._norm_fields, (q_norm, k_norm))
            if not batch.is_decode:
                kernels.rope_append(q, fields, segments, addresses, appended, self._use_pdl, layer.latent_dim)
                appended = None
        has_whole_vecs = layer.latent_dim * q.itemsize % kernels.ALIGNMENT == 0
        if has_whole_vecs and kernels.has_paged_prefill(
            FORMAT_OF_DTYPE[q.dtype], layer.head_dim, segments[1], self._sm
        ):
            table = batch.tables[attend.layer]
            if pool.dtype != q.dtype:  # The tensor cores take one type, and converting costs little beside prefill.
                pool = dequantized(pool[:, :, table.flatten().clamp(min=0)], layer.head_dim).to(q.dtype).contiguous()
                table = torch.arange(table.numel(), dtype=table.dtype, device=table.device).view(table.shape)
                fields = layer_fields(layer, pool, attend.scale, attend.softcap)
            kernels.paged_prefill(q, fields, segments, pool, table, out, self._use_pdl, *options)
            return
        blocks, is_large = SPLIT_KV_BLOCKS_PER_SM * self._sm_count, layer.head_dim > kernels.MAX_SMALL_HEAD_DIM
        floats = kernels.LARGE_HEAD_SPLIT_KV_FLOATS if is_large else kernels.SPLIT_KV_FLOATS
        states = self._workspace.get(("states", floats), (blocks, floats), torch.float32)
        counters = self._workspace.get("counters", (blocks,), torch.int32, is_zeroed=True)
        kernels.paged_decode(q, fields, segments, addresses, appended, out, states, counters, self._use_pdl, *options)

    def _turns(self, state: int) -> list[tuple[Tensor, int, Tensor]]:
        transitions = self._batch.transitions
        return [(*turn, transitions.addresses[state]) for turn in transitions.turns]

    def _convolve(self, before: op.View | None, conv: op.CausalConv, after: op.View | None) -> None:
        inputs, weights = map(self._at_optional, (conv.x, before, after)), map(self._optional, (conv.weight, conv.bias))
        operands = *inputs, *weights, (conv.width, conv.dilation, conv.state_tokens), conv.has_silu, conv.rounding
        for turn in self._turns(conv.state):
            self._kernels.conv_step(*operands, turn, self._at(conv.out), self._use_pdl)

    def _delta_rule(self, rule: op.DeltaRule) -> None:
        inputs = map(self._at, (rule.q, rule.k, rule.v, rule.a, rule.b))
        operands = *inputs, rule.key_heads, self._tensors[rule.a_log], self._tensors[rule.dt_bias]
        for turn in self._turns(rule.state):
            self._kernels.delta_rule_step(*operands, turn, self._at(rule.out), self._use_pdl)

    def _select(self, select: op.SelectOutputs) -> None:
        for source, destination in select.copies:
            rows = self._at(source)
            self._aliases[destination.buffer] = rows if self._outputs is None else rows.index_select(0, self._outputs)
        self._tokens = len(self._aliases[op.RESULT])
        self._views.clear()
        self._linears.clear()
        if self._outputs is not None and self._program.attends_to_outputs:
            self._segments = self._batch.output_segments()
