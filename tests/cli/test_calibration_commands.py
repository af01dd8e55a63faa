"""gllm-ext calibrate, quantize with a text, an imatrix or a size, and perplexity --against."""

import inspect
import re
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import transformers

import gllm_ext
from gllm_ext._cli import main
from gllm_ext._models import quantize_checkpoint
from gllm_ext._models.importance import importance_by_weight
from support.saving import assert_same_weights, fields_of
from support.small_models import save_small_model
from support.tiny_models import smollm_folder
from support.vocabularies import byte_level_keys, model_file

SHORT = "--context", 64, "--chunks", 12


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    save_small_model("llama3", folder / "model", hidden_size=256, intermediate_size=256, tie_word_embeddings=False)
    (folder / "text").write_text(inspect.getsource(inspect)[:9000])
    (folder / "other").write_text(inspect.getsource(inspect)[-2000:])
    return folder


@pytest.fixture
def run(files, tmp_path, monkeypatch, capsys):
    """Returns standard output, or the error's line."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr()
        return output.err.splitlines()[-1] if status else output.out

    return run


def chunks_of(name, count, length=64):
    ids = gllm_ext.load_tokenizer("model").encode(Path(name).read_text(), verbose=False)
    chunks = torch.tensor(ids[: count * length]).view(count, length)
    chunks[:, 0] = ids[0]
    return chunks


def divergence(run, file, reference="model", text="other", options=("--context", 64)):
    out = run("perplexity", file, text, "--against", reference, *options)
    return float(re.search(r"KL divergence: (\S+)", out)[1])


def bits_of(path):
    reader = gguf.GGUFReader(path)
    return 8 * reader.data.size / sum(tensor.n_elements for tensor in reader.tensors)


def test_calibrate_writes_what_the_function_measures(run):
    run("calibrate", "model", "text", "i.gguf", *SHORT)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    ours, expected = gllm_ext.Importance.load("i.gguf"), gllm_ext.calibrate(model, chunks_of("text", 12))
    torch.testing.assert_close(*(importance_by_weight(each, model) for each in (ours, expected)), rtol=1e-4, atol=1e-6)

    run("quantize", "model", "m.gguf", "--format", "IQ2_M", "--imatrix", "i.gguf")
    assert fields_of("m.gguf")["general.file_type"][1] == gguf.LlamaFileType.MOSTLY_IQ2_M
    assert_same_weights(gllm_ext.load_model("m.gguf"), gllm_ext.load_model("model", quantize="iq2_m", importance=ours))


def test_a_text_beats_an_imatrix_and_a_budget_beats_a_mix(run):
    run("calibrate", "model", "text", "i.gguf", "--context", 64)
    run("quantize", "model", "imatrix.gguf", "--format", "q2_k_m", "--imatrix", "i.gguf")
    run("quantize", "model", "text.gguf", "--format", "q2_k_m", "--calibration", "text", "--context", 64)
    bits = bits_of("text.gguf")
    table = run("quantize", "model", "budget.gguf", "--bits", bits, "--calibration", "text", "--context", 64)
    assert 0.98 * bits < bits_of("budget.gguf") <= bits
    imatrix, text, budget = (divergence(run, f"{name}.gguf") for name in ("imatrix", "text", "budget"))
    assert budget < text < 0.9 * imatrix

    header, *rows, total = (line.split() for line in table.splitlines())
    model = gllm_ext.load_model("budget.gguf")
    assert (header[:3], total[0]) == (["Matrix", "Format", "MB"], "Total")
    assert {row[0]: row[1] for row in rows} == {n: w.format for n, w in model.named_parameters() if w.dim() == 2}
    assert float(total[-1]) == pytest.approx(budget, rel=0.5)


def test_without_a_text_the_model_samples_one(run, tmp_path):
    state = torch.get_rng_state()
    for out in ("a.gguf", "b.gguf", "folder"):
        run("quantize", "model", out, "--bits", 4, "--context", 32, "--chunks", 4)
    assert (tmp_path / "here" / "a.gguf").read_bytes() == (tmp_path / "here" / "b.gguf").read_bytes()
    assert torch.equal(torch.get_rng_state(), state)
    assert 3.9 < bits_of("a.gguf") <= 4
    assert divergence(run, "folder") < 1.2 * divergence(run, "a.gguf")

    run("calibrate", "model", "text", "i.gguf", *SHORT)
    run("quantize", "model", "c.gguf", "--bits", 4, "--imatrix", "i.gguf", "--context", 32, "--chunks", 4)
    assert 3.9 < bits_of("c.gguf") <= 4


def test_requantizing(run):
    run("quantize", "model", "q8.gguf", "--format", "q8_0")
    for goal in (["--format", "q4_k_m"], ["--bits", 5, "--calibration", "text", *SHORT]):
        assert "already quantized" in run("quantize", "q8.gguf", "m.gguf", *goal, status=1)
        run("quantize", "q8.gguf", "m.gguf", *goal, "--requantize")
        run("quantize", "model", "direct.gguf", *goal)
        assert divergence(run, "m.gguf") == pytest.approx(divergence(run, "direct.gguf"), rel=0.25)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("calibrate model empty i.gguf", "empty is empty"),
        ("calibrate model short i.gguf", "short is too short: it has .* tokens, and one chunk takes 512"),
        ("calibrate model text text", "not a file that gllm_ext wrote"),
        ("calibrate model text model", "is a folder"),
        ("calibrate model text i.gguf --context 99999", "exceed the model's context"),
        ("quantize model m.gguf --format q4_0 --calibration empty", "empty is empty"),
        ("quantize model m.gguf --bits 4 --calibration short", "too short"),
        ("quantize model m.gguf --bits 4 --calibration absent", "absent"),
        ("quantize model m.gguf --bits 1.2", r"too few: .* takes 1\.\d\d"),
        ("quantize model m.gguf --format q4_0 --imatrix text", "text is not an importance matrix"),
        ("quantize model m.gguf --format q4_0 --chunks 3", "go with --calibration"),
        ("quantize model model --format q4_0 --calibration text", "the source itself"),
        ("quantize model mine.gguf --bits 4", "not a file that gllm_ext wrote"),
    ],
)
def test_mistakes_are_named_before_the_long_part(run, tmp_path, monkeypatch, arguments, cause):
    for name, text in {"empty": "", "short": "A few words.\n", "mine.gguf": "mine"}.items():
        (tmp_path / "here" / name).write_text(text)
    monkeypatch.delattr(quantize_checkpoint, "feedback_quantizers")
    before = sorted(tmp_path.rglob("*"))
    assert re.search(cause, run(*arguments.split(), status=1))
    assert sorted(tmp_path.rglob("*")) == before


def test_an_interrupt_leaves_nothing(run, tmp_path, monkeypatch):
    def interrupt(*arguments):
        assert any(arguments[-1].iterdir())
        raise KeyboardInterrupt

    monkeypatch.setattr(quantize_checkpoint, "measure_divergences", interrupt)
    before = sorted(tmp_path.rglob("*"))
    assert main(["quantize", "model", "new/m.gguf", "--bits", "4", "--calibration", "text", "--chunks", "2"]) == 130
    assert sorted(tmp_path.rglob("*")) == before


def test_against_gives_the_divergence_and_the_agreement(run):
    out = run("perplexity", "model", "text", "--quantize", "q4_0", "--precision", "exact", "--against", "model", *SHORT)
    reference = transformers.AutoModelForCausalLM.from_pretrained("model").requires_grad_(False)
    model = gllm_ext.load_model("model", quantize="q4_0", precision="exact")
    ids = chunks_of("text", 12)
    log_q, log_p = (each(ids).logits[:, 32:-1].flatten(0, 1).double().log_softmax(1) for each in (model, reference))
    divergences = torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)
    agreement = 100 * (log_q.argmax(1) == log_p.argmax(1)).double()
    printed = re.findall(r"(?m)^(?:KL divergence|Top-1 agreement): ([\d.]+)%? \+/- ([\d.]+)%?$", out)
    for (mean, error), values in zip(printed, (divergences, agreement), strict=True):
        expected = float(values.mean()), float(values.std() / len(values) ** 0.5)
        assert (float(mean), float(error)) == pytest.approx(expected, rel=5e-3)
    assert divergence(run, "model") == 0


def test_against_refuses_another_vocabulary(run, tmp_path):
    (tmp_path / "here" / "few").write_text("a t")
    other = model_file(tmp_path, byte_level_keys())
    assert "another vocabulary" in run("perplexity", other, "few", "--against", "model", status=1)


@pytest.mark.network
def test_a_real_model_gains_on_text_that_calibration_never_saw(run):
    source, options = smollm_folder(), ("--context", 256)
    run("quantize", source, "plain.gguf", "--format", "q4_0")
    run("quantize", source, "text.gguf", "--format", "q4_0", "--calibration", "text", *options)
    plain, text = (divergence(run, f"{name}.gguf", source, options=options) for name in ("plain", "text"))
    assert text < 0.6 * plain
