"""Models that are not Llama's kin, against their own float code over the same rounded weights."""

import copy

import gguf
import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from transformers.pytorch_utils import Conv1D

from gllm_ext import QuantizedTensor, load_gguf, quantize_model
from support.gguf_files import write_gguf
from support.pretrained import float_model, logits
from support.small_models import run_example
from support.tiny_models import token_ids

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def rounded(matrix):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.detach().contiguous().numpy(), Q8_0), Q8_0))


@pytest.mark.parametrize("name", ["gpt2", "t5", "vit"])
@pytest.mark.filterwarnings("error", "ignore:left unquantized.*relative_attention_bias")
def test_quantize_model(name):
    expected = float_model(name)
    model = quantize_model(copy.deepcopy(expected), "q8_0", precision="exact")
    for key, weight in expected.named_parameters():
        if weight.dim() == 2 and "relative_attention_bias" not in key:
            assert isinstance(model.get_parameter(key), QuantizedTensor)
            is_transposed = isinstance(expected.get_submodule(key.removesuffix(".weight")), Conv1D)
            weight.data = rounded(weight.T).T if is_transposed else rounded(weight)

    assert len(list(model.parameters())) == len(list(expected.parameters()))
    torch.testing.assert_close(logits(model), logits(expected), rtol=1e-4, atol=1e-4)
    if name != "vit":
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        ids, options = token_ids(length=6), {"max_new_tokens": 5, "pad_token_id": 0}
        assert torch.equal(model.generate(ids, **options), expected.generate(ids, **options))


def test_a_weight_that_is_read_both_ways_round_stays():
    layers = torch.nn.Sequential(Conv1D(32, 32), torch.nn.Linear(32, 32))
    layers[1].weight = layers[0].weight
    with pytest.warns(UserWarning, match="left unquantized"):
        quantize_model(layers, "q8_0")
    assert not isinstance(layers[0].weight, QuantizedTensor)


def test_the_example_of_three_models(capsys):
    run_example("other_models.py")
    moves = [float(line.split()[-1].rstrip("%")) for line in capsys.readouterr().out.splitlines()]
    assert len(moves) == 3
    assert all(0 < move < 5 for move in moves)


def test_a_gguf_file_is_a_state_dict_for_any_module(tmp_path):
    def net():
        return torch.nn.Sequential(torch.nn.Embedding(9, 32), torch.nn.Linear(32, 8, bias=False)).requires_grad_(False)

    expected, model = net(), net()
    blocks = {name: (gguf.quantize(weight.numpy(), Q8_0), Q8_0) for name, weight in expected.state_dict().items()}
    model.load_state_dict(load_gguf(write_gguf(tmp_path / "net.gguf", blocks)).tensors, assign=True)
    for name, weight in expected.named_parameters():
        assert isinstance(model.get_parameter(name), QuantizedTensor)
        weight.data = rounded(weight)
    result = expected(torch.arange(9))
    # Activations are quantized to int8, which costs a matmul about 0.5%.
    assert (model(torch.arange(9)) - result).norm() < 0.02 * result.norm()


def test_another_librarys_save_pretrained_is_refused(tmp_path):
    class Net(torch.nn.Sequential, PyTorchModelHubMixin):
        pass

    with pytest.raises(NotImplementedError, match="cannot write packed weights"):
        quantize_model(Net(torch.nn.Linear(32, 8)), "q8_0").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
