"""Estimates each way to run a matmul with a roofline. tuning.py has the constants of the GEMMs and of cuBLAS."""

from collections.abc import Iterator

import torch

from gllm_ext import _native
from gllm_ext._backends.cuda.planner.architectures import WMMA, Architecture, Family, Target
from gllm_ext._backends.cuda.planner.occupancy import LANES, busiest_sm_blocks, ceil_div, resident_blocks
from gllm_ext._backends.cuda.planner.plan import MatmulProblem, Plan
from gllm_ext._backends.torch_gemm import CHUNK_BYTES
from gllm_ext._core.options import FORMAT_OF_DTYPE
from gllm_ext._formats.info import format_info

_LAUNCH_SECONDS = 2e-6
_ATTAINABLE = 0.9  # A kernel reaches this fraction of the memory's rate.
_IMPERFECT_OVERLAP = 0.1  # Each lesser limit adds this fraction of itself to the greatest.
# The next two rates are per SM and cycle.
_ISSUE_RATE = 96  # An SM issues this many thread instructions, of a possible 128.
_L2_BYTES = 40
_SCALING_INSTRUCTIONS = {torch.float16: 0.5, torch.bfloat16: 1.3, torch.float32: 3.5}
_LOW_PRECISION_INSTRUCTIONS = 0.5  # These only move codes about.
_MAX_SPLIT_K = 32
_MAX_SPLIT_K_WAVES = 3  # This also bounds the split-K workspace.


def _roofline(limits: dict[str, float], overlap: float = _IMPERFECT_OVERLAP) -> tuple[float, str]:
    bound = max(limits, key=limits.__getitem__)
    return limits[bound] + overlap * (sum(limits.values()) - limits[bound]), bound


def _bytes_per_weight(problem: MatmulProblem) -> float:
    return format_info(problem.format).bits_per_weight / 8


def _memory_seconds(
    gpu: Architecture, problem: MatmulProblem, bytes_per_weight: float, efficiency: float = _ATTAINABLE
) -> float:
    activations = problem.tokens * (problem.rows + problem.columns) * problem.dtype.itemsize
    return (problem.rows * problem.columns * bytes_per_weight + activations) / (gpu.bandwidth * efficiency)


def _occupancy(gpu: Architecture, blocks: int, threads: int) -> float:
    return blocks * threads / LANES / gpu.warps_per_sm


def gemv_instructions(gpu: Architecture, problem: MatmulProblem, unit: str) -> float:
    """Estimates the thread instructions per weight."""
    if format_info(problem.format).block_size == 1:
        return 1 + 1.5 * problem.tokens
    # The persistent GEMV's tokens share each MMA.
    if gpu.sm >= 80 and problem.dtype != torch.float32 and problem.tokens > 1:
        return _native.dequant_instructions(problem.format) + 1.3
    for_a_token = (4.5 if unit == "simt" else 0.8) + (0.4 if problem.dtype == torch.float32 else 0)
    return _native.dequant_instructions(problem.format) + for_a_token * problem.tokens


def gemm_instructions(problem: MatmulProblem, family: Family, config: "_native.TileConfig") -> float:
    """Estimates the thread instructions per weight. The zeros of a 2:4 weight count as weights."""
    token_bytes = config.tokens * config.x_block_bytes / config.x_block_columns
    multiplying = 0 if family.is_persistent else token_bytes / (32 if family is WMMA else 96)
    if problem.precision == "exact":
        dequantizing = _native.dequant_instructions(problem.value_format) + _SCALING_INSTRUCTIONS[problem.dtype]
        if config.defers_mantissas:  # It saves an FMA for each pair, and scales the accumulators once for 256 columns.
            dequantizing += config.tokens / _native.PACKED_TILE_COLUMNS - 0.5
    else:
        dequantizing = _LOW_PRECISION_INSTRUCTIONS
    stored = (dequantizing + family.tuning.loop_instructions) / (2 if problem.is_sparse else 1)
    return stored + multiplying + config.tokens * config.promotion_instructions


def quantize_seconds(gpu: Architecture, problem: MatmulProblem, out_bytes: float) -> float:
    """Estimates the pass that quantizes or converts x."""
    traffic = problem.tokens * problem.columns * (problem.dtype.itemsize + out_bytes)
    return _LAUNCH_SECONDS + traffic / (gpu.sm_count * _L2_BYTES * gpu.clock)


def tile_configs_of(family: Family, problem: MatmulProblem) -> list["_native.TileConfig"]:
    return _native.gemm_tile_configs(family.name, problem.value_format, problem.input, problem.is_sparse)


def gemv_plan(target: Target, problem: MatmulProblem) -> Plan:
    """More tokens than the kernel takes go through it in batches."""
    gpu = target.architecture
    tokens, batches = min(problem.tokens, _native.MAX_GEMV_TOKENS), ceil_div(problem.tokens, _native.MAX_GEMV_TOKENS)
    batch = MatmulProblem(problem.format, tokens, problem.rows, problem.columns, problem.dtype)
    operands = batch.format, FORMAT_OF_DTYPE[batch.dtype], tokens, batch.rows, batch.columns
    rows, threads, registers, smem_bytes = _native.gemv_shape(*operands, gpu.sm, gpu.sm_count, gpu.smem_per_block)
    is_dense = format_info(batch.format).block_size == 1
    unit = "simt" if is_dense or target.families == (WMMA,) else "mma"
    weights_per_sm = ceil_div(ceil_div(batch.rows, rows), gpu.sm_count) * rows * batch.columns
    seconds, bound = _roofline(
        {
            "memory": _memory_seconds(gpu, batch, _bytes_per_weight(batch)),
            "instructions": weights_per_sm * gemv_instructions(gpu, batch, unit) / _ISSUE_RATE / gpu.clock,
        }
    )
    blocks = resident_blocks(gpu, threads, registers, smem_bytes)
    return Plan(
        target.name,
        "gemv",
        unit,
        batches * (_LAUNCH_SECONDS + seconds),
        bound,
        tile=(tokens, rows, _native.PACKED_TILE_COLUMNS),
        stages=1,
        threads=threads,
        registers=registers,
        shared_bytes=smem_bytes,
        blocks_per_sm=blocks,
        occupancy=_occupancy(gpu, blocks, threads),
    )


def gemm_plans(target: Target, family: Family, problem: MatmulProblem) -> Iterator[Plan]:
    """Yields every tile, number of stages, split-K and cluster that the GPU has room for."""
    gpu, packed_tiles = target.architecture, ceil_div(problem.columns, _packed_tile_columns(problem))
    configs, has_clusters = tile_configs_of(family, problem), gpu.has_clusters and problem.allows_clusters
    # A tile that holds all the tokens reads each weight once. Up to 64 there always is one.
    fewest = min(problem.tokens, 64)
    enough = min((config.tokens for config in configs if config.tokens >= problem.tokens), default=problem.tokens)
    for config in configs:
        blocks = resident_blocks(gpu, config.threads, config.registers, config.shared_bytes)
        if blocks == 0 or not fewest <= config.tokens <= enough:
            continue
        row_blocks = ceil_div(problem.rows, config.rows)
        tiles = row_blocks * ceil_div(problem.tokens, config.tokens)
        max_split_k = max(1, min(_MAX_SPLIT_K, _MAX_SPLIT_K_WAVES * blocks * gpu.sm_count // tiles))
        for split_k in sorted(
            {ceil_div(packed_tiles, ceil_div(packed_tiles, wanted)) for wanted in range(1, max_split_k + 1)}
        ):
            for cluster in _cluster_sizes(config, row_blocks, split_k) if has_clusters else [1]:
                cost, bound = _gemm_cost(gpu, family, problem, config, blocks, tiles * split_k, split_k, cluster)
                yield Plan(
                    target.name,
                    f"gemm_{family.unit}",
                    family.unit,
                    cost,
                    bound,
                    tile=(config.tokens, config.rows, config.stage_x_blocks * config.x_block_columns),
                    stages=config.stages,
                    split_k=split_k,
                    cluster=cluster,
                    threads=config.threads,
                    registers=config.registers,
                    shared_bytes=config.shared_bytes,
                    blocks_per_sm=blocks,
                    occupancy=_occupancy(gpu, blocks, config.threads),
                    input=problem.input,
                    is_sparse=problem.is_sparse,
                    _family=family.name,
                )


def _cluster_sizes(config: "_native.TileConfig", row_blocks: int, split_k: int) -> list[int]:
    """A cluster either adds up the splits of one tile, or multicasts x to two tiles."""
    if config.can_reduce_in_cluster and split_k > 1:
        return [1, split_k] if split_k <= _native.MAX_CLUSTER_BLOCKS else [1]
    return [1, 2] if config.can_multicast and row_blocks % 2 == 0 else [1]


def _packed_tile_columns(problem: MatmulProblem) -> int:
    return _native.PACKED_TILE_COLUMNS * (2 if problem.is_sparse else 1)


def _gemm_cost(
    gpu: Architecture,
    family: Family,
    problem: MatmulProblem,
    config: "_native.TileConfig",
    blocks: int,
    work_tiles: int,
    split_k: int,
    cluster: int,
) -> tuple[float, str]:
    """The busiest SM decides the time."""
    tuning, reduces_in_cluster = family.tuning, config.can_reduce_in_cluster and split_k > 1 and cluster > 1
    multicast = 1 if reduces_in_cluster else cluster
    size, tiles_per_sm = (
        config.x_block_bytes / config.x_block_columns,
        busiest_sm_blocks(gpu, work_tiles, blocks, cluster),
    )
    tile_columns = ceil_div(ceil_div(problem.columns, _packed_tile_columns(problem)), split_k) * _packed_tile_columns(
        problem
    )
    columns, tokens = tiles_per_sm * tile_columns, min(config.tokens, problem.tokens)
    weights = columns * config.rows
    # A persistent kernel has a deeper pipeline for its weights, and finds its activations in L2.
    k_blocks_ahead = 2 * config.stages * config.stage_x_blocks if family.is_persistent else config.stages - 1
    round_trips = ceil_div(tiles_per_sm, blocks) * tile_columns / config.x_block_columns / k_blocks_ahead
    rate = gpu.rate(family, problem.input, problem.is_sparse) * tuning.tensor_efficiency
    issue_rate = tuning.shared_issue_rate if min(blocks, tiles_per_sm) > 1 else tuning.issue_rate
    cycles = {
        "tensor cores": weights * config.tokens / rate,
        "instructions": weights * gemm_instructions(problem, family, config) / issue_rate,
        "L2": (weights * _bytes_per_weight(problem) + columns * tokens * size / multicast) / tuning.l2_bytes,
        "latency": round_trips * tuning.latency_cycles,
    }
    limits = {name: count / gpu.clock for name, count in cycles.items()}
    limits["memory"] = _memory_seconds(gpu, problem, _bytes_per_weight(problem), tuning.memory_efficiency)
    seconds, bound = _roofline(limits, tuning.imperfect_overlap)
    seconds = tuning.launch_seconds + seconds * (tuning.multicast_slowdown if multicast > 1 else 1)

    exposed_epilogues = 1 if family.unit == "tcgen05" and not config.promotion_instructions else tiles_per_sm
    outputs = exposed_epilogues * config.rows * tokens
    if reduces_in_cluster:
        seconds += tuning.cluster_seconds + outputs / tuning.cluster_outputs / gpu.clock
    else:
        seconds += outputs / tuning.outputs_stored / gpu.clock
    if split_k > 1 and not reduces_in_cluster:
        partial_bytes = 2 * split_k * problem.tokens * problem.rows * 4
        seconds += tuning.reduce_launch_seconds + partial_bytes / (gpu.sm_count * tuning.reduce_bytes * gpu.clock)
    if problem.input not in ("f16", "bf16"):
        seconds += quantize_seconds(gpu, problem, size)
    return seconds, bound


def cublas_plan(target: Target, problem: MatmulProblem, on_tensor_cores: bool) -> Plan:
    """Off the tensor cores, everything is first widened to f32."""
    gpu, tuning = target.architecture, target.families[0].tuning
    dtype = problem.dtype if on_tensor_cores else torch.float32
    rate = gpu.tensor_rate * 2 / dtype.itemsize if on_tensor_cores else gpu.simt_rate
    multiply_adds = problem.tokens * problem.rows * problem.columns
    seconds, bound = _roofline(
        {
            "memory": _memory_seconds(gpu, problem, dtype.itemsize),
            "tensor cores" if on_tensor_cores else "instructions": multiply_adds
            / (rate * tuning.cublas_efficiency * gpu.sm_count * gpu.clock),
        }
    )
    unit = gpu.families[0].unit if on_tensor_cores else "simt"
    if problem.format == FORMAT_OF_DTYPE[dtype]:
        return Plan(target.name, "cublas", unit, _LAUNCH_SECONDS + seconds, bound)
    chunks = ceil_div(problem.rows * problem.columns * dtype.itemsize, CHUNK_BYTES)
    dequantize_bytes = problem.rows * problem.columns * (_bytes_per_weight(problem) + dtype.itemsize)
    seconds += 2 * chunks * _LAUNCH_SECONDS + dequantize_bytes / (gpu.bandwidth * tuning.dequantize_efficiency)
    return Plan(target.name, "dequantize_cublas", unit, seconds, bound)
