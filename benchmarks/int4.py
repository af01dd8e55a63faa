"""Times 4-bit AWQ and GPTQ weights beside Q4_0 and torch's CPU int4 kernel. docs/performance.md gives the method."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from ceilings import seconds

import gllm_ext
from gllm_ext import QuantizedTensor

ROWS, COLUMNS = 8192, 2048


def words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def contenders(tokens: int, copies: int) -> dict[str, list[Callable[[], torch.Tensor]]]:
    """A call for each copy of each weight."""
    x = torch.randn(tokens, COLUMNS)

    def zeros_and_scales(size: int) -> tuple[torch.Tensor, torch.Tensor]:
        return words(COLUMNS // size, ROWS // 8), (torch.rand(COLUMNS // size, ROWS) + 1).half() / 100

    weights = {
        "q4_0": gllm_ext.quantize(torch.randn(ROWS, COLUMNS), "q4_0"),
        "AWQ, groups of 128": QuantizedTensor.from_awq(words(COLUMNS, ROWS // 8), *zeros_and_scales(128)),
        "GPTQ, groups of 128, act-order": QuantizedTensor.from_gptq(
            words(COLUMNS // 8, ROWS), *zeros_and_scales(128), torch.randperm(COLUMNS) // 128
        ),
        "GPTQ, groups of 32": QuantizedTensor.from_gptq(words(COLUMNS // 8, ROWS), *zeros_and_scales(32)),
    }
    calls = {
        name: [partial(gllm_ext.linear, x, weight.clone()) for _ in range(copies)] for name, weight in weights.items()
    }
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (ROWS, COLUMNS), dtype=torch.int32), 1)
    scales = torch.rand(COLUMNS // 128, ROWS, 2).bfloat16()  # Its vectorized path is bf16's.
    theirs = torch._weight_int4pack_mm_for_cpu
    return calls | {
        "torch": [partial(theirs, x.bfloat16(), packed.clone(), 128, scales.clone()) for _ in range(copies)]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=48, help="of each weight for one token, to defeat the cache")
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = gllm_ext.device_info()
    print(f"{device.name}, {device.capability}, {torch.get_num_threads()} threads\n")
    print("| tokens | weight | against q4_0 | against torch |\n|---|---|---|---|")
    for tokens in (1, 512):
        calls = contenders(tokens, args.copies if tokens == 1 else 1)
        rounds = [{name: sum(map(seconds, each)) for name, each in calls.items()} for _ in range(args.rounds)]
        best = {name: min(times[name] for times in rounds) for name in calls}
        for name in list(calls)[1:-1]:
            print(f"| {tokens} | {name} | {best['q4_0'] / best[name]:.2f}x | {best['torch'] / best[name]:.2f}x |")


if __name__ == "__main__":
    main()
