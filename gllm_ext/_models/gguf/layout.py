"""Describes where a GGUF file keeps each of a transformers model's parameters."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gllm_ext._models.gguf.transforms import AddOne, Interleave, InterleaveColumns, Reshape, Transform


class Piece(NamedTuple):
    name: str
    rows: int | None = None  # of the parameter, or of each of its matrices; None stands for all
    transposed: bool = False


@dataclass(frozen=True)
class Rule:
    """The converter transforms a parameter, reshapes it, and cuts it along its rows into tensors."""

    pieces: tuple[Piece, ...]
    transforms: tuple[Transform, ...] = ()
    reshape: Reshape | None = None
    f32: bool = False  # llama.cpp wants it in f32, as it does all vectors.
    older: str | None = None  # Older files hold the parameter unchanged under this name.
    padded_rows: int | None = None  # The file has this many rows, of which the model uses the first.
    may_split: bool = False  # Later rules take its pieces, if one packed matrix cannot hold them.
    is_mapped: bool = False  # It is an embedding so large that it stays in the file.

    @property
    def name(self) -> str:
        return " + ".join(piece.name for piece in self.pieces)

    @property
    def is_plain(self) -> bool:
        """Tells whether the parameter is one tensor, with the same rows."""
        return len(self.pieces) == 1 and not self.pieces[0].transposed

    @property
    def is_arithmetic(self) -> bool:
        return any(transform.is_arithmetic for transform in self.transforms)

    def apply(self, rows: Tensor) -> Tensor:
        for transform in self.transforms:
            rows = transform.apply(rows)
        return rows

    def undo(self, rows: Tensor) -> Tensor:
        for transform in reversed(self.transforms):
            rows = transform.undo(rows)
        return rows

    def column_order(self, columns: int) -> Tensor:
        """Returns which of the parameter's columns each of the file's is."""
        move = self.transforms[0] if self.transforms else None
        return move.order(columns) if isinstance(move, InterleaveColumns) else torch.arange(columns, device="cpu")

    def as_older(self) -> "Rule":
        return Rule((Piece(str(self.older)),))

    def renamed(self, prefix: str = "", suffix: str = "") -> "Rule":
        pieces = tuple(piece._replace(name=f"{prefix}{piece.name}{suffix}") for piece in self.pieces)
        return replace(self, pieces=pieces, older=self.older and f"{prefix}{self.older}{suffix}")


def tensor(name: str, *transforms: Transform, reshape: Reshape | None = None, f32: bool = False) -> Rule:
    return Rule((Piece(name),), transforms, reshape, f32)


def router(name: str = "ffn_gate_inp") -> Rule:
    """A rounded router would pick other experts."""
    return tensor(name, f32=True)


def convolution(name: str, taps: int, *transforms: Transform) -> Rule:
    """ggml's depthwise convolutions have no dimension for the one input channel."""
    return tensor(name, *transforms, reshape=Reshape((-1, 1, taps), (-1, taps)), f32=True)


class Join(NamedTuple):
    """A file may hold several of a layer's matrices as one, row after row. Most files may also keep them apart."""

    name: str
    rows: Mapping[str, int]  # of each part
    is_written: bool = False  # It is true if the converter joins them unasked.
    is_required: bool = False
    layers: Collection[int] | None = None  # None stands for all.


@dataclass(frozen=True)
class Layout:
    """The keys are transformers' names: whole ones, which begin with `model.` or `lm_head`, or those within a layer."""

    modules: Mapping[str, Rule | str] = field(default_factory=dict)  # These stand for a `.weight` and a `.bias`.
    parameters: Mapping[str, Rule | str] = field(default_factory=dict)
    joins: tuple[Join, ...] = ()
    base: str = "model."  # This is what `model.` stands for in the keys.
    stack: str = "layers"  # This is the list of layers, within the base.

    def __or__(self, other: "Layout") -> "Layout":
        modules, parameters = {**self.modules, **other.modules}, {**self.parameters, **other.parameters}
        return replace(self, modules=modules, parameters=parameters, joins=self.joins + other.joins)

    def rules(self, layers: int) -> dict[str, Rule]:
        """Returns a rule for every parameter that the model may have."""
        entries = {
            name + suffix: _as_rule(rule).renamed(suffix=suffix)
            for name, rule in self.modules.items()
            for suffix in (".weight", ".bias")
        }
        entries |= {name: _as_rule(rule) for name, rule in self.parameters.items()}
        whole = [name for name in entries if name.startswith(("model.", "lm_head"))]
        rules = {name.replace("model.", self.base, 1): entries.pop(name) for name in whole}
        return rules | {
            f"{self.base}{self.stack}.{layer}.{name}": rule.renamed(prefix=f"blk.{layer}.")
            for layer in range(layers)
            for name, rule in entries.items()
        }

    def each_join(self, layers: int) -> Iterator[Join]:
        """Yields the joins of every layer's weights and biases, with whole names."""
        for join in self.joins:
            for layer in range(layers) if join.layers is None else join.layers:
                for suffix in ("weight", "bias"):
                    rows = {f"blk.{layer}.{part}.{suffix}": count for part, count in join.rows.items()}
                    yield join._replace(name=f"blk.{layer}.{join.name}.{suffix}", rows=rows)


def _as_rule(rule: Rule | str) -> Rule:
    return tensor(rule) if isinstance(rule, str) else rule


# Most families build on these names, which are Llama's.
DECODER = Layout(
    {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
    }
)
# These families have a norm on both sides of attention and of the feed-forward network.
SANDWICH_NORMS = Layout(
    {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
)


def attention(
    module: str,
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    interleaved_rope: bool = False,
    layers: Collection[int] | None = None,
) -> Layout:
    """With `interleaved_rope`, llama.cpp's RoPE turns neighbours, where transformers' turns the halves of a head."""
    order = [Interleave(2, head_dim // 2)] if interleaved_rope else []
    names: dict[str, Rule | str] = {
        "q_proj": tensor("attn_q", *order),
        "k_proj": tensor("attn_k", *order),
        "v_proj": "attn_v",
        "o_proj": "attn_output",
        "q_norm": "attn_q_norm",
        "k_norm": "attn_k_norm",
    }
    rows = {"attn_q": heads * head_dim, "attn_k": kv_heads * head_dim, "attn_v": kv_heads * head_dim}
    return Layout(
        {f"{module}.{name}": rule for name, rule in names.items()}, joins=(Join("attn_qkv", rows, layers=layers),)
    )


def mlp(module: str = "mlp", suffix: str = "") -> Layout:
    return Layout({f"{module}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")})


def experts(module: str, width: int, *, joined: bool = False) -> Layout:
    parameters = {
        f"{module}.{part}_proj{ending}": f"ffn_{part}_exps.{kind}"
        if kind == "weight"
        else tensor(f"ffn_{part}_exps.{kind}", f32=True)
        for part in ("gate", "up", "down")
        for ending, kind in (("", "weight"), ("_bias", "bias"))
    }
    rows = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), width)
    return Layout(parameters=parameters, joins=(Join("ffn_gate_up_exps", rows, is_written=joined),))


def with_one_added(layout: Layout, *but: str) -> Layout:
    """Applies `AddOne` to each module whose name ends in "norm"."""
    norms = {
        name: replace(_as_rule(rule), transforms=(AddOne(),))
        for name, rule in layout.modules.items()
        if name.endswith("norm") and name not in but
    }
    return layout | Layout(norms)
