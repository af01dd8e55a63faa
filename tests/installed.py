"""The main job, on an installed copy. `.ci/package` runs this with the folder that it must come from."""

import re
import sys
import time
from pathlib import Path

import torch

start = time.process_time()
import gllm_ext  # noqa: E402

seconds, folder = time.process_time() - start, Path(sys.argv[1])
assert Path(gllm_ext.__file__).is_relative_to(folder), gllm_ext.__file__
assert "transformers" not in sys.modules
assert "gllm_ext._native_cuda" not in sys.modules
assert not torch.cuda.is_initialized()
assert len(set(re.findall(r"/\S*lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))) == 1, "a second pool of threads"
for pattern in (
    "gllm_ext/py.typed",
    "gllm_ext/_native.pyi",
    "gllm_ext/include/gllm/sync.cuh",
    "gllm_ext/_kernels/sources/gllm/grids.h",
    "*/licenses/NOTICES.md",
    "_gllm_ext_command.py",
):
    assert list(folder.glob(pattern)), f"{pattern} is missing"

weight, x = gllm_ext.quantize(torch.randn(48, 256), "q4_k"), torch.randn(5, 256)
layer = torch.compile(lambda x: gllm_ext.linear(x, weight, precision="exact"), backend="aot_eager", fullgraph=True)
torch.testing.assert_close(layer(x), x @ weight.dequantize().T, rtol=1e-4, atol=1e-4)

source = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = gllm_ext.load_model(source, quantize="q8_0"), gllm_ext.load_tokenizer(source)
tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=4)
assert "Paris" in tokenizer.decode(tokens[0]), tokenizer.decode(tokens[0])

# This install had no nvcc, so NVRTC compiles every kernel.
sys.path.insert(0, str(Path(__file__).parent))
from support.cards import EmulatedCard  # noqa: E402
from support.small_models import k_quant_file  # noqa: E402

assert not list(folder.glob("gllm_ext/_kernels/precompiled/*"))
if "--real-model" in sys.argv:  # The emulator takes minutes for it.
    with (card := EmulatedCard(90)).active():
        model = gllm_ext.load_model(source, quantize="q8_0", dtype=torch.bfloat16)
        prompt = tokenizer("Everybody knows that the capital of France is the city of", return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=2)
    assert "Paris" in tokenizer.decode(tokens[0]), tokenizer.decode(tokens[0])
else:
    path, prompt = k_quant_file(), torch.arange(5, 25)[None]
    with (card := EmulatedCard(90)).active():
        options = {"max_new_tokens": 2, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        output = gllm_ext.load_model(path, dtype=torch.bfloat16).generate(prompt, **options)
    expected = gllm_ext.load_model(path, precision="exact")(output.sequences[:, :-1]).logits[0, -2:]
    assert (torch.cat(output.logits) - expected).norm() < 0.05 * expected.norm()
assert {"wgmma_kernel", "gemv_single_token_kernel"} <= set(card.kernels())
print(f"{folder.name} works with torch {torch.__version__}; importing it took {seconds:.2f} s of the processor")
