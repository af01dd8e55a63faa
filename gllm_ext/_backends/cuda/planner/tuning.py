"""Holds the constants of the GEMM's cost model. benchmarks/fit_planner.py fits them to a GPU's times."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Rates are per SM and cycle. The defaults are guesses, for the main loops that have not been timed."""

    tensor_efficiency: float  # The main loop reaches this fraction of the tensor cores' rate.
    cublas_efficiency: float = 0.9
    memory_efficiency: float = 0.9
    dequantize_efficiency: float = 0.9  # Dequantizing for cuBLAS reaches this fraction of the memory's rate.
    imperfect_overlap: float = 0.1  # Each lesser limit adds this fraction of itself to the greatest.
    issue_rate: float = 96  # One block issues this many thread instructions, of a possible 128.
    shared_issue_rate: float = 96  # Several blocks on an SM issue this many together.
    loop_instructions: float = 1.5  # Barriers, cursors and descriptors take this many for each weight.
    l2_bytes: float = 40
    latency_cycles: float = 800  # A load from a busy memory takes this long.
    outputs_stored: float = 12
    launch_seconds: float = 2e-6
    reduce_launch_seconds: float = 2e-6  # This and the next are for the second kernel of split-K.
    reduce_bytes: float = 40
    cluster_seconds: float = 1e-6  # This and the next are for split-K within a cluster.
    cluster_outputs: float = 6
    multicast_slowdown: float = 1.0  # Blocks that share their stages also wait for each other.


# These were fitted to an H100 SXM with one block on each SM, and without the epilogues that use TMA or a cluster.
# The constants for those three, and for cuBLAS, are estimates.
H100 = Tuning(
    tensor_efficiency=0.897,
    cublas_efficiency=0.74,
    memory_efficiency=0.762,
    imperfect_overlap=0.19,
    issue_rate=97.7,
    shared_issue_rate=120,
    loop_instructions=1.94,
    l2_bytes=43.7,
    latency_cycles=793,
    outputs_stored=18,
    launch_seconds=2.11e-6,
    reduce_launch_seconds=1.99e-6,
    reduce_bytes=20.3,
    multicast_slowdown=1.07,
)
