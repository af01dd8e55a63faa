"""Times a GGUF model beside its peers, and measures its loading. docs/performance.md gives the method."""

import argparse
import functools
import inspect
import json
import statistics
import textwrap
import time
from pathlib import Path

import torch
import transformers
from ceilings import Ceilings, is_steady, seconds
from engines import Rates, best, ik_llama_cpp, llama_cpp
from linear_report import OURS

import gllm_ext

PROMPT_TOKENS = 512
NEW_TOKENS = 64
COPIED_TOKENS = 256
BATCH_PROMPT_TOKENS = 32


class Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each step's new tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(value.numel())

    def end(self) -> None:
        pass


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def warm_page_cache(path: Path) -> None:
    """The disk is then not what is timed."""
    with path.open("rb") as file:
        while file.read(1 << 20):
            pass


def random_prompt(model: transformers.PreTrainedModel, tokens: int, batch: int = 1) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, tokens))


@torch.inference_mode()
def prompt_rate(model: transformers.PreTrainedModel) -> float:
    """Like llama-bench, this fills the cache and computes only the last token's logits."""
    prompt = random_prompt(model, PROMPT_TOKENS)
    return PROMPT_TOKENS / seconds(lambda: model(prompt, logits_to_keep=1))


def generation_rates(
    model: transformers.PreTrainedModel, prompt_tokens: int, batch: int = 1, **options: object
) -> Rates:
    prompt, clock = random_prompt(model, prompt_tokens, batch), Clock()
    length = {"max_new_tokens": NEW_TOKENS + 1, "eos_token_id": model.config.vocab_size}  # looked for, but never met
    settings = {"do_sample": False} | length | options
    model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **settings)
    return prompt.numel() / (clock.times[1] - clock.times[0]), batch * NEW_TOKENS / (clock.times[-1] - clock.times[1])


def print_prompt_lookup(model: transformers.PreTrainedModel, file: Path, rounds: int) -> None:
    """The answer repeats most of the question, which is where drafts from the prompt pay."""
    code = inspect.getsource(textwrap.dedent)
    question = f"Rename the variable `margin` to `common` in this function, and print all of it.\n\n{code}"
    chat = [{"role": "user", "content": question}]
    inputs = gllm_ext.load_tokenizer(file).apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def decode(drafts: int | None) -> tuple[float, list[int]]:
        clock, length = Clock(), {"max_new_tokens": COPIED_TOKENS}
        tokens = model.generate(**inputs, do_sample=False, streamer=clock, prompt_lookup_num_tokens=drafts, **length)
        return sum(clock.counts[2:]) / (clock.times[-1] - clock.times[1]), tokens[0].tolist()

    runs = [{drafts: decode(drafts) for drafts in (None, 3, 7, 15)} for _ in range(rounds)]
    plain = max(run[None][0] for run in runs)
    print(f"\nediting a function, in tokens a second after the first step: {plain:.1f}")
    for drafts in (3, 7, 15):
        rate = max(run[drafts][0] for run in runs)
        tokens = "the same tokens" if runs[0][drafts][1] == runs[0][None][1] else "OTHER tokens"
        print(f"with prompt lookup of {drafts}: {rate:.1f} ({rate / plain:.2f}x), and {tokens}")


def report_rows(
    args: argparse.Namespace, names: list[str], jobs: tuple[str, str], ours: Rates, peers: list[Rates]
) -> None:
    device = gllm_ext.device_info()
    for job, *rates in zip(jobs, ours, *peers, strict=True):
        cells = [f"{rate:.1f} ({rates[0] / rate:.2f}x)" for rate in rates[1:]]
        print("| " + " | ".join([job, f"{rates[0]:.1f}", *cells]) + " |", flush=True)
        if args.record:
            machine = f"{device.name}, {device.capability}, {args.threads} threads"
            record = {"model": args.label or args.file.stem, "machine": machine, "job": job}
            with args.record.open("a") as file:
                print(json.dumps(record | {"rates": dict(zip([OURS, *names], rates, strict=True))}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="the bin folder of a native llama.cpp build")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="FOLDER", help="the same of ik_llama.cpp")
    parser.add_argument(
        "--context", type=int, metavar="N", help="also time a prompt of N tokens, and decoding after it"
    )
    parser.add_argument("--batch", type=int, metavar="N", help="also time N sequences at once")
    parser.add_argument("--prompt-lookup", action="store_true", help="also time an answer that copies its prompt")
    parser.add_argument("--record", type=Path, metavar="FILE", help="add the rates to a file for model_plot.py")
    parser.add_argument("--label", help="the model's name in that file")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    # transformers imports its classes at first use, which takes seconds and belongs to the imports.
    _ = transformers.AutoModelForCausalLM, transformers.AutoTokenizer, transformers.LlamaForCausalLM
    warm_page_cache(args.file)
    before, start = memory("VmRSS"), time.perf_counter()
    model = gllm_ext.load_model(args.file)
    load_seconds = time.perf_counter() - start
    generation_rates(model, prompt_tokens=16)
    added, size = memory("VmHWM") - before, args.file.stat().st_size

    device = gllm_ext.device_info()
    print(f"{args.file.name}; {device.name}, {device.capability}, {args.threads} threads")
    print(f"loading: {load_seconds:.2f} s")
    print(f"peak memory of loading and generating: the file's {size / 1e9:.2f} GB {(added - size) / 1e9:+.2f} GB\n")

    engines = [
        make(folder) for make, folder in [(llama_cpp, args.llama_cpp), (ik_llama_cpp, args.ik_llama_cpp)] if folder
    ]
    names = ["tokens a second", "gllm_ext", *(f"{engine.name} (our ratio)" for engine in engines)]
    print(f"| {' | '.join(names)} |\n|{'---|' * len(names)}")
    print_rows = functools.partial(report_rows, args, [engine.name for engine in engines])
    if args.rounds:
        prompt_rate(model)  # llama-bench warms up too
        ours, peers, read_rates = [], [[] for _ in engines], []
        ceilings = Ceilings(args.threads, 1 << 30)
        for _ in range(args.rounds):
            ours.append((prompt_rate(model), generation_rates(model, 1)[1]))
            read_rates += [ceilings.read_rate() for _ in range(15)]
            for engine, runs in zip(engines, peers, strict=True):
                runs.append(engine.short_rates(args.file, args.threads, PROMPT_TOKENS, NEW_TOKENS))
        print_rows((f"prompt of {PROMPT_TOKENS}", "decode"), best(ours), [best(runs) for runs in peers])
        if not hasattr(model.config, "num_experts_per_tok"):  # A mixture of experts reads only a part of its file.
            share = statistics.median(decode for _, decode in ours) * size / statistics.median(read_rates)
            shown = f"{share:.0%}" if is_steady(read_rates) else "unsteady"
            print(f"| decode, of read bandwidth on the file's bytes | {shown} |", flush=True)
    if args.context:
        print_rows(
            (f"prompt of {args.context}", "decode after it"),
            generation_rates(model, args.context),
            [engine.long_rates(args.file, args.threads, args.context, NEW_TOKENS) for engine in engines],
        )
    if args.batch:
        print_rows(
            (f"{args.batch} prompts of {BATCH_PROMPT_TOKENS}", f"decode of {args.batch} sequences"),
            generation_rates(model, BATCH_PROMPT_TOKENS, args.batch),
            [
                engine.long_rates(args.file, args.threads, BATCH_PROMPT_TOKENS, NEW_TOKENS, args.batch)
                for engine in engines
            ],
        )
    if args.prompt_lookup:
        print_prompt_lookup(model, args.file, max(args.rounds, 1))


if __name__ == "__main__":
    main()
