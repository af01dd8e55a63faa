"""A transformers configuration as GGUF's keys. What they cannot say is refused, since it would change the model."""

import math
import warnings

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from gllm_ext._models.architectures import ARCHITECTURES, GEMMAS, Settings, sliding_layers
from gllm_ext._models.rope import FACTOR_TENSORS, llama3_divisors
from gllm_ext._models.settings import head_size

_NAMES = {architecture.model_type: name for name, architecture in ARCHITECTURES.items()}
_NAMES |= {"mistral": "llama", "mixtral": "llama"}
_FIXED, _SHORT, _LONG = FACTOR_TENSORS


def architecture_name(config: PreTrainedConfig) -> str:
    return _NAMES[config.model_type]


def settings_of(config: PreTrainedConfig) -> tuple[Settings, dict[str, Tensor]]:
    """The keys, without the architecture's prefix, and the tensors of RoPE factors."""
    name = architecture_name(config)
    if name in GEMMAS:
        _require(config, "hidden_activation", "gelu_pytorch_tanh")
    else:
        _require(config, "hidden_act", "silu", "swish")
    rope, factors = _rope(config, name)
    settings = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    _warn_if_only_we_load(config, name)
    own = _gemma(config, name) if name in GEMMAS else _window(config, name)
    return settings | own | _experts(config) | rope, factors


def _require(config: PreTrainedConfig, setting: str, *allowed: object) -> None:
    if (value := getattr(config, setting, allowed[0])) not in allowed:
        raise _inexpressible(config, f"{setting} = {value!r}, where it implies {allowed[0]!r}")


def _inexpressible(config: PreTrainedConfig, what: str) -> ValueError:
    return ValueError(f"a GGUF file of {architecture_name(config)} cannot record {what}; save to a folder instead")


def _warn_if_only_we_load(config: PreTrainedConfig, name: str) -> None:
    """llama.cpp expects of each architecture only the tensors that its published models have."""
    surprises = {
        "an output matrix of its own": name == "gemma2" and not config.tie_word_embeddings,
        "a bias on attention's output": name != "llama" and getattr(config, "attention_bias", False),
        "heads that do not add up to the hidden size": (
            name in ("qwen2", "phi3") and config.num_attention_heads * head_size(config) != config.hidden_size
        ),
    }
    if found := [what for what, is_there in surprises.items() if is_there]:
        warnings.warn(f"llama.cpp cannot load a {name} with {' or '.join(found)}; gllm_ext can", stacklevel=6)


def _window(config: PreTrainedConfig, name: str) -> Settings:
    window = getattr(config, "sliding_window", None) or 0
    if name == "phi3":
        return {"attention.sliding_window": window}
    is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if is_used and 0 < window < config.max_position_embeddings:  # Mistral 7B v0.1, which runs well enough without.
        warnings.warn(
            f"a GGUF file of {name} has no sliding window, so its results differ beyond {window} tokens", stacklevel=6
        )
    return {}


def _gemma(config: PreTrainedConfig, name: str) -> Settings:
    usual, sizes = GEMMAS[name], (config.hidden_size, config.num_attention_heads, head_size(config))
    _require(config, "query_pre_attn_scalar", usual.query_scalar(config.num_hidden_layers, *sizes))
    _require(config, "use_bidirectional_attention", False, None)
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    is_usual = sliding == sliding_layers(len(sliding), usual.period)
    settings = {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": None if is_usual else sliding,
    }
    for cap in ("attn_logit_softcapping", "final_logit_softcapping") if name == "gemma2" else ():
        if not getattr(config, cap):  # llama.cpp always applies Gemma 2's.
            raise _inexpressible(config, f"the absence of {cap}")
        settings[cap] = float(getattr(config, cap))
    if name == "gemma3" and config.final_logit_softcapping:
        settings["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return settings


def _experts(config: PreTrainedConfig) -> Settings:
    if not (count := getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)):
        return {}
    _require(config, "norm_topk_prob", True)
    _require(config, "decoder_sparse_step", 1)
    _require(config, "mlp_only_layers", [], None)
    return {
        "expert_count": count,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


def _rope(config: PreTrainedConfig, name: str) -> tuple[Settings, dict[str, Tensor]]:
    every: Settings = dict(config.rope_parameters or {})
    rope, local = every.get("full_attention", every), every.get("sliding_attention")
    kind, context = rope.get("rope_type", "default"), config.max_position_embeddings
    original = rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", None)
    factor = float(rope.get("factor") or context / (original or context))
    dimensions = int(head_size(config) * rope.get("partial_rotary_factor", 1.0))
    if dimensions != head_size(config) and not ARCHITECTURES[name].partial_rope:
        raise _inexpressible(config, "RoPE over a part of each head")
    if local and local.get("rope_type", "default") != "default":
        raise _inexpressible(config, "scaled RoPE in the sliding layers")

    keys: Settings = {"dimension_count": dimensions, "freq_base": float(rope["rope_theta"])}
    keys["freq_base_swa"] = float(local["rope_theta"]) if local else None
    factors = {}
    if kind == "linear":
        keys |= {"scaling.type": kind, "scaling.factor": factor}
    elif kind == "yarn":
        keys |= _yarn(rope, factor)
    elif kind == "llama3" and name == "llama":
        factors[_FIXED], original = llama3_divisors(rope, dimensions // 2), None
    elif kind == "longrope" and name in ("llama", "phi3"):
        usual = math.sqrt(1 + math.log(factor) / math.log(original or context)) if factor > 1 else 1.0
        keys["scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
        short, long = torch.tensor(rope["short_factor"]), torch.tensor(rope["long_factor"])
        factors = {_FIXED: short} if name == "llama" and torch.equal(short, long) else {_SHORT: short, _LONG: long}
        if name == "llama" and _LONG in factors:  # llama.cpp would otherwise look only for the fixed ones.
            keys["scaling.type"] = kind
    elif kind != "default":
        raise _inexpressible(config, f"RoPE scaling of type {kind!r}")
    keys["scaling.original_context_length"] = original
    return {f"rope.{key}": value for key, value in keys.items()}, {key: value.float() for key, value in factors.items()}


def _yarn(rope: Settings, factor: float) -> Settings:
    def magnitude(scale: float = 1.0) -> float:
        return 1 + 0.1 * scale * math.log(max(factor, 1))

    stated = rope.get("attention_factor")
    if stated is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        stated = magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    betas = {f"scaling.yarn_{key}": float(rope[key]) for key in ("beta_fast", "beta_slow") if rope.get(key)}
    return betas | {
        "scaling.type": "yarn",
        "scaling.factor": factor,
        # llama.cpp works the usual factor out itself and ignores `yarn_attn_factor`, but multiplies by this.
        "scaling.attn_factor": None if stated is None else stated / magnitude(),
        "scaling.yarn_truncate": rope.get("truncate"),
    }
