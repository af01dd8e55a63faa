"""Chooses the format of each matrix of a model, given the name of a format or of one of llama.cpp's mixes.

The facts are those of llama.cpp's `src/llama-quant.cpp`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gllm_ext._core.text import abridged
from gllm_ext._formats.info import format_info, formats, writable_format_info


@dataclass(frozen=True)
class Matrix:
    names: Sequence[str]  # of its parameter; a tied one has several
    shape: Sequence[int]


@dataclass(frozen=True)
class _Position:
    """Says where a matrix stands among those of its role."""

    layer: int
    layers: int
    gqa_ratio: int
    experts: int
    is_weighted: bool  # It is true if there is an importance matrix.

    def in_first(self, fraction: int) -> bool:
        return self.layer < self.layers // fraction

    @property
    def is_favoured(self) -> bool:
        """llama.cpp favours the first and the last eighth of the layers, and every third one between."""
        return self.in_first(8) or self.layer >= 7 * self.layers // 8 or (self.layer - self.layers // 8) % 3 == 2


_Rule = Callable[[_Position], str]


@dataclass(frozen=True)
class _Mix:
    base: str
    rules: Mapping[str, _Rule] = field(default_factory=dict)  # by role
    widens_attention: bool = True  # It gives attention more bits where that is a small part of the model.


def _always(format: str) -> _Rule:
    return lambda at: format


def _q6_k_if_favoured(base: str) -> _Mix:
    return _Mix(base, dict.fromkeys(("value", "down"), lambda at: "q6_k" if at.is_favoured else base))


def _below_three_bits(base: str, better: str, attention_output: str, embedding: str) -> _Mix:
    rules: dict[str, _Rule] = {
        "value": lambda at: "q4_k" if at.gqa_ratio >= 4 or at.experts >= 4 else better,
        "key": lambda at: "q4_k" if at.experts == 8 else base,
        "down": lambda at: better if at.in_first(8) else base,
        "attention_output": _always(attention_output),
        "embedding": _always(embedding),
        "output": _always("q5_k"),
    }
    return _Mix(base, rules, widens_attention=False)


def _iq4(base: str) -> _Mix:
    rules: dict[str, _Rule] = {
        "value": lambda at: "q5_k" if at.gqa_ratio >= 4 else base,
        "down": lambda at: "q5_k" if at.in_first(8) and not at.is_weighted else base,
    }
    return _Mix(base, rules)


def _iq3_xxs_in_the_middle(at: _Position) -> str:
    return "iq3_xxs" if at.layers // 8 <= at.layer < 7 * at.layers // 8 else "iq3_s"


def _iq3_s_values(at: _Position) -> str:
    return "q4_k" if at.gqa_ratio >= 4 else "iq3_s"


MIXES = {
    "iq1_s": _below_three_bits("iq1_s", "q2_k", "iq2_xxs", "q2_k"),
    "iq1_m": _below_three_bits("iq1_m", "q2_k", "iq2_xxs", "q2_k"),
    "iq2_xxs": _below_three_bits("iq2_xxs", "q2_k", "iq2_xxs", "q2_k"),
    "iq2_xs": _below_three_bits("iq2_xs", "q2_k", "iq2_xs", "q2_k"),
    "iq2_s": _below_three_bits("iq2_xs", "iq3_s", "iq3_s", "iq3_s"),
    "iq2_m": _below_three_bits("iq2_s", "iq3_s", "iq3_s", "iq3_s"),
    "iq3_xxs": _Mix(
        "iq3_xxs",
        {
            "value": lambda at: "q4_k" if at.gqa_ratio >= 4 else "iq3_xxs" if at.is_weighted else "iq3_s",
            "down": lambda at: "iq3_xxs" if at.is_weighted else "q4_k" if at.in_first(8) else "q3_k",
            **dict.fromkeys(("query", "key"), _always("iq2_s")),
            **dict.fromkeys(("attention_output", "embedding"), _always("iq3_s")),
            "output": _always("q5_k"),
        },
    ),
    "iq3_xs": _Mix(
        "iq3_s",
        {"value": _iq3_s_values, "up": _iq3_xxs_in_the_middle, **dict.fromkeys(("query", "key"), _always("iq3_xxs"))},
    ),
    "iq3_s": _Mix("iq3_s", {"value": _iq3_s_values}),
    "iq3_m": _Mix(
        "iq3_s",
        {
            "down": lambda at: "q4_k" if at.in_first(8) or (at.experts == 8 and at.is_favoured) else "iq3_s",
            **dict.fromkeys(("value", "attention_output"), _always("q4_k")),
        },
    ),
    # llama.cpp calls these IQ4_XS and IQ4_NL, which here are the plain formats.
    "iq4_xs_m": _iq4("iq4_xs"),
    "iq4_nl_m": _iq4("iq4_nl"),
    "q2_k_s": _Mix(
        "q2_k",
        {
            "value": lambda at: "q4_k" if at.gqa_ratio >= 4 else "q2_k",
            "down": lambda at: "q4_k" if at.in_first(8) else "q2_k",
        },
    ),
    # llama.cpp calls it Q2_K, which here is the plain format.
    "q2_k_m": _Mix(
        "q2_k",
        {
            "value": lambda at: "q4_k" if at.gqa_ratio >= 4 else "q3_k",
            "down": _always("q3_k"),
            "attention_output": _always("q3_k"),
        },
    ),
    "q3_k_s": _Mix("q3_k"),
    "q3_k_m": _Mix(
        "q3_k",
        {
            "value": lambda at: "q5_k" if at.layer < 2 else "q4_k",
            "down": lambda at: "q5_k" if at.in_first(16) else "q4_k",
            "attention_output": _always("q4_k"),
        },
    ),
    "q3_k_l": _Mix("q3_k", dict.fromkeys(("value", "down", "attention_output"), _always("q5_k"))),
    "q4_k_s": _Mix(
        "q4_k",
        {
            "value": lambda at: "q5_k" if at.layer < 4 else "q4_k",
            "down": lambda at: "q5_k" if at.in_first(8) else "q4_k",
        },
    ),
    "q4_k_m": _q6_k_if_favoured("q4_k"),
    "q5_k_s": _Mix("q5_k"),
    "q5_k_m": _q6_k_if_favoured("q5_k"),
}

# These are transformers' names of a layer, or of a projection of the experts. The output layer comes first, since an
# embedding that is tied to it takes its role.
_ROLES = {
    "output": r"lm_head",
    "embedding": r"embed_tokens|embed_tokens_per_layer|embed_in|embeddings|word_embeddings|wte",
    "query": r"q_proj",
    "key": r"k_proj",
    "value": r"v_proj|qkv_proj|in_proj_qkv|in_proj_qkvz|in_proj_qkvz\.qkv",
    "attention_output": r"o_proj|o_proj\.linear|self_attn\.out_proj",
    # These give a recurrence's rates of decay and of update, whose errors build up along a sequence.
    "recurrence": r"in_proj_a|in_proj_b|in_proj_ba|(linear_attn|self_attn)\.(b_proj|f_[ab]_proj)",
    "down": r"down_proj|w2|output_linear",
    "up": r"(?<!o_proj\.)gate_proj|up_proj|gate_up_proj|w1|w3|input_linear",
}
_ROLE_PATTERNS = {role: re.compile(rf"(^|\.)({names})(\.weight)?$") for role, names in _ROLES.items()}
# Some routers are plain linear layers, which lie beside their experts under one of these names.
_ROUTER = re.compile(r"(.+)\.(?:gate|router|router\.proj|shared_expert_gate)\.weight")
_NEED_IMPORTANCE = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs")
# Rows that are not a whole number of large blocks get a format with blocks of 32 that is no coarser.
_FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k", "tq1_0", "tq2_0", "q2_0"), "q4_0"),
    **{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"},
    **dict.fromkeys((*_NEED_IMPORTANCE, "iq3_s", "iq4_xs"), "iq4_nl"),
}


def recipe_name(name: str) -> str:
    """Returns the usual spelling of a mix, or of a format that can be written."""
    if isinstance(name, str) and name.lower() in MIXES:
        return name.lower()
    try:
        return writable_format_info(name).name
    except ValueError as error:
        raise ValueError(f"{error}; or a mix: {', '.join(MIXES)}") from None


def choose_formats(
    recipe: str, matrices: Sequence[Matrix], config: object = None, *, is_weighted: bool = False
) -> dict[str, str]:
    """Returns the format of each matrix, by its first name. One that no format fits is left out.

    `matrices` are all those of the model, in the order of its layers; `config` is its transformers configuration.
    """
    # Some mixes have the name of a format. In a module that is no language model, it means that format.
    is_mix = recipe in MIXES and (recipe not in formats() or any(_role(matrix) != "other" for matrix in matrices))
    wishes = _mix(recipe, matrices, config, is_weighted) if is_mix else [recipe] * len(matrices)
    chosen = {}
    for matrix, wish in zip(matrices, wishes, strict=True):
        choices = [wish, _FALLBACKS.get(wish), "f16" if is_mix else None]
        if format := next((name for name in choices if name and _fits(name, matrix)), None):
            chosen[matrix.names[0]] = format
    return chosen


def describe_outcomes(recipe: str, outcomes: Mapping[str, str | None], *, is_weighted: bool) -> list[str]:
    """Returns warnings about the formats that matrices got. In a mix, falling back is part of the recipe."""
    messages = []
    if not is_weighted and (coarse := [format for format in _NEED_IMPORTANCE if format in outcomes.values()]):
        messages.append(f"without an importance matrix or a calibration text, {coarse[0]} loses much more quality")
    if recipe in MIXES:
        return messages
    cause = f"{recipe} needs rows of a multiple of {format_info(recipe).block_size}"
    for outcome in dict.fromkeys(outcomes.values()):
        if outcome != recipe:
            names = [name for name in outcomes if outcomes[name] == outcome]
            fate = f"quantized to {outcome}" if outcome else "left unquantized"
            messages.append(f"{fate}, since {cause}: {abridged(names, 4)}")
    return messages


def kept_in_floats(matrices: Sequence[Matrix]) -> set[str]:
    """Returns the routers and the recurrences' gates. They are tiny, and a small error in them has a large effect."""
    names = [matrix.names[0] for matrix in matrices]
    mixtures = {name.partition(".experts.")[0] for name in names if ".experts." in name}
    routers = {name for name in names if (router := _ROUTER.fullmatch(name)) and router[1] in mixtures}
    return routers | {matrix.names[0] for matrix in matrices if _role(matrix) == "recurrence"}


def _mix(name: str, matrices: Sequence[Matrix], config: object, is_weighted: bool) -> list[str]:
    mix, roles, floats = MIXES[name], [_role(matrix) for matrix in matrices], kept_in_floats(matrices)
    gqa_ratio = _gqa_ratio(config)
    experts = max((matrix.shape[0] for matrix in matrices if len(matrix.shape) == 3), default=0)

    chosen = []
    for matrix, role, (layer, layers) in zip(matrices, roles, _places(matrices, roles), strict=True):
        place = _Position(layer, layers, gqa_ratio, experts, is_weighted)
        format = mix.rules[role](place) if role in mix.rules else "q6_k" if role == "output" else mix.base
        if matrix.names[0] in floats:
            format = "f32"
        elif role == "output" and not _fits("q6_k", matrix):
            format = "q8_0"
        elif experts == 8 and role == "attention_output":
            format = mix.base if name in ("q2_k_s", "q3_k_l") else "q5_k"
        elif mix.widens_attention and experts == 8 and role in ("key", "value"):
            format = "q8_0"
        elif mix.widens_attention and role == "value" and layers == 80 and gqa_ratio > 1 and format in ("q3_k", "q4_k"):
            format = "q5_k"  # The 70B models' values are as small, and serve eight heads each.
        chosen.append(format)
    return chosen


def _places(matrices: Sequence[Matrix], roles: Sequence[str]) -> list[tuple[int, int]]:
    """Returns each matrix's layer among those that have its role, and their number.

    A vision tower's layers are counted apart from the language model's. Shared experts count with their layer.
    """
    layers: dict[tuple[str, str], dict[str, int]] = {}
    places = []
    for matrix, role in zip(matrices, roles, strict=True):
        stack, layer, *_ = *re.split(r"(?:^|\.)(\d+)\.", matrix.names[0]), ""
        known = layers.setdefault((stack, role), {})
        places.append((known.setdefault(layer, len(known)), known))
    return [(layer, len(known)) for layer, known in places]


def _gqa_ratio(config: object) -> int:
    """This reads the values for the whole model, which transformers withholds if some layers have their own."""
    settings = getattr(getattr(config, "text_config", None) or config, "__dict__", {})
    heads, kv_heads = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    return heads // kv_heads if type(heads) is int and type(kv_heads) is int and kv_heads > 0 else 1


def _role(matrix: Matrix) -> str:
    return next((role for role, pattern in _ROLE_PATTERNS.items() if any(map(pattern.search, matrix.names))), "other")


def _fits(format: str, matrix: Matrix) -> bool:
    return format_info(format).divides(matrix.shape[-1])
