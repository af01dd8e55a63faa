"""Counts what every CUDA kernel executes, moves and takes of an SM. Run it with PYTHONPATH=tests; it needs no GPU."""

import argparse
import re
import sys

from gllm_ext._backends.cuda import built_target
from gllm_ext._planner.occupancy import LANES, ceil_div, resident_blocks
from support import census
from support.cards import built_sms
from support.machine_code import Resources, main_loops, resources

HEADINGS = ["Kernel", "Case", "PTX", "Loop", "Main bytes", "All bytes", "Conflicts", "Registers", "Shared KiB", "Warps"]
LOOPS = ("one_token", "mma", "wgmma")  # in which the warps that multiply also decode, a panel at a time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", nargs="+", type=int, default=built_sms(), choices=built_sms(), help="all by default")
    parser.add_argument(
        "--formats",
        nargs="+",
        default=census.ALL_FORMATS,
        choices=census.ALL_FORMATS,
        metavar="LAYOUT",
        help="leaves out the kernels that are compiled for other layouts",
    )
    args = parser.parse_args()
    if not args.sm:
        parser.error("gllm_ext was built without CUDA kernels")
    if left_out := [f"sm_{sm}: {kernel}" for sm in args.sm for kernel in tabulate(sm, args.formats)]:
        sys.exit("\n".join(["tests/support/census.py has no case for these kernels:", *left_out]))


def tabulate(sm: int, formats: list[str]) -> list[str]:
    """Prints the tables, and returns the module's kernels that they miss."""
    used_by, counted = resources(sm), set()
    print(f"# sm_{sm}, emulated and compiled; docs/counts.md explains the columns")
    for title, cases in census.all_cases(sm, formats).items():
        counts = [census.count(sm, case) for case in cases]
        counted |= {count.launch.kernel for count in counts}
        symbols = [used_by[count.launch.kernel].symbol for count in counts if count.case.kernel in LOOPS]
        loops = main_loops(sm, symbols) if symbols else {}
        print(f"\n## {title}\n\n| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
        for count in counts:
            used = used_by[count.launch.kernel]
            print(f"| {' | '.join(cells(sm, count, used, loops.get(used.symbol)))} |", flush=True)
    print(f"\n{len(counted)} of the {len(used_by)} kernels for sm_{sm} are in these tables.\n")
    wanted = (kernel for kernel in used_by.keys() - counted if census.format_of(kernel) in (None, *formats))
    return sorted(kernel for kernel in wanted if not any(re.search(it, kernel) for it in census.unreachable(sm)))


def cells(sm: int, count: census.Count, used: Resources, loop: list[str] | None) -> list[str]:
    gpu, launch = built_target(sm, 1).architecture, count.launch
    # From SM90, ptxas's figure includes what the system reserves.
    static = max(used.static_shared_bytes - gpu.reserved_shared * (sm >= 90), 0)
    threads, shared = launch.block[0], max(launch.shared_bytes, static)
    warps = resident_blocks(gpu, threads, used.registers, shared) * ceil_div(threads, LANES)
    return [
        count.case.kernel,
        count.case.name,
        f"{count.instructions:.2f}",
        f"{len(loop) / count.case.loop_weights:.2f}" if loop else "",
        f"{count.main_traffic:.2f}x" if count.main_traffic else "",
        f"{count.all_traffic:.2f}x",
        f"{count.conflicts:.3g}",
        str(used.registers) + (" and a stack" if used.stack_bytes else ""),
        f"{shared / 1024:.1f}",
        f"{warps} of {gpu.warps_per_sm}",
    ]


if __name__ == "__main__":
    main()
