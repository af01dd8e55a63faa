"""Finding, compiling and caching kernels, as after an install without nvcc."""

import errno
import multiprocessing
import os
import re
import shutil
import stat
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import gllm_ext
from emulator import Fault, toolchain
from gllm_ext import CompilerError, ops
from gllm_ext._backends.cuda.graph import Graph
from gllm_ext._cli import main
from gllm_ext._kernels import loader, nvrtc, program
from gllm_ext._kernels.nvcc import Nvcc
from gllm_ext._kernels.nvrtc import Nvrtc
from gllm_ext._kernels.program import Kernel, Program
from support.blocks import random_weight
from support.cards import MAIN_SM, EmulatedCard
from support.compilers import NvrtcLoader
from support.gemms import gemms
from support.products import assert_close
from support.small_models import k_quant_file

SMALL = Program(Kernel("gemm/passes.cu", "tf32_kernel<>", "void (*)(float const*, long, float*)"), MAIN_SM)
OTHER = replace(SMALL, sm=80)
_SHARED_CACHE = os.environ["GLLM_CACHE_DIR"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLLM_CACHE_DIR", str(tmp_path / "cache"))
    nvrtc._choose.cache_clear()
    yield tmp_path / "cache"
    nvrtc._choose.cache_clear()


@pytest.fixture
def compiled(monkeypatch):
    """The programs that NVRTC is given. To save time, it answers from the other tests' cache where it can."""
    programs, compile, shared = [], Nvrtc.compile, loader.Store(Path(_SHARED_CACHE), is_private=True)

    def counting(self, one):
        programs.append(one)
        if (code := shared.read(one.key(self.identity))) is None:
            shared.write(one.key(self.identity), code := compile(self, one))
        return code

    monkeypatch.setattr(Nvrtc, "compile", counting)
    return programs


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the installed ones, to be changed before their first use."""
    shutil.copytree(program.bundle() / "sources", tmp_path / "sources")
    monkeypatch.setattr(program, "bundle", lambda: tmp_path)
    return tmp_path / "sources"


def relu_on(card):
    assert card.run(ops.relu, torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_a_kernel_is_compiled_once_and_kept_from_other_users(cache, compiled):
    for _ in range(2):
        relu_on(EmulatedCard(MAIN_SM, NvrtcLoader()))
    assert [(one.kernel.name, one.target) for one in compiled] == [("elementwise_kernel", "sm_90a")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())] == [0o700, 0o600]


def test_the_key_has_the_sources_options_compiler_and_target(sources):
    def key():
        program._closure.cache_clear(), program._digest.cache_clear()
        return SMALL.key("one")

    def append_to(name):
        (sources / name).write_text((sources / name).read_text() + "\n")
        return key()

    first = key()
    assert append_to("cuda/gemv/gemv.cu") == first
    changed = [append_to(name) for name in ("cuda/gemm/passes.cu", "gllm/format.h", program.PRELUDE)]
    changed += [SMALL.key("another"), OTHER.key("one"), replace(SMALL, is_debug=True).key("one")]
    assert len({first, *changed}) == 7


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def swap_in_another(path):
    NvrtcLoader().load(OTHER)
    next(other for other in path.parent.iterdir() if other != path).replace(path)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "flipped": flip_a_bit,
    "another-kernel": swap_in_another,
    "writable-by-others": lambda path: path.chmod(0o666),
    "named-pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_entry_costs_one_recompile(cache, compiled, damage):
    right = NvrtcLoader().load(SMALL)
    damage(*cache.iterdir())
    assert NvrtcLoader().load(SMALL) == NvrtcLoader().load(SMALL) == right
    assert compiled.count(SMALL) == 2


def test_another_users_entry_is_not_trusted(cache, compiled):
    NvrtcLoader().load(SMALL)
    if os.geteuid() == 0:
        os.chown(*cache.iterdir(), 4321, -1)
    with mock.patch.object(os, "geteuid", return_value=1234):
        assert NvrtcLoader().find(SMALL) is None


def on_a_full_disk(descriptor, mode):
    os.close(descriptor)
    return Path("/dev/full").open(mode)


@pytest.mark.parametrize("obstacle", ["read-only", "full", "a-file", "no-home"])
def test_a_cache_that_cannot_be_written(cache, monkeypatch, obstacle):
    if obstacle == "read-only":  # Permissions would not stop root.
        monkeypatch.setattr(Path, "mkdir", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    elif obstacle == "full":
        monkeypatch.setattr(os, "fdopen", on_a_full_disk)
    elif obstacle == "a-file":
        cache.write_text("mine")
    else:
        monkeypatch.setenv("GLLM_CACHE_DIR", "~no-such-user/cache")
    own = NvrtcLoader()
    with pytest.warns(RuntimeWarning, match="cannot be written.*GLLM_CACHE_DIR"):
        code = own.load(SMALL)
    assert own.load(SMALL) is code
    assert cache.read_text() == "mine" if obstacle == "a-file" else list(cache.glob("*")) == []
    assert main(["compile", "--arch", "sm_90"]) == 1


def fill(barrier):
    barrier.wait()
    codes = [NvrtcLoader().compile(SMALL) for _ in range(3)] + [NvrtcLoader().find(SMALL) for _ in range(50)]
    assert len({code.symbol for code in codes}) == 1


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_several_processes_fill_it_at_once(cache):
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(4)
    processes = [fork.Process(target=fill, args=[barrier]) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(list(cache.iterdir())) == 1


def test_the_package_comes_first_unless_the_driver_is_too_old_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "bundle", lambda: tmp_path)
    code = Nvcc(toolchain.nvcc()).compile(SMALL)
    loader.package_store(MAIN_SM).write(SMALL.key(loader.ANY_NVCC), code)
    monkeypatch.setattr(nvrtc, "_installed", list)
    assert loader.packaged_targets() == ("sm_90a",)
    assert loader.Loader(code.cuda_major).load(SMALL) == code
    with pytest.raises(CompilerError, match="needs NVRTC"):
        loader.Loader(code.cuda_major - 1).load(SMALL)


@pytest.mark.parametrize(("sm", "wheel"), [(90, "nvidia-cuda-nvrtc"), (70, "nvidia-cuda-nvrtc-cu12")])
def test_a_missing_nvrtc_is_an_error_that_says_what_to_install(monkeypatch, sm, wheel):
    monkeypatch.setattr(nvrtc, "_installed", list)
    with pytest.raises(CompilerError, match=f"sm_{sm} needs NVRTC, but none is installed.*pip install .*{wheel}$"):
        relu_on(EmulatedCard(sm, NvrtcLoader()))


def test_an_nvrtc_that_does_not_fit(monkeypatch, tmp_path):
    with pytest.raises(CompilerError, match=r"sm_990 needs NVRTC, but NVRTC [\d.]+ at \S+ is too old.*pip install"):
        NvrtcLoader().load(replace(SMALL, sm=990))
    with pytest.raises(CompilerError, match="too new for this driver"):
        NvrtcLoader(driver_major=11).load(SMALL)
    monkeypatch.setenv("GLLM_NVRTC", str(tmp_path / "absent.so"))
    with pytest.raises(CompilerError, match=r"absent\.so does not load.*Unset GLLM_NVRTC"):
        NvrtcLoader().load(SMALL)


@pytest.fixture(params=["nvrtc", "nvcc"])
def compiler(request):
    return Nvcc(toolchain.nvcc()) if request.param == "nvcc" else NvrtcLoader().compiler(MAIN_SM)


def test_a_launcher_that_passes_other_arguments_does_not_compile(compiler):
    with pytest.raises(CompilerError, match="error"):
        compiler.compile(replace(SMALL, kernel=replace(SMALL.kernel, signature="void (*)(float const*, int, float*)")))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('asm("setmaxnreg.dec.sync.aligned.u32 24;");', "C7508"),  # ptxas drops it without a bound on registers.
        ("volatile int all[99]; all[*x] = 1; *x = all[x[1]];", "(?i)local memory"),
    ],
    ids=["notice", "local-memory"],
)
def test_the_log_has_what_ptxas_says(compiler, sources, body, words):
    kernel = f"template <class = void> __global__ void kernel(int* x) {{ {body} }}"
    (sources / "cuda" / "planted.cu").write_text(f"namespace gllm::cuda {{ {kernel} }}")
    assert re.search(words, compiler.compile(Program(Kernel("planted.cu", "kernel<>", "void (*)(int*)"), 90)).log)


def test_a_capture_loads_a_kernel_but_never_compiles_one(compiled):
    card = EmulatedCard(MAIN_SM, NvrtcLoader())
    card.gpu.begin_capture()
    with pytest.raises(CompilerError, match=r"elementwise_kernel .* run the same call once before the capture"):
        relu_on(card)
    assert compiled == []
    relu_on(EmulatedCard(MAIN_SM, NvrtcLoader()))
    card, x = EmulatedCard(MAIN_SM, NvrtcLoader()), torch.tensor([-1.0, 2.0])
    with card.active():
        Graph(lambda: ops.relu(x, out=x), x.device).replay()
    assert (x.tolist(), len(compiled)) == ([0, 2], 1)


@pytest.mark.parametrize("is_planted", [False, True], ids=["sound", "one-arrival-short"])
def test_in_a_debug_build_a_barrier_wait_traps_at_a_source_line(monkeypatch, sources, compiled, is_planted):
    monkeypatch.setenv("GLLM_CUDA_DEBUG", "1")
    card, (weight, floats) = EmulatedCard(90, NvrtcLoader(), late=True), random_weight("q4_k", 16, 256)
    gemm, x = gemms(card.target, card.target.families[0], "q4_k")[0], torch.randn(9, 256).half()
    if not is_planted:
        return assert_close(gemm.run(card, x, weight), x, weight, floats)
    pipeline = sources / "cuda" / "gemm" / "tma_pipeline.cuh"
    pipeline.write_text(pipeline.read_text().replace("weights.init(1,", "weights.init(2,"))
    with pytest.raises(Fault, match=r"trap.*cluster_barrier\.cuh:\d+"):
        gemm.run(card, x, weight)
    return None


def generate(model):
    """Prompts that take each tile of the GEMM, the GEMV for several tokens, and a split attention."""
    for batch, length in [(1, 3), (2, 9), (1, 50), (1, 100), (1, 140)]:
        ids = torch.arange(batch * length).view(batch, length)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, do_sample=False, pad_token_id=0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_loading_a_model_compiles_all_that_it_needs_and_a_second_run_nothing(compiled, precision):
    options = {"dtype": torch.bfloat16, "precision": precision}
    first, path = EmulatedCard(MAIN_SM, NvrtcLoader()), k_quant_file()  # The file is quantized on the CPU.
    with first.active():
        model = gllm_ext.load_model(path, **options)
        count = len(compiled)
        with mock.patch.object(first._loader, "load", side_effect=AssertionError("a kernel was not on the device")):
            generate(model)
    assert {"wgmma_kernel", "paged_attention_kernel", "wgmma_prefill_kernel"} <= set(first.kernels())
    assert count == len(set(compiled)) < 35
    with EmulatedCard(MAIN_SM, NvrtcLoader()).active():
        gllm_ext.load_model(path, **options)
    assert len(compiled) == count


@pytest.mark.slow
def test_the_command_fills_a_cache_for_another_machine(cache, compiled, monkeypatch, capsys):
    assert main(["compile", str(k_quant_file()), "--arch", "sm_89"]) == 0
    assert f"sm_89: compiled {len(compiled)} kernels" in capsys.readouterr().out
    monkeypatch.setenv("GLLM_CACHE_DIR", str(shutil.copytree(cache, cache.with_name("copy"))))
    compiled.clear()
    with EmulatedCard(89, NvrtcLoader()).active():
        gllm_ext.load_model(k_quant_file(), dtype=torch.bfloat16)(torch.arange(12)[None])
    assert main(["compile", str(k_quant_file()), "--arch", "sm_89"]) == 0
    assert compiled == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "hopper"], "write it like 'sm_90'"),
        (["--arch", "sm_61"], "needs sm_70 or later"),
        (["--arch", "sm_990"], "is too old"),
        (["--arch", "sm_90", "--quantize", "q8_0"], "need a SOURCE"),
        *([] if torch.cuda.is_available() else [([], "as in --arch sm_90")]),
    ],
)
def test_what_the_command_refuses(capsys, arguments, message):
    assert main(["compile", *arguments]) == 1
    assert message in capsys.readouterr().err
