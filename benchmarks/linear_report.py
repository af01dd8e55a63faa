"""The table and the plot of linear.py."""

from dataclasses import dataclass, field
from pathlib import Path

OURS, BANDWIDTH, PEAK = "gllm_ext", "read bandwidth", "int8 peak"
ENGINE_MARKS = {OURS: ("o", "#d1342f"), "llama.cpp": ("s", "#3b75af"), "ik_llama.cpp": ("^", "#2a9d5c")}
NOISE = 0.05  # by which a kernel may seem to pass a ceiling that it has reached

Seconds = dict[int, dict[str, float]]  # of one product, by the number of tokens and by contender


@dataclass
class Row:
    format: str
    bits: float  # for each weight, in the file
    memory: float  # over the file's
    seconds: Seconds = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)  # of each ceiling that held steady
    doubts: list[str] = field(default_factory=list)  # about results that do not agree

    def passes_a_ceiling(self) -> bool:
        return max(self.shares.values(), default=0) > 1 + NOISE


def print_cells(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(tokens: list[int], peers: list[str], of_torch: Seconds) -> None:
    ratios = f", and our speed over that of {' and of '.join(peers)}" if peers else ""
    print(f"Milliseconds for each number of tokens{ratios}:\n")
    names = ["Format", "Memory", *map(str, tokens), f"{min(tokens)}: of bandwidth", f"{max(tokens)}: of int8 peak"]
    print_cells(names)
    print(f"|{'---|' * len(names)}")
    for name in next(iter(of_torch.values()), ()):
        print_cells([name, "", *(f"{1e3 * times[name]:#.3g}".rstrip(".") for times in of_torch.values()), "", ""])


def print_row(row: Row, peers: list[str]) -> None:
    """Where a peer is ahead, the ratio is in bold."""
    cells = []
    for times in row.seconds.values():
        ratios = [times[peer] / times[OURS] for peer in peers if peer in times]
        shown = ", ".join(f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**" for ratio in ratios)
        cells.append(f"{1e3 * times[OURS]:#.3g}".rstrip(".") + (f" ({shown})" if shown else ""))
    shares = [f"{row.shares[ceiling]:.0%}" if ceiling in row.shares else "unsteady" for ceiling in (BANDWIDTH, PEAK)]
    print_cells([f"`{row.format}`", f"{row.memory:.2f}", *cells, *shares])


def plot(rows: list[Row], of_torch: Seconds, title: str, file: Path) -> None:
    """A panel for each number of tokens, with a line of dots for each format."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    rows = sorted(rows, key=lambda row: row.bits)
    marks = ENGINE_MARKS | {BANDWIDTH: ("|", "black"), PEAK: ("x", "black")}
    figure = Figure(figsize=(11, 1.5 + 0.17 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(rows[0].seconds), sharey=True, squeeze=False)[0]
    legend = {}
    for panel, tokens in zip(panels, rows[0].seconds, strict=True):
        for name, (marker, colour) in reversed(marks.items()):
            times = {place: row.seconds[tokens][name] for place, row in enumerate(rows) if name in row.seconds[tokens]}
            if times:
                rates = [tokens / time / 1e3 for time in times.values()]
                [legend[name]] = panel.plot(rates, list(times), marker, color=colour, markersize=4.5)
        for (name, time), dashes in zip(of_torch.get(tokens, {}).items(), ("--", ":"), strict=False):
            legend[name] = panel.axvline(tokens / time / 1e3, color="grey", linestyle=dashes, linewidth=1)
        panel.set(title=f"{tokens} token{'s' * (tokens > 1)}", xlim=(0, None), ylim=(len(rows), -1))
        panel.grid(axis="y", color="#e8e8e8")
    panels[0].set_yticks(range(len(rows)), [row.format for row in rows], fontsize=8)
    figure.supxlabel(f"Thousands of tokens a second through {title}", fontsize=10)
    names = [name for name in (*marks, *legend) if name in legend]
    legend = {name: legend[name] for name in names}
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file)
