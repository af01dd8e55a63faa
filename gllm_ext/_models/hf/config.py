"""Defines the quantization config that `from_pretrained` takes, and that config.json keeps."""

from collections.abc import Iterable
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from gllm_ext._checkpoints.safetensors.packed import METHOD
from gllm_ext._core.options import check_precision
from gllm_ext._nn.convert import check_recipe


class _MethodName(str):
    """diffusers takes a method's name for a member of an enum."""

    value = property(str)


class GllmConfig(QuantizationConfigMixin):
    """Pass this to transformers' or diffusers' loaders as `quantization_config`. Its arguments are `quantize_model`'s.

    In a saved model, `format` is None if the weights were packed already when gllm_ext first read them.
    """

    def __init__(
        self, format: str | None, *, skip: Iterable[str] = (), precision: str = "auto", max_error: float | None = None
    ) -> None:
        check_precision(precision)
        self.quant_method: Any = _MethodName(METHOD)
        self.format = None if format is None and max_error is None else check_recipe(format, max_error)
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        if not all(isinstance(pattern, str) for pattern in self.skip):
            raise TypeError(f"skip must hold names of modules, not {self.skip!r}")
        self.precision = precision
        self.max_error = max_error

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        arguments = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(arguments, return_unused_kwargs, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"quant_method": METHOD}

    def __eq__(self, other: object) -> bool:
        # The base is a dataclass, which compares only the method.
        return isinstance(other, GllmConfig) and vars(self) == vars(other)
