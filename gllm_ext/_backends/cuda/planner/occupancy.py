"""Computes how many blocks of a kernel fit on an SM at once, and how many it gets."""

from gllm_ext._backends.cuda.planner.architectures import Architecture

LANES = 32
_SCHEDULERS = 4  # Each has a quarter of the registers, and whole warps.
_REGISTER_UNIT = 256


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def resident_blocks(architecture: Architecture, threads: int, registers: int, smem_bytes: int) -> int:
    """`registers` are a thread's. With 0 blocks, the kernel cannot be launched."""
    warps = ceil_div(threads, LANES)
    warp_registers = round_up(registers * LANES, _REGISTER_UNIT)
    register_warps = architecture.registers_per_sm // _SCHEDULERS // warp_registers * _SCHEDULERS
    smem = round_up(smem_bytes + architecture.reserved_smem, 128 if architecture.reserved_smem else 256)
    by_smem = architecture.smem_per_sm // smem if smem else architecture.blocks_per_sm
    return min(architecture.blocks_per_sm, min(architecture.warps_per_sm, register_warps) // warps, by_smem)


def busiest_sm_blocks(architecture: Architecture, blocks: int, resident: int, cluster: int) -> int:
    """Returns how many of a grid's blocks the busiest SM runs, if `resident` fit on it at once.

    A cluster must lie within one GPC, so a large one leaves some SMs of each unused.
    """
    if cluster <= 2:
        return ceil_div(blocks, architecture.sm_count)
    room = [sum(sms * depth // cluster for sms in architecture.gpcs) * cluster for depth in range(resident + 1)]
    waves, rest = divmod(blocks, max(room[-1], 1))
    return waves * resident + next(depth for depth, fit in enumerate(room) if fit >= rest)
