"""Builds transformers' processor from its settings, with no code of a checkpoint and, for images, no torchvision."""

import importlib.util
import inspect
from pathlib import Path
from typing import Any, NoReturn

import transformers
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES  # type: ignore[attr-defined]
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
from transformers.utils import import_utils
from transformers.utils.hub import PushToHubMixin

from gllm_ext._checkpoints.json_files import read_json_object
from gllm_ext._core.errors import FormatError
from gllm_ext._models.checkpoint import blame_file
from gllm_ext._models.gguf.family import ConfigDict
from gllm_ext._models.sources import PROCESSOR_FILES

_BASE_CLASSES = {
    "image_processor": "ImageProcessingMixin",
    "video_processor": "BaseVideoProcessor",
    "feature_extractor": "FeatureExtractionMixin",
}


class Unavailable(PushToHubMixin):
    """Stands in for the part of a processor that takes videos or sound, and keeps its settings for saving."""

    _auto_class = None
    model_input_names = ()
    sampling_rate = None

    def __init__(self, settings: ConfigDict, reason: str) -> None:
        self._settings, self._reason = settings, reason

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self._reason)

    fetch_audio = fetch_videos = __call__

    def to_dict(self) -> ConfigDict:
        return dict(self._settings)

    def __repr__(self) -> str:
        return f"Unavailable({self._reason!r})"


def folder_settings(folder: Path) -> ConfigDict:
    """Returns the settings as processor_config.json holds them today. Older folders have a file for each part."""
    paths = [folder / name for name in (*PROCESSOR_FILES, "config.json")]
    settings, older, videos, config = (read_json_object(path) if path.is_file() else {} for path in paths)
    if not settings and not older:
        raise FormatError(
            f"{folder} holds no processor: it has neither {PROCESSOR_FILES[0]} nor {PROCESSOR_FILES[1]}. "
            "A model that takes only text needs load_tokenizer"
        )
    with blame_file(folder, "processor"):
        model_type = config.get("model_type", "")
        video_type: Any = VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type)
        video_type = next(iter(video_type.values())) if isinstance(video_type, dict) else video_type
        return {
            "processor_class": older.get("processor_class") or PROCESSOR_MAPPING_NAMES.get(model_type),
            "image_processor": older,
            "video_processor": ({"video_processor_type": video_type} if video_type else {}) | (videos or older),
            "feature_extractor": {"feature_extractor_type": FEATURE_EXTRACTOR_MAPPING_NAMES.get(model_type)} | older,
            **settings,
        }


def build_processor(
    path: Path, settings: ConfigDict, tokenizer: PreTrainedTokenizerBase, *, hears: bool = True
) -> ProcessorMixin:
    """`path` is the source that errors name. Unless the model `hears`, the processor refuses sound."""
    if importlib.util.find_spec("PIL") is None:
        raise ImportError("reading images needs pillow; run: pip install pillow", name="PIL")
    with blame_file(path, "processor"):
        kind = _class_named(path, settings["processor_class"], "ProcessorMixin")
        if unknown := sorted(set(kind.get_attributes()) - {"tokenizer", *_BASE_CLASSES}):
            raise FormatError(f"{path}: a processor with {unknown[0]} is not supported; use transformers' own loader")
        arguments = {name: settings[name] for name in inspect.signature(kind).parameters if name in settings}
        for name in kind.get_attributes():
            if name == "tokenizer":
                arguments[name] = tokenizer
            elif name == "feature_extractor" and not hears:
                arguments[name] = Unavailable(settings[name], "a model from GGUF files takes no sound")
            else:
                arguments[name] = _part(path, name, settings[name])
        arguments["chat_template"] = tokenizer.chat_template or settings.get("chat_template")

        # The constructor refuses a stand-in, and a subclass would be saved under a name that others cannot load.
        processor: ProcessorMixin = kind.__new__(kind)
        vars(processor)["check_argument_for_proper_class"] = lambda name, argument: None
        kind.__init__(processor, **arguments)
        del vars(processor)["check_argument_for_proper_class"]
    return processor


def _part(path: Path, part: str, stated: ConfigDict) -> Any:
    settings = {key: value for key, value in stated.items() if key not in ("auto_map", "processor_class")}
    name = settings.pop(f"{part}_type", None)
    if part == "image_processor":
        name = str(name).removesuffix("Fast").removesuffix("Pil")
        if name == "Gemma4UnifiedImageProcessor":
            # It exists only for torchvision. The patches that it merges are Gemma 4's, of a larger size and unpooled.
            side = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
            name, settings = "Gemma4ImageProcessor", settings | {"patch_size": side, "pooling_kernel_size": 1}
        name += "Pil" if hasattr(transformers, f"{name}Pil") else ""
    if part == "video_processor" and not import_utils.is_torchvision_available():
        return Unavailable(stated, "transformers needs torchvision for videos, so this processor takes only images")
    return _class_named(path, name, _BASE_CLASSES[part]).from_dict(settings)


def _class_named(path: Path, name: object, base: str) -> Any:
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    if getattr(kind, "is_dummy", False):  # transformers puts such a class in the place of one that lacks a package.
        kind()  # type: ignore[misc]  # This raises the ImportError that names the package.
    if not isinstance(kind, type) or not issubclass(kind, getattr(transformers, base)):
        raise FormatError(
            f"{path}: transformers {transformers.__version__} has no {base} called {name!r:.60}, "
            "and a checkpoint's own code is never run"
        )
    return kind
