"""Plans the shards of an empty model, reads this rank's, and connects the filled model to the other ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gllm_ext._backends import backend_for
from gllm_ext._backends.cpu import backend as cpu
from gllm_ext._checkpoints.shards import shard_of
from gllm_ext._checkpoints.staging import Staging
from gllm_ext._checkpoints.stored import Stored
from gllm_ext._formats.parts.sharding import COLUMNS, ROWS, ShardSpec, shard_parts
from gllm_ext._models.architectures import SHARDABLE_TYPES, can_be_sharded
from gllm_ext._models.checkpoint import Checkpoint
from gllm_ext._models.packing import Quantizers, read_packed
from gllm_ext._models.parallel.generation import synchronize_generate
from gllm_ext._models.parallel.modules import ParallelStyle, ShardedEmbedding, ShardedExperts, ShardedLinear
from gllm_ext._models.parallel.partition import column_unit, partition_heads, partition_rows, shift, stretch
from gllm_ext._models.parallel.tp_group import TPGroup
from gllm_ext._nn.layers import Experts
from gllm_ext._tensor.tensor import QuantizedTensor

_EMBEDDING, _OUTPUT = "model.embed_tokens", "lm_head"
# Their quantizers look at a whole matrix, to choose its global scale or the type of its scales.
_QUANTIZED_WHOLE = ("nvfp4", "nvfp4_2of4", "int1")


class Sharding:
    def __init__(self, tp_group: TPGroup, dtype: torch.dtype, precision: str) -> None:
        self._tp_group, self._precision = tp_group, precision
        # A matmul's result has the type of its activations, and widening those would take a GPU off its tensor cores.
        self._can_sum = backend_for(tp_group.device) is cpu or dtype == torch.float32
        self._specs: dict[str, ShardSpec] = {}  # by parameter
        self._styles: dict[str, ParallelStyle] = {}  # by module
        self._facts: dict[str, object] = {"dtype": dtype, "precision": precision}  # The ranks must agree on these.

    def plan(self, model: Any, stored: Mapping[str, Stored], formats: Mapping[str, str]) -> None:
        check_can_shard(model)
        self._stored, self._formats = stored, formats
        self._facts |= {name: (formats.get(name, tensor.type), tensor.shape) for name, tensor in stored.items()}
        for index, layer in enumerate(model.model.layers):
            self._plan_attention(f"model.layers.{index}.self_attn", layer.self_attn, model.config)
            self._plan_mlp(f"model.layers.{index}.mlp", layer.mlp)

        tokens = partition_rows(_EMBEDDING, model.config.vocab_size, self._tp_group.world_size)
        self._shard_rows(_EMBEDDING, tokens)
        self._shard_rows(_OUTPUT, tokens)
        self._styles[_OUTPUT] = ParallelStyle(self._tp_group, None, _sizes(tokens))

    def read(
        self,
        checkpoint: Checkpoint,
        name: str,
        stored: Stored,
        format: str | None,
        staging: Staging,
        *,
        check: bool,
        quantizers: Quantizers,
    ) -> Tensor:
        """Returns this rank's shard of what `read_packed` gives."""
        if (spec := self._specs.get(name)) is None:
            return read_packed(checkpoint, name, stored, format, staging, check=check, quantizers=quantizers)
        # Importance is scaled to its largest value, which only one shard of the columns has.
        is_whole = format in _QUANTIZED_WHOLE or (spec.axis == COLUMNS and quantizers.is_weighted(name))
        if is_whole and format is not None and format != stored.type:
            whole: Any = read_packed(checkpoint, name, stored, format, staging, check=check, quantizers=quantizers)
            parts: Any = shard_parts(format, stored.shape, whole.to_parts(), spec)
            return QuantizedTensor.from_parts(format, spec.shape_of(stored.shape), **parts)
        shard = shard_of(stored, spec)
        try:
            return read_packed(checkpoint, name, shard, format, staging, check=check, quantizers=quantizers)
        except ValueError as error:
            kind = "columns" if spec.axis == COLUMNS else "rows"
            spans = " and ".join(f"{span.start} to {span.stop - 1}" for span in spec.ranges)
            raise type(error)(f"{error} (within the shard of {kind} {spans})") from error

    def connect(self, model: Any) -> None:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.out_features, module.in_features = module.weight.shape
        for name, style in self._styles.items():
            layer = model.get_submodule(name)
            kind = ShardedExperts if isinstance(layer, Experts) else ShardedLinear
            model.set_submodule(name, kind(layer, style, self._precision))
        (tokens,) = self._specs[f"{_EMBEDDING}.weight"].ranges
        model.set_submodule(_EMBEDDING, ShardedEmbedding(model.get_submodule(_EMBEDDING), self._tp_group, tokens))
        synchronize_generate(model, self._tp_group)
        model.save_pretrained = refuse_to_save

    def check_agreement(self) -> None:
        self._tp_group.check_alike("load the model", self._facts)

    def _plan_attention(self, name: str, attention: Any, config: Any) -> None:
        heads = partition_heads(config.num_attention_heads, config.num_key_value_heads, self._tp_group.world_size)
        queries, keys = ([stretch(span, attention.head_dim) for span in spans] for spans in heads)
        if hasattr(attention, "qkv_proj"):
            self._shard_rows(f"{name}.qkv_proj", queries, keys, keys)
        else:
            for projection, spans in {"q_proj": queries, "k_proj": keys, "v_proj": keys}.items():
                self._shard_rows(f"{name}.{projection}", spans)
        self._plan_output_projection(f"{name}.o_proj", f"{name}.o_proj", queries, self._column_unit(f"{name}.o_proj"))

        local_heads, local_kv_heads = (len(spans[self._tp_group.rank]) for spans in heads)
        attention.config = _LocalConfig(config, num_attention_heads=local_heads, num_key_value_heads=local_kv_heads)
        attention.num_key_value_heads, attention.num_key_value_groups = local_kv_heads, local_heads // local_kv_heads

    def _plan_mlp(self, name: str, mlp: Any) -> None:
        has_experts = hasattr(mlp, "experts")
        name = f"{name}.experts" if has_experts else name
        down = f"{name}.down_proj"
        unit = self._column_unit(down)
        inner = partition_rows(name, self._stored[self._weight_of(down)].shape[-1], self._tp_group.world_size, unit)
        if hasattr(mlp, "gate_up_proj"):
            self._shard_rows(f"{name}.gate_up_proj", inner, inner)
        else:
            self._shard_rows(f"{name}.gate_proj", inner)
            self._shard_rows(f"{name}.up_proj", inner)
        self._plan_output_projection(name if has_experts else down, down, inner, unit)

    def _plan_output_projection(self, module: str, projection: str, inputs: Sequence[range], unit: int | None) -> None:
        """Sharding by columns takes one collective. Rows take two, but suit every format and precision."""
        weight, output_sizes = self._weight_of(projection), None
        if unit is not None and all(span.start % unit == 0 for span in inputs):
            self._specs[weight] = ShardSpec(COLUMNS, inputs[-1].stop, (inputs[self._tp_group.rank],))
        else:
            rows = partition_rows(projection, self._stored[weight].shape[-2], self._tp_group.world_size)
            self._shard_rows(projection, rows)
            output_sizes = _sizes(rows)
        self._styles[module] = ParallelStyle(self._tp_group, _sizes(inputs), output_sizes)
        self._facts[f"the sharding of {module}"] = _sizes(inputs), output_sizes

    def _shard_rows(self, projection: str, *sections: Sequence[range]) -> None:
        """A matrix may have several sections, such as Q, K and V. Each comes as every rank's span within it."""
        spans, length = [], 0
        for section in sections:
            spans.append(shift(section[self._tp_group.rank], length))
            length += section[-1].stop
        for parameter in (self._weight_of(projection), f"{projection}.bias"):
            self._specs[parameter] = ShardSpec(ROWS, length, tuple(spans))

    def _column_unit(self, projection: str) -> int | None:
        name = self._weight_of(projection)
        return column_unit(self._stored[name], self._formats.get(name), self._precision) if self._can_sum else None

    def _weight_of(self, projection: str) -> str:
        # The experts' projections are parameters, not modules.
        return projection if projection in self._stored else f"{projection}.weight"


def check_can_shard(model: Any) -> None:
    if not can_be_sharded(model):
        raise ValueError(
            f"device_mesh cannot shard architecture {model.config.model_type!r}; "
            f"it can shard {', '.join(SHARDABLE_TYPES)}"
        )
    for name, layer in model.named_modules():
        if isinstance(layer, Experts) and type(layer) is not Experts:
            raise ValueError(
                f"device_mesh cannot shard {name}: its activation is not SiLU, or its experts differ in their formats "
                "or in the order of their columns"
            )


class _LocalConfig:
    """Reads through to the model's config, except for this rank's numbers of heads."""

    def __init__(self, whole: Any, **own: int) -> None:
        vars(self).update(own, _whole=whole)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_whole":  # Copying asks before there is a state.
            raise AttributeError(name)
        return getattr(self._whole, name)


def _sizes(spans: Sequence[range]) -> tuple[int, ...]:
    return tuple(map(len, spans))


def is_sharded(model: object) -> bool:
    return isinstance(model, torch.nn.Module) and any(isinstance(part, ShardedLinear) for part in model.modules())


def refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise ValueError("this rank holds only a shard of the model; to save it, load it without a device_mesh")
