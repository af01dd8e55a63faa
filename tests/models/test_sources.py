"""Which files are taken from a folder or a hub repository."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import filter_repo_objects

from gllm_ext import FormatError, load_model, load_tokenizer
from support.gguf_files import write_gguf
from support.tiny_models import tiny_model
from support.vocabularies import byte_level_keys


class Hub:
    """Serves one folder as any repository, through the two functions of the hub client that list and download."""

    def __init__(self, root):
        self.remote, self.cache, self.online = root / "remote", root / "cache", True
        self.remote.mkdir()

    def list_repo_files(self, repo_id, *, revision):
        if not self.online:
            raise OfflineModeIsEnabled("the hub is out of reach")
        assert repo_id == "some/repository"
        return sorted(files_in(at_revision(self.remote, revision)))

    def snapshot_download(self, repo_id, *, revision, allow_patterns, local_files_only=False):
        remote, cache = at_revision(self.remote, revision), at_revision(self.cache, revision)
        if local_files_only:
            if not cache.exists():
                raise LocalEntryNotFoundError(repo_id)
            return cache
        names = self.list_repo_files(repo_id, revision=revision)
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / name, cache / name)
        return cache


def at_revision(folder, revision):
    return folder if revision is None else folder.with_name(f"{folder.name}-{revision}")


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def copy_shards(name, folder):
    folder.mkdir(exist_ok=True)
    first = tiny_model(name).q8_0
    return sorted(shutil.copy(path, folder / path.name) for path in first.parent.glob(f"{name}-q8_0-*"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


@pytest.mark.network
def test_the_only_gguf_model_in_a_folder_needs_no_name(tmp_path):
    copy_shards("qwen2", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # Many GGUF repositories have such a stub.
    assert load_model(tmp_path).config.model_type == "qwen2"


@pytest.mark.network
def test_several_gguf_models_need_a_name(tmp_path):
    copy_shards("qwen2", tmp_path)
    shutil.copy(tiny_model("phi3").f32, tmp_path / "phi.gguf")
    assert load_model(str(tmp_path), gguf_file="phi.gguf").config.model_type == "phi3"
    with pytest.raises(ValueError, match=r"gguf_file: phi\.gguf, qwen2-q8_0-00001-of-\d+\.gguf$"):
        load_model(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no file 'psi\.gguf'.*phi\.gguf"):
        load_model(tmp_path, gguf_file="psi.gguf")


COMPANIONS = {
    "a-mmproj-f16.gguf": ("clip", {}),
    "a.imatrix.gguf": ("", {"general.type": "imatrix"}),
    "mtp-model-Q8_0.gguf": ("qwen35", {"general.type": "model"}),
}


def write_companions(folder, model):
    for name, (architecture, keys) in COMPANIONS.items():
        write_gguf(folder / name, {}, keys, architecture=architecture)
    write_gguf(folder / model, {}, byte_level_keys())


@pytest.mark.parametrize("model", ["model.gguf", "model-mtp-imatrix.gguf"])
def test_a_models_companions_are_not_offered_as_models(tmp_path, model):
    write_companions(tmp_path, model)
    write_gguf(tmp_path / "lora.gguf", {}, {"general.type": "adapter"}, architecture="llama")
    assert load_tokenizer(tmp_path).tokenize("hi") == ["hi"]
    with pytest.raises(FormatError, match=r"a-mmproj-f16\.gguf: it holds no tokenizer"):
        load_tokenizer(tmp_path, gguf_file="a-mmproj-f16.gguf")

    (tmp_path / "damaged.gguf").write_bytes(b"GGUF")
    with pytest.raises(ValueError, match=f"gguf_file: damaged.gguf, {model}$"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("model", ["model.gguf", "model-IQ4_XS-imatrix.gguf"])
def test_companions_are_not_downloaded(hub, model):
    write_companions(hub.remote, model)
    assert load_tokenizer("some/repository").tokenize("hi") == ["hi"]
    assert files_in(hub.cache) == {model}


TAGGED = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K.gguf", "m-BF16.gguf", "m.f16.gguf", "m-UD-IQ2_M.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00001.gguf", "a-Q5_0.gguf", "b-Q5_0.gguf", "mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf"),
]


def write_tagged(folder):
    """Each file's chat template is its name, which tells what was loaded."""
    (folder / "Q8_0").mkdir(parents=True)
    for name in TAGGED:
        kind = "mmproj" if name.startswith("mmproj") else "model"
        write_gguf(folder / name, {}, {"general.type": kind} | byte_level_keys() | {"tokenizer.chat_template": name})


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("IQ2_M", "m-UD-IQ2_M.gguf"),
        ("F16", "m.f16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00001.gguf"),
        ("a-Q5_0.gguf", "a-Q5_0.gguf"),
    ],
)
def test_a_tag_picks_a_file(hub, tag, expected):
    write_tagged(hub.remote)
    for name in ("some/repository", "hf.co/some/repository", hub.remote):
        assert load_tokenizer(f"{name}:{tag}").chat_template == expected
    assert files_in(hub.cache) == {expected}


def test_a_tag_that_picks_no_one_file(hub):
    write_tagged(hub.remote)
    with pytest.raises(ValueError, match=r"several Q5_0 files.*: a-Q5_0\.gguf, b-Q5_0\.gguf$"):
        load_model("some/repository:Q5_0")
    for tag in ("Q4", ""):
        with pytest.raises(FileNotFoundError, match=rf"no GGUF file with the tag '{tag}'.* m-Q4_K_M\.gguf"):
            load_model(f"some/repository:{tag}")
    with pytest.raises(ValueError, match="takes no gguf_file"):
        load_model("some/repository:F16", gguf_file="m-BF16.gguf")
    assert not hub.cache.exists()


def test_a_path_with_a_colon_has_no_tag(tmp_path):
    (folder := tmp_path / "m:Q4_0").mkdir()
    write_gguf(folder / "a:b.gguf", {}, byte_level_keys())
    assert load_tokenizer(str(folder)).tokenize("hi") == load_tokenizer(f"{folder}/a:b.gguf").tokenize("hi") == ["hi"]


def test_a_revision_has_its_own_files(hub):
    write_gguf(hub.remote / "m-Q4_K_M.gguf", {}, byte_level_keys() | {"tokenizer.chat_template": "newest"})
    write_tagged(at_revision(hub.remote, "v1"))
    for hub.online in (True, False):
        assert load_tokenizer("some/repository:Q4_K_M").chat_template == "newest"
        assert load_tokenizer("some/repository:Q4_K_M", revision="v1").chat_template == "m-Q4_K_M.gguf"
    with pytest.raises(FileNotFoundError, match="out of reach"):
        load_model("some/repository", revision="v2")
    for local in (hub.remote, hub.remote / "m-Q4_K_M.gguf"):
        with pytest.raises(ValueError, match="is on this machine"):
            load_model(local, revision="v1")


def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(FormatError, match="holds no GGUF file"):
        load_model(tmp_path)
    with pytest.raises(FormatError, match="holds no tokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("source", ["absent.gguf", "models/absent.gguf", "./absent", "a/b/c"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(hub, source):
    with pytest.raises(FileNotFoundError, match=f"^{source} does not exist"):
        load_model(source)


@pytest.mark.network
def test_only_the_shards_of_the_chosen_gguf_are_downloaded(hub):
    wanted = [f"Q8 [new]/{path.name}" for path in copy_shards("qwen2", hub.remote / "Q8 [new]")]
    copy_shards("phi3", hub.remote)
    assert load_model("some/repository", gguf_file=wanted[0]).config.model_type == "qwen2"
    assert files_in(hub.cache) == set(wanted)


@pytest.mark.network
def test_only_the_needed_files_of_a_float_model_are_downloaded(hub):
    shutil.copytree(tiny_model("mistral").folder, hub.remote, dirs_exist_ok=True)
    needed = files_in(hub.remote)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py", "model.gguf"):
        (hub.remote / name).write_text("not needed")

    load_tokenizer("some/repository")
    assert files_in(hub.cache) == {name for name in needed if not name.endswith(".safetensors")}
    load_model("some/repository")
    assert files_in(hub.cache) == needed


@pytest.mark.network
def test_without_the_hub_only_a_downloaded_model_loads(hub):
    copy_shards("qwen2", hub.remote)
    hub.online = False
    with pytest.raises(FileNotFoundError, match=r"some/repository .*out of reach"):
        load_model("some/repository")
    hub.online = True
    load_model("some/repository")
    hub.online = False
    assert load_model("some/repository").config.model_type == "qwen2"
