"""Runs a chosen GEMM kernel, in the place of the planner's."""

import contextlib
import re
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import gllm_ext
from gllm_ext import Plan, _native
from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.planner.plan import WEIGHT_ONLY_INPUTS
from gllm_ext._formats.layouts import value_layout
from support.blocks import FORMATS
from support.cards import MAIN_SM, EmulatedCard, RealCard

NARROW_INPUTS = ("int8", "int4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4", "nvfp4")
INPUTS = ("f16", "bf16", "tf32", *NARROW_INPUTS)  # in the kernels' order


@dataclass(frozen=True)
class Gemm:
    family: object
    format: str
    input: str
    tile_config: _native.TileConfig
    has_clusters: bool  # on its GPU

    def __repr__(self):
        config = self.tile_config
        return f"{self.family.name} {self.format} {self.input}, {config.tokens} tokens, {config.stages} stages"

    @property
    def dtype(self):
        """Of x. A narrow input takes any."""
        return {"f16": torch.float16, "bf16": torch.bfloat16}.get(self.input, torch.float32)

    @property
    def precision(self):
        return self.input if self.input in NARROW_INPUTS else "exact"

    @property
    def name(self):
        """What tells its code from any other's."""
        return (
            self.family.unit,
            self.format,
            self.input,
            None if self.family.unit == "tcgen05" else self.tile_config.tokens,
        )

    def cluster_size(self, parts):
        """Of the clusters that it can have with so many splits of K, or 1. Multicast needs pairs of row blocks."""
        if self.has_clusters and self.tile_config.can_reduce_in_cluster and parts > 1:
            return parts
        return 2 if self.tile_config.can_multicast else 1

    def chosen(self, parts=1, cluster=1):
        """A context in which every product takes this kernel."""
        tile = (self.tile_config.tokens, self.tile_config.rows, 0)
        choices = {"tile": tile, "stages": self.tile_config.stages, "split_k": parts, "cluster": cluster}
        choices |= {"input": self.input, "is_sparse": bool(value_layout(self.format))}
        plan = Plan("", "gemm", self.family.unit, 0, "", **choices, _family=self.family.name)
        return mock.patch.multiple(cuda, plan_for=lambda *_: plan, forced_path=lambda: plan.unit)

    def run(self, card, x, weight, bias=None, activation=None, parts=1, cluster=1):
        """In the emulator it also checks what was launched, and that no bank had a conflict."""
        options, unit = {"activation": activation, "precision": self.precision}, self.family.unit
        with self.chosen(parts, cluster):
            y = card.run(lambda *given: gllm_ext.linear(*given, **options), x, weight, bias)
        if hasattr(card, "gpu"):
            first = ["pack_activations"] if self.input in NARROW_INPUTS else ["tf32"] * (self.input == "tf32")
            has_reduce_pass = parts > 1 and cluster == 1
            names = first + [unit] + ["splitk_reduce"] * has_reduce_pass
            assert card.kernels()[-len(names) :] == [f"{name}_kernel" for name in names]
            launch = card.gpu.launches[-2 if has_reduce_pass else -1]
            assert gemm_name(launch.kernel) == self.name
            assert (launch.block[0], launch.shared_bytes) == (self.tile_config.threads, self.tile_config.shared_bytes)
            assert max(launch.cluster[0], 1) == cluster
            # tcgen05.cp's tile of scales leaves the 16 rows of a warp only 8 banks.
            is_excused = unit == "tcgen05" and self.input in ("mxfp8", "mxfp4", "nvfp4")
            assert launch.bank_conflicts == 0 or is_excused, self
            # The emulator does not miss the fence between reading a stage and letting TMA refill it.
            assert ("fence.proxy.async.shared::cta" in launch.opcodes) == self.family.is_persistent
        return y


class Loop:
    """A card and one of its main loops. An emulated one runs everything twice, with work done at issue and late."""

    def __init__(self, choice):
        self.is_real = str(choice).startswith("real")
        self.sm = MAIN_SM if choice == "wmma" else choice
        self.target = next(self.cards()).target
        unit = "wmma" if choice == "wmma" else str(choice).partition("-")[2]
        self.family = next((family for family in self.target.families if family.unit == unit), self.target.families[0])

    def cards(self, **options):
        if self.is_real:
            yield RealCard(**options)
        else:
            yield from (EmulatedCard(self.sm, late=late, seed=int(late), **options) for late in (False, True))


def loops_of(*sms):
    """Gives a test's `loop` these GPUs alone: emulated, and the real one if it is among them."""
    params = [pytest.param(sm, id=f"sm_{sm}") for sm in sms]
    if torch.cuda.is_available() and RealCard().target.architecture.sm in sms:
        params.append(pytest.param("real", marks=pytest.mark.gpu))
    return pytest.mark.parametrize("loop", params, indirect=True)


def _gemms(target, family, format, inputs):
    kept = value_layout(format)
    return [
        Gemm(family, format, input, tile_config, target.architecture.has_clusters)
        for input in inputs
        for tile_config in _native.gemm_tile_configs(family.name, kept or format, input, bool(kept))
        if tile_config.shared_bytes <= target.architecture.smem_per_block
    ]


def gemms(target, family, format, dtypes=None):
    """All with wide inputs that the GPU has room for."""
    return _gemms(target, family, format, [WEIGHT_ONLY_INPUTS[dtype] for dtype in dtypes or family.types])


def narrow_and_sparse_gemms(target):
    """Of the GPU's own unit, whose first family may have others that add inputs to it."""
    own = target.families[0]
    families = [own, *(family for family in target.families if family.unit == own.unit and not family.types)]
    layouts = dict.fromkeys(FORMATS, NARROW_INPUTS) | {
        layout: INPUTS for format in FORMATS if value_layout(layout := f"{format}:2of4")
    }
    return [gemm for family in families for pair in layouts.items() for gemm in _gemms(target, family, *pair)]


def one_of_each_input(target, wanted=lambda gemm: True):
    """Dense and 2:4, of the narrow and sparse kernels. It is the last format of each, since the richest come last."""
    chosen = filter(wanted, narrow_and_sparse_gemms(target))
    return list({(gemm.input, value_layout(gemm.format) is None): gemm for gemm in chosen}.values())


def distinct(kernels):
    return list({gemm.name: gemm for gemm in kernels}.values())


def distinct_kernels(target, family, format):
    return distinct(gemms(target, family, format))


def gemm_name(kernel):
    """As Gemm.name, from a kernel's C++ name; None for one that is no GEMM."""
    mode = r"(\d+)(?:, \S+Input\)(\d), (true|false))?"
    match = re.search(rf"\b(\w*mma|tcgen05)_kernel<(?:\S+Family\)\d, )?{mode}(?:, (\d+))?>", kernel)
    if match is None:
        return None
    layout = FORMATS[int(match[2])] + ":2of4" * (match[4] == "true")
    return match[1], layout, INPUTS[int(match[3] or 0)], match[5] and int(match[5])


@contextlib.contextmanager
def tf32_allowed():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
