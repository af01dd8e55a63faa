"""Tabulates what the GEMMs take of an SM, by ptxas and by the planner. Run it with PYTHONPATH=tests, without a GPU."""

import argparse

import torch

from gllm_ext._backends.cuda import built_target
from gllm_ext._planner.occupancy import resident_blocks
from support.blocks import FORMATS
from support.cards import built_sms
from support.gemms import gemm_name, gemms
from support.machine_code import resources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", nargs="+", type=int, default=built_sms(), help="by default, all that are built in")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--dtypes", nargs="+", default=["float16", "bfloat16", "float32"])
    args = parser.parse_args()

    print("| SM | format | type | tile | stages | registers (planned) | shared KiB | blocks an SM (planned) | spills |")
    print("|---|---|---|---|---|---|---|---|---|")
    for sm in args.sm:
        target = built_target(sm, 0)
        used_by = {gemm_name(symbol): used for symbol, used in resources(sm).items()}
        for format in args.formats:
            for gemm in gemms(target, target.families[0], format, [getattr(torch, name) for name in args.dtypes]):
                used, tiling = used_by[gemm.name], gemm.tiling
                blocks, planned = (
                    resident_blocks(target.architecture, tiling.threads, registers, tiling.shared_bytes)
                    for registers in (used.registers, tiling.registers)
                )
                cells = [sm, f"`{format}`", str(gemm.dtype).removeprefix("torch."), f"{tiling.tokens}x{tiling.rows}"]
                cells += [tiling.stages, f"{used.registers} ({tiling.registers})", f"{tiling.shared_bytes / 1024:.1f}"]
                print("| " + " | ".join(map(str, [*cells, f"{blocks} ({planned})", used.stack_bytes])) + " |")


if __name__ == "__main__":
    main()
