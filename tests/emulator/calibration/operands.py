"""Random operands whose products are exact, stored as plain rows. Types have PTX's names."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "s32": np.int32,
    "s8": np.int8,
    "s4": np.int8,
}
SCALES = {"ue8m0": [0.5, 1, 2], "ue4m3": [0.5, 0.75, 1, 1.5]}
# The stored elements of A that share a scale.
SCALE_BLOCKS = {"ue8m0": 32, "ue4m3": 16}
# Several blocks, and enough steps along K to wrap a pipeline of three stages.
M, N, K = 256, 256, 512


def small_integers(rng, *shape):
    """Every input type holds these exactly, and no sum of their products is rounded, in whatever order."""
    return rng.integers(-4, 5, shape).astype(np.float64)


def pack_nibbles(codes):
    codes = codes.view(np.uint8) & 15
    return codes[:, ::2] | codes[:, 1::2] << 4


@dataclass
class Operand:
    values: np.ndarray
    stored: np.ndarray
    metadata: np.ndarray | None = None
    scales: np.ndarray | None = None


def random_operand(rng, rows, k, element, *, is_sparse=False):
    depth = k // 2 if is_sparse else k
    if element == "e2m1":
        codes = rng.integers(0, 16, (rows, depth), np.uint8).view(DTYPES[element])
    else:
        codes = small_integers(rng, rows, depth).astype(DTYPES[element])
    has_nibbles = element in ("e2m1", "s4")
    operand = Operand(codes.astype(np.float64), pack_nibbles(codes) if has_nibbles else codes)
    if is_sparse:
        together = 2 if has_nibbles else 1  # Nibbles are kept in pairs.
        groups = np.zeros((rows, k // (4 * together), 4, together))
        kept = np.sort(rng.random(groups.shape[:3]).argsort()[..., :2])
        np.put_along_axis(groups, kept[..., None], operand.values.reshape(rows, -1, 2, together), 2)
        operand.values = groups.reshape(rows, k)
        operand.metadata = pack_nibbles((kept[..., 0] | kept[..., 1] << 2).astype(np.uint8))
    return operand


def random_operands(shape, a_element, b_element, *, is_sparse=False, scale=None):
    """a[m, k] and b[n, k]. Only A can be sparse; both have scales, or neither."""
    rng = np.random.default_rng(0)
    m, n, k = shape
    operands = random_operand(rng, m, k, a_element, is_sparse=is_sparse), random_operand(rng, n, k, b_element)
    for operand in operands if scale else ():
        sharing = SCALE_BLOCKS[scale] * (2 if is_sparse else 1)
        scales = rng.choice(SCALES[scale], (len(operand.values), k // sharing))
        operand.values *= scales.repeat(sharing, 1)
        operand.scales = scales.astype(DTYPES[scale])
    return operands
