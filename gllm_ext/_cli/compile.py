"""Fill the cache of CUDA kernels, for a model or for the common formats."""

import argparse
import time

import torch

from gllm_ext._backends.cuda import backend as cuda
from gllm_ext._backends.cuda.device import default_gpu_dtype, usable_gpus
from gllm_ext._backends.devices import device_info
from gllm_ext._backends.explain import parse_arch
from gllm_ext._cli.options import PRECISION_HELP, RECIPE_HELP, add_source_arguments, source_of
from gllm_ext._core.errors import DeviceNotFoundError
from gllm_ext._core.options import COMPUTE_DTYPES, check_precision
from gllm_ext._formats.layouts import possible_layouts
from gllm_ext._kernels.catalogue import COMMON_FORMATS, common_kernels, common_plan_kernels, plan_kernels
from gllm_ext._kernels.loader import Loader, cache_store
from gllm_ext._kernels.program import OLDEST_SM, target_of
from gllm_ext._models.load import formats_of_checkpoint
from gllm_ext._models.precompile import fill_cache, model_kernels, plan_traits

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in COMPUTE_DTYPES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, is_optional=True)
    parser.add_argument(
        "--arch", action="append", metavar="SM", help="a GPU such as sm_90; may be repeated (default: those at hand)"
    )
    group = parser.add_argument_group("how the model will be loaded")
    group.add_argument("--quantize", metavar="FORMAT", help=f"to {RECIPE_HELP}")
    group.add_argument("--dtype", choices=_DTYPES, help="(default: bfloat16, or float32 below sm_80)")
    group.add_argument("--precision", default="auto", help=PRECISION_HELP)


def run(arguments: argparse.Namespace) -> None:
    check_precision(arguments.precision)
    describes_model = arguments.gguf_file or arguments.revision or arguments.quantize or arguments.dtype
    if arguments.source is None and (describes_model or arguments.precision != "auto"):
        raise ValueError("--gguf-file, --revision, --quantize, --dtype and --precision need a SOURCE")
    sms = list(map(parse_arch, arguments.arch)) if arguments.arch else _sms_at_hand()
    if min(sms) < OLDEST_SM:
        raise ValueError(f"gllm_ext needs sm_{OLDEST_SM} or later, not sm_{min(sms)}")
    # Another machine has its own driver, and its install may have compiled nothing ahead of time.
    loader = Loader() if arguments.arch else cuda.loader()

    formats: dict[str, str | None] = {name: name for name in COMMON_FORMATS}
    config = None
    if arguments.source is not None:
        formats, config = formats_of_checkpoint(source_of(arguments), arguments.quantize)
    by_name = {name: None if format is None else possible_layouts(format) for name, format in formats.items()}
    layouts, native = {layout for own in by_name.values() for layout in own or ()}, cuda.native()
    for sm in dict.fromkeys(sms):
        if config is None:
            kernels = common_kernels(native, sm, layouts)
            kernels += common_plan_kernels(native, sm, layouts)
        else:
            dtype: torch.dtype = _DTYPES.get(arguments.dtype, default_gpu_dtype(sm))
            kernels = model_kernels(sm, layouts, [dtype], arguments.precision, config)
            if (traits := plan_traits(by_name, dtype, config)) is not None:
                kernels += plan_kernels(native, sm, traits)
        start = time.perf_counter()
        count = fill_cache(loader, sm, kernels, uses_package=not arguments.arch)
        seconds = time.perf_counter() - start
        print(f"{target_of(sm)}: compiled {count} kernels in {seconds:.1f} s; {len(kernels) - count} were ready")
    print(f"The cache is {cache_store().folder}")


def _sms_at_hand() -> list[int]:
    try:
        return [parse_arch(device_info(gpu).capability) for gpu in usable_gpus()]
    except DeviceNotFoundError as error:
        raise DeviceNotFoundError(f"{error}. Without a GPU, name one, as in --arch sm_90") from None
