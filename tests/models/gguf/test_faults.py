"""What load_model says about wrong arguments and about GGUF files that do not hold a supported model."""

from functools import partial

import accelerate
import numpy as np
import pytest
import torch

from gllm_ext import DeviceNotFoundError, FormatError, load_model
from support.gguf_files import rewrite_gguf
from support.tiny_models import tiny_model

pytestmark = pytest.mark.network

ONES = np.ones(128, np.float32)

FAULTS = {
    "architecture 'mamba' is not supported": {"metadata": {"general.architecture": "mamba"}},
    "'llama.expert_used_count' is missing": {"metadata": {"llama.expert_count": 8}},
    "bidirectional": {"metadata": {"llama.attention.causal": False}},
    "Hadamard": {"metadata": {"prism.hadamard.version": 1}},
    "'llama.block_count' is missing": {"metadata": {"llama.block_count": None}},
    "'llama.block_count' is not the int expected": {"metadata": {"llama.block_count": "two"}},
    "declares 2000000000 layers": {"metadata": {"llama.block_count": 2_000_000_000}},
    "'llama.attention.head_count' must be positive": {"metadata": {"llama.attention.head_count": 0}},
    "cannot use its configuration": {"metadata": {"llama.attention.head_count": 3}},
    "scaling of type 'spiral'": {"metadata": {"llama.rope.scaling.type": "spiral"}},
    "on top of linear scaling": {"metadata": {"llama.rope.scaling.factor": 2.0}},
    "cannot cover 31": {"metadata": {"llama.rope.dimension_count": 31}},
    "RoPE over 16 of": {"metadata": {"llama.rope.dimension_count": 16}, "tensors": {"rope_freqs.weight": None}},
    "'rope_freqs.weight' has shape": {"tensors": {"rope_freqs.weight": ONES}},
    "'rope_factors_long.weight' is missing": {
        "tensors": {"rope_freqs.weight": None, "rope_factors_short.weight": ONES[:16]}
    },
    "'token_embd.weight' is missing": {"tensors": {"token_embd.weight": None}},
    "missing tensors: 'blk.1.ffn_up.weight'$": {"tensors": {"blk.1.ffn_up.weight": None}},
    "left-over tensors: 'blk.0.attn_q_norm.weight'$": {"tensors": {"blk.0.attn_q_norm.weight": ONES}},
    "left-over tensors: 'blk.1.attn_k.weight', .* and 1 more": {"metadata": {"llama.block_count": 1}},
    r"'output_norm.weight' has shape \[64\], but .* \[128\]": {"tensors": {"output_norm.weight": ONES[:64]}},
    "'output_norm.weight' holds integers": {"tensors": {"output_norm.weight": ONES.astype(np.int32)}},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_in_the_file_is_named(tmp_path, cause):
    with pytest.raises(FormatError, match=cause):
        load_model(rewrite_gguf(tiny_model("llama3").f32, tmp_path / "m.gguf", **FAULTS[cause]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"device": "abacus"}, "'abacus' is not a device"),
        ({"dtype": torch.int8}, "torch.int8"),
        ({"precision": "rough"}, "rough"),
        ({"quantize": "q9_9"}, "q9_9"),
        ({"quantize": "awq4"}, "awq4 can be read but not written"),
        ({"requantize": True}, "goes with quantize"),
        ({"quantize": "q4_0"}, "already quantized, as q8_0"),
        ({"gguf_file": "other.gguf"}, "is a file itself"),
    ],
)
def test_a_wrong_argument_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        load_model(tiny_model("llama3").q8_0, **arguments)


def test_a_device_without_kernels_is_named():
    with pytest.raises(DeviceNotFoundError, match="cuda:99"):
        load_model(tiny_model("llama3").q8_0, device="cuda:99")


def test_a_second_rope_base_in_gemma_2_is_refused(tmp_path):
    path = rewrite_gguf(tiny_model("gemma2").f32, tmp_path / "m.gguf", metadata={"gemma2.rope.freq_base_swa": 300.0})
    with pytest.raises(FormatError, match="base of their own"):
        load_model(path)


@pytest.mark.parametrize("context", [partial(torch.device, "meta"), accelerate.init_empty_weights])
def test_a_meta_context_is_not_blamed_on_the_file(context):
    path = tiny_model("llama3").f32
    with context(), pytest.raises(ValueError, match="meta parameters"):
        load_model(path)
