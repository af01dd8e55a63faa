"""What users do with a whole model besides decoding, on a real GPU and against the CPU."""

import functools

import peft
import pytest
import torch
import transformers

import gllm_ext
from gllm_ext._cli import main
from gllm_ext._models.plan.cuda.executor import CudaExecutor
from support.card_models import assert_near, expecting_plans, in_pieces
from support.small_models import gguf_file, k_quant_file
from support.tiers import GREEDY, assert_close, folder_of, transformers_own
from support.tiny_models import token_ids

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no NVIDIA GPU"),
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),
]
GPU = "cuda"
each_kind = pytest.mark.parametrize("kind", ["llama", "mixtral"])


@pytest.fixture(autouse=True)
def _reference_on_the_cpu():
    """This overrides the folder's, since whole models are slow on the scalar reference."""


def load(source, device, **options):
    return gllm_ext.load_model(source, device=device, **{"dtype": torch.float32, "precision": "exact"} | options)


@torch.no_grad()
def logits_of(model, ids):
    return model(ids.to(model.device)).logits.float().cpu()


def packed_weights(model):
    return {name: each for name, each in model.named_parameters() if isinstance(each, gllm_ext.QuantizedTensor)}


def assert_same_importance(actual, expected, tolerance):
    actual, expected = actual._imatrix.entries, expected._imatrix.entries
    assert actual.keys() == expected.keys() != set()
    for key in expected:
        assert_near(actual[key].sums.flatten().cpu(), expected[key].sums.flatten(), tolerance)


@pytest.mark.parametrize("device_map", [GPU, "auto", {"": 0}], ids=str)
@pytest.mark.parametrize("name", ["llama-biases", "qwen3_moe"])
def test_from_pretrained_and_save_pretrained(name, device_map, tmp_path):
    from_pretrained = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    ids = token_ids(2, 12)
    expected = logits_of(transformers_own(load(folder_of(name), "cpu", quantize="q8_0")), ids)
    model = from_pretrained(folder_of(name), quantization_config=gllm_ext.GllmConfig("q8_0"), device_map=device_map)
    model.save_pretrained(tmp_path)
    for each in (model, from_pretrained(tmp_path, device_map=device_map)):
        assert packed_weights(each)
        assert {tensor.device.type for tensor in [*each.parameters(), *each.buffers()]} == {GPU}
        with expecting_plans():
            assert_close(in_pieces(each, ids, [10, 1, 1]), expected)


@each_kind
@pytest.mark.parametrize("name", ["model.gguf", "folder"])
def test_saving_from_the_gpu(kind, name, tmp_path):
    gllm_ext.save_model(load(gguf_file(kind), GPU), tmp_path / name)
    ids = token_ids(1, 9)
    assert torch.equal(logits_of(load(tmp_path / name, "cpu"), ids), logits_of(load(gguf_file(kind), "cpu"), ids))


@each_kind
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:TensorFloat32", "ignore::DeprecationWarning")
def test_compiling(kind, backend):
    torch.compiler.reset()
    plain, model = load(gguf_file(kind), "cpu"), load(gguf_file(kind), GPU)
    model.forward = torch.compile(model.forward, fullgraph=True, dynamic=True, backend=backend)
    for ids in (token_ids(2, 5), token_ids(2, 19)):
        assert_close(logits_of(model, ids), logits_of(plain, ids))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TensorFloat32", "ignore::DeprecationWarning")
def test_generate_with_a_static_cache_compiles_itself():
    torch.compiler.reset()
    ids, model = token_ids(1, 9), load(gguf_file(), GPU)
    expected = load(gguf_file(), "cpu").generate(ids, **GREEDY)
    assert torch.equal(model.generate(ids.to(GPU), cache_implementation="static", **GREEDY).cpu(), expected)


@each_kind
def test_exporting(kind, tmp_path):
    sizes = {"input_ids": {1: torch.export.Dim.DYNAMIC}, "use_cache": None}
    model, ids = load(gguf_file(kind), GPU), token_ids(1, 19)
    program = torch.export.export(model, (token_ids(1, 5).to(GPU),), {"use_cache": False}, dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "model.pt2")
    logits = torch.export.load(tmp_path / "model.pt2").module()(ids.to(GPU), use_cache=False).logits
    assert_close(logits.cpu(), logits_of(load(gguf_file(kind), "cpu"), ids))


@each_kind
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_step_of_lora_training(kind, dtype, tolerance, tmp_path):
    def adapted(device, dtype):
        settings = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(load(gguf_file(kind), device, dtype=dtype), settings).train()

    def gradients(model):
        (loss := model(ids.to(model.device), labels=ids.to(model.device)).loss).backward()
        return loss.item(), torch.cat([each.grad.flatten().cpu() for each in model.parameters() if each.requires_grad])

    ids, plain, model = token_ids(2, 20), adapted("cpu", torch.float32), adapted(GPU, dtype)
    model.load_state_dict({key: value for key, value in plain.state_dict().items() if "lora" in key}, strict=False)
    (loss, actual), (_, expected) = gradients(model), gradients(plain)
    assert_near(actual, expected, tolerance)
    torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2).step()
    assert gradients(model)[0] < loss

    gllm_ext.save_model(model.eval(), tmp_path / "adapter.gguf")
    reloaded = load(gguf_file(kind), GPU, dtype=dtype, adapter=tmp_path / "adapter.gguf")
    assert_near(logits_of(reloaded, ids), logits_of(model, ids), max(tolerance, 5e-3))


@pytest.mark.parametrize("name", ["llama-biases", "qwen3_moe"])
def test_calibrating_and_quantizing_by_importance(name):
    plain, model = load(folder_of(name), "cpu"), load(folder_of(name), GPU)
    texts = list(token_ids(3, 40))
    expected, importance = gllm_ext.calibrate(plain, texts), gllm_ext.calibrate(model, texts)
    assert_same_importance(importance, expected, 1e-4)
    for each in (plain, model):
        gllm_ext.quantize_model(each, "q4_0", importance=importance, precision="exact")
    assert_close(logits_of(model, token_ids(1, 9)), logits_of(plain, token_ids(1, 9)))


@pytest.mark.parametrize("max_error", [0.01, 0.1])
def test_choosing_formats_by_their_error(max_error):
    layers = torch.nn.Sequential(torch.nn.Embedding(40, 512), torch.nn.Linear(512, 256), torch.nn.Linear(256, 64))
    floats = {name: each.detach().clone() for name, each in layers.named_parameters() if each.dim() == 2}
    weights = packed_weights(gllm_ext.quantize_model(layers.to(GPU), "auto", max_error=max_error))
    assert weights.keys() == floats.keys()
    for name, weight in weights.items():
        assert weight.device.type == GPU
        assert max_error / 4 < (weight.dequantize().cpu() - floats[name]).norm() / floats[name].norm() <= max_error


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)], ids=str)
def test_a_mixture_of_experts(batch, dtype, tolerance):
    """In 16 bits some tokens choose other experts, so the median counts."""
    ids = token_ids(batch, 40)
    expected = logits_of(transformers_own(load(folder_of("qwen3_moe"), "cpu", quantize="q8_0")), ids)
    with expecting_plans():
        logits = in_pieces(load(folder_of("qwen3_moe"), GPU, quantize="q8_0", dtype=dtype), ids, [37, 1, 1, 1])
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors.max() if dtype == torch.float32 else errors.median(0).values.median()) < tolerance


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_waits_only_for_the_tokens_once_the_prompt_is_under_way(monkeypatch):
    """Any other wait would hold the first token back until the step after it has ended."""

    class Streamer(list):
        def put(self, tokens):
            self.append(tokens)
            if len(self) == 3:
                torch.cuda.set_sync_debug_mode("default")

        def end(self):
            pass

    def run(*arguments, original=CudaExecutor.run):
        torch.cuda.set_sync_debug_mode("error")
        original(*arguments)

    model, ids = load(gguf_file(), GPU), token_ids(1, 64).to(GPU)
    options = GREEDY | {"eos_token_id": 0, "pad_token_id": 0}
    expected = model.generate(ids, **options)
    monkeypatch.setattr(CudaExecutor, "run", run)
    try:
        assert torch.equal(model.generate(ids, streamer=Streamer(), **options), expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_generate_command(capsys):
    def answer(*options):
        assert main(["generate", str(k_quant_file()), "def main", "--max-new-tokens", "8", *options]) == 0
        return capsys.readouterr().out

    assert answer("--device", GPU) == answer("--device", "cpu", "--precision", "exact") != "\n"
    sampling = "--device", GPU, "--temperature", "0.8", "--seed", "1"
    assert answer(*sampling) == answer(*sampling)


def test_the_calibrate_command(tmp_path):
    (text := tmp_path / "text.txt").write_text(peft.LoraConfig.__doc__)
    for device in ("cpu", GPU):
        paths = k_quant_file(), text, tmp_path / f"{device}.gguf"
        assert main(["calibrate", *map(str, paths), "--device", device, "--context", "64", "--chunks", "2"]) == 0
    expected, actual = (gllm_ext.Importance.load(tmp_path / f"{device}.gguf") for device in ("cpu", GPU))
    assert_same_importance(actual, expected, 5e-2)
