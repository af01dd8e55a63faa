"""ggml's quantizers and CPU matmul, called in a build of llama.cpp or of ik_llama.cpp."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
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
    "backend_cpu_buffer_type": (pointer,),
    "backend_cpu_set_n_threads": (None, pointer, c_int),
    "backend_alloc_ctx_tensors_from_buft": (pointer, pointer, pointer),
    "backend_buffer_free": (None, pointer),
    "backend_supports_op": (c_bool, pointer, pointer),
    "backend_tensor_set": (None, pointer, pointer, c_size_t, c_size_t),
    "backend_tensor_get": (None, pointer, pointer, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, pointer, pointer),
}
_ignore_log = ctypes.CFUNCTYPE(None, c_int, c_char_p, pointer)(lambda *_: None)


class Ggml:
    """What the two projects' libraries have in common."""

    def __init__(self, library: Path, threads: int, more_signatures: dict[str, tuple]) -> None:
        self._library = ctypes.CDLL(str(library))
        for name, (result, *arguments) in (SIGNATURES | more_signatures).items():
            function = getattr(self._library, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self.backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.backend, threads)


class LlamaCpp(Ggml):
    def __init__(self, folder: Path, threads: int) -> None:
        signatures = {
            "backend_cpu_reg": (pointer,),
            "backend_get_device": (pointer, pointer),
            "backend_reg_get_proc_address": (pointer, pointer, c_char_p),
            "quantize_chunk": (c_size_t, c_int, pointer, pointer, c_int64, c_int64, c_int64, pointer),
            "log_set": (None, pointer, pointer),
        }
        super().__init__(folder / "libggml-cpu.so", threads, signatures)
        self.log_set(_ignore_log, None)
        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(pointer), pointer)(address)(self.backend_get_device(self.backend))
        self._buffer_types = [*itertools.takewhile(bool, extras), self.backend_cpu_buffer_type()]

    def hold(self, format: str, blocks: torch.Tensor, copies: int, stack: ExitStack) -> Iterator["GgmlWeights"]:
        """In each kind of buffer that takes this weight. All but the last repack it."""
        if format in ACTIVATION_QUANTIZERS:
            return
        for buffer_type in self._buffer_types:
            weights = GgmlWeights(self, format, blocks, copies, buffer_type, stack)
            if weights.is_supported():
                yield weights.filled()

    def quantize(self, weight: torch.Tensor, format: str, importance: torch.Tensor | None) -> torch.Tensor:
        """The blocks of a contiguous f32 matrix, on one thread."""
        info, (rows, columns) = gllm_ext.formats()[format], weight.shape
        blocks = torch.empty(rows, info.row_bytes(columns), dtype=torch.uint8)
        source, destination = pointer(weight.data_ptr()), pointer(blocks.data_ptr())
        if name := ACTIVATION_QUANTIZERS.get(format):
            getattr(self._library, name)(source, destination, c_int64(weight.numel()))
        else:
            if importance is None and format.startswith(("iq1", "iq2")):  # ggml aborts without one.
                importance = torch.ones(columns)
            imatrix = None if importance is None else importance.data_ptr()
            self.quantize_chunk(info.ggml_type, source, destination, 0, rows, columns, imatrix)
        return blocks


class IkLlamaCpp(Ggml):
    def __init__(self, folder: Path, threads: int) -> None:
        super().__init__(folder.parent / "ggml" / "src" / "libggml.so", threads, {})

    def hold(self, format: str, blocks: torch.Tensor, copies: int, stack: ExitStack) -> Iterator["GgmlWeights"]:
        """As in the file, and with its rows interleaved, as `-rtr` has it."""
        if format in (*ACTIVATION_QUANTIZERS, "fp8_e4m3", "tq1_0", "tq2_0", "q2_0", "nvfp4"):
            return
        plain, repacked = (
            GgmlWeights(self, format, blocks, copies, self.backend_cpu_buffer_type(), stack) for _ in range(2)
        )
        yield plain.filled()
        if self._library.iqk_repacked_type(pointer(plain.tensors[0])) != gllm_ext.formats()[format].ggml_type:
            for tensor in repacked.filled().tensors:
                self._library.iqk_repack_tensor(pointer(tensor))
            yield repacked


class GgmlWeights:
    """Copies of one weight, which live as long as `stack`."""

    def __init__(
        self, ggml: Ggml, format: str, blocks: torch.Tensor, copies: int, buffer_type: int, stack: ExitStack
    ) -> None:
        info = gllm_ext.formats()[format]
        self._ggml, self._blocks, self._stack, self._columns = ggml, blocks, stack, info.columns(blocks.shape[1])
        context = self._new_context()
        self.tensors = [ggml.new_tensor_2d(context, info.ggml_type, self._columns, len(blocks)) for _ in range(copies)]
        self._allocate(context, buffer_type)

    def is_supported(self) -> bool:
        return self._ggml.backend_supports_op(self._ggml.backend, self._products(1, 1)[2][0])

    def filled(self) -> "GgmlWeights":
        for tensor in self.tensors:
            self._ggml.backend_tensor_set(tensor, self._blocks.data_ptr(), 0, self._blocks.nbytes)
        return self

    def multiplier(self, x: torch.Tensor, copies: int) -> tuple[Callable[[], object], Callable[[], torch.Tensor]]:
        """One function that runs a graph of that many products, and one that reads the last result."""
        ggml = self._ggml
        context, activations, products = self._products(len(x), copies)
        ggml.backend_tensor_set(activations, x.data_ptr(), 0, x.nbytes)
        graph = ggml.new_graph(context)
        for product in products:
            ggml.build_forward_expand(graph, product)

        def run() -> None:
            if ggml.backend_graph_compute(ggml.backend, graph) != 0:
                raise RuntimeError("ggml failed to compute the graph")

        def result() -> torch.Tensor:
            out = torch.empty(len(x), len(self._blocks))
            ggml.backend_tensor_get(products[-1], out.data_ptr(), 0, out.nbytes)
            return out

        return run, result

    def _products(self, tokens: int, copies: int) -> tuple[int, int, list[int]]:
        context = self._new_context()
        activations = self._ggml.new_tensor_2d(context, F32, self._columns, tokens)
        products = [self._ggml.mul_mat(context, tensor, activations) for tensor in self.tensors[:copies]]
        self._allocate(context, self._ggml.backend_cpu_buffer_type())
        return context, activations, products

    def _new_context(self) -> int:
        context = self._ggml.init(InitParams(16 << 20, None, True))
        self._stack.callback(self._ggml.free, context)
        return context

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = self._ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        self._stack.callback(self._ggml.backend_buffer_free, buffer)
