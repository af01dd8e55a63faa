"""The gllm-ext command."""

import math
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import torch

import gllm_ext
from gllm_ext._cli import check, main, self_check
from support.gguf_files import rewrite_gguf, write_gguf
from support.tiny_models import BOS, SMOLLM, tiny_model

TEXT = "Return the source of an object, or raise an error if the source cannot be found.\n" * 4


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def tiny():
    return tiny_model("llama-biases")


@pytest.fixture
def pieces(tiny):
    return sentencepiece.SentencePieceProcessor(str(tiny.folder / "tokenizer.model"))


@pytest.mark.network
def test_a_real_model_answers():
    command = [sys.executable, "-m", "gllm_ext", "generate", SMOLLM, "What is the capital of France?"]
    result = subprocess.run([*command, "--quantize", "q4_k_m"], capture_output=True, text=True, check=True)
    assert "Paris" in result.stdout
    assert "<|im_" not in result.stdout
    assert re.search(r"Generated: \d+ tokens, [\d.]+ tokens/s", result.stderr.splitlines()[-1])


@pytest.mark.network
def test_generation_is_greedy_whatever_the_checkpoint_prefers(run, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 5.0, "repetition_penalty": 9.0}')
    tokenizer = gllm_ext.load_tokenizer(folder)
    prompt = tokenizer("The source", return_tensors="pt").input_ids
    ids = tiny.original.generate(prompt, max_new_tokens=30, do_sample=False)[0, prompt.numel() :]

    out, err = run("generate", folder, "The source", "--raw", "--max-new-tokens", 30)
    assert re.findall("[a-z]+", re.sub(r"\\(x..|r)", " ", out)) == re.findall("[a-z]+", tokenizer.decode(ids))
    assert "Generated: 30 tokens" in err


@pytest.mark.network
def test_the_chat_template_is_used_unless_raw(run, tiny, pieces):
    def prompt_tokens(*options):
        return int(re.search(r"Prompt: (\d+)", run("generate", tiny.f32, "Hi", "--max-new-tokens", 1, *options).err)[1])

    assert prompt_tokens("--raw") == 1 + len(pieces.encode("Hi"))
    # The four are BOS and three markers.
    assert prompt_tokens() == 4 + sum(map(len, pieces.encode(["user\nHi", "\n", "model\n"])))


@pytest.mark.network
def test_sampling_follows_the_seed(run, tiny):
    def sample(*options):
        return run("generate", tiny.q8_0, "Hi", "--max-new-tokens", 20, "--temperature", 1.5, *options).out

    assert sample("--seed", 1) == sample("--seed", 1) != sample("--seed", 2)
    assert sample("--top-p", 1e-6) == sample("--temperature", 0)


@pytest.mark.network
def test_progress_is_shown_on_a_terminal_only(run, tiny, monkeypatch):
    assert "Loading" not in run("generate", tiny.q8_0, "Hi", "--max-new-tokens", 1).err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "Loading" in run("generate", tiny.q8_0, "Hi", "--max-new-tokens", 1).err


@pytest.mark.network
def test_threads(run, tiny):
    before = torch.get_num_threads()
    try:
        run("generate", tiny.q8_0, "Hi", "--max-new-tokens", 1, "--threads", before + 1)
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("options", "length", "count"), [(["--context", 32, "--chunks", 3], 32, 3), ([], None, 1)])
@pytest.mark.network
def test_perplexity(run, tiny, pieces, tmp_path, options, length, count):
    (tmp_path / "text").write_text(TEXT)
    ids = torch.tensor([BOS, *pieces.encode(TEXT)])
    length = length or len(ids)
    chunks = ids[: length * count].view(count, length)
    chunks[:, 0] = BOS
    labels = chunks.masked_fill(torch.arange(length) <= length // 2, -100)
    expected = math.exp(tiny.original(chunks, labels=labels).loss)

    out = run("perplexity", tiny.f32, tmp_path / "text", *options).out
    assert float(re.match(r"Perplexity: ([\d.]+)", out)[1]) == pytest.approx(expected, rel=1e-4)


def test_info_on_the_machine(run):
    out = run("info").out
    assert re.search(f"kernels in use +{gllm_ext.device_info().capability}\n", out)
    assert re.search(r"q8_0 +8\.50 bits per weight, read and write", out)


def test_info_shows_the_planners_choices_and_reasons(run):
    assert re.search(r"Kernels .*q4_k.*\n.*(gemm_wmma|gemv).*estimated", run("info").out)
    out = run("info", "--arch", "sm_90").out
    assert re.search(r"1 token +gemv on mma.*one token", out)
    assert re.search(r"64 tokens +gemm_wgmma, tile 64x128x\d+, \d stages.*bound by", out)


@pytest.mark.network
def test_info_on_checkpoints(run, tiny):
    weights = f"total .* {tiny.original.num_parameters():,} weights"
    assert re.search(rf"(?s)general.architecture +llama\n.*q8_0 +16 tensors.*{weights}", run("info", tiny.q8_0).out)
    assert re.search(rf"(?s)model_type +llama\n.*{weights}", run("info", tiny.folder).out)


def test_metadata_stays_text(run, tmp_path):
    attack = "\x1b]0;title\x07\x9b2J\r\u202e\nTensors"
    path = write_gguf(tmp_path / "m.gguf", {"w": np.ones(2, np.float32)}, {attack: attack, "list": [attack] * 9})
    lines = run("info", path).out.split("\n")
    assert all(line.isprintable() for line in lines)
    assert lines.count("Tensors") == 1
    assert any(r"\x1b]0;title" in line for line in lines)


@pytest.mark.network
def test_generated_text_stays_text(run, tiny, tmp_path):
    tokens = gllm_ext.load_gguf(tiny.f32).metadata["tokenizer.ggml.tokens"]
    tokens = [token if token.startswith("<") else f"\x1b[2J{token}" for token in tokens]
    path = rewrite_gguf(tiny.f32, tmp_path / "m.gguf", metadata={"tokenizer.ggml.tokens": tokens})
    out = run("generate", path, "Hi", "--max-new-tokens", 40).out
    assert r"\x1b[2J" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "absent.gguf", "Hi"], "absent.gguf does not exist"),
        (["generate", "cut.gguf", "Hi"], "truncated"),
        (["generate", "text", "Hi"], "not a GGUF file"),
        (["generate", "m.gguf", "Hi", "--quantize", "q9"], "q9"),
        (["generate", "m.gguf", "Hi", "--precision", "rough"], "rough"),
        (["generate", "m.gguf", "Hi", "--device", "cuda:99"], "cannot use cuda:99"),
        (["generate", "m.gguf", "Hi", "--device", "xpu"], "no kernels for xpu"),
        (["generate", "m.gguf", "Hi", "--device", "mps"], "cannot use mps: it needs a Mac"),
        (["generate", "m.gguf", "Hi", "--temperature", "-1"], "--temperature"),
        (["generate", "m.gguf", "Hi", "--top-p", "2"], "--top-p"),
        (["generate", "m.gguf", "\udcff"], "not valid UTF-8"),
        (["generate", "m.gguf", TEXT * 9], "context of 256"),
        (["generate", "bad-template.gguf", "Hi"], r"chat template failed (\x1b[2J"),
        (["generate", "bad-template.gguf", "", "--raw"], "prompt is empty"),
        (["perplexity", "m.gguf", "absent.txt"], "absent.txt"),
        (["perplexity", "m.gguf", "m.gguf"], "not UTF-8"),
        (["perplexity", "m.gguf", "text", "--context", "2"], "at least 3 tokens"),
        (["perplexity", "m.gguf", "text"], "lower --context"),
        (["info", "cut.gguf"], "truncated"),
        (["info", "--gguf-file", "m.gguf"], "needs a SOURCE"),
        (["info", "--arch", "hopper"], "like 'sm_90'"),
        (["info", "m.gguf", "--arch", "sm_90"], "no SOURCE"),
    ],
)
@pytest.mark.network
def test_a_users_error_is_one_line(run, tiny, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").symlink_to(tiny.f32)
    (tmp_path / "cut.gguf").write_bytes(tiny.f32.read_bytes()[:-1000])
    (tmp_path / "text").write_text(TEXT * 9)
    if "bad-template.gguf" in arguments:
        changes = {"tokenizer.chat_template": "{{ raise_exception('\x1b[2J') }}", "tokenizer.ggml.add_bos_token": False}
        rewrite_gguf(tiny.f32, tmp_path / "bad-template.gguf", metadata=changes)

    out, err = run(*arguments, status=1)
    [line] = [line for line in err.splitlines() if not line.startswith("Loaded ")]
    assert line.startswith("gllm-ext: error: ")
    assert cause in line
    assert not out


def test_a_closed_pipe_ends_quietly():
    command = [sys.executable, "-m", "gllm_ext", "info"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_check_passes_and_notices_a_wrong_kernel(run, monkeypatch):
    monkeypatch.setattr(check, "LAYOUTS", ["q4_k", "f16"])
    monkeypatch.setattr(check, "SPARSE_LAYOUTS", ["nvfp4_2of4"])
    assert re.search(r"cpu \(.*\): (\d+) of \1 right", run("check").out)

    def slightly_off(x, *arguments, **options):
        return gllm_ext.linear(x, *arguments, **options) + (gllm_ext.device_info().capability != "reference") * 0.02

    monkeypatch.setattr(self_check, "linear", slightly_off)
    output = run("check", status=1)
    assert "wrong: q4_k: linear of 1 tokens in torch.float32" in output.out
    assert "wrong: nvfp4_2of4: linear of 1 tokens" in output.out
    assert "results differ from the reference" in output.err


def test_check_notices_a_wrong_operator(run, monkeypatch):
    def slightly_off(x):
        return gllm_ext.ops.silu(x) + (gllm_ext.device_info().capability != "reference") * 0.001

    monkeypatch.setattr(check, "LAYOUTS", [])
    monkeypatch.setattr(check, "SPARSE_LAYOUTS", [])
    monkeypatch.setattr(self_check, "_OPERATORS", [("silu", slightly_off, [(3, 50)])])
    assert "wrong: silu in torch.float32" in run("check", status=1).out
