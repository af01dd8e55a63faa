"""Quantizes a matrix with error feedback, as GPTQ does, into ggml's block formats.

With H the second moments of a layer's inputs, an error E in the weight adds trace(E H E^T) to the outputs' squared
error. With H = R R^T and R upper triangular, column j of E R involves only the errors up to column j. So columns are
rounded in order, and each aims at the value that cancels what the earlier ones left there.
"""

import torch
from torch import Tensor

from gllm_ext import _native
from gllm_ext._formats.info import LAYOUTS, format_info
from gllm_ext._tensor.tensor import QuantizedTensor

_SPAN = _native.MAX_FEEDBACK  # The native quantizer handles feedback within so many columns, and torch between them.
_ROUNDING = 2e-4  # Adding this to the correlations' diagonal keeps them positive definite, despite rounding errors.
_SLAB_WEIGHTS = 1 << 24


def takes_feedback(format: str) -> bool:
    """nvfp4 needs a scale for the whole matrix first."""
    info = LAYOUTS.get(format)
    return info is not None and info.ggml_type is not None and info.block_size > 1 and format != "nvfp4"


class Feedback:
    """Holds the factors of one input's second moments. They serve every matrix that multiplies that input."""

    def __init__(self, moments: Tensor) -> None:
        """Uses up `moments`, whose diagonal must be positive."""
        self._rms = moments.diagonal().sqrt()
        # Correlations keep f32's precision, however much the columns' sizes differ.
        moments.div_(self._rms).div_(self._rms[:, None]).diagonal().fill_(1 + _ROUNDING)
        moments.copy_(moments.flip(0, 1))
        self._factor = moments.copy_(torch.linalg.cholesky(moments).flip(0, 1))
        self._spans = [slice(start, start + _SPAN) for start in range(0, len(moments), _SPAN)]
        for span in self._spans[1:]:  # Above the diagonal, the factor now turns errors into a span's corrections.
            above = self._factor[: span.start, span]
            above.copy_(torch.linalg.solve_triangular(self._factor[span, span], above, upper=True, left=False))
        self._within: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by the width of a step

    def quantize(self, weight: Tensor, format: str, importance: Tensor | None = None) -> QuantizedTensor:
        """Takes a weight on the CPU. Experts share the correlations, but each has its own row of `importance`."""
        info, columns = format_info(format), weight.shape[-1]
        matrices = weight.detach().reshape(-1, *weight.shape[-2:])
        sizes = self._rms.expand(len(matrices), -1)
        if importance is not None:
            sizes = (importance + 1e-3 * self._rms.square()).sqrt().expand(len(matrices), -1)
        blocks = torch.empty(*matrices.shape[:-1], info.row_bytes(columns), dtype=torch.uint8)
        rows = max(_SLAB_WEIGHTS // columns, 1)
        for matrix, rms, out in zip(matrices, sizes, blocks, strict=True):
            for slab, slab_out in zip(matrix.split(rows), out.split(rows), strict=True):
                self._quantize_rows(slab, rms, format, slab_out)
        return QuantizedTensor.from_blocks(blocks.view(*weight.shape[:-1], -1), format, dtype=weight.dtype)

    def _quantize_rows(self, weight: Tensor, rms: Tensor, format: str, out: Tensor) -> None:
        info, errors = format_info(format), torch.empty(weight.shape, dtype=torch.float32)
        # A grid's point is chosen for 8 columns at once, so there is no feedback among those.
        if (width := 8 if format_info(format)._has_grid else 1) not in self._within:
            self._within[width] = self._within_spans(width)
        for span, (variances, feedback) in zip(self._spans, self._within[width], strict=True):
            exact, size = weight[:, span].float(), rms[span]
            target = torch.addmm(exact, errors[:, : span.start], self._factor[: span.start, span] / size)
            blocks = out.new_empty(len(weight), info.row_bytes(len(size)))
            importance, scaled = variances * size.square(), (feedback * size[:, None] / size).contiguous()
            threads = torch.get_num_threads()
            _native.quantize_with_feedback(target, format, len(weight), len(size), importance, blocks, threads, scaled)
            errors[:, span] = (exact - QuantizedTensor.from_blocks(blocks, format).dequantize()) * size
            out[:, info.row_bytes(span.start) :][:, : blocks.shape[1]] = blocks

    def _within_spans(self, width: int) -> list[tuple[Tensor, Tensor]]:
        """Returns each column's variance given the later ones, and the feedback, for steps of `width` columns."""
        result = []
        for span in self._spans:
            factor = self._factor[span, span]
            steps = torch.arange(len(factor)) // width
            diagonal = factor * (steps[:, None] == steps)
            feedback = torch.linalg.solve_triangular(factor, diagonal, upper=True, left=False)
            result.append((diagonal.square().sum(1), feedback))
        return result
