"""Fits the planner's constants to the times that `gpu.py --parts plans` wrote, and prints them. It needs no GPU."""

import argparse
import csv
import statistics
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from gllm_ext import Plan
from gllm_ext._backends.cuda.planner import target_of
from gllm_ext._backends.cuda.planner.architectures import Target
from gllm_ext._backends.cuda.planner.choice import default_plans
from gllm_ext._backends.cuda.planner.plan import MatmulProblem
from gllm_ext._backends.cuda.planner.tuning import Tuning

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


class Case(NamedTuple):
    sm: int
    sm_count: int
    format: str
    dtype: str
    tokens: int
    rows: int
    columns: int


Key = tuple[str, int, int, int, int]
Times = dict[Case, dict[Key, float]]
COLUMNS = (*Case._fields, "kernel", "tile_tokens", "stages", "split_k", "cluster", "microseconds")


def key_of(plan: Plan) -> Key:
    return plan.kernel, plan.tile[0], plan.stages, plan.split_k, plan.cluster


def candidates(target: Target, case: Case) -> list[Plan]:
    return default_plans(target, MatmulProblem(case.format, case.tokens, case.rows, case.columns, DTYPES[case.dtype]))[
        0
    ]


def read_times(path: Path) -> Times:
    times: Times = defaultdict(dict)
    with path.open() as file:
        for line in list(csv.reader(file))[1:]:
            *fields, microseconds = (int(cell) if cell.isdecimal() else cell for cell in line)
            times[Case(*fields[: len(Case._fields)])][tuple(fields[len(Case._fields) :])] = float(microseconds) / 1e6
    return dict(times)


def compared(times: Times, tuning: Tuning | None = None) -> list[np.ndarray]:
    """Returns an array for each case, whose rows are the estimate and the time of each plan."""
    pairs = []
    for case, measured in times.items():
        gpu = target_of(case.sm, case.sm_count).architecture
        own, *others = gpu.families
        target = Target(replace(gpu, families=(replace(own, tuning=tuning or own.tuning), *others)))
        plans = candidates(target, case)
        if missing := {key_of(plan) for plan in plans} - measured.keys():
            raise ValueError(f"{case} has no time for {min(missing)}; time the plans again")
        pairs.append(np.array([(plan.cost, measured[key_of(plan)]) for plan in plans]))
    return pairs


def regrets(pairs: list[np.ndarray]) -> list[float]:
    """A regret is the chosen plan's time over the fastest plan's."""
    return [float(case[case[:, 0].argmin(), 1] / case[:, 1].min()) for case in pairs]


def errors(pairs: list[np.ndarray]) -> np.ndarray:
    """A choice depends on the errors within a case, and on the plans that come close, so those count most."""
    weighted = []
    for estimates, measured in (case.T for case in pairs):
        logs, weights = np.log(estimates / measured), measured.min() / np.minimum(measured, 2 * measured.min())
        weights = weights**2 / np.sqrt(len(weights))
        weighted.append(weights * (logs - 0.7 * np.average(logs, weights=weights**2)))
    return np.concatenate(weighted)


def fit(times: Times, start: Tuning, steps: int = 25) -> Tuning:
    """This is Levenberg-Marquardt on the logarithms. A weak pull holds a constant that the times say little about."""
    names, first = list(asdict(start)), np.log(list(asdict(start).values()))

    def tuning_at(point: np.ndarray) -> Tuning:
        return Tuning(**dict(zip(names, np.exp(point).tolist(), strict=True)))

    def residuals(point: np.ndarray) -> np.ndarray:
        return np.concatenate([errors(compared(times, tuning_at(point))), 0.03 * (point - first)])

    point, now, identity = first, residuals(first), np.eye(len(first))
    for _ in range(steps):
        slopes = np.stack([(residuals(point + 0.01 * unit) - now) / 0.01 for unit in identity], axis=1)
        moves = (
            np.linalg.solve(slopes.T @ slopes + damping * identity, -slopes.T @ now) for damping in (1e-3, 0.03, 1)
        )
        best, then = min(
            ((point + move, residuals(point + move)) for move in moves), key=lambda pair: pair[1] @ pair[1]
        )
        if then @ then > 0.999 * (now @ now):
            break
        point, now = best, then
    return Tuning(**{name: float(f"{value:.3g}") for name, value in asdict(tuning_at(point)).items()})


def report(name: str, times: Times, tuning: Tuning) -> None:
    pairs = compared(times, tuning)
    regret, ratios = regrets(pairs), np.concatenate([case[:, 0] / case[:, 1] for case in pairs])
    worst = list(times)[int(np.argmax(regret))]
    print(f"{name}: the median estimate is off by {np.median(np.abs(ratios - 1)):.1%}.")
    print(f"  The regret is {statistics.geometric_mean(regret):.3f} on average, and {max(regret):.3f} at {worst}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    times = read_times(parser.parse_args().file)
    present = target_of(next(iter(times)).sm).families[0].tuning
    report("The present constants", times, present)
    fitted = fit(times, Tuning(tensor_efficiency=0.8))
    report("The fitted constants", times, fitted)
    print(f"\nFor gllm_ext/_backends/cuda/planner/tuning.py:\n{fitted}")


if __name__ == "__main__":
    main()
