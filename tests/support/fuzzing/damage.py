"""Seeded damage that knows each file's structure, so that most of it gets past the first checks."""

import functools
import json
import math
import struct

import gguf
from gguf import GGUFValueType as Value

from gllm_ext._checkpoints.stored import TORCH_DTYPES

INTEGERS = [0, 1, 2, 3, 7, 16, 31, 32, 64, 1000, 4096, 2**17, 2**21, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -1, -(2**31)]
FLOATS = [0.0, -1.0, 0.5, 1.0, 1e-45, 1e-30, 3e38, math.inf, math.nan]
TEXTS = ["", "x", "../x", "/x", "\0", "\x1b[2J\u202e", "a" * 5000, "{{", "1x1"]
WORDS = [
    *("llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "mistral", "mixtral", "gpt2", "yarn", "linear"),
    *("longrope", "llama3", "dynamic", "default", "awq", "gptq", "fp8", "int1", "int8", "q8_0", "squeeze3", "f32"),
    "sliding_attention",
]
# Keys that the originals lack, but that we or transformers act on.
JSON_KEYS = [
    *("num_labels", "text_config", "layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("rope_scaling", "rope_theta", "partial_rotary_factor", "auto_map", "per_layer_config", "to_dict", "__class__"),
    *("attn_implementation", "attribute_map", "sub_configs", "group_size", "block_structure", "format", "dynamic"),
    *("mlp_only_layers", "decoder_sparse_step", "pad_token_id", "compression_config", "sparsity_config"),
]
GGUF_KEYS = [
    *("general.alignment", "split.count", "split.no", "split.tensors.count", "tokenizer.chat_templates"),
    *(f"tokenizer.ggml.{key}" for key in ("padding_token_id", "unknown_token_id", "scores", "add_space_prefix")),
    *(f"ARCH.rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "yarn_beta_fast", "yarn_attn_factor")),
    *(f"ARCH.attention.{key}" for key in ("sliding_window", "sliding_window_pattern", "key_length")),
    *("ARCH.expert_count", "ARCH.rope.dimension_count", "ARCH.rope.freq_base"),
]
_CODES = {Value.INT64: "q", Value.FLOAT32: "f", Value.BOOL: "?"}


def damage(original, folder, rng):
    """Damages one file of `folder`, which is a copy of `original`. Returns what was done."""
    weights = {".gguf": 9, ".safetensors": 4, ".jinja": 0.2}
    paths = sorted(original.iterdir())
    [path] = rng.choices(paths, [8 if p.name == "config.json" else weights.get(p.suffix, 1) for p in paths])
    data, target, notes = path.read_bytes(), folder / path.name, []
    if (draw := rng.random()) < 0.02:
        target.unlink()
        return f"{path.name} removed"
    if draw < 0.15 or path.suffix == ".jinja":
        data = _damage_bytes(data, rng, notes)
    elif path.suffix == ".gguf":
        data = _damage_gguf(path, rng, notes)
    elif path.suffix == ".safetensors":
        data = _damage_safetensors(data, rng, notes)
    else:
        data = json.dumps(_damage_json(json.loads(data), rng, notes)).encode()
    target.write_bytes(data)
    return f"{path.name}: {notes!r:.300}"


def _damage_bytes(data, rng, notes):
    place = rng.randrange(min(len(data), rng.choice([32, 1500, 9000])))
    new = rng.choice([None, b"", rng.randbytes(1), struct.pack("<q", rng.choice(INTEGERS))])
    notes += place, new
    return data[:place] if new is None else data[:place] + new + data[place + max(len(new), 1) :]


def _other(value, rng):
    """Mostly of the same type."""
    if rng.random() < 0.25 or value is None:
        return rng.choice([*rng.sample(INTEGERS, 4), *map(rng.choice, (FLOATS, TEXTS, WORDS)), True, [], [1], ["x"]])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([*INTEGERS, value - 1, value + 1, 2 * value, value // 2] if value < 2**61 else INTEGERS)
    if isinstance(value, list) and value:
        place = rng.randrange(len(value))
        changed = [*value[:place], _other(value[place], rng), *value[place + 1 :]]
        return rng.choice([changed, changed, value[:place], value * 2, value[::-1], [*value, value[0]]])
    return rng.choice(FLOATS if isinstance(value, float) else TEXTS + WORDS)


def _damage_json(table, rng, notes):
    key = rng.choice(JSON_KEYS if not table or rng.random() < 0.2 else list(table))
    inner = [name for name, value in table.items() if isinstance(value, dict)]
    key = rng.choice(inner) if inner and rng.random() < 0.25 else key
    notes.append(key)
    if isinstance(table.get(key), dict) and rng.random() < 0.85:
        return table | {key: _damage_json(table[key], rng, notes)}
    if rng.random() < 0.1:
        return {name: value for name, value in table.items() if name != key}
    value = rng.choice([None, {}, {"a": 1}, 10**400]) if rng.random() < 0.15 else _other(table.get(key), rng)
    notes.append(value)
    return table | {key: value}


def safetensors_bytes(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def _damage_safetensors(data, rng, notes):
    start = 8 + int.from_bytes(data[:8], "little")
    header, data = json.loads(data[8:start]), data[start:]
    names = [name for name in header if name != "__metadata__"]
    name = rng.choice([name for name in names if ".mlp." in name and rng.random() < 0.7] or names)
    packed = [key for key in header.get("__metadata__", {}) if ".weight." in key]
    if packed and rng.random() < 0.4:
        key = rng.choice(packed)
        header["__metadata__"][key] = json.dumps(_damage_json(json.loads(header["__metadata__"][key]), rng, notes))
    elif (draw := rng.random()) < 0.2:
        header = _damage_json(header, rng, notes)
    elif draw < 0.35:
        suffix = rng.choice(["bias", "weight", "qweight", "g_idx", "weight_scale", "weight_zero_point", "full_rows"])
        notes += name, suffix
        header[f"{name.rpartition('.')[0]}.{suffix}"] = header.pop(name)
    else:  # A sound container, in which one tensor has another type, shape or content.
        entry = header[name]
        dtype = rng.choice(list(TORCH_DTYPES)) if rng.random() < 0.4 else entry["dtype"].lower()
        shape = entry["shape"]
        shape = rng.choice([shape, shape, shape, [], [0], [1], shape[::-1], shape[:1], [*shape, 1], [*shape[:-1], 3]])
        size = math.prod(shape) * TORCH_DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype.upper(), "shape": shape, "data_offsets": [len(data), len(data) + size]}
        data += rng.choice([bytes(size), b"\xff" * size, rng.randbytes(size)])
        notes += name, dtype, shape
    return safetensors_bytes(header, data)


def gguf_value(value):
    """Its type and its bytes. A list takes the type of its first item, whatever the others are."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return Value.ARRAY, struct.pack("<IQ", items[0][0] if items else 0, len(items)) + b"".join(i[1] for i in items)
    if isinstance(value, str):
        return Value.STRING, struct.pack("<Q", len(value.encode())) + value.encode()
    kind = {bool: Value.BOOL, int: Value.INT64, float: Value.FLOAT32}[type(value)]
    return kind, struct.pack(f"<{_CODES[kind]}", value)


@functools.cache
def _read_gguf(path):
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    tensors = [(t.name, t.shape.tolist(), int(t.tensor_type), t.data.tobytes()) for t in reader.tensors]
    return keys, tensors


def _damage_gguf(path, rng, notes):
    keys, tensors = (part.copy() for part in _read_gguf(path))
    if rng.random() < 0.7:
        key = rng.choice(GGUF_KEYS if rng.random() < 0.3 else list(keys))
        key = key.replace("ARCH", keys.get("general.architecture", ""))
        keys[key] = _other(keys.get(key), rng)
        if rng.random() < 0.1:
            del keys[key]
        notes += key, keys.get(key)
    else:
        name, extents, kind, data = tensors.pop(rng.randrange(len(tensors)))
        other_kind, other_name = rng.randrange(44), rng.choice([*TEXTS, "rope_freqs.weight", tensors[0][0]])
        other_extents = [abs(rng.choice([size, size, *INTEGERS[:14]])) for size in (*extents, 1, 1)][: rng.randrange(5)]
        tensors += rng.choice(
            [
                [],
                [(other_name, extents, kind, data)],
                [(name, other_extents, kind, data)],
                [(name, extents, other_kind, rng.randbytes(8 * math.prod(extents)))],
                [(name, extents, kind, rng.randbytes(len(data)))],
            ]
        )
        notes += name, tensors[-1][:3]

    header, body = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)), b""
    for key, value in keys.items():
        kind, content = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", kind) + content
    for name, extents, kind, data in tensors:
        header += gguf_value(name)[1] + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, len(body))
        body += data + bytes(-len(data) % 32)
    return header + bytes(-len(header) % 32) + body
