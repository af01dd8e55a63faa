from collections.abc import Callable, Sequence

from torch import Tensor

ADDRESS_WORDS: int
ALIGNMENT: int
LARGE_HEAD_SPLIT_KV_FLOATS: int
MAX_SMALL_HEAD_DIM: int
REDUCE_CHUNK: int
SPLIT_KV_FLOATS: int

# These are a GEMM's family, input, whether its weight is 2:4, a tile's tokens, stages, split-K, cluster, SMs, and PDL.
_Choices = tuple[str, str, bool, int, int, int, int, int, bool]
# These are a kernel's source, expression and signature.
_Kernel = tuple[str, str, str]
# csrc/bindings/cuda names the fields of these.
_PlanTraits = tuple[Sequence[tuple[Sequence[str], bool]], str, str, int, bool]
_Norm = tuple[Tensor, float, float] | None
_AddNorm = tuple[Tensor, Tensor | None, _Norm, Tensor | None, _Norm, Tensor]
_Matrix = tuple[Tensor, str | None, int, int, Tensor, Tensor | None, Tensor, float]
_Layer = tuple[int, int, int, int, str, float, float]
_Routing = tuple[bool, bool, float, float, Tensor | None, int, int, Tensor | None]
_State = tuple[Tensor, int, Tensor]
_Segments = tuple[Tensor, int]
_Appended = tuple[Tensor, Tensor | None, _Norm, _Norm]

def send_cpu_tensors_to(device: int, stream: int, /) -> None: ...
def connect(find_code: Callable[[_Kernel, int, bool], tuple[bytes, str]], /) -> None: ...
def list_kernels(sm: int, /) -> list[tuple[_Kernel, str, str, int]]: ...
def load_kernels(tensor: Tensor, expressions: set[str], /) -> None: ...
def list_plan_kernels(sm: int, traits: _PlanTraits, /) -> list[_Kernel]: ...
def load_plan_kernels(tensor: Tensor, traits: _PlanTraits, /) -> None: ...
def driver_version() -> int: ...
def device_count() -> int: ...
def create_stream(tensor: Tensor, /) -> int: ...
def describe_device(packed: Tensor, /) -> tuple[int, int]: ...
def packed_bytes(format: str, rows: int, columns: int, /) -> int: ...
def dense_pitch(format: str, columns: int, /) -> int | None: ...
def repack(blocks: Tensor, packed: Tensor, format: str, rows: int, columns: int, is_packing: bool, /) -> None: ...
def dequantize_rows(
    packed: Tensor, format: str, rows: int, columns: int, indices: Tensor | None, first: int, out: Tensor, /
) -> None: ...
def dequantize_sparse_rows(
    packed: Tensor,
    value_format: str,
    rows: int,
    columns: int,
    indices: Tensor | None,
    first: int,
    out: Tensor,
    workspace: Tensor,
    /,
) -> None: ...
def dequantize_lut(
    packed: Tensor, bits: int, rows: int, columns: int, indices: Tensor | None, first: int, out: Tensor, /
) -> None: ...
def quantize(
    weight: Tensor,
    format: str,
    rows: int,
    columns: int,
    importance: Tensor | None,
    blocks: Tensor,
    first_bad: Tensor,
    /,
) -> None: ...
def quantization_workspace(rows: int, columns: int, group_size: int, /) -> int: ...
def quantize_groups(
    weight: Tensor,
    format: str,
    rows: int,
    columns: int,
    group_size: int,
    importance: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    workspace: Tensor | None,
    first_bad: Tensor,
    /,
) -> None: ...
def quantize_activations(x: Tensor, columns: int, precision: str, group_size: int, out: Tensor, /) -> None: ...
def gemv(
    x: Tensor,
    packed: Tensor,
    format: str,
    rows: int,
    columns: int,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor,
    /,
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
    /,
) -> None: ...
def gemm_workspace(tokens: int, format: str, rows: int, columns: int, choices: _Choices, /) -> int: ...
def gemm(
    x: Tensor,
    packed: Tensor,
    format: str,
    rows: int,
    columns: int,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor,
    workspace: Tensor | None,
    choices: _Choices,
    /,
) -> None: ...
def grouped_matmul(
    x: Tensor,
    packed: Tensor,
    format: str,
    experts: int,
    rows: int,
    columns: int,
    expert_ids: Tensor,
    tile_tokens: int,
    out: Tensor,
    workspace: Tensor | None,
    choices: _Choices | None,
    /,
) -> None: ...
def attention_workspace(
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
    /,
) -> int: ...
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
    workspace: Tensor | None,
    use_pdl: bool,
    /,
) -> None: ...
def elementwise(function: str, a: Tensor, b: Tensor | None, factor: float, out: Tensor, /) -> None: ...
def reduce(reduction: str, a: Tensor, b: Tensor | None, out: Tensor, workspace: Tensor | None, /) -> None: ...
def softmax(x: Tensor, out: Tensor, /) -> None: ...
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
    /,
) -> None: ...
def rope(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, offset: int, interleaved: bool, out: Tensor, /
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
    /,
) -> None: ...
def add_norm(call: _AddNorm, use_pdl: bool, /) -> None: ...
def joined_gemv(
    matrices: Sequence[_Matrix],
    gate: str | None,
    accumulates: bool,
    experts: tuple[Tensor, int] | None,
    deferred: tuple[Tensor, int, float] | None,
    folded: tuple[Tensor, _Norm, Tensor, Tensor] | None,
    tail: tuple[_AddNorm, Tensor] | None,
    use_pdl: bool,
    /,
) -> None: ...
def layer_addresses(
    pool: Tensor, table: Tensor, cos: Tensor, sin: Tensor, layer: _Layer, /, value_dim: int = 0
) -> list[int]: ...
def rope_append(
    q: Tensor,
    layer: _Layer,
    segments: _Segments,
    addresses: Tensor,
    appended: _Appended,
    use_pdl: bool,
    /,
    value_dim: int = 0,
) -> None: ...
def paged_decode(
    q: Tensor,
    layer: _Layer,
    segments: _Segments,
    addresses: Tensor,
    appended: _Appended | None,
    out: Tensor,
    states: Tensor,
    counters: Tensor,
    use_pdl: bool,
    /,
    sinks: Tensor | None = None,
    value_dim: int = 0,
) -> None: ...
def has_paged_prefill(type: str, head_dim: int, queries: int, sm: int, /) -> bool: ...
def paged_prefill(
    q: Tensor,
    layer: _Layer,
    segments: _Segments,
    pool: Tensor,
    table: Tensor,
    out: Tensor,
    use_pdl: bool,
    /,
    sinks: Tensor | None = None,
    value_dim: int = 0,
) -> None: ...
def gate(
    function: str,
    gate: Tensor,
    up: Tensor | None,
    addend: Tensor | None,
    out_scale: Tensor | None,
    out: Tensor,
    scales: tuple[float, float],
    biases: tuple[Tensor, int, Tensor | None, Tensor | None] | None,
    clamped: tuple[float, float] | None,
    use_pdl: bool,
    /,
) -> None: ...
def group_norm(
    x: Tensor,
    size: int,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    function: str,
    gate: Tensor | None,
    out: Tensor,
    use_pdl: bool,
    /,
) -> None: ...
def copy_heads(whole: Tensor, heads: int, parts: Sequence[Tensor], joins: bool, use_pdl: bool, /) -> None: ...
def rope_addresses(cos: Tensor, sin: Tensor, head_dim: int, /) -> list[int]: ...
def rotate_heads(
    x: Tensor, head_dim: int, deinterleaves: bool, norm: _Norm, segments: Tensor, addresses: Tensor, use_pdl: bool, /
) -> None: ...
def state_addresses(record: Tensor | None, versions: Sequence[Tensor], floats: int, /) -> list[int]: ...
def conv_step(
    x: Tensor,
    before: Tensor | None,
    after: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    sizes: tuple[int, int, int],
    has_silu: bool,
    rounding: str,
    state: _State,
    out: Tensor,
    use_pdl: bool,
    /,
) -> None: ...
def delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    key_heads: int,
    a_log: Tensor,
    dt_bias: Tensor,
    state: _State,
    out: Tensor,
    use_pdl: bool,
    /,
) -> None: ...
def sort_choices(
    ids: Tensor,
    experts: int,
    top_k: int,
    tile_tokens: int,
    expert_of_row: Tensor,
    token_of_row: Tensor,
    row_of_choice: Tensor,
    use_pdl: bool,
    /,
) -> None: ...
def route_experts(logits: Tensor, routing: _Routing, ids: Tensor, weights: Tensor, use_pdl: bool, /) -> None: ...
def sample(
    logits: Tensor,
    settings: Tensor,
    uniforms: Tensor,
    flags: Tensor,
    scores: Tensor,
    picked: Tensor,
    next_ids: Tensor,
    use_pdl: bool,
    /,
) -> None: ...
