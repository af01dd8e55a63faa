"""The tokens that generate and perplexity give a model, and what they do when it answers with NaN."""

import math

import pytest
import torch

import gllm_ext
from gllm_ext._cli import main, options
from support.vocabularies import ALPHABET, CONTROL, FIRST_OWN, USER_DEFINED, byte_level_keys, model_file, model_folder

HI, BOS = 0, 1
OWN = {"<|user|>": CONTROL, "<tool>": USER_DEFINED}
TEMPLATE = "<|user|>{{ messages[0].content }}"


def letters(text):
    return [3 + ALPHABET.index(letter) for letter in text]


@pytest.fixture(params=["gguf", "folder"])
def source(request, tmp_path):
    if request.param == "folder":  # The converter makes a control token of whatever is written like one.
        return model_folder(tmp_path, dict.fromkeys(OWN, USER_DEFINED), add_bos_token=True, chat_template=TEMPLATE)
    keys = byte_level_keys(OWN, bos_token_id=BOS, eos_token_id=2, add_bos_token=True)
    return model_file(tmp_path, keys | {"tokenizer.chat_template": TEMPLATE})


@pytest.fixture
def run(monkeypatch):
    """Returns the ids of each call of the model. `change` may edit the logits, and is told which call it is."""

    def run(*arguments, status=0, change=lambda logits, call: None):
        calls = []

        def load_model(*arguments, **settings):
            model = gllm_ext.load_model(*arguments, **settings)
            model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: calls.append(ids[0][0].tolist()))
            model.register_forward_hook(lambda _, __, output: change(output.logits, len(calls)))
            return model

        monkeypatch.setattr(options, "load_model", load_model)
        assert main(list(map(str, arguments))) == status
        return calls

    return run


@pytest.mark.parametrize("prompt", ["hi", "\ufeffhi"])
def test_a_prompt_has_bos_and_no_byte_order_mark(run, source, prompt):
    assert run("generate", source, prompt, "--max-new-tokens", 1) == [[BOS, FIRST_OWN, HI]]
    assert run("generate", source, prompt, "--max-new-tokens", 1, "--raw") == [[BOS, HI]]


def test_an_ordinary_stop_token_is_not_printed(run, tmp_path, capsys):
    def answer(logits, call):
        logits[..., HI if call < 3 else letters("x")[0]] = 1e4

    source = model_file(tmp_path, byte_level_keys(eos_token_id=letters("x")[0]))
    assert len(run("generate", source, "hi", change=answer)) == 3
    assert capsys.readouterr().out == "hihi\n"


def test_control_tokens_are_scored_as_text(run, source, tmp_path):
    (tmp_path / "text").write_text("<|user|><tool><s>")
    assert run("perplexity", source, tmp_path / "text") == [[BOS, *letters("<|user|>"), FIRST_OWN + 1, *letters("<s>")]]


def test_the_last_newline_does_not_complete_a_chunk(run, source, tmp_path):
    (tmp_path / "text").write_text("abcdef\n")
    assert run("perplexity", source, tmp_path / "text", "--context", 4) == [[BOS, *letters("abc")]]


def test_text_that_is_not_scored_is_not_read(run, source, tmp_path):
    (tmp_path / "text").write_bytes(b"hi," * 100_000 + b"\xff")
    [ids] = run("perplexity", source, tmp_path / "text", "--context", 5, "--chunks", 1)
    assert ids == [BOS, *[HI, *letters(",")] * 2]


@pytest.mark.parametrize("first_read", [1, 2, 3, 5])
def test_reading_in_part_cuts_no_token(run, source, tmp_path, monkeypatch, first_read):
    monkeypatch.setattr("gllm_ext._cli.text._FIRST_READ", first_read)
    (tmp_path / "text").write_text("hi<tool>" * 50)
    calls = run("perplexity", source, tmp_path / "text", "--context", 3, "--chunks", 2)
    assert calls == [[BOS, HI, FIRST_OWN + 1], [BOS, FIRST_OWN + 1, HI]]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "hi"],
        ["generate", "hi", "--raw", "--temperature", 0.8, "--top-p", 0.9, "--seed", 0],
        ["perplexity", "text", "--context", 4],
    ],
)
def test_nan_at_run_time_is_an_error(run, tmp_path, monkeypatch, capsys, arguments, value):
    def spoil(logits, call):
        if call == 2:
            logits[..., 100] = value

    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("abcdefghijklmnop")
    source = model_file(tmp_path, byte_level_keys() | {"tokenizer.chat_template": TEMPLATE})
    assert len(run(arguments[0], source, *arguments[1:], status=1, change=spoil)) == 2
    out, err = capsys.readouterr()
    [line] = [line for line in err.splitlines() if not line.startswith("Loaded ")]
    assert line.startswith("gllm-ext: error: ")
    assert "NaN" in line
    assert "Perplexity" not in out


def test_huge_logits_survive_a_low_temperature(run, source):
    def answer(logits, call):
        logits[..., HI] = torch.finfo(torch.float32).max

    assert run("generate", source, "hi", "--temperature", 0.01, "--max-new-tokens", 2, change=answer)[1] == [HI]
