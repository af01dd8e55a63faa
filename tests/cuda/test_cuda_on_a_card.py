"""What the emulator cannot reach: torch's CUDA tensors, streams and graphs."""

import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import gllm_ext
from gllm_ext import QuantizedTensor
from gllm_ext._checkpoints import staging
from gllm_ext._cli import check, main
from support.blocks import FORMATS, assert_same_bits, random_blocks, random_weight
from support.cards import RealCard, on_sms
from support.gemms import gemms
from support.products import TOLERANCES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no NVIDIA GPU")]


# In f32 no product reaches a GEMM of ours, since torch does not allow TF32.
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def assert_product(actual, x, floats, activate=lambda y: y, rounding=0.0):
    """Element by element, in f64 on the card."""
    tolerance, x, floats = TOLERANCES[x.dtype], x.to("cuda:0").double(), floats.to("cuda:0").double()
    expected, size = activate(x @ floats.T), (x.square() @ floats.square().T).sqrt()
    assert ((actual.to("cuda:0") - expected).abs() <= tolerance * size + rounding * expected.abs()).all()


def captured(function):
    """The graph, and the result that it writes. Capture fails on a synchronization, and misses another stream."""
    graph = torch.cuda.CUDAGraph()
    function()  # Kernels are compiled, and cuBLAS starts, outside the capture.
    with torch.cuda.graph(graph):
        return graph, function()


@pytest.mark.parametrize("format", FORMATS)
def test_moving_repacks(format):
    weight, floats = random_weight(format, 37, 768)
    moved = weight.to("cuda")
    assert moved.is_cuda
    assert_same_bits(moved.dequantize().cpu(), floats)
    assert_same_bits(moved.clone().cpu().dequantize(), floats)
    assert moved.to("meta").shape == weight.shape


def test_copying_and_saving_across_devices():
    (first, floats), (second, _) = random_weight("q4_0", 16, 256, seed=1), random_weight("q4_0", 16, 256, seed=2)
    assert_same_bits(second.to("cuda").copy_(first).dequantize().cpu(), floats)
    assert_same_bits(second.copy_(first.to("cuda")).dequantize(), floats)
    for source, destination in [("cuda", "cpu"), ("cpu", "cuda")]:
        file = io.BytesIO()
        torch.save(first.to(source), file)
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=destination)
        assert loaded.device.type == destination
        assert_same_bits(loaded.dequantize().cpu(), floats)


def test_a_module_moves_with_its_tied_weight_and_loads_across_devices():
    def tied_model():
        model = torch.nn.Sequential(torch.nn.Embedding(19, 64), torch.nn.Linear(64, 19, bias=False))
        model[1].weight = model[0].weight
        return gllm_ext.quantize_model(model, "q8_0", precision="exact")

    model, other, ids = tied_model(), tied_model().cuda(), torch.tensor([3, 18])
    floats = model[0].weight.dequantize()
    other.load_state_dict(model.state_dict())
    for moved in (other, model.cuda()):
        assert moved[0].weight is moved[1].weight
        assert_product(moved(ids.cuda()), floats[ids], floats)
    assert_product(other.cpu()(ids), floats[ids], floats)


def test_compiles_into_one_graph():
    layer, x = gllm_ext.quantize_model(torch.nn.Linear(64, 19), "q8_0").cuda(), torch.randn(5, 64, device="cuda")
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_pinned_blocks_are_not_reused_too_soon(monkeypatch):
    monkeypatch.setattr(staging, "_PINNED_BYTES", 1 << 16)
    content = torch.randint(256, (1 << 22,), dtype=torch.uint8)
    torch.cuda._sleep(50_000_000)  # so that every copy is still waiting while the next piece is read
    read = staging.Staging("cuda").read(io.BytesIO(content.numpy().tobytes()), len(content), torch.uint8)
    assert torch.equal(read.cpu(), content)


def test_a_module_is_quantized_where_it_is():
    layer = torch.nn.Linear(64, 19, bias=False)
    floats, x = gllm_ext.quantize(layer.weight, "q8_0").dequantize(), torch.randn(3, 64, device="cuda")
    assert_product(gllm_ext.quantize_model(layer.cuda(), "q8_0")(x), x, floats)


@each_dtype
@pytest.mark.parametrize("format", ["q4_k", "f16"])
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_graph_capture(format, tokens, dtype):
    (weight, floats), x = random_weight(format, 50, 512), torch.zeros(tokens, 512, dtype=dtype, device="cuda")
    weight, indices = weight.to("cuda"), torch.zeros(2, dtype=torch.long, device="cuda")
    graph, (y, rows) = captured(lambda: (gllm_ext.linear(x, weight), F.embedding(indices, weight)))
    x.normal_(), indices.fill_(49)
    graph.replay()
    assert_product(y, x, floats)
    assert_same_bits(rows.cpu(), floats[[49, 49]])


@pytest.mark.parametrize("pdl", ["0", "1"])
@pytest.mark.parametrize(("parts", "cluster"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_a_graph_of_gemms_that_feed_each_other(monkeypatch, parts, cluster, pdl):
    """A kernel that started too early would read the replay before's result."""
    monkeypatch.setenv("GLLM_CUDA_PDL", pdl)
    card = RealCard(sm_count=4)
    family = card.target.families[0]
    weight = gllm_ext.quantize(torch.randn(1024, 1024, device="cuda") / 32, "q4_k")
    x = torch.zeros(70, 1024, dtype=torch.float16, device="cuda")
    # card.active() would fill each new tensor, with a kernel that keeps the GEMMs apart.
    kernels = gemms(card.target, family, "q4_k")
    gemm = next((gemm for gemm in kernels if gemm.cluster_size(parts) >= cluster), kernels[0])
    with on_sms(4), gemm.chosen(parts, min(cluster, gemm.cluster_size(parts))):
        graph, results = captured(lambda: list(itertools.accumulate([weight] * 4, gllm_ext.linear, initial=x)))
    for _ in range(3):
        x.normal_()
        graph.replay()
        for before, after in itertools.pairwise(results):
            assert_product(after, before, weight.dequantize())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [1, 4, 32, 512, 4096])
@pytest.mark.parametrize(("format", "rows", "columns"), [("q4_k", 14336, 4096), ("q6_k", 4096, 14336)])
def test_a_full_size_product_gives_the_same_bits_200_times(format, rows, columns, tokens, dtype):
    weight = gllm_ext.quantize(torch.randn(rows, columns, device="cuda") / 64, format)
    x = torch.randn(tokens, columns, dtype=dtype, device="cuda")
    first = gllm_ext.linear(x, weight)
    # Among millions of outputs some are five times the usual size, so their own rounding counts too.
    assert_product(first, x, weight.dequantize(), rounding=torch.finfo(dtype).eps / 2)
    graph, replayed = captured(lambda: gllm_ext.linear(x, weight))
    for _ in range(200):
        replayed.zero_()
        graph.replay()
        assert torch.equal(replayed, first)
        assert torch.equal(gllm_ext.linear(x, weight), first)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_launch_waits_for_its_own_stream(tokens, dtype):
    (weight, floats), x = random_weight("q4_0", 50, 512), torch.zeros(tokens, 512, dtype=dtype, device="cuda")
    weight = weight.to("cuda")
    gllm_ext.linear(torch.zeros_like(x).normal_(), weight)  # Loading a kernel synchronizes.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = gllm_ext.linear(x.normal_(), weight)
    torch.cuda.synchronize()
    assert_product(y, x, floats)


def test_a_new_thread_launches_without_a_context_of_its_own():
    (weight, floats), x = random_weight("q4_0", 50, 512), torch.randn(40, 512, device="cuda").half()
    with ThreadPoolExecutor(1) as pool:
        assert_product(pool.submit(gllm_ext.linear, x, weight.to("cuda")).result(), x, floats)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_device_that_is_not_current():
    (weight, floats), x = random_weight("q4_0", 50, 512), torch.randn(512, device="cuda:1")
    assert_product(gllm_ext.linear(x, weight.to("cuda:0").to("cuda:1")), x, floats)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("tokens", [1, 12])
def test_tensors_on_two_devices(tokens):
    weight, x = random_weight("q4_0", 5, 64)[0], torch.ones(tokens, 64)
    for arguments in [(x.cuda(), weight), (x, weight.cuda()), (x.cuda(), weight.cuda(), torch.ones(5))]:
        with pytest.raises(ValueError, match="one device"):
            gllm_ext.linear(*arguments)


@pytest.mark.parametrize("format", ["q8_0", "f16"])
def test_offsets_past_2_to_the_32(format):
    tile, floats = random_blocks(format, 16, 8192), random_weight(format, 16, 8192)[1]
    rows = (2**32 // tile.nbytes + 2) * 16
    blocks = torch.zeros(rows, tile.shape[1], dtype=torch.uint8, device="cuda")
    blocks[-16:] = torch.from_numpy(tile)
    weight = QuantizedTensor.from_blocks(blocks, format)
    assert_same_bits(F.embedding(torch.tensor([rows - 1], device="cuda"), weight).cpu(), floats[-1:])
    for tokens, dtype in itertools.product((1, 2, 9), TOLERANCES):
        x = torch.randn(tokens, 8192, dtype=dtype, device="cuda")
        assert_product(gllm_ext.linear(x, weight)[:, -16:], x, floats)
        # With an activation, a float weight takes our GEMM too.
        assert_product(gllm_ext.linear(x, weight, activation="relu")[:, -16:], x, floats, torch.relu)


def test_autocast_casts_the_input():
    weight, x = random_weight("q4_0", 5, 32)[0].cuda(), torch.randn(12, 32, device="cuda")
    with torch.autocast("cuda", torch.float16):
        result = gllm_ext.linear(x, weight)
    assert_same_bits(result, gllm_ext.linear(x.half(), weight))


def test_opcheck():
    weight = random_weight("q4_0", 19, 64)[0].cuda()
    operands = weight._packed, "q4_0", 19, 64
    for name, arguments in {
        "pack": (weight.to_blocks(), "q4_0"),
        "unpack": operands,
        "embedding": (torch.tensor([3], device="cuda"), *operands, torch.float16),
        "linear": (torch.randn(2, 64, device="cuda"), *operands, None, "silu", "auto"),
    }.items():
        assert set(torch.library.opcheck(getattr(torch.ops.gllm_ext, name).default, arguments).values()) == {"SUCCESS"}


def test_device_info():
    info = gllm_ext.device_info("cuda")
    assert info.name == torch.cuda.get_device_name()
    assert info.capability == "sm_{}{}".format(*torch.cuda.get_device_capability())
    assert 0 < info.free_memory <= info.total_memory
    assert all(name.startswith("sm_") for name in info.architectures)


def test_the_check_command(capsys, monkeypatch):
    monkeypatch.setattr(check, "LAYOUTS", ["q4_k", "_e4m3x128"])  # The other tests cover the rest.
    assert main(["check"]) == 0
    assert "cuda:0 (" in capsys.readouterr().out
