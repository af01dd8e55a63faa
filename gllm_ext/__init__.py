"""Quantized LLM weights that stay packed inside ordinary PyTorch models."""

import pkgutil as _pkgutil
import typing as _typing

# In a checkout's root this folder shadows the installed package, which is the one that holds the native module.
__path__ = _pkgutil.extend_path(__path__, __name__)

from gllm_ext import _migrations, nn, ops, sparse
from gllm_ext._backends.cuda.headers import include_dir
from gllm_ext._backends.cuda.planner import Plan
from gllm_ext._backends.devices import DeviceInfo, device_info
from gllm_ext._backends.explain import explain
from gllm_ext._checkpoints import load_gguf
from gllm_ext._core.errors import CompilerError, DeviceNotFoundError, DriverError, Error, FormatError, KernelLaunchError
from gllm_ext._formats.info import FormatInfo, formats
from gllm_ext._models.calibration import calibrate
from gllm_ext._models.extra import require_extra as _require_extra
from gllm_ext._models.hf.quantize import quantize_model
from gllm_ext._models.hf.registration import register_when_imported as _register_when_imported
from gllm_ext._models.importance import Importance
from gllm_ext._models.integrations import extend_when_imported as _extend_when_imported
from gllm_ext._models.load import explain_model, load_model, load_processor, load_tokenizer
from gllm_ext._models.save import save_model
from gllm_ext._tensor.linear import linear
from gllm_ext._tensor.quantize import quantize
from gllm_ext._tensor.tensor import QuantizedTensor

__all__ = [
    "CompilerError",
    "DeviceInfo",
    "DeviceNotFoundError",
    "DriverError",
    "Error",
    "FormatError",
    "FormatInfo",
    "Importance",
    "KernelLaunchError",
    "Plan",
    "QuantizedTensor",
    "calibrate",
    "device_info",
    "explain",
    "explain_model",
    "formats",
    "include_dir",
    "linear",
    "load_gguf",
    "load_model",
    "load_processor",
    "load_tokenizer",
    "nn",
    "ops",
    "quantize",
    "quantize_model",
    "save_model",
    "sparse",
]

# GllmConfig needs transformers, so it is imported on first use, and `import *` leaves it out.
if _typing.TYPE_CHECKING:
    from gllm_ext._models.hf.quantizer import GllmConfig as GllmConfig
else:

    def __getattr__(name: str) -> object:
        if name != "GllmConfig":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _require_extra()
        from gllm_ext._models.hf.quantizer import GllmConfig

        return GllmConfig


_migrations.install()
_register_when_imported()
_extend_when_imported()
