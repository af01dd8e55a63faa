"""Times Flux's two kinds of block on packed weights, beside diffusers' own GGUF path; see docs/images.md."""

import argparse
import statistics
from functools import partial

import gguf
import torch
from ceilings import seconds
from diffusers.models.transformers import transformer_flux as flux
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

import gllm_ext

HEADS, HEAD_DIM, TEXT_TOKENS = 24, 128, 512  # These are FLUX.1 [dev]'s.
BLOCKS = {"double": flux.FluxTransformerBlock, "single": flux.FluxSingleTransformerBlock}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def gguf_block(kind: str, format: str, heads: int, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    """Returns a block as diffusers' GGUF loader leaves it. Each matrix repeats a few random rows, shifted by blocks."""
    torch.manual_seed(1)
    with torch.device("meta"):
        block = BLOCKS[kind](heads * HEAD_DIM, heads, HEAD_DIM)
    for name, layer in list(block.named_modules()):
        if isinstance(layer, torch.nn.RMSNorm):
            layer.weight = torch.nn.Parameter(torch.ones(HEAD_DIM, dtype=dtype))
        elif isinstance(layer, torch.nn.Linear):
            rows, columns = layer.weight.shape
            sample = gllm_ext.quantize(torch.randn(64, columns) * columns**-0.5, format).to_blocks()
            blocks = sample.view(-1, gguf.GGML_QUANT_SIZES[ggml := gguf.GGMLQuantizationType[format.upper()]][1])
            blocks = blocks[torch.randint(len(blocks), (rows * len(blocks) // 64,))].view(rows, -1)
            block.set_submodule(name, linear := GGUFLinear(columns, rows, True, dtype, "meta"))
            linear.weight = GGUFParameter(blocks, quant_type=ggml)
            linear.bias = torch.nn.Parameter(0.1 * torch.randn(rows, dtype=dtype))
    return block.requires_grad_(False).eval()


def block_inputs(pixels: int, heads: int, dtype: torch.dtype = torch.float32) -> tuple[object, ...]:
    side, width = pixels // 16, heads * HEAD_DIM
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(float(side)), torch.arange(float(side)))
    rope = flux.FluxPosEmbed(10_000, [16, 56, 56])(torch.cat([torch.zeros(TEXT_TOKENS, 3), grid]))
    shapes = (1, side**2, width), (1, TEXT_TOKENS, width), (1, width)
    return *(torch.randn(shape, dtype=dtype) for shape in shapes), rope


def fastest_dtype(heads: int) -> str:
    """Times one of diffusers' layers in each type, since a whole block may take minutes in the slower ones."""
    times = {}
    for name, dtype in DTYPES.items():
        layer = gguf_block("single", "q8_0", heads, dtype).attn.to_q
        call = partial(layer, torch.randn(1536, layer.in_features, dtype=dtype))
        times[name] = min(seconds(call) for _ in range(2))
    print("diffusers' query projection:", ", ".join(f"{time:.2f} s in {name}" for name, time in times.items()))
    return min(times, key=times.__getitem__)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, nargs="+", default=[512, 1024], help="the sides of square images")
    parser.add_argument("--formats", nargs="+", default=["q4_k", "q8_0"])
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--dtype", choices=DTYPES, help="by default the one in which diffusers is fastest")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--heads", type=int, default=HEADS, help="fewer make a narrower block, to try this script out")
    args = parser.parse_args()

    torch.manual_seed(0)
    dtype = DTYPES[name := args.dtype or fastest_dtype(args.heads)]
    print(f"{gllm_ext.device_info('cpu').name}, {torch.get_num_threads()} threads, both in {name}.\n")
    print("| Image | Tokens | Block | Format | diffusers, s | gllm_ext, s | Speed-up | Difference |")
    print("|---|---|---|---|---|---|---|---|")
    for pixels in args.pixels:
        inputs = block_inputs(pixels, args.heads, dtype)
        for kind in args.blocks:
            for format in args.formats:
                theirs, ours = (gguf_block(kind, format, args.heads, dtype) for _ in range(2))
                gllm_ext.quantize_model(ours, None, precision=args.precision)
                outputs, times = {}, {theirs: [], ours: []}
                for block in [theirs, ours] * args.repeats:  # They take turns, so that other load hits both.
                    times[block].append(seconds(lambda b=block, o=outputs, i=inputs: o.update({b: b(*i)[1].float()})))
                peer, own = (statistics.median(times[block]) for block in (theirs, ours))
                # The residual stream would hide the error, so it is measured against what the block adds.
                error = (outputs[ours] - outputs[theirs]).norm() / (outputs[theirs] - inputs[0]).norm()
                cells = [f"{pixels} x {pixels}", (pixels // 16) ** 2 + TEXT_TOKENS, kind, format.upper()]
                cells += [f"{peer:.2f}", f"{own:.2f}", f"{peer / own:.2f}x", f"{error:.1%}"]
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
