"""The formats that have parts, and stacks of experts, on each card."""

import pytest
import torch
import torch.nn.functional as F

import gllm_ext
from gllm_ext import QuantizedTensor, ops
from support.experts import assert_routed, random_experts
from support.parts import assert_product, make, squeeze_parts
from support.products import TOLERANCES

CASES = "int4-zeros int8-zeros int1 e4m3-blocks e5m2-rows mxfp8-odd nvfp4-odd squeeze3-outliers squeeze4"


@pytest.mark.parametrize("case", CASES.split())
def test_weights_and_products(card, case):
    check_case(card, case)


@pytest.mark.parametrize("case", ["awq-64", "gptq3-act-order-100", "gptq8-128"])
@pytest.mark.network
def test_what_the_owners_pack(emulated, case):
    """Their code is downloaded, which a machine with a card may not be able to do."""
    check_case(emulated, case)


def check_case(card, case):
    weight, floats = make(case)
    assert torch.equal(card.run(QuantizedTensor.dequantize, weight), floats)
    assert torch.equal(card.run(F.embedding, torch.tensor([20, 3]), weight), floats[[20, 3]])
    for tokens, dtype in [(1, torch.float32), (3, torch.bfloat16), (20, torch.float16)]:
        x, bias = torch.randn(tokens, floats.shape[1]).to(dtype), torch.randn(len(floats)) / 9
        assert_product(card.run(gllm_ext.linear, x, weight, bias), x, floats, TOLERANCES[dtype], bias)


@pytest.mark.parametrize("bits", [3, 4])
@pytest.mark.parametrize("columns", [5, 2560, 2891])
def test_rows_with_tables_that_take_each_warp_no_turn_or_several(card, bits, columns):
    parts, floats = squeeze_parts(6, columns, bits, 0.02)
    weight = QuantizedTensor.from_parts(f"squeeze{bits}", floats.shape, **parts)
    for tokens, dtype in [*((1, dtype) for dtype in TOLERANCES), (8, torch.float32)]:
        x = torch.randn(tokens, columns).to(dtype)
        assert_product(card.run(gllm_ext.linear, x, weight), x, floats, TOLERANCES[dtype])


@pytest.mark.parametrize("format", ["q4_k", "_int4x128", "f16"])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (6, torch.float32), (30, torch.float16)])
def test_each_token_meets_its_experts(card, format, tokens, dtype):
    (stack, floats), x = random_experts(format, 4, 21, 256), torch.randn(tokens, 256).to(dtype)
    ids = torch.randint(1, 4, (tokens, 2))
    assert_routed(card.run(ops.grouped_linear, x, stack, ids), x, floats, ids, TOLERANCES[dtype])
    if hasattr(card, "gpu"):
        few = "dense_gemv_kernel" if format == "f16" else "gemv_multi_token_kernel"
        products = [name for name in card.kernels() if name != "repack_kernel"]
        assert products == ["sort_choices_kernel", few if tokens < 30 else f"{card.target.families[0].unit}_kernel"]


@pytest.mark.parametrize("tokens", [2, 30])
def test_an_id_out_of_range_gives_a_row_of_nan(card, tokens):
    (stack, floats), x, ids = (
        random_experts("q8_0", 4, 16, 64),
        torch.randn(tokens, 2, 64).half(),
        torch.randint(4, (tokens, 2)),
    )
    ids[0] = torch.tensor([-1, 2**32])
    out = card.run(ops.grouped_linear, x, stack, ids)
    assert out[0].isnan().all()
    assert_routed(out[1:], x[1:], floats, ids[1:], TOLERANCES[torch.float16])


def test_a_table_reads_nothing_for_an_index_out_of_range(card):
    weight, floats = make("squeeze4-outliers")
    rows = card.run(F.embedding, torch.tensor([21, 20, -1]), weight)
    assert rows[[0, 2]].isnan().all()
    assert torch.equal(rows[1], floats[20])
