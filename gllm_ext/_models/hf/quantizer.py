"""Defines the HfQuantizer that transformers calls while it loads and saves. Importing this file registers it.

That may happen in the middle of transformers' own imports, so whatever needs its models is imported on use.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from gllm_ext._backends.devices import check_device
from gllm_ext._checkpoints.identity import Identities, identities_of
from gllm_ext._checkpoints.safetensors.packed import METHOD
from gllm_ext._core.options import COMPUTE_DTYPES
from gllm_ext._models.hf.config import GllmConfig
from gllm_ext._models.hf.loading import PackedLoad
from gllm_ext._models.hf.other_methods import is_of_another_method, prefer_our_config, tensors_of_another_method
from gllm_ext._models.hf.patches import patch_models
from gllm_ext._models.hf.recurrent import use_recurrent_kernels
from gllm_ext._models.hf.saving import state_to_save
from gllm_ext._models.overwrite import check_weights
from gllm_ext._models.precompile import load_kernels
from gllm_ext._models.runtime.f16_overflow import check_f16_range
from gllm_ext._models.runtime.rotary_lock import lock_changing_frequencies
from gllm_ext._nn.convert import pack_layers
from gllm_ext._nn.experts import BIAS
from gllm_ext._nn.mixes import describe_outcomes

__all__ = ["GllmConfig", "GllmQuantizer"]


def device_of_map(device_map: Any) -> torch.device:
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):  # These are accelerate's strategies.
        gpus = {"cuda": torch.cuda, "mps": torch.mps}
        return check_device(next((name for name, module in gpus.items() if module.is_available()), "cpu"))
    named = device_map.values() if isinstance(device_map, dict) else [] if device_map is None else [device_map]
    places = {f"cuda:{place}" if isinstance(place, int) else str(place) for place in named} or {"cpu"}
    if len(places) > 1 or "disk" in places:
        raise ValueError(f"gllm_ext keeps a model on one device, but device_map names {sorted(places)}")
    return check_device(places.pop())


class GllmQuantizer(HfQuantizer):
    quantization_config: GllmConfig
    _device = torch.device("cpu")
    _load: PackedLoad | None = None
    _floats: tuple[Any, list[Path]] | None = None  # These are the empty model and the files that are to be quantized.
    _foreign: tuple[Any, list[Path]] | None = None  # These are the same, if another tool has quantized the files.
    _formats: dict[str, str] | None = None  # These are the formats that were chosen as those files were read.
    source_identities: Identities | None = None

    def update_device_map(self, device_map: Any) -> None:
        """The model is made on the CPU, and only the packed one goes to the device."""
        self._device = device_of_map(device_map)

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in COMPUTE_DTYPES:
            raise ValueError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
        return dtype

    def update_attn_implementation(self, config: Any) -> Any:
        # torch's fused attention has no soft cap, so such a model gets eager attention, as in load_model.
        if vars(config.get_text_config()).get("attn_logit_softcapping") and config._attn_implementation is None:
            config._attn_implementation = "eager"
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]
        self.source_identities = identities_of(files)
        self._load = PackedLoad.begin(model, files, self.quantization_config.skip)
        if self._load is None and files and is_of_another_method(model, files):
            self._foreign = model, files
            return
        if self._load is None and self.quantization_config.format is None:
            raise ValueError(f"{model.name_or_path} holds no packed weights, so GllmConfig needs a format, not None")
        are_safetensors = files and all(file.suffix == ".safetensors" for file in files)
        if self._load is None and self.quantization_config.max_error is None and are_safetensors:
            self._floats = model, files

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        """Only here does transformers tell how it will convert the files. Our own have the model's names already."""
        if self._foreign is not None:
            (model, files), self._foreign, config = self._foreign, None, self.quantization_config
            tensors = tensors_of_another_method(model, files, weight_conversions, config.format)
            self._load, self._formats = PackedLoad(model, tensors, config.skip, checked=True), {}
            vars(model.config).pop("compression_config", None)  # A saved model must not repeat the tool's settings.
            if (text_config := model.config.get_text_config()) is not model.config:
                vars(text_config).pop("quantization_config", None)
            return weight_conversions
        if self._floats is None:
            return weight_conversions if self._load is None else []
        from gllm_ext._models.hf.quantizing import quantized_on_reading

        (model, files), self._floats, config = self._floats, None, self.quantization_config
        assert config.format is not None
        tensors = quantized_on_reading(model, files, weight_conversions, config.format, config.skip)
        self._formats = {name: tensor.type for name, tensor in tensors.items() if not name.endswith(BIAS)}
        self._load = PackedLoad(model, tensors, config.skip)
        return weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        from gllm_ext._models.hf.attention import register_attention
        from gllm_ext._models.plan.forward import accelerate

        config, load, self._load = self.quantization_config, self._load, None
        formats, self._formats, self._floats = self._formats, None, None
        skipped, messages = config.skip, list[str]()
        if load is not None:
            load.finish(config.precision)
        if config.format is not None and (load is None or formats is not None):
            skipped, messages = pack_layers(model, config.format, config.skip, config.precision, config.max_error)
            messages += describe_outcomes(config.format, formats, is_weighted=False) if formats else []
        options: dict[str, Any] = {"skip": skipped, "precision": config.precision, "max_error": config.max_error}
        patch_models(model, lambda: GllmQuantizer(GllmConfig(config.format, **options)))
        for message in messages:
            warnings.warn(message, stacklevel=1)
        check_f16_range(model)
        model.is_quantized = False  # transformers would refuse `.half()` and `.float()`, which packed weights take.
        model.to(self._device)

        accelerate(model)
        lock_changing_frequencies(model)
        register_attention()
        use_recurrent_kernels(model)
        load_kernels(model, config.precision)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        # transformers does not pass the folder on, and a wrapper of save_pretrained would put the model in a cycle.
        caller = sys._getframe(1).f_locals
        if "save_directory" in caller and not caller["kwargs"].get("overwrite"):
            from gllm_ext._models.source_info import source_info_of

            check_weights(Path(caller["save_directory"]), source_info_of(model).identities)
        state, metadata = state_to_save(model)
        vars(model.config).pop("quantization_config", None)
        if metadata:
            model.config.quantization_config = self.quantization_config
            model._weight_conversions = []  # Parts can be neither split nor joined, so the names stay the model's own.
        return state, metadata

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        from gllm_ext._models.hf.dequantizing import dequantize_model

        dequantize_model(model, dtype)
        for each in model.modules():  # A model's base model has a quantizer too.
            if isinstance(getattr(each, "hf_quantizer", None), GllmQuantizer):
                self.remove_quantization_config(each)
                vars(each).pop("get_memory_footprint", None)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Packed weights are frozen, but adapters on them can be trained."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


register_quantization_config(METHOD)(GllmConfig)
register_quantizer(METHOD)(GllmQuantizer)
prefer_our_config()
