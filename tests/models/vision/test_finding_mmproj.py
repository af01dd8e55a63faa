"""Which mmproj file a model gets, from a folder and from the hub."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from gllm_ext import FormatError, load_model, load_processor
from gllm_ext._models.sources import Source, locate_with_mmproj
from support.vision_models import converted

REPOSITORY = "some/repository"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Has the empty files that a test lists for the revision "v1". Those that were downloaded are in `tmp_path`."""
    files = []

    def download(repo_id, *, revision, allow_patterns):
        for name in allow_patterns:
            assert (repo_id, revision) == (REPOSITORY, "v1")
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo_id, *, revision: files * (revision == "v1"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return files


def locate(mmproj=None):
    return locate_with_mmproj(Source(f"{REPOSITORY}:Q4_K_M", revision="v1"), mmproj)


@pytest.mark.parametrize(
    ("model", "best", "others"),
    [
        ("m-Q4_K_M", "mmproj-F32", ["mmproj-BF16", "mmproj-F16"]),
        ("m-Q4_K_M", "mmproj-BF16", ["mmproj-F16", "mmproj-Q8_0"]),
        ("m-Q4_K_M", "m.mmproj-f16", ["m.mmproj-Q8_0", "m.mmproj-IQ4_XS"]),
        ("m-Q4_K_M", "mmproj-m-Q8_0", ["mmproj-m-Q4_K_M"]),
        ("m-Q4_K_M", "mmproj", ["mmproj-model-q8_0"]),
        ("m-Q4_K_M", "mmproj-model-f16-4B", []),
        ("Qwen3.5-4B-Q4_K_M", "mmproj-Qwen3.5-4B-Q8_0", ["mmproj-Qwen3.5-9B-F16", "mmproj-Qwen3.6-4B-F16"]),
        ("m-it-qat-Q4_K_M", "mmproj-m-it-qat-f16", ["mmproj-m-it-f32", "mmproj-f32"]),
        ("Q4_K_M/m-Q4_K_M", "mmproj-F16", ["old/mmproj-F32"]),
        ("a/m-Q4_K_M", "a/mmproj-F16", ["b/mmproj-F32", "mmproj-F32"]),
        ("m-Q4_K_M", "vision/mmproj-F16", []),
    ],
)
def test_only_the_best_is_downloaded(model, best, others, hub, tmp_path):
    hub += sorted(f"{name}.gguf" for name in (model, best, *others))
    expected = tmp_path / f"{model}.gguf", tmp_path / f"{best}.gguf"
    assert locate() == expected
    assert set(tmp_path.rglob("*.gguf")) == set(expected)


def test_without_a_clear_choice_nothing_is_downloaded(hub, tmp_path):
    hub += ["m-Q4_K_M.gguf"]
    with pytest.raises(FileNotFoundError, match="has no mmproj file"):
        locate()
    hub += ["mmproj-a-f16.gguf", "mmproj-b-f16.gguf"]
    with pytest.raises(ValueError, match=r"pick one with mmproj: mmproj-a-f16\.gguf, mmproj-b-f16\.gguf"):
        locate()
    with pytest.raises(FileNotFoundError, match=r"whose mmproj files are: mmproj-a-f16\.gguf"):
        locate("mmproj-c.gguf")
    assert not list(tmp_path.iterdir())
    assert locate("mmproj-b-f16.gguf")[1] == tmp_path / "mmproj-b-f16.gguf"


@pytest.mark.network
def test_a_local_file_is_known_by_its_header_and_read_only_on_request(tmp_path, monkeypatch):
    shutil.copy(converted("qwen35") / "model.gguf", tmp_path)
    shutil.copy(converted("qwen35") / "mmproj-f32.gguf", tmp_path / "eyes.gguf")
    monkeypatch.chdir(tmp_path)
    assert type(load_model("model.gguf")).__name__ == "Qwen3_5ForCausalLM"
    for options in ({"vision": True}, {"mmproj": "eyes.gguf"}, {"mmproj": Path("eyes.gguf")}):
        assert type(load_model("model.gguf", **options)).__name__ == "Qwen3_5ForConditionalGeneration"
    with pytest.raises(FormatError, match="no mmproj file, but a model of architecture 'qwen35'"):
        load_processor(tmp_path, mmproj="model.gguf")
    with pytest.raises(ValueError, match="mmproj goes with a GGUF model"):
        load_model(converted("qwen35") / "floats", mmproj="eyes.gguf")
