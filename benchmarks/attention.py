"""Times `attention` and `paged_attention` beside torch's fastest attention; see docs/performance.md."""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from ceilings import seconds
from gpu import Bench
from torch.nn.attention import SDPBackend, sdpa_kernel

import gllm_ext
from gllm_ext.ops import attention, paged_attention

# Heads, key heads and head size: those of SmolLM2-1.7B, Phi-3-mini, Llama-8B and Gemma-2-2B.
HEADS = [(32, 32, 64), (32, 32, 96), (32, 8, 128), (8, 4, 256)]
# Queries and keys. torch aligns its causal mask to the first key, so the two agree only on these kinds.
SIZES = [(512, 512), (4096, 4096), (1, 512), (1, 4096), (1, 32768)]
REHEARSAL_SIZES = [(20, 20), (1, 40)]
ROTATED_CPU_BYTES = 1 << 28
PAGE_TOKENS = 64
# torch's remaining backend holds all the scores, and is far slower.
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}


def cpu_seconds(attend: Callable[..., object], *operands: torch.Tensor, rotated_bytes: int) -> float:
    """Over copies of the operands, since a model's other layers push each cache out of the processor's."""
    copies = min(rotated_bytes // sum(operand.nbytes for operand in operands) + 1, 64)
    calls = [partial(attend, *map(torch.clone, operands)) for _ in range(copies)]
    return statistics.median(seconds(calls[turn % copies]) for turn in range(max(copies, 3)))


def torch_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=q.shape[1] > k.shape[1])


def fastest_of_torch(time: Callable[..., float], *operands: torch.Tensor) -> tuple[float, str]:
    """If no backend takes the operands by itself, torch chooses."""
    times = []
    for name, backend in BACKENDS.items():
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A backend that refuses gives its reasons as warnings.
            try:
                torch_attention(*operands)
            except RuntimeError:
                continue
            times.append((time(torch_attention, *operands), name))
    return min(times) if times else (time(torch_attention, *operands), "default")


def in_pages(k: torch.Tensor, v: torch.Tensor, queries: int) -> tuple[torch.Tensor, Callable[..., torch.Tensor]]:
    """Returns a pool with the keys and values in shuffled pages, and a function of the queries and of such a pool."""
    keys = k.shape[2]
    pages = F.pad(torch.cat([k, v]), (0, 0, 0, -keys % PAGE_TOKENS)).unflatten(2, (-1, PAGE_TOKENS))
    table = torch.randperm(pages.shape[2], device=k.device)
    lengths, bounds = (torch.tensor(numbers, device=k.device) for numbers in ([keys], [0, queries]))

    def attend(q: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        return paged_attention(q, pool, table[None], lengths, cu_seqlens=bounds if queries > 1 else None)

    return pages[:, :, table.argsort()].contiguous(), attend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], help="float32, or float16 on CUDA")
    parser.add_argument("--rehearse", action="store_true", help="try this script out on the CPU, in small sizes")
    args = parser.parse_args()
    args.device = "cpu" if args.rehearse else args.device

    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype or ("float16" if args.device == "cuda" else "float32"))
    if args.device == "cuda":
        time = Bench(False, dtype).rotated_seconds
    else:
        time = partial(cpu_seconds, rotated_bytes=0 if args.rehearse else ROTATED_CPU_BYTES)
    print(f"{gllm_ext.device_info(args.device).name}, {dtype}, causal.\n")
    print("| heads | head size | queries | keys | µs | GFLOPS | cache GB/s | against torch | its backend | paged µs |")
    print("|---|---|---|---|---|---|---|---|---|---|")
    for heads, key_heads, head_dim in HEADS:
        for queries, keys in REHEARSAL_SIZES if args.rehearse else SIZES:
            q = torch.randn(1, heads, queries, head_dim, dtype=dtype, device=args.device)
            k, v = torch.randn(2, 1, key_heads, keys, head_dim, dtype=dtype, device=args.device)
            ours = partial(attention, causal=True)
            (pool, paged), tokens = in_pages(k, v, queries), q[0].transpose(0, 1).contiguous()
            for result in (ours(q, k, v)[0], paged(tokens, pool).transpose(0, 1)):
                torch.testing.assert_close(result, torch_attention(q, k, v)[0], rtol=0.02, atol=0.02)
            own, (peer, backend) = time(ours, q, k, v), fastest_of_torch(time, q, k, v)
            flops = 4 * heads * head_dim * queries * (keys - (queries - 1) / 2)
            cells = [f"{heads}/{key_heads}", head_dim, queries, keys, f"{own * 1e6:.0f}", f"{flops / own / 1e9:.0f}"]
            cells += [f"{2 * k.nbytes / own / 1e9:.1f}", f"{peer / own:.2f}x", backend]
            cells += [f"{time(paged, tokens, pool) * 1e6:.0f}"]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
