import torch

import gllm_ext
from emulator import Gpu, compile_object, link
from support.manual import PAGES, blocks_of

LAUNCHER = 'extern "C" void launch(const float* x, int rows, float* total) { sum<<<1, 64>>>(x, rows, total); }'


def test_the_manuals_example_in_sm_80(tmp_path):
    [example] = (code for page in PAGES for language, code in blocks_of(page) if language == "cuda")
    (tmp_path / "sums.cu").write_text(example + LAUNCHER)
    library = link(compile_object(tmp_path / "sums.cu", 80, f"-I{gllm_ext.include_dir()}", folder=tmp_path))
    gpu = Gpu(80, seed=1)
    x, total = gpu.register(torch.randint(-99, 99, (11, 32)).float()), gpu.register(torch.zeros(1))
    gpu.call(library.launch, x, 11, total)
    assert total == x.sum()
