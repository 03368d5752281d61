"""Run the sides of a comparison alternately, and print their medians, ranges and ratio."""

import statistics
from collections.abc import Callable

ROUNDS = 3


def in_turns(*sides: Callable[[], dict], rounds: int = ROUNDS) -> list[tuple[dict, ...]]:
    return list(zip(*([run() for run in sides] for _ in range(rounds)), strict=True))


def show(stage: str, ours: tuple[dict, ...], theirs: tuple[dict, ...], key: str = "seconds") -> None:
    values = [[result[key] for result in results] for results in (ours, theirs)]
    medians = [statistics.median(each) for each in values]
    ranges = [f"{min(each):.4g} to {max(each):.4g}" if each[1:] else "one run" for each in values]
    cells = [f"{median:.4g} ({spread})" for median, spread in zip(medians, ranges, strict=True)]
    print(f"{stage}, {key}: segtrial {cells[0]}, MONAI {cells[1]}, ratio {medians[1] / medians[0]:.2f}", flush=True)
