"""Tabulates what the GEMMs take of an SM, by ptxas and by the planner. Run it with PYTHONPATH=tests, without a GPU."""

import argparse

from gllm_ext._backends.cuda import built_target
from gllm_ext._planner.occupancy import resident_blocks
from support.blocks import FORMATS
from support.cards import built_sms
from support.gemms import INPUTS, gemm_name, gemms, narrow_and_sparse_gemms
from support.machine_code import resources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", nargs="+", type=int, default=built_sms(), help="by default, all that are built in")
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="each with its 2:4 form, if it has one")
    parser.add_argument("--inputs", nargs="+", default=INPUTS)
    args = parser.parse_args()

    print(
        "| SM | format | input | tile | stages | registers (planned) | shared KiB | blocks an SM (planned) | spills |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    for sm in args.sm:
        target = built_target(sm, 0)
        used_by = {gemm_name(symbol): used for symbol, used in resources(sm).items()}
        wide = [gemm for format in args.formats for gemm in gemms(target, target.families[0], format)]
        for gemm in wide + narrow_and_sparse_gemms(target):
            if gemm.input in args.inputs and gemm.format.removesuffix(":2of4") in args.formats:
                used, tiling = used_by[gemm.name], gemm.tiling
                blocks, planned = (
                    resident_blocks(target.architecture, tiling.threads, registers, tiling.shared_bytes)
                    for registers in (used.registers, tiling.registers)
                )
                cells = [sm, f"`{gemm.format}`", gemm.input, f"{tiling.tokens}x{tiling.rows}"]
                cells += [tiling.stages, f"{used.registers} ({tiling.registers})", f"{tiling.shared_bytes / 1024:.1f}"]
                print("| " + " | ".join(map(str, [*cells, f"{blocks} ({planned})", used.stack_bytes])) + " |")


if __name__ == "__main__":
    main()
