from collections.abc import Callable, Sequence

from torch import Tensor

MAX_FEEDBACK: int

def formats() -> list[tuple[str, int, int, int, int, bool]]: ...
def describe_format(layout: str, /) -> tuple[dict[str, int], list[int], list[tuple[int, int, list[int]]]]: ...
def isas() -> dict[str, bool]: ...
def isa_name() -> str: ...
def check_memory(*arguments: object) -> None: ...
def packed_bytes(format: str, rows: int, columns: int, /) -> int: ...
def pack(blocks: Tensor, packed: Tensor, format: str, rows: int, columns: int, threads: int, /) -> None: ...
def find_non_finite_scale(blocks: Tensor, format: str, /) -> int: ...
def ask_for_huge_pages(packed: Tensor, /) -> None: ...
def unpack(packed: Tensor, format: str, rows: int, columns: int, blocks: Tensor, threads: int, /) -> None: ...
def normalize_importance(importance: Tensor, out: Tensor, /) -> None: ...
def quantize(
    weight: Tensor, format: str, rows: int, columns: int, importance: Tensor | None, blocks: Tensor, threads: int, /
) -> None: ...
def quantize_with_feedback(
    weight: Tensor,
    format: str,
    rows: int,
    columns: int,
    importance: Tensor,
    blocks: Tensor,
    threads: int,
    feedback: Tensor,
    /,
) -> None: ...
def rescale_blocks(blocks: Tensor, format: str, factor: float, /) -> None: ...
def quantize_groups(
    weight: Tensor,
    format: str,
    rows: int,
    columns: int,
    group_size: int,
    importance: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    threads: int,
    /,
) -> None: ...
def dequantize_rows(
    packed: Tensor, format: str, rows: int, columns: int, indices: Tensor | None, out: Tensor, threads: int, /
) -> None: ...
def linear(
    x: Tensor,
    packed: Tensor,
    format: str,
    rows: int,
    columns: int,
    bias: Tensor | None,
    activation: str | None,
    precision: str,
    out: Tensor,
    threads: int,
    /,
) -> None: ...
def transposed_linear(
    x: Tensor, packed: Tensor, format: str, rows: int, columns: int, out: Tensor, threads: int, /
) -> None: ...
def metadata_bytes(rows: int, columns: int, /) -> int: ...
def pack_metadata(nibbles: Tensor, packed: Tensor, rows: int, columns: int, threads: int, /) -> None: ...
def unpack_metadata(packed: Tensor, rows: int, columns: int, nibbles: Tensor, threads: int, /) -> None: ...

# These take a 2:4 weight's bytes, the layout of its compressed values, and its size with the zeros.
dequantize_sparse_rows = dequantize_rows
sparse_linear = linear

def grouped_linear(
    x: Tensor,
    packed: Tensor,
    format: str,
    experts: int,
    rows: int,
    columns: int,
    ids: Tensor,
    repeats: int,
    precision: str,
    out: Tensor,
    threads: int,
    /,
) -> None: ...
def activation_group_size(precision: str, format: str, is_sparse: bool, /) -> int: ...
def quantize_activations(
    x: Tensor, columns: int, precision: str, group_size: int, out: Tensor, threads: int, /
) -> None: ...
def dequantize_lut(
    packed: Tensor, bits: int, rows: int, columns: int, indices: Tensor | None, first: int, out: Tensor, threads: int, /
) -> None: ...
def lut_gemv(
    x: Tensor,
    packed: Tensor,
    bits: int,
    rows: int,
    columns: int,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor,
    threads: int,
    /,
) -> None: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key_lengths: Tensor | None,
    causal: bool,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    out: Tensor,
    threads: int,
    /,
) -> None: ...
def elementwise(function: str, a: Tensor, b: Tensor | None, factor: float, out: Tensor, threads: int, /) -> None: ...
def reduce(reduction: str, a: Tensor, b: Tensor | None, out: Tensor, threads: int, /) -> None: ...
def softmax(x: Tensor, out: Tensor, threads: int, /) -> None: ...
def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    is_centered: bool,
    out: Tensor,
    sum: Tensor | None,
    threads: int,
    /,
) -> None: ...
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    scale: float,
    l2_norm: bool,
    out: Tensor,
    final_state: Tensor,
    threads: int,
    /,
) -> None: ...
def ssm_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    state: Tensor | None,
    out: Tensor,
    final_state: Tensor,
    threads: int,
    /,
) -> None: ...
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    has_silu: bool,
    dilation: int,
    out: Tensor,
    final_state: Tensor,
    threads: int,
    /,
) -> None: ...
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    offset: int,
    interleaved: bool,
    out: Tensor,
    threads: int,
    /,
) -> None: ...

MAX_CLUSTER_BLOCKS: int
MAX_GEMV_TOKENS: int
PACKED_TILE_COLUMNS: int
TOKEN_MULTIPLE: int

class TileConfig:
    tokens: int
    rows: int
    threads: int
    registers: int
    stages: int
    shared_bytes: int
    blocks_per_sm: int
    stage_x_blocks: int
    can_multicast: bool
    can_reduce_in_cluster: bool
    defers_mantissas: bool
    x_block_columns: int
    x_block_bytes: int
    promotion_instructions: float

def gemm_tile_configs(family: str, format: str, input: str, is_sparse: bool, /) -> list[TileConfig]: ...
def gemv_shape(
    format: str, type: str, tokens: int, rows: int, columns: int, sm: int, sm_count: int, max_smem_bytes: int, /
) -> tuple[int, int, int, int]: ...
def dequant_instructions(format: str, /) -> float: ...

TILE_ROWS: int
PAGE_TOKENS: int
MAX_STEP_TOKENS: int

def build_plan(
    widths: Sequence[int], kv_layers: Sequence[Sequence[int]], operators: Sequence[tuple[str, Sequence[object]]], /
) -> object: ...
def bind_plan(
    plan: object, tensors: Sequence[Tensor], call_module: Callable[[int, memoryview, memoryview], None], /
) -> object: ...
def run_step(
    bound_plan: object,
    inputs: Tensor,
    segments: Sequence[Sequence[int]],
    rope_tables: Sequence[tuple[Tensor, Tensor]],
    pools: Sequence[Tensor],
    table_of_layer: Sequence[int],
    page_tables: Sequence[Sequence[Sequence[int]]],
    out: Tensor,
    threads: int,
    states: Sequence[tuple[Sequence[Tensor], Tensor | None, Tensor | None]],
    transitions: Sequence[tuple[int, int]],
    further_inputs: Sequence[Tensor],
    /,
) -> int | None: ...
def append_kv(keys: Tensor, values: Tensor | None, slots: Tensor, pool: Tensor, /) -> bool: ...
def paged_attention(
    q: Tensor,
    pool: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    cu_seqlens: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    value_dim: int,
    out: Tensor,
    threads: int,
    /,
) -> None: ...
def penalize_repetition(logits: Tensor, history: Tensor, starts: Sequence[int], penalty: float, /) -> None: ...
def argmax(logits: Tensor, /) -> list[int]: ...
def sample(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, uniforms: Sequence[float], /
) -> list[int | None]: ...
