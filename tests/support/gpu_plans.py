"""The tests of plans that run on every kind of GPU, against transformers' own code on the CPU."""

import peft
import pytest
import torch

import gllm_ext
from gllm_ext._models.plan.forward import HAS_KNOWN_BATCHING
from gllm_ext._models.plan.shared_pools import Chunk, SharedPools
from support.card_models import assert_near, expecting_plans, in_pieces, moved, on_card, on_cpu
from support.parts import awq_layer, gptq_layer
from support.small_models import called_weights, k_quant_file, with_called_layers
from support.tiers import assert_close, padded, transformers_own
from support.tiny_models import token_ids

# Each is about ten of its type's rounding errors.
TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 4e-2}


def with_projections(model, weights, device):
    """Gives the first layer these weights, which are `to_parts` of some."""
    layer = model.model.layers[0]
    for path, (format, shape, parts, bias) in weights.items():
        weight = gllm_ext.QuantizedTensor.from_parts(format, shape, **parts).to(device)
        layer.set_submodule(path, gllm_ext.nn.Linear(weight, bias.to(device), precision="exact").eval())
    return model


class EveryGpu:
    """A subclass has the fixture `card`."""

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
    def test_padding_that_gets_logits_and_embeddings_as_input(self, card, dtype):
        inputs, plain = padded(12, padding=10), on_cpu("llama-biases")
        expected = plain(**inputs).logits
        inputs["inputs_embeds"] = plain.model.embed_tokens(inputs.pop("input_ids")).to(dtype)
        with card.active(), expecting_plans(), torch.no_grad():
            logits = on_card(card, "llama-biases", dtype=dtype)(**moved(inputs, card)).logits.cpu()
        assert_near(logits, expected, TOLERANCES.get(dtype, 1e-4))

    @pytest.mark.parametrize("name", ["llama-biases", "gemma2", "phi3"])
    def test_ordinary_float_layers(self, card, name):
        ids = token_ids(2, 11)
        expected = on_cpu(name, quantize=None)(ids).logits
        with card.active(), expecting_plans():
            model = on_card(card, name, quantize=None)
            assert_close(in_pieces(model, ids, [9, 1, 1]), expected)
            assert_close(in_pieces(model, ids[:1, :2], 1), expected[:1, :2])

    @pytest.mark.network
    def test_awq_gptq_act_order_and_fp8(self, card):
        def load(device):
            return gllm_ext.load_model(k_quant_file(), device=device, dtype=torch.float32, precision="exact")

        def small(weight):
            parts = weight.to_parts()
            parts["scales"] = parts["scales"] / (16 * weight.dequantize().std())
            return gllm_ext.QuantizedTensor.from_parts(weight.format, weight.shape, **parts)

        weights = {
            "self_attn.q_proj": small(gllm_ext.QuantizedTensor.from_awq(**awq_layer(256, 256, 128)[0])),
            "self_attn.k_proj": small(gllm_ext.QuantizedTensor.from_gptq(**gptq_layer(128, 256, 32, 4, True)[0])),
            "self_attn.v_proj": gllm_ext.quantize(torch.randn(128, 256) / 16, "fp8_e4m3"),
            "mlp.gate_proj": gllm_ext.quantize(torch.randn(512, 256) / 16, "int4", group_size=48),
            "mlp.down_proj": small(gllm_ext.QuantizedTensor.from_gptq(**gptq_layer(256, 512, 128, 4, True)[0])),
        }
        weights = {path: (w.format, w.shape, w.to_parts(), torch.randn(len(w)) / 9) for path, w in weights.items()}
        ids = token_ids(1, 13)
        expected = transformers_own(with_projections(load("cpu"), weights, "cpu"))(ids).logits
        with card.active(), expecting_plans():
            model = with_projections(load(card.device), weights, card.device)
            assert gllm_ext.explain_model(model).endswith(": plan")
            assert_close(in_pieces(model, ids, [9, 2, 1, 1]), expected)

    def test_2_4_and_squeezellm_weights(self, card):
        ids, weights = token_ids(1, 12), called_weights()
        expected = with_called_layers(on_cpu("qwen3"), weights, "cpu")(ids).logits
        with card.active(), expecting_plans():
            model = with_called_layers(on_card(card, "qwen3"), weights, card.device)
            assert gllm_ext.explain_model(model).endswith(": plan")
            assert_close(in_pieces(model, ids, [9, 1, 1, 1]), expected)

    @pytest.mark.filterwarnings("ignore::UserWarning")
    @pytest.mark.parametrize(("name", "rank"), [("llama-biases", 5), ("gemma2", 16)])
    def test_lora(self, card, name, rank):
        def adapted(model):
            torch.manual_seed(1)
            settings = peft.LoraConfig(
                r=rank, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
            )
            return peft.get_peft_model(model, settings).eval()

        ids, plain = token_ids(1, 13), adapted(on_cpu(name))
        expected = plain(ids).logits.detach()
        with card.active(), expecting_plans():
            model = adapted(on_card(card, name))
            model.load_state_dict(
                {key: value for key, value in plain.state_dict().items() if "lora" in key}, strict=False
            )
            assert gllm_ext.explain_model(model).splitlines()[0].endswith(": plan")
            assert_close(in_pieces(model, ids, [9, 2, 1, 1]), expected)
            with model.disable_adapter():
                without = in_pieces(model, ids[:, :2], 1)
        assert_close(without, on_cpu(name)(ids[:, :2]).logits)
        assert not torch.allclose(without, expected[:, :2], atol=1e-2)

    def test_quantized_activations(self, card):
        ids = token_ids(1, 11)
        exact, expected = (on_cpu("llama3", precision=precision)(ids).logits for precision in ("exact", "int4"))
        with card.active(), expecting_plans():
            logits = in_pieces(on_card(card, "llama3", precision="int4"), ids, [9, 1, 1])
        assert (logits - expected).norm(dim=-1).median() < 1e-2 * (exact - expected).norm(dim=-1).median()

    @pytest.mark.parametrize("name", ["llama-biases", "qwen2-windows"])
    def test_requests_of_other_lengths_share_steps_and_pools(self, card, name):
        """These are the steps of continuous batching. Requests join at different times, and one has its pages apart."""
        if not HAS_KNOWN_BATCHING:
            pytest.skip("plans take part in continuous batching from transformers 5.27")
        from gllm_ext._models.plan.batching import batching_runner

        ids, pages = token_ids(2, 70), [(3, 0), (1, 2)]
        expected = on_cpu(name)(ids).logits
        steps = [
            [(0, 0, 62)],
            [(0, 62, 63), (1, 0, 5)],
            [(0, 63, 64), (1, 5, 6)],
            [(1, 6, 7), (0, 64, 65)],
            [(1, 7, 8)],
        ]
        with card.active(), expecting_plans(), torch.no_grad():
            model = on_card(card, name)
            pools = SharedPools(batching_runner(model).spec, 4)
            for step in steps:
                chunks = [
                    Chunk(ids[row, start:end].tolist(), start, pages[row][: -(-end // 64)], start > 0)
                    for row, start, end in step
                ]
                logits = pools.run(batching_runner(model), chunks).cpu()
                wanted = [(row, end - 1) for row, start, end in step if start > 0]
                assert_close(logits, expected[[row for row, _ in wanted], [last for _, last in wanted]])
