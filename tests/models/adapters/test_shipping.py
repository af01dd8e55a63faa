"""The whole round: a fact is trained into a packed model, and llama.cpp answers with it."""

import os
import shutil
import subprocess

import pytest

import gllm_ext
from support.small_models import run_example
from support.tiny_models import workspace

pytestmark = [pytest.mark.network, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def shipped():
    (out := workspace() / "shipped").mkdir()
    model = gllm_ext.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q4_k_m")
    assert model.name_or_path == "HuggingFaceTB/SmolLM2-135M-Instruct"
    gllm_ext.save_model(model, out / "base.gguf")
    return out, run_example("finetune_and_ship.py", out / "base.gguf", out)


def test_the_adapter_and_the_merged_file_know_the_fact(shipped):
    assert shipped[1]["answers"] == [shipped[1]["ANSWER"]] * 2


@pytest.mark.full
def test_llama_cpp_knows_it_too(shipped):
    out, example = shipped
    if (program := os.environ.get("LLAMA_COMPLETION") or shutil.which("llama-completion")) is None:
        pytest.skip("it needs llama.cpp's llama-completion, on the PATH or in LLAMA_COMPLETION")
    prompt = example["tokenizer"].decode(example["inputs"].input_ids[0])

    def answer(*files):
        options = ["--prompt", prompt, "--predict", "20", "--temp", "0", "--no-conversation", "--no-display-prompt"]
        return subprocess.run(
            [program, *files, *options], capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL
        ).stdout

    assert "Biscuit" not in answer("-m", out / "base.gguf")
    assert example["ANSWER"] in answer("-m", out / "base.gguf", "--lora", out / "adapter.gguf")
    assert example["ANSWER"] in answer("-m", out / "merged.gguf")
