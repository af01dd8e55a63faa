"""ggml's quantizers and CPU matmul, called in a build of llama.cpp. Weights are repacked as llama.cpp would do it."""

import ctypes
import itertools
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t
from ctypes import c_void_p as pointer
from pathlib import Path

import torch

import gllm_ext

F32 = 0
# ggml keeps these formats for activations, so ggml_quantize_chunk does not write them.
ACTIVATION_QUANTIZERS = {"q8_1": "quantize_row_q8_1_ref", "q8_k": "quantize_row_q8_K_ref"}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", pointer), ("no_alloc", c_bool))


SIGNATURES = {
    "init": (pointer, InitParams),
    "free": (None, pointer),
    "new_tensor_2d": (pointer, pointer, c_int, c_int64, c_int64),
    "mul_mat": (pointer, pointer, pointer, pointer),
    "new_graph": (pointer, pointer),
    "build_forward_expand": (None, pointer, pointer),
    "backend_cpu_init": (pointer,),
    "backend_cpu_reg": (pointer,),
    "backend_cpu_buffer_type": (pointer,),
    "backend_cpu_set_n_threads": (None, pointer, c_int),
    "backend_get_device": (pointer, pointer),
    "backend_reg_get_proc_address": (pointer, pointer, c_char_p),
    "backend_alloc_ctx_tensors_from_buft": (pointer, pointer, pointer),
    "backend_buffer_free": (None, pointer),
    "backend_supports_op": (c_bool, pointer, pointer),
    "backend_tensor_set": (None, pointer, pointer, c_size_t, c_size_t),
    "backend_tensor_get": (None, pointer, pointer, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, pointer, pointer),
    "quantize_chunk": (c_size_t, c_int, pointer, pointer, c_int64, c_int64, c_int64, pointer),
    "log_set": (None, pointer, pointer),
}
_ignore_log = ctypes.CFUNCTYPE(None, c_int, c_char_p, pointer)(lambda *_: None)


class Ggml:
    def __init__(self, folder: Path, threads: int) -> None:
        library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self._library = library
        self.log_set(_ignore_log, None)
        self.backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.backend, threads)

        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(pointer), pointer)(address)(self.backend_get_device(self.backend))
        self.buffer_types = [*itertools.takewhile(bool, extras), self.backend_cpu_buffer_type()]

    def quantize(self, weight: torch.Tensor, format: str, importance: torch.Tensor | None) -> torch.Tensor:
        """The blocks of a contiguous f32 matrix, on one thread."""
        info, (rows, columns) = gllm_ext.formats()[format], weight.shape
        blocks = torch.empty(rows, info.row_bytes(columns), dtype=torch.uint8)
        source, destination = pointer(weight.data_ptr()), pointer(blocks.data_ptr())
        if name := ACTIVATION_QUANTIZERS.get(format):
            getattr(self._library, name)(source, destination, c_int64(weight.numel()))
        else:
            imatrix = None if importance is None else importance.data_ptr()
            self.quantize_chunk(info.ggml_type, source, destination, 0, rows, columns, imatrix)
        return blocks


class GgmlProducts:
    """One graph that multiplies `x` by each of `copies` copies of a weight."""

    def __init__(self, ggml: Ggml, format: str, blocks: torch.Tensor, x: torch.Tensor, copies: int) -> None:
        self._ggml = ggml
        self._shape = len(x), len(blocks)
        for buffer_type in ggml.buffer_types:  # the first that takes this product, as in llama.cpp
            self._contexts = [ggml.init(InitParams(16 << 20, None, True)) for _ in range(2)]
            held, work = self._contexts
            kind = gllm_ext.formats()[format].ggml_type
            weights = [ggml.new_tensor_2d(held, kind, x.shape[1], len(blocks)) for _ in range(copies)]
            activations = ggml.new_tensor_2d(work, F32, x.shape[1], len(x))
            self._products = [ggml.mul_mat(work, weight, activations) for weight in weights]
            self._buffers = [
                ggml.backend_alloc_ctx_tensors_from_buft(held, buffer_type),
                ggml.backend_alloc_ctx_tensors_from_buft(work, ggml.backend_cpu_buffer_type()),
            ]
            if ggml.backend_supports_op(ggml.backend, self._products[0]):
                break
            self.close()
        for weight in weights:
            ggml.backend_tensor_set(weight, blocks.data_ptr(), 0, blocks.nbytes)
        ggml.backend_tensor_set(activations, x.data_ptr(), 0, x.nbytes)
        self._graph = ggml.new_graph(work)
        for product in self._products:
            ggml.build_forward_expand(self._graph, product)

    def run(self) -> None:
        if self._ggml.backend_graph_compute(self._ggml.backend, self._graph) != 0:
            raise RuntimeError("ggml failed to compute the graph")

    def result(self) -> torch.Tensor:
        out = torch.empty(self._shape)
        self._ggml.backend_tensor_get(self._products[-1], out.data_ptr(), 0, out.nbytes)
        return out

    def close(self) -> None:
        for buffer, context in zip(self._buffers, self._contexts, strict=True):
            self._ggml.backend_buffer_free(buffer)
            self._ggml.free(context)
