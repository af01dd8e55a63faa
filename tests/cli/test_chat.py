"""`gllm-ext chat`, and the options that it shares with `generate`."""

import contextlib
import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gllm_ext
from gllm_ext._cli import main
from gllm_ext._models.decoding.session import Session
from support.adapters import with_lora
from support.gguf_files import rewrite_gguf
from support.small_models import gguf_file, load

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


@pytest.fixture
def source(tmp_path):
    return rewrite_gguf(gguf_file(), tmp_path / "m.gguf", metadata={"tokenizer.chat_template": TEMPLATE})


@pytest.fixture
def run(source, capsys, monkeypatch):
    """Returns what was printed, and the text of each prompt."""
    tokenizer, answer = gllm_ext.load_tokenizer(source), Session.answer

    def run(command, *arguments, typed="", status=0):
        prompts = []
        monkeypatch.setattr(Session, "answer", lambda self, ids, *rest: (prompts.append(ids), answer(self, ids, *rest)))
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        assert (
            main([command, str(source), "--max-new-tokens", "12", "--precision", "exact", *map(str, arguments)])
            == status
        )
        return *capsys.readouterr(), [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in prompts]

    return run


def test_a_chat_remembers_until_it_is_cleared(run):
    _, err, prompts = run(
        "chat", "--system", "Be brief", typed="\ufeffOne\r\n\nTwo\\\nlines\n/clear\nThree\n/exit\nFour\n"
    )
    opening = "[system]Be brief[user]"
    assert prompts[0] == f"{opening}One[assistant]" and prompts[2:] == [f"{opening}Three[assistant]"]
    assert prompts[1].startswith(prompts[0]) and prompts[1].endswith("[user]Two\nlines[assistant]")
    first, second, _ = re.findall(r"Prompt: (\d+) tokens(?: \((\d+) cached)?", err)
    assert int(second[1]) >= int(first[0]) - 1


def test_a_long_chat_forgets_its_oldest_turns(run):
    _, err, prompts = run("chat", "--system", "Be brief", typed="".join(f"Turn {turn}\n" for turn in range(12)))
    assert len(prompts) == 12 and "forgets its oldest turns" in err
    assert prompts[-1].startswith("[system]Be brief[user]Turn") and "Turn 0" not in prompts[-1]


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_a_prompt_comes_from_standard_input(run, arguments):
    assert run("generate", *arguments, typed="\ufeffa\r\nb\r\n")[2] == ["[user]a\nb[assistant]"]
    assert "standard input is empty" in run("generate", *arguments, status=1)[1]
    assert run("generate", "--raw", "c", typed="unread")[2] == ["c"]


def test_a_stop_string_ends_the_answer_before_it(run):
    whole = run("generate", "Hi", "--max-new-tokens", 40)[0]
    stop = re.findall("[a-z]{3}", re.sub(r"\\...", " ", whole))[2]
    assert (
        run("generate", "Hi", "--max-new-tokens", 40, "--stop", "never", "--stop", stop)[0]
        == whole[: whole.index(stop)] + "\n"
    )


def test_each_sampling_flag_takes_effect(run):
    def text(*flags):
        return run("generate", "Hi", "--max-new-tokens", 40, "--seed", 0, *flags)[0]

    greedy = text()
    assert greedy == text("--top-k", 1) == text("--min-p", 1) == text("--draft", gguf_file()) != text("--top-k", 50)
    assert all(
        text(flag, value) != greedy
        for flag, value in [("--repeat-penalty", 0.1), ("--presence-penalty", -9), ("--frequency-penalty", -9)]
    )


def test_a_schema_is_given_or_is_a_file(run, tmp_path):
    schema = json.dumps({"enum": [{"a": [1, 2]}, {"a": "b c"}]})
    (tmp_path / "schema.json").write_text(schema, encoding="utf-8-sig")
    for given in (schema, tmp_path / "schema.json"):
        assert (
            json.loads(run("generate", "Hi", "--json-schema", given, "--max-new-tokens", 30)[0])
            in json.loads(schema)["enum"]
        )
    assert "JSON is incomplete" in run("generate", "Hi", "--json-schema", schema, "--max-new-tokens", 2, status=1)[1]
    assert "--json-schema is not JSON" in run("generate", "Hi", "--json-schema", "{a", status=1)[1]


def test_an_adapter_answers(run, tmp_path):
    gllm_ext.save_model(model := with_lora(load()).eval(), path := tmp_path / "adapter.gguf")
    tokenizer = gllm_ext.load_tokenizer(gguf_file())
    ids = torch.tensor([tokenizer.encode("Hi")])
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True)
    out = run("generate", "Hi", "--raw", "--adapter", path)[0]
    assert re.findall("[a-z]+", re.sub(r"\\(x..|r)", " ", out)) == re.findall("[a-z]+", expected)
    assert out != run("generate", "Hi", "--raw")[0]


def test_a_draft_model_of_another_vocabulary_is_refused(run, source, tmp_path):
    tokens = gllm_ext.load_gguf(source).metadata["tokenizer.ggml.tokens"]
    other = rewrite_gguf(
        source, tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": tokens[:300] + tokens[:299:-1]}
    )
    assert "another vocabulary" in run("generate", "Hi", "--draft", other, status=1)[1]


@pytest.mark.slow
def test_a_terminal_edits_lines_and_survives_ctrl_c(source, tmp_path):
    (history := tmp_path / "history").write_text("earlier\n")
    ours, theirs = pty.openpty()

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    command = [sys.executable, "-m", "gllm_ext", "chat", source, "--max-new-tokens", "3", "--history", history]
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "dumb"}
    ) as process:
        try:
            read_until(b"> ")
            os.write(ours, b"\x1b[A\x01an \n")  # These are the up arrow, and Ctrl-A for the start of the line.
            read_until(b"tokens/s.\r\n> ")
            os.write(ours, b"half")
            read_until(b"half")
            process.send_signal(signal.SIGINT)
            os.write(ours, b"\n")  # If the signal came between two of readline's waits, this ends the second.
            read_until(b"leaves.\r\n> ")
            # The terminal drops a Ctrl-D that comes between two prompts, so it is repeated.
            for _ in range(60):
                os.write(ours, b"\x04")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                    break
            assert process.poll() == 0
        finally:
            process.kill()
    assert history.read_text().splitlines()[:2] == ["earlier", "an earlier"]


@pytest.mark.slow
def test_the_example(source):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = Path(__file__).parents[2] / "examples" / "chat.sh"
    result = subprocess.run(["sh", script, source], capture_output=True, text=True, check=True, env=environment)
    assert json.loads(result.stdout.splitlines()[-1])["answer"] in (True, False) and "cached" in result.stderr
