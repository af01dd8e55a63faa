"""Each family of kernels once, in the type that models load in. On a card, .ci/gpu runs this first."""

import pytest
import torch
import torch.nn.functional as F

import gllm_ext
from gllm_ext import QuantizedTensor, ops
from support.attention import assert_attends, operands
from support.blocks import assert_same_bits, random_weight
from support.gemms import gemms, narrow_and_sparse_gemms
from support.narrow import uneven, weight_in
from support.operators import CASES
from support.products import assert_close
from support.small_models import k_quant_file

pytestmark = pytest.mark.each_sm


@pytest.fixture
def dtype(card):
    return torch.bfloat16 if card.target.architecture.sm >= 80 else torch.float16


def check_gemm(card, dtype, monkeypatch, parts=1, has_clusters=False, use_pdl=False):
    """Four tiles on one SM, so that each persistent block has a second job."""
    monkeypatch.setenv("GLLM_CUDA_PDL", str(int(use_pdl)))
    gemm = gemms(card.target, card.target.families[0], "q4_k", [dtype])[0]
    weight, floats = random_weight("q4_k", 2 * gemm.tile_config.rows, 512)
    x = torch.randn(gemm.tile_config.tokens + 1, 512, dtype=dtype)
    actual = gemm.run(card.with_sms(1), x, weight, parts=parts, cluster=gemm.cluster_size(parts) if has_clusters else 1)
    # Rounding a scale to bf16 moves a whole group alike, so the reference gets the same weights.
    assert_close(actual, x, gllm_ext.quantize(floats, "bf16") if dtype == torch.bfloat16 else weight, floats)


def test_moves(card):
    weight, floats = random_weight("q4_k", 37, 512)
    assert_same_bits(card.run(QuantizedTensor.dequantize, weight), floats)
    assert_same_bits(card.run(F.embedding, torch.tensor([36, 0]), weight), floats[[36, 0]])


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("format", ["q4_k", "q6_k", "f16"])
def test_gemv(card, dtype, monkeypatch, format, tokens):
    monkeypatch.setenv("GLLM_CUDA_UNIT", "gemv")
    (weight, floats), x = random_weight(format, 37, 2304), torch.randn(tokens, 2304, dtype=dtype)
    assert_close(card.run(gllm_ext.linear, x, weight), x, weight, floats)


def test_gemm(card, dtype, monkeypatch):
    check_gemm(card, dtype, monkeypatch)


def test_split_k(card, dtype, monkeypatch):
    check_gemm(card, dtype, monkeypatch, parts=2)


def test_clusters(card, dtype, monkeypatch):
    check_gemm(card, dtype, monkeypatch, parts=2, has_clusters=True)


def test_pdl(card, dtype, monkeypatch):
    check_gemm(card, dtype, monkeypatch, parts=2, use_pdl=True)


def test_narrow(card, monkeypatch):
    """The last dense and the last 2:4 kernel, whose inputs are the narrowest that the GPU has."""
    monkeypatch.setenv("GLLM_CUDA_PDL", "0")
    last = {gemm.format.endswith(":2of4"): gemm for gemm in narrow_and_sparse_gemms(card.target)}
    assert last or card.target.architecture.sm < 75
    for gemm in last.values():
        weight, floats = weight_in(gemm.format, 20, 600)
        x = uneven(9, floats.shape[1], torch.float16 if gemm.dtype == torch.float32 else gemm.dtype)
        assert_close(gemm.run(card, x, weight), x, weight, floats, precision=gemm.precision)


@pytest.mark.parametrize("name", ["swiglu", "vec_sum", "softmax", "add_rms_norm", "rope"])
def test_rows(card, dtype, name):
    inputs = CASES[name].inputs((2, 3, 200), dtype)
    CASES[name].check(card.run(CASES[name].run, *inputs), inputs)


@pytest.mark.parametrize("queries", [1, 70])
def test_attention(card, dtype, queries):
    tensors = operands(queries, 300, heads=(4, 1), head_dim=128, dtype=dtype)
    assert_attends(card.run(lambda *given: ops.attention(*given, causal=True), *tensors), *tensors, causal=True)


def test_quantize(card):
    floats = torch.randn(5, 256)
    actual = card.run(lambda given: gllm_ext.quantize(given, "q4_k").to_blocks(), floats)
    assert torch.equal(actual, gllm_ext.quantize(floats, "q4_k").to_blocks())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no NVIDIA GPU")
@pytest.mark.parametrize("tokens", [1, 40])
def test_graph(tokens):
    (weight, floats), x = random_weight("q4_k", 256, 2048), torch.randn(tokens, 2048).half()
    moved, inputs, graph = weight.to("cuda"), torch.zeros_like(x, device="cuda"), torch.cuda.CUDAGraph()
    gllm_ext.linear(inputs, moved)
    with torch.cuda.graph(graph):
        y = gllm_ext.linear(inputs, moved)
    inputs.copy_(x)
    graph.replay()
    assert_close(y.cpu(), x, weight, floats)


def test_generate(card, dtype):
    """The CPU's model, in f32, scores what the card wrote. Rounding may swap only tokens that are nearly tied."""
    prompt = torch.arange(5, 25)[None]
    with card.active():
        model = gllm_ext.load_model(k_quant_file(), device=card.device, dtype=dtype)
        options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
        tokens = model.generate(prompt.to(card.device), **options).cpu()
    logits = gllm_ext.load_model(k_quant_file(), precision="exact")(tokens[:, :-1]).logits[0, -6:]
    assert (logits.amax(1) - logits.gather(1, tokens[0, -6:, None])[:, 0] <= 0.05 * logits.std()).all()
    if hasattr(card, "gpu"):
        unit = card.target.families[0].unit
        assert {"joined_gemv_kernel", f"{unit}_kernel", "paged_attention_kernel"} <= set(card.kernels())
        assert card.stream.replays == 4
