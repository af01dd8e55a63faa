"""Defines the quantizer that diffusers calls while it loads and saves. Importing this file registers it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from gllm_ext._backends.devices import check_device
from gllm_ext._checkpoints.safetensors.packed import LAYOUT_METADATA, METHOD, has_our_layout, index_packed, stored_form
from gllm_ext._checkpoints.stored import StoredParts, check_shape
from gllm_ext._core.errors import FormatError
from gllm_ext._core.options import check_dtype
from gllm_ext._core.warn import warn
from gllm_ext._formats.info import format_info
from gllm_ext._models.hf.config import GllmConfig
from gllm_ext._models.hf.diffusers_gguf import (
    dequantized,
    format_of,
    is_gguf_weight,
    packed,
    speed_up_flux,
    take_over_gguf,
)
from gllm_ext._models.hf.patches import measure_packed_weights
from gllm_ext._nn.convert import check_skip, matches, pack_layers, packable_weights, swap_module
from gllm_ext._nn.mixes import Matrix, choose_formats, describe_outcomes
from gllm_ext._nn.unpack import unpack_layers
from gllm_ext._tensor.tensor import QuantizedTensor
from gllm_ext._tensor.weights import check_finite, is_quantized, quantize_named


class GllmDiffusersQuantizer(DiffusersQuantizer):
    """Each matrix is packed as it arrives: from floats, from a GGUF file's blocks, or from a saved model's parts."""

    quantization_config: Any
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: GllmConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)  # type: ignore[arg-type]
        self._dtype = torch.float32
        self._saved: dict[str, StoredParts] = {}
        self._saved_keys: set[str] = set()
        self._packable: set[str] = set()
        self._formats: dict[str, str] = {}
        self._in_f32: list[str] = []
        self._skip: list[str] = []
        self._has_gguf_layers = False

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        self._dtype = torch_dtype or torch.float32
        check_dtype(self._dtype, "dtype")
        return self._dtype

    def update_device_map(self, device_map: Any) -> Any:
        places = set() if isinstance(device_map, str) else set((device_map or {"": "cpu"}).values())
        if len(places) != 1 or "disk" in places:
            raise ValueError(f"gllm_ext keeps a model on one device, so device_map cannot be {device_map!r:.200}")
        check_device(f"cuda:{place}" if isinstance(place := places.pop(), int) else place)
        return device_map

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Sequence[Any]) -> list[str]:
        files = [Path(file) for file in checkpoint_files]
        if any(file.suffix == ".safetensors" and has_our_layout(file) for file in files):
            tensors = index_packed(files[0].parent, files)
            self._saved = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, StoredParts)}
        parts = {f"{name}.{part}" for name, tensor in self._saved.items() for part in tensor.parts}
        self._saved_keys = parts | self._saved.keys()
        return [key for key in loaded_keys if key not in parts]

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        for key in self._saved_keys & state_dict.keys():
            del state_dict[key]
        return state_dict

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config, modules = self.quantization_config, dict(model.named_modules())
        check_skip(model, config.skip)
        # As with diffusers' own quantizers, the layers that a model wants in f32 stay in floats.
        self._in_f32 = list(kwargs.get("keep_in_fp32_modules") or ())
        self._skip = [*config.skip, *(each for each in self._in_f32 if any(matches(name, each) for name in modules))]
        packable = packable_weights(model)
        self._packable = {name for name in packable if not _is_within(name, self._skip)}

        for name, stored in self._saved.items():
            if name not in packable:
                raise FormatError(f"{stored.path}: {type(model).__name__} has no layer for the packed weight {name!r}")
            check_shape(stored, model.get_parameter(name).shape)
            self._install(model, name, stored.read().to(self._dtype_of(name)))
        has_gguf = any(map(is_gguf_weight, (kwargs.get("state_dict") or {}).values()))
        if config.format is None and not self._saved and not has_gguf:
            raise ValueError("the checkpoint holds no packed weights, so GllmConfig needs a format, not None")
        if config.format is not None and config.max_error is None and not self._saved:
            matrices = [Matrix([name], weight.shape) for name, weight in model.named_parameters() if name in packable]
            formats = choose_formats(config.format, matrices, model.config)
            self._formats = {name: format for name, format in formats.items() if name in self._packable}

    def check_if_quantized_param(self, model: Any, param_value: Tensor, param_name: str, *_: Any, **__: Any) -> bool:
        return is_gguf_weight(param_value) or (param_name in self._formats and param_value.dim() == 2)

    def check_quantized_param_shape(self, name: str, expected: Tensor, given: Tensor) -> bool:
        shape = list(given.shape)
        if is_gguf_weight(given):
            shape[-1] = format_info(format_of(given)).columns(shape[-1])
        if shape != list(expected.shape):
            raise ValueError(f"{name} has shape {shape}, but the configuration implies {list(expected.shape)}")
        return True

    def create_quantized_param(self, model: Any, value: Tensor, name: str, device: Any, *_: Any, **__: Any) -> Any:
        dtype, wanted = self._dtype_of(name), self._formats.get(name)
        if not is_gguf_weight(value):
            check_finite(name, value)
            weight: Tensor = quantize_named(name, value.to(dtype), self._formats[name])
        elif name not in self._packable:
            weight = dequantized(value, dtype)
        elif wanted in (None, format_of(value)):
            weight = packed(value, dtype)
        elif format_of(value) == "bf16":
            weight = quantize_named(name, dequantized(value, dtype), self._formats[name])
        else:
            raise ValueError(
                f"{name} is already quantized, as {format_of(value)}, and quantizing it again to {wanted} would add "
                "to its error; GllmConfig(None) keeps it as it is"
            )
        self._install(model, name, weight.to(device, dtype))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        config, messages = self.quantization_config, list[str]()
        if config.format is not None and not self._saved:  # This is all the work for "auto", and reports what is left.
            _, messages = pack_layers(model, config.format, self._skip, config.precision, config.max_error)
            messages += describe_outcomes(config.format, self._formats, is_weighted=False) if self._formats else []
        self._saved, self._saved_keys, self._packable, self._formats = {}, set(), set(), {}
        self.attach(model)
        speed_up_flux(model)
        for message in messages:
            warn(message)
        return model

    def attach(self, model: Any) -> None:
        """Has the model saved through this quantizer."""
        self._has_gguf_layers = any(map(is_gguf_weight, model.parameters()))
        model.hf_quantizer, model.quantization_method = self, METHOD
        model.is_quantized = (
            self._has_gguf_layers
        )  # diffusers would refuse to cast the model, which packed weights take.
        measure_packed_weights(model)
        if any(map(is_quantized, model.parameters())):
            model.register_to_config(quantization_config=self.quantization_config.to_dict())
        else:
            _forget_quantization(model)

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if not safe_serialization:
            raise ValueError("packed weights are saved only as safetensors, so leave safe_serialization on")
        state, metadata = dict(state_dict), dict(LAYOUT_METADATA)
        for name, weight in state_dict.items():
            if isinstance(weight, QuantizedTensor):
                check_finite(name, weight)
                tensors, description = stored_form(name, weight.detach().cpu())
                state |= tensors
                metadata |= description
        return state, metadata

    def _dequantize(self, model: Any) -> Any:
        take_over_gguf(model, (), "auto")  # These are the layers that `skip` left to diffusers.
        unpack_layers(model)
        vars(model).pop("get_memory_footprint", None)
        _forget_quantization(model)
        return model

    def _dtype_of(self, name: str) -> torch.dtype:
        return self._dtype if set(name.split(".")).isdisjoint(self._in_f32) else torch.float32

    def _install(self, model: Any, name: str, weight: Tensor) -> None:
        holder, _, key = name.rpartition(".")
        layer = model.get_submodule(holder)
        if isinstance(weight, QuantizedTensor):
            swap_module(layer, weight, self.quantization_config.precision)
        else:
            setattr(layer, key, weight if key in layer._buffers else torch.nn.Parameter(weight, requires_grad=False))

    @property
    def supports_parallel_loading(self) -> bool:
        return False  # Quantizing one matrix takes all threads already.

    @property
    def is_serializable(self) -> bool:
        return not self._has_gguf_layers

    @property
    def is_trainable(self) -> bool:
        """Packed weights are frozen, but adapters on them can be trained."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _is_within(parameter: str, patterns: Sequence[str]) -> bool:
    return any(matches(parameter.rpartition(".")[0], pattern) for pattern in patterns)


def _forget_quantization(model: Any) -> None:
    """A model that holds only floats is saved as an ordinary checkpoint."""
    settings = {key: value for key, value in model.config.items() if key != "quantization_config"}
    model._internal_dict = type(model.config)(settings)


# diffusers has no function for this.
AUTO_QUANTIZER_MAPPING[METHOD] = GllmDiffusersQuantizer  # type: ignore[assignment]
AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = GllmConfig  # type: ignore[assignment]
