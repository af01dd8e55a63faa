"""A checkpoint runs no code, leads to no other file and does not command the terminal. All probes are harmless."""

import io
import json
import logging
import resource
import shutil
import unicodedata

import pytest
import transformers

from gllm_ext import FormatError, load_model, load_tokenizer
from gllm_ext._cli import chat_template, main
from gllm_ext._core.text import escape_control
from support.fuzzing.originals import edit_json
from support.gguf_files import rewrite_gguf
from support.small_models import run_example

pytestmark = pytest.mark.network

COMMANDS = "\x1b[2J\x9b\r\u202e\u200f"


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals["qwen2"], tmp_path / "model")


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr()
        assert all(line.isprintable() for line in (output.out + output.err).replace("\t", "").split("\n"))
        return output

    return run


@pytest.mark.parametrize("kind", ["gguf", "folder"])
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ '\\ud800' }}", "surrogates"),
        ("{# nothing #}", "wrote 0 characters"),
        ("{{ 'a' * messages | length * 2000000 }}", "wrote 2000000 characters"),
        ("{{ ('a' * 600000000) | length }}", "more than 512 MiB"),
        ("{% for a in range(9999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for more than"),
    ],
)
def test_a_templates_failure_is_one_line(run, originals, folder, monkeypatch, kind, template, cause):
    if "ran for" in cause:
        monkeypatch.setattr(chat_template, "MAX_CPU_SECONDS", 0.1)
    (folder / "chat_template.jinja").write_text(template)
    if kind == "gguf":
        changes = {"tokenizer.chat_template": template}
        folder = rewrite_gguf(originals["qwen2-gguf"] / "m.gguf", folder / "m.gguf", metadata=changes)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    [line] = run("generate", folder, "Hi", status=1).err.splitlines()
    assert line.startswith("gllm-ext: error: the model's chat template failed")
    assert cause in line
    assert resource.getrlimit(resource.RLIMIT_AS) == limits


def test_a_checkpoints_code_is_not_run(folder, tmp_path):
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", auto_map=classes, attn_implementation="own", experts_implementation="own")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]})
    model = load_model(folder)
    model.generate(**load_tokenizer(folder)("Hi", return_tensors="pt"), max_new_tokens=1)
    assert type(model) is transformers.Qwen2ForCausalLM
    assert model.config._attn_implementation == "sdpa"
    assert not (tmp_path / "ran").exists()


def test_paths_in_a_tokenizers_settings_are_ignored(folder, tmp_path):
    other = json.loads((folder / "tokenizer.json").read_text())
    other["model"]["merges"] = []
    (tmp_path / "other.json").write_text(json.dumps(other))
    keys = "tokenizer_file", "vocab_file", "merges_file", "gguf_file", "special_tokens_map_file"
    edit_json(folder / "tokenizer_config.json", **dict.fromkeys(keys, str(tmp_path / "other.json")))
    assert load_tokenizer(folder).tokenize("Hit") == ["Hit"]


def test_a_template_cannot_be_saved_outside_its_folder(folder):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=[{"name": "../../x", "template": "x"}])
    with pytest.raises(FormatError, match="cannot be a file's name"):
        load_tokenizer(folder)


def test_every_control_character_of_unicode_is_escaped():
    steering = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    marks = [unicodedata.lookup(f"{name} MARK") for name in ("LEFT-TO-RIGHT", "RIGHT-TO-LEFT", "ARABIC LETTER")]
    controls = [
        character
        for character in map(chr, range(0x10000))
        if unicodedata.category(character) in ("Cc", "Zl", "Zp") or unicodedata.bidirectional(character) in steering
    ]
    assert [character for character in (*controls, *marks) if escape_control(character) == character] == ["\t", "\n"]
    assert escape_control(text := "naïve שלום 模型 👩\u200d🔬") == text


def test_errors_are_short_text(folder):
    edit_json(folder / "config.json", hidden_act=COMMANDS * 10_000)
    with pytest.raises(FormatError) as caught:
        load_model(folder.rename(folder.with_name(COMMANDS)))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 10_000


def test_transformers_warnings_stay_text(run, folder):
    edit_json(folder / "config.json", rope_parameters={"rope_type": COMMANDS, "rope_theta": 1e4})
    handler = logging.StreamHandler(log := io.StringIO())
    transformers.logging.add_handler(handler)
    try:
        run("generate", folder, "Hi", status=1)
    finally:
        transformers.logging.remove_handler(handler)
    assert r"\x1b[2J" in log.getvalue()
    assert not set(COMMANDS) & set(log.getvalue()) - set("[2J")


def test_the_tokenizers_library_is_given_no_commands_to_print(folder, capfd):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"1": {"content": "<s>", COMMANDS: True}})
    with pytest.raises(FormatError, match="holds control characters"):
        load_tokenizer(folder)
    assert not capfd.readouterr().out


def test_info_on_a_folder_stays_text(run, folder):
    edit_json(folder / "config.json", **{COMMANDS: COMMANDS, "half": "\ud800"})
    assert r"\u200f" in run("info", folder).out


def test_generation_settings_do_not_steer_the_command(run, folder):
    expected = run("generate", folder, "Hi", "--max-new-tokens", 8).out
    edit_json(folder / "generation_config.json", num_beams=4, stop_strings=["x"], cache_implementation="static")
    assert run("generate", folder, "Hi", "--max-new-tokens", 8).out == expected


def test_a_tokenizer_with_more_tokens_than_the_model(run, folder):
    content = json.loads((folder / "tokenizer.json").read_text())
    content["model"]["vocab"]["Hi"] = 5000
    edit_json(folder / "tokenizer.json", **content)
    assert "gave token 5000" in run("generate", folder, "Hi", status=1).err


def test_a_tokenizer_that_fails_on_the_prompt(run, originals, tmp_path):
    folder = shutil.copytree(originals["llama"], tmp_path / "model")
    edit_json(folder / "tokenizer.json", model={"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"})
    assert "tokenizer failed on the text" in run("generate", folder, "Hi", status=1).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_as_windows_saves_it(run, folder, encoding):
    expected = run("generate", folder, "Hi", "--max-new-tokens", 8).out
    for path in (folder / "config.json", folder / "generation_config.json", folder / "model.safetensors.index.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert run("generate", folder, "Hi", "--max-new-tokens", 8).out == expected


def test_a_byte_order_mark_is_not_scored(run, folder, tmp_path):
    def perplexity(encoding):
        (tmp_path / "text").write_text("Hit it, and then hit it again.", encoding)
        return run("perplexity", folder, tmp_path / "text").out

    assert perplexity("utf-8-sig") == perplexity("utf-8")


def test_the_example(capsys):
    run_example("damaged_files.py")
    lines = capsys.readouterr().out.splitlines()
    assert ["loads" in line for line in lines] == [True, False, False]
    assert "num_hidden_layers is 2147483648" in lines[1]
    assert "truncated" in lines[2]
