"""What the kernels may execute and read, counted in the emulator."""

import pytest
import torch

from support import census
from support.blocks import FOUR_BIT
from support.counts import count_gemv, count_product

pytestmark = pytest.mark.full

TARGET = 2.5
# These kernels miss it, and may not get worse. docs/internals/counts.md has the reasons.
MISSES = {
    (70, "float16"): dict(zip(FOUR_BIT, [5.8, 6.2, 6.4, 7.2, 7.3, 6.2, 7.2], strict=True)),
    (75, "float16"): {"nvfp4": 2.9, "iq4_nl": 3.0, "iq4_xs": 3.1},
    (80, "float16"): {"nvfp4": 2.75, "iq4_nl": 2.75, "iq4_xs": 2.85},
    (80, "bfloat16"): {"mxfp4": 2.55, "nvfp4": 3.05, "iq4_nl": 3.1, "iq4_xs": 3.2},
}


@pytest.mark.parametrize("format", FOUR_BIT)
def test_a_full_grid_reads_the_weight_once_and_its_codes_16_bytes_at_a_time(emulated, format):
    counts = count_gemv(emulated, format, torch.float16)
    assert 1 <= counts.weight_traffic <= 1.05
    assert counts.bits_in_16_byte_loads >= 4
    assert counts.launch.bank_conflicts == 0
    assert counts.launch.grid[0] >= 132
    assert counts.launch.grid[0] * counts.launch.block[0] >= 132 * 12 * 32


@pytest.mark.parametrize("format", FOUR_BIT)
def test_instructions_for_each_weight(emulated, format):
    # Before SM80 there is no bf16, so models run in f16.
    dtypes = ["float16", "bfloat16"] if emulated.gpu.sm >= 80 else ["float16"]
    for dtype in dtypes:
        misses = MISSES[min(emulated.gpu.sm // 5 * 5, 80), dtype]
        assert count_gemv(emulated, format, getattr(torch, dtype)).instructions <= misses.get(format, TARGET), dtype


@pytest.mark.parametrize(
    ("format", "tokens", "most"), [("iq2_xs", 1, 4.5), ("iq3_s", 1, 4.5), ("squeeze4", 1, 9), ("_e5m2x128", 8, 10)]
)
def test_instructions_of_the_costlier_formats(emulated, format, tokens, most):
    without_tensor_cores = 6 * tokens * (emulated.gpu.sm < 75)
    count = census.count(emulated.gpu.sm, census.gemv(emulated.gpu.sm, format, torch.float16, tokens))
    assert count.instructions <= most + without_tensor_cores


@pytest.mark.parametrize("format", ["q4_k", "iq2_xs", "q8_0", "fp8_e4m3"])
@pytest.mark.parametrize("tokens", [9, 33, 64])
def test_up_to_64_tokens_each_byte_of_the_weight_is_read_once(emulated, format, tokens):
    launch, packed = count_product(emulated, format, torch.float16, tokens, 272, 768)
    assert launch.bytes_read_from(packed) == packed.numel()
    assert launch.sectors_read_from(packed) * 32 == packed.numel()
