"""Makes a transformers model run as a plan wherever it can. The model keeps its class, and its head its own code."""

import functools
import importlib
import inspect
import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import DynamicCache, GenerationMixin, __version__
from transformers.modeling_outputs import BaseModelOutputWithPast

from gllm_ext._core.torch_compat import global_forward_hooks, global_forward_pre_hooks, is_plain_eager
from gllm_ext._models.plan.arguments import CACHE, check_options
from gllm_ext._models.plan.families import family_of
from gllm_ext._models.plan.generation import Generation
from gllm_ext._models.plan.masks import padding_of
from gllm_ext._models.plan.paged_layer import CacheType, PagedLayer
from gllm_ext._models.plan.runner import CACHE_DTYPE, Runner
from gllm_ext._models.plan.snapshot import UnplannableError
from gllm_ext._models.plan.step_plan import PLANS
from gllm_ext._models.runtime import stock

_KEPT = "gllm_logits_to_keep"  # A model tells its base model with this keyword how many last tokens get logits.
_MAX_DRAFTS = 64  # More tokens with logits are a text that is being scored, for which speed matters more.
HAS_KNOWN_BATCHING = tuple(map(int, __version__.split(".")[:2])) >= (5, 27)  # Older versions have other internals.


def base_of(model: Any) -> Any:
    """Returns the part of a model that a plan could run, or None."""
    outer, base = type(model), model._modules.get("model")
    if base is None or not outer.__module__.startswith("transformers."):
        return None
    if outer.__name__.endswith("ForCausalLM") and family_of(type(base)):
        return base
    inner = base._modules.get("language_model")
    return inner if family_of(type(inner)) else None


def accelerate(model: Any, cache_dtype: CacheType | None = None) -> None:
    """Gives a model its plans, if its family has any."""
    if (base := base_of(model)) is None:
        return
    kind: Any = type(base)
    base.__class__ = _planned_class(kind)
    vars(base)[CACHE_DTYPE] = cache_dtype
    if base is model.model:
        model.register_forward_pre_hook(_pass_on_logits_to_keep, with_kwargs=True)


@stock.harmless_hook
def _pass_on_logits_to_keep(model: Any, args: Any, kwargs: Any) -> Any:
    """The base model may then return only the last hidden states, if nobody but the head gets to see them."""
    kept, ids, base = kwargs.get("logits_to_keep"), args[0] if args else kwargs.get("input_ids"), model.model
    if type(kept) is not int or kept < 1 or not is_plain_eager(ids) or not hasattr(base, "_family"):
        return None
    if (
        global_forward_hooks
        or global_forward_pre_hooks
        or stock.why_it_must_run(base)
        or stock.why_it_must_run(model, hooks=False)
    ):
        return None
    is_stock = type(model).__module__ == type(base).__module__ and all(
        map(stock.is_stock_class, map(type, (model, base)))
    )
    return (args, kwargs | {_KEPT: kept}) if is_stock and len(model._forward_pre_hooks) == 1 else None


@functools.cache
def _planned_class(original: Any) -> type[Module]:
    """The subclass keeps its module and name, by which transformers looks up what it knows of a model."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kept = kwargs.pop(_KEPT, 0)
        ids: Any = args[0] if args else kwargs.get("input_ids")
        # This comes first, since a compiler should trace none of the rest.
        if is_plain_eager(ids) and len(args) <= 1:
            with suppress(UnplannableError):
                return _run_plan(self, kept, **{"input_ids": ids} | kwargs)
        _unpage(self, kwargs.get("cache", kwargs.get("past_key_values")))
        return original.forward(self, *args, **kwargs)

    def reduce(self: Module, protocol: int) -> Any:
        """A copy or a pickle builds its own plans."""
        state = {name: value for name, value in self.__getstate__().items() if name != PLANS}
        return _new_base_model, (original,), state

    vars(forward)["__signature__"] = inspect.signature(original.forward)
    forward.__qualname__ = f"{original.__name__}.forward"
    family = family_of(original)
    assert family is not None
    if causal_model := getattr(sys.modules[original.__module__], f"{family.prefix}ForCausalLM", None):
        _replace_sampling_loop(causal_model)
        if HAS_KNOWN_BATCHING:
            importlib.import_module("gllm_ext._models.plan.batching")
    members = {"forward": forward, "__reduce_ex__": reduce, "_original": original, "_family": family}
    return type(original.__name__, (original,), members | {"__module__": original.__module__})


def _new_base_model(original: Any) -> Module:
    return object.__new__(_planned_class(original))


def _replace_sampling_loop(kind: Any) -> None:
    """`generate` looks its loop up on the model's class. Any model without plans goes straight on to transformers'."""

    @functools.wraps(GenerationMixin._sample)
    def sample(model: Any, *args: Any, **kwargs: Any) -> Any:
        generation = None
        with suppress(UnplannableError):
            generation = Generation(model, *args, **kwargs)
        return super(kind, model)._sample(*args, **kwargs) if generation is None else generation.run()

    if "_sample" not in vars(kind):
        kind._sample = sample


def _run_plan(
    base: Any,
    kept: int,
    /,
    input_ids: Any = None,
    attention_mask: Any = None,
    position_ids: Any = None,
    inputs_embeds: Any = None,
    use_cache: bool | None = None,
    cache: Any = None,
    past_key_values: Any = None,
    **options: Any,
) -> Any:
    inputs = inputs_embeds if input_ids is None else input_ids
    if type(inputs) is not Tensor or (input_ids is None) == (inputs_embeds is None) or inputs.numel() == 0:
        raise UnplannableError("there are no token ids or embeddings, or both")
    runner, config = Runner(base, None, inputs), base.config
    decoder = runner.decoder
    # Such a base model may return only the last hidden states, and the model around it expects that.
    if decoder.takes_logits_to_keep and type(asked := options.get("logits_to_keep")) is int and asked >= 0:
        kept = options.pop("logits_to_keep")
    ids = options.pop("ple_input_ids", None) if decoder.histories else None
    if input_ids is None:
        inputs = _checked_embeddings(inputs, decoder.hidden_size, runner)
        if "per-layer inputs" in decoder.streams:
            inputs = _with_per_layer_inputs(inputs, options.pop("per_layer_inputs", None), runner)
    elif decoder.takes_ids:
        inputs = _checked_ids(inputs, inputs)
    else:
        raise UnplannableError("this language model has a plan only for embeddings")
    if decoder.histories:
        ids = _checked_ids(input_ids if ids is None else ids, inputs)
    check_options(options, config)
    if cache is not None and (past_key_values is not None or CACHE != "cache"):
        raise UnplannableError("the cache has the wrong name")
    cache = past_key_values if cache is None else cache
    keeps_cache = cache is not None or (config.use_cache if use_cache is None else use_cache)
    cache = DynamicCache(config=config) if cache is None else cache
    if type(cache) is not DynamicCache:
        raise UnplannableError("the cache is not a plain DynamicCache")

    (batch, tokens), past = inputs.shape[:2], int(cache.get_seq_length())
    padding = padding_of(attention_mask, decoder, batch, past, tokens)
    if position_ids is None:
        position_ids = torch.arange(past, past + tokens, device=inputs.device)[None]
    elif not _fits(position_ids, batch, tokens, is_multimodal=decoder.has_multimodal_rope):
        raise UnplannableError("the positions are not [batch, tokens]")
    elif position_ids.requires_grad or (
        not keeps_cache and attention_mask is None and (position_ids.diff() != 1).any()
    ):
        raise UnplannableError("the positions need a gradient, or mark several packed texts")
    elif position_ids.dim() == 3:  # A first row of four is only for the mask.
        position_ids = position_ids[-3:]

    if decoder.is_sharded:  # Another rank may be on the tier below, whose collectives have every token.
        kept = 0
    # Speculative decoding asks for the logits of the drafts, and of the token before them.
    drafts = min(kept, tokens) - 1 if 1 < kept <= _MAX_DRAFTS + 1 else 0
    rope, results = runner.rope_tables(position_ids), min(kept or tokens, tokens)
    states = runner.run(inputs, cache, padding, rope, results, drafts, is_temporary=not keeps_cache, ids=ids)
    kind: Any = getattr(decoder.modeling, decoder.output_class, BaseModelOutputWithPast)
    return kind(last_hidden_state=states, **{CACHE: cache if keeps_cache else None})


def _fits(positions: Any, batch: int, tokens: int, *, is_multimodal: bool) -> bool:
    if type(positions) is not Tensor or positions.shape[-2:] not in ((1, tokens), (batch, tokens)):
        return False
    return positions.dim() == 2 or (is_multimodal and positions.shape[:-2] in ((1,), (3,), (4,)))


def _checked_ids(ids: Any, inputs: Tensor) -> Tensor:
    if type(ids) is not Tensor or ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise UnplannableError("the token ids are not [batch, tokens] integers")
    if ids.shape != inputs.shape[:2] or ids.device != inputs.device:
        raise UnplannableError("the token ids do not go with the embeddings")
    return ids.long().contiguous()


def _checked_embeddings(embeddings: Tensor, width: int, runner: Runner) -> Tensor:
    if embeddings.shape[2:] != (width,) or embeddings.dtype != runner.decoder.dtype:
        raise UnplannableError("the embeddings are not [batch, tokens, hidden] in the model's type")
    if embeddings.requires_grad and torch.is_grad_enabled():
        raise UnplannableError("the embeddings need a gradient")
    return embeddings.detach().resolve_neg().contiguous()


def _with_per_layer_inputs(inputs: Tensor, per_layer: Any, runner: Runner) -> Tensor:
    """Gemma 4 has a second embedding, whose rows then follow those of the first."""
    is_given = type(per_layer) is Tensor and per_layer.shape[:-1] == (
        *inputs.shape[:2],
        runner.decoder.config.num_hidden_layers,
    )
    if not is_given or per_layer.device != inputs.device:
        raise UnplannableError("the embeddings come without those for each layer")
    width = runner.decoder.streams["per-layer inputs"].columns
    return torch.cat([inputs, _checked_embeddings(per_layer.flatten(2), width, runner)], 2)


def _unpage(base: Any, cache: Any) -> None:
    """The tier below works on ordinary layers, and under autocast to bf16 it cannot append to any in f16."""
    if type(cache) is not DynamicCache:
        return
    widens = torch.is_autocast_enabled("cpu") and base.dtype == torch.float32 and base.device.type == "cpu"
    layer: Any
    for layer in cache.layers:
        if isinstance(layer, PagedLayer):
            layer.unpage()
        if widens and getattr(getattr(layer, "keys", None), "dtype", None) == torch.float16:
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
