"""Does confidence rank masks by their Dice, and is it worth labelling the least trusted scans next?

    python -m benchmarks.review DATA SCRATCH FOLD STEPS SEED [SEED ...]

A model learns from two labelled scans. Four more are then labelled: those that it trusts least, or random ones.
"""

import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from scipy import stats

from segtrial import api, library
from segtrial.data.cases import Case
from segtrial.data.layouts import find_cases
from segtrial.data.splits import Split

FIRST, MORE = 2, 4


def by_case(rows: Iterable, field: str) -> dict[str, float]:
    found = defaultdict(list)
    for row in rows:
        found[row.case].append(getattr(row, field))
    return {case: statistics.mean(values) for case, values in found.items()}


def write_list(path: Path, split: Split, cases: Mapping[str, Case], labelled: Collection[str]) -> Path:
    """The same split, with these training cases labelled."""
    held_out = [case.name for case in split.validation]
    lines = ["image,label,split"]
    for name, case in cases.items():
        mask = case.label if name in labelled or name in held_out else ""
        lines.append(f"{case.images[0]},{mask},{'val' if name in held_out else 'train'}")
    path.write_text("\n".join(lines))
    return path


def one_seed(data: Path, folder: Path, settings: api.Settings, workspace: Path) -> str:
    cases = {case.name: case for case in find_cases(data).cases if case.label}
    prepared = library.prepare(data, settings.model_copy(update={"labelled": FIRST}), workspace=workspace)
    split, trained = prepared.data.split, library.train_model(prepared, folder / "first")
    scores = library.score(trained)
    scans = write_list(folder / "all.csv", split, cases, ())
    confidence = by_case(library.predict(trained.model, scans, folder / "masks").cases, "confidence")
    dice = by_case([row for row in scores.cases if row.dice is not None], "dice")
    correlation = stats.spearmanr([confidence[name] for name in dice], list(dice.values())).statistic
    print(f"seed {settings.seed}: Dice {scores.metrics['dice']:.3f}, Spearman {correlation:.2f}", flush=True)
    pool = [case.name for case in split.unlabelled if case.name in cases]
    larger = library.prepare(data, settings.model_copy(update={"labelled": FIRST + MORE}), workspace=workspace)
    choices = {
        "least trusted": [case.name for case in split.labelled] + sorted(pool, key=confidence.__getitem__)[:MORE],
        "random": [case.name for case in larger.data.split.labelled],
    }
    outcomes = []
    for name, labelled in choices.items():
        listed = write_list(folder / f"{name}.csv", split, cases, labelled)
        again = library.prepare(listed, settings.model_copy(update={"fold": 0}), workspace=workspace)
        outcomes.append(f"{name} {library.score(library.train_model(again, folder / name)).metrics['dice']:.3f}")
    return f"seed {settings.seed}, with {MORE} more: {', '.join(outcomes)}"


def main(data: str, scratch: str, fold: str, steps: str, *seeds: str) -> None:
    for seed in seeds:
        shutil.rmtree(folder := Path(scratch) / seed, ignore_errors=True)
        settings = api.Settings(fold=int(fold), steps=int(steps), seed=int(seed))
        print(one_seed(Path(data), folder, settings, Path(scratch) / "workspace"), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
