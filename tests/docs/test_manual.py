"""Runs the manual's Python and its gllm-ext commands as they are written, among tiny files of the names that they use.

A page's blocks share their variables. A comment after a `print` is what it prints. tests/sync runs the CUDA example.
"""

import contextlib
import io
import json
import multiprocessing
import re
import shlex
import shutil
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import uvicorn

import gllm_ext
from gllm_ext._cli import check, main
from support.gguf_files import write_gguf
from support.manual import PAGES, ROOT, anchors_of, blocks_of, prose_of
from support.small_models import run_example, save_small_model
from support.tiny_models import SMOLLM, token_ids
from support.vision_models import given_images  # noqa: F401

SCALE_KERNEL = """
__global__ void doubled(float4* x) {
  const float4 old = x[threadIdx.x];
  x[threadIdx.x] = {2 * old.x, 2 * old.y, 2 * old.z, 2 * old.w};
}
extern "C" void scale(float4* x, int count) { doubled<<<1, count / 4>>>(x); }
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with the name of a hub id takes its place."""
    folder = tmp_path_factory.mktemp("manual")
    floats = save_small_model("llama3", folder / SMOLLM, num_hidden_layers=1)
    shutil.copytree(floats, folder / SMOLLM.replace("135M", "1.7B"))
    for name, format in {"model.gguf": "q4_0", "small.gguf": "q4_0", "model-f16.gguf": "f16"}.items():
        gllm_ext.save_model(gllm_ext.load_model(floats, quantize=format), folder / name)
    (folder / "text.txt").write_text("Return the source of an object.\n" * 200)
    return folder


@pytest.fixture
def _among_the_files(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))


# Each of these makes the files, and returns the variables, that the page of its name takes for granted.


def given_checkpoints():
    tensors = {f"blk.0.ffn_{name}.weight": torch.ones(2, 2).numpy() for name in ("gate", "up", "down")}
    write_gguf("model.gguf", tensors, architecture="llama", split_max_tensors=1)  # Only its shards are written.
    return {}


def given_emulator():
    Path("scale.cu").write_text(SCALE_KERNEL)
    return {"Path": Path}


def given_files():
    config = shutil.copytree(SMOLLM, Path("model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2**31}))
    return {"path": "model"}


def given_precisions():
    return {"x": torch.randn(2, 64), "weight": gllm_ext.quantize(torch.randn(8, 64), "q8_0"), "source": SMOLLM}


def given_pytorch():
    def net():
        return torch.nn.Sequential(torch.nn.Linear(128, 8))

    torch.save(gllm_ext.quantize_model(net(), "int4").state_dict(), "state.pt")
    return {"model": gllm_ext.load_model("model.gguf"), "ids": token_ids(1, 8), "Net": net}


def given_quantizing():
    return {"module": torch.nn.Linear(64, 8), "weight": torch.randn(8, 256), "inputs": torch.randn(5, 256)}


def given_sparsity():
    model = gllm_ext.load_model(SMOLLM)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(gllm_ext.sparse.prune(layer.weight))
    gllm_ext.save_model(model, "pruned")
    return {"x": torch.randn(1024), "model": model, "source": "pruned"}


def given_transformers():
    import accelerate
    import diffusers

    example = run_example("diffusers_gguf.py")
    example["write_gguf"](example["original"], "dit.gguf")
    return {"settings": example["CONFIG"], "accelerate": accelerate, "diffusers": diffusers}


def for_this_machine(code):
    """The emulator runs kernels, but gives torch no device. Without a card, only the spelling can be checked."""
    return code if torch.cuda.is_available() else re.sub(r'(?<=")cuda(?=")|(?<=--device )cuda', "cpu", code)


def python_of(page):
    return [code for language, code in blocks_of(page) if language == "python"]


def run_python(page):
    variables = {"torch": torch, "gllm_ext": gllm_ext} | globals().get(f"given_{page.stem}", dict)()
    for number, code in enumerate(python_of(page), 1):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(for_this_machine(code), f"{page.name}, block {number}", "exec"), variables)
        for claim in re.findall(r"(?m)^ *print\(.*\)\s+# (.*)", code):
            assert claim.removesuffix("...") in printed.getvalue()


def run_python_as_rank(page, rank):
    torch.distributed.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    run_python(page)


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.usefixtures("_among_the_files")
@pytest.mark.parametrize("page", list(filter(python_of, PAGES)), ids=lambda page: page.stem)
def test_python(page, monkeypatch):
    if page.stem != "parallel":
        run_python(page)
        return
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_python_as_rank, args=(page, rank), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(600)
    assert [rank.exitcode for rank in ranks] == [0, 0]


def commands_of(page):
    """Returns the commands in blocks, and those in sentences that have more than a subcommand."""
    in_blocks = [command for _, code in blocks_of(page) for command in re.findall(r"\bgllm-ext (.*)", code)]
    return in_blocks + re.findall(r"`gllm-ext (\w+ [^`]+)`", page.read_text())


def on_any_port(create_server, address, **options):
    return create_server((address[0], 0), **options)


@pytest.mark.usefixtures("_among_the_files")
@pytest.mark.parametrize("command", sorted({command for page in PAGES for command in commands_of(page)}))
def test_command(command, monkeypatch):
    monkeypatch.setattr(check, "LAYOUTS", ["q8_0"])  # All of them would take minutes.
    monkeypatch.setattr(check, "SPARSE_LAYOUTS", [])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    monkeypatch.setattr(socket, "create_server", partial(on_any_port, socket.create_server))
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)  # tests/cli/serving talks to it.
    assert main(shlex.split(for_this_machine(command), comments=True)) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_block_hides_in_another_language_and_every_path_exists(page):
    blocks = blocks_of(page)
    assert 2 * len(blocks) == page.read_text().count("```")
    assert {language for language, _ in blocks} <= {"python", "sh", "cuda"}
    paths = re.findall(r"(?<![\w/.])(?:\.ci|benchmarks|csrc|examples|gllm_ext|tests)/[\w/.]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []
