"""Kernels that are known to work on Apple's GPUs must pass every check here, and give the right answers."""

import struct

import gguf
import numpy as np
import pytest
import torch

from metal_emulator import Fault, Gpu, builtins_not_in_peers, check_syntax, peers

pytestmark = pytest.mark.network

BITS = (2, 3, 4, 5, 6, 8)
MLX_KERNELS = {
    **{f"gemv_{bits}": f"affine_qmv_fast<float, 64, {bits}, false, false>" for bits in BITS},
    **{f"gemm_{bits}": f"affine_qmm_t<float, 64, {bits}, false, false, false>" for bits in (3, 4)},
}

# For each format, these are the rows of a simdgroup, and the offsets of the f16 scales in a block.
GGUF_FORMATS = {
    "q4_0": (4, [0]),
    "q8_0": (1, [0]),  # Its two simdgroups share two rows, and add their sums in threadgroup memory.
    "q4_K": (2, [0, 2]),
    "q6_K": (2, [208]),
    "iq4_xs": (2, [0]),  # Both simdgroups write the same table into threadgroup memory.
}


def mlx_text():
    return peers.mlx_shader(["steel/gemm/gemm.h", "quantized_utils.h", "quantized.h"], MLX_KERNELS)


def llama_cpp_gemv_text():
    return peers.llama_cpp_shader("mul_mv.metal", FC_mul_mv_nsg=2, FC_mul_mv_ne12=1, FC_mul_mv_r2=1, FC_mul_mv_r3=1)


def llama_cpp_gemm_text():
    constants = {f"FC_mul_mm_{name}": 1 for name in ("bc_out", "ne12", "ne13", "r2", "r3")}
    return peers.llama_cpp_shader("mul_mm.metal", **constants)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def mlx_problem(tokens, rows, columns, bits):
    """The tensors that MLX's kernels take first, and MLX's own answer on the CPU."""
    mx = pytest.importorskip("mlx.core")
    x = torch.randn(tokens, columns)
    weights = mx.quantize(mx.array(torch.randn(rows, columns).numpy()), group_size=64, bits=bits)
    expected = mx.quantized_matmul(mx.array(x.numpy()), *weights, transpose=True, group_size=64, bits=bits)
    *weights, expected = (torch.from_numpy(np.array(array)) for array in (*weights, expected))
    return [*weights, x, torch.full_like(expected, torch.nan)], expected


def run_mlx_gemm(text, bits):
    tensors, expected = mlx_problem(37, 40, 256, bits)
    name = f"gemm_{bits}"
    kernel = getattr(Gpu("random").compile_shader(peers.with_one_address_space(text), only=[name]), name)
    kernel(*tensors, 256, 40, 37, *[0] * 8, threads=(64, 4, 2), group_size=(32, 2, 2), arg_casts="int32")
    return tensors[-1], expected


@pytest.mark.parametrize("bits", BITS)
def test_mlx_gemv(bits):
    tensors, expected = mlx_problem(2, 16, 1024, bits)
    gpu = Gpu("random")
    library = gpu.compile_shader(peers.with_one_address_space(mlx_text()), only=[f"gemv_{each}" for each in BITS])
    kernel = getattr(library, f"gemv_{bits}")
    kernel(*tensors, 1024, 16, *[0] * 8, threads=(64, 4, 1), group_size=(32, 2, 1), arg_casts="int32")
    assert_close(tensors[-1], expected)
    assert gpu.launches[0].bytes_read[0] == 2 * tensors[0].nbytes  # Each token reads each weight once.


@pytest.mark.parametrize("bits", [3, 4])
def test_mlx_gemm(bits):
    assert_close(*run_mlx_gemm(mlx_text(), bits))


def test_mlx_gemm_races_without_its_barriers():
    with pytest.raises(Fault, match=r"race|unwritten"):
        run_mlx_gemm(mlx_text().replace("threadgroup_barrier(", "simdgroup_barrier("), 4)


def gguf_weights(name, rows, columns):
    """Random blocks with sane scales, and gguf-py's reading of them."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (rows * columns // block_size, block_bytes), dtype=torch.uint8)
    for offset in GGUF_FORMATS[name][1]:
        blocks[:, offset : offset + 2] = (torch.rand(len(blocks), 1) / 64).half().view(torch.uint8)
    packed = blocks.view(rows, -1)
    return packed, torch.from_numpy(gguf.dequantize(packed.numpy(), kind))


def structure(layout, *fields):
    return torch.frombuffer(bytearray(struct.pack(f"{layout}0Q", *fields)), dtype=torch.uint8)


def strides(matrix):
    """ggml's strides in bytes between rows, matrices and batches."""
    return matrix[0].nbytes, matrix.nbytes, matrix.nbytes


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_llama_cpp_gemv(name):
    rows, columns, group_rows = 16, 1024, 2 * GGUF_FORMATS[name][0]
    packed, dense = gguf_weights(name, rows, columns)
    x, out = torch.randn(1, columns), torch.full((1, rows), torch.nan)
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    operands = (columns, rows, 1, block_bytes, *strides(packed), columns, 1, 1, 4, *strides(x))
    args = structure("3i4Q3i4Q3i2h", *operands, rows, 1, group_rows, 1, 1)
    kernels = [f"kernel_mul_mv_{each}_f32" for each in GGUF_FORMATS]
    kernel = getattr(Gpu("random").compile_shader(llama_cpp_gemv_text(), only=kernels), f"kernel_mul_mv_{name}_f32")
    kernel(args, packed, x, out, threads=(32 * rows // group_rows, 2, 1), group_size=(32, 2, 1))
    assert_close(out, x @ dense.T)


def test_llama_cpp_gemm():
    tokens, rows, columns = 37, 72, 512
    packed, dense = gguf_weights("q4_K", rows, columns)
    x, out = torch.randn(tokens, columns), torch.full((tokens, rows), torch.nan)
    args = structure("2i3Qi4Q2i2h", columns, 1, *strides(packed), 1, 4, *strides(x), rows, tokens, 1, 1)
    library = Gpu("random").compile_shader(llama_cpp_gemm_text(), only=["kernel_mul_mm_q4_K_f32"])
    library.kernel_mul_mm_q4_K_f32(args, packed, x, out, threads=(256, 2, 1), group_size=(128, 1, 1))
    assert_close(out, x @ dense.T, tolerance=2e-3)  # The kernel rounds both operands to half.


@pytest.mark.parametrize("text", [mlx_text, llama_cpp_gemv_text, llama_cpp_gemm_text])
def test_the_syntax_pass_accepts_the_kernels_but_not_in_another_address_space(text):
    check_syntax(text())
    with pytest.raises(SyntaxError, match=r"address space|no matching"):
        check_syntax(text().replace("const device", "const threadgroup").replace("device const", "threadgroup const"))


def test_names_that_the_peers_do_not_use_are_found():
    text = """
    // A comment may say mutable.
    kernel void f(device packed_long3* out [[buffer(0)]], uint take_b [[dispatch_threads_per_threadgroup]]) {
      thread_local float low = simd_sum(precise::tanh(1.0f)) + __builtin_tgammaf(fast::log2(2.0f));
    }
    """
    unused = {"packed_long3", "dispatch_threads_per_threadgroup", "thread_local", "__builtin_tgammaf", "fast::log2"}
    assert builtins_not_in_peers(text) == unused
