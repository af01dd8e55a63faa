"""Plots whole models beside their peers, from a file that `model.py --record` has added to. This needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from linear_report import ENGINE_MARKS, OURS
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BASELINE = "llama.cpp"
JOBS = {"prompt of 512": "Prefill of 512 tokens", "decode": "Decode"}


def draw_job(panel: Axes, records: list[dict]) -> None:
    height = 0.84 / len(ENGINE_MARKS)
    for index, (engine, (_, colour)) in enumerate(ENGINE_MARKS.items()):
        rates = {place: record["rates"] for place, record in enumerate(records) if engine in record["rates"]}
        places = [place + (index - 1) * height for place in rates]
        ratios = [each[engine] / each[BASELINE] for each in rates.values()]
        bars = panel.barh(places, ratios, height, color=colour, label=engine)
        labels = [f"{each[engine]:.{0 if each[engine] >= 100 else 1}f}" for each in rates.values()]
        panel.bar_label(bars, labels, padding=3, fontsize=8, fontweight="bold" if engine == OURS else "normal")
    panel.set_yticks(range(len(records)), [record["model"] for record in records])
    panel.set_ylim(len(records) - 0.5, -0.5)
    panel.xaxis.set_major_formatter("{x:g}x")
    panel.margins(x=0.1)
    panel.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("out", type=Path, help="an SVG or PNG to write")
    args = parser.parse_args()
    records = [json.loads(line) for line in args.records.read_text().splitlines()]

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(JOBS), sharey=True)
    for panel, (job, title) in zip(panels, JOBS.items(), strict=True):
        draw_job(panel, [record for record in records if record["job"] == job])
        panel.set_title(title, fontsize=11)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(f"Speed over {BASELINE}'s, labelled in tokens a second. {records[0]['machine']}.", fontsize=9)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(args.out)


if __name__ == "__main__":
    main()
