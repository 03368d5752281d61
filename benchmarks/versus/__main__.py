"""Run both sides in turns, each time in a new process, and print medians, ranges and ratios. Linux only.

python -m benchmarks.versus MONAI_PYTHON PUBLIC_DATA SCRATCH [STAGE ...]
"""

import json
import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.accuracy import THREE_CLASSES, build
from benchmarks.versus.processes import call, command_for, whole_command
from benchmarks.versus.turns import in_turns, show

FINER = {"spacing": [2, 2, 3], "patch": [64, 48, 32]}
DYNUNETS = [{"filters": filters} for filters in ((8, 16, 32, 64), (16, 32, 64), (16, 32, 64, 128))]
HEAD_NECK_GRIDS = [
    {"spacing": (4, 4, 4), "patch": (32, 32, 32)},
    {"spacing": (4, 4, 2.5), "patch": (32, 32, 48)},
    {"spacing": (5, 5, 5), "patch": (32, 32, 32)},
]
HEAD_NECK_RATES = [{"rate": rate} for rate in (1e-2, 4e-3, 2e-2)]


class Stages:
    def __init__(self, monai: str, public: Path, scratch: Path) -> None:
        self.ours, self.theirs = partial(call, sys.executable, "versus.ours"), partial(call, monai, "versus.theirs")
        self.monai = monai
        self.public, self.scratch, self.ct = public, scratch, public / "abdominal_ct" / "chest_ct.nii.gz"
        self.machine = self.ours("machine")
        self.precisions = list(dict.fromkeys(["float32", self.machine["precision"]]))
        print("{name}, {cores} cores; a float32 matrix product runs at {gflops:.0f} GFLOP/s".format(**self.machine))

    def step(self) -> None:
        for precision in self.precisions:
            sides = [partial(run, "step", precision=precision) for run in (self.ours, self.theirs)]
            ours, theirs = in_turns(*sides, rounds=7)
            show(f"A step in {precision}", ours, theirs)
            print(f"  segtrial's convolutions reach {statistics.median(run['gflops'] for run in ours):.0f} GFLOP/s")

    def prepare(self) -> None:
        show("Preparing a CT", *in_turns(*(partial(run, "prepare", scan=self.ct) for run in (self.ours, self.theirs))))

    def predict(self) -> None:
        for bed in ("patient-example", "patient-chest"):
            self._predict(self._model(bed)[1])

    def _predict(self, model: Path) -> None:
        plan = json.loads((model / "model.json").read_text())["stages"][-1]["plan"]
        print(f"With a model at {plan['resampling']['spacing']} mm and windows of {plan['patch']}")
        masks = [self.scratch / f"{name}.nii.gz" for name in ("all", "shortcuts", "monai")]
        every, short, theirs = in_turns(
            partial(self.ours, "predict", model=model, scan=self.ct, out=masks[0], shortcuts=False),
            partial(self.ours, "predict", model=model, scan=self.ct, out=masks[1], shortcuts=True),
            partial(self.theirs, "predict", model=model, scan=self.ct, out=masks[2]),
        )
        show("File to mask, all windows", every, theirs)
        show("File to mask, shortcuts", short, theirs)
        show("File to mask, shortcuts", short, theirs, "peak_mb")
        self._compare(masks[0], masks[2])

    def onnx(self) -> None:
        model, file, out = self._model("patient-example")[1], self.scratch / "model.onnx", self.scratch / "from-onnx"
        self.ours("export", model=model, file=file)

        def predict() -> dict:
            shutil.rmtree(out, ignore_errors=True)
            flags = "--workspace", self.scratch / "workspace", "--json"
            return whole_command(sys.executable, "-m", "segtrial", "predict", file, self.ct, out, *flags)

        files = {"model": model, "scan": self.ct, "out": self.scratch / "monai.nii.gz"}
        script = command_for(self.monai, "versus.theirs", "predict_once", files)
        ours, theirs = in_turns(predict, partial(whole_command, *script), rounds=5)
        for key in ("seconds", "peak_mb"):
            show("A CT to its mask, whole command", ours, theirs, key)

    def _compare(self, *masks: Path) -> None:
        found = self.ours("agreement", masks=masks)
        print("  The two sides' masks: Dice {dice:.4f}, with {different_voxels} voxels different".format(**found))

    def shortcuts(self) -> None:
        for bed in ("abdomens", "patient-example", "patient-chest"):
            data, model, labels = self._model(bed)
            score = partial(
                self.ours, "dice", data=data, scratch=self.scratch / "workspace", model=model, labels=labels
            )
            every, short = (score(shortcuts=on)["dice"] for on in (False, True))
            print(f"Dice on {bed}: {every:.4f}, and {short:.4f} with shortcuts", flush=True)

    def metrics(self) -> None:
        masks = self.public / "pancreas_masks"
        folders = {"predictions": masks / "predictions", "references": masks / "labels"}
        ours, theirs = in_turns(*(partial(run, "metrics", **folders) for run in (self.ours, self.theirs)), rounds=1)
        show("Four metrics", ours, theirs)
        print(f"  The values differ by at most {np.abs(np.subtract(ours[0]['values'], theirs[0]['values'])).max():.1g}")

    def training(self) -> None:
        data, folds = self.public / "Task04_Hippocampus", self.public / "reference" / "hippocampus_folds.json"
        theirs = partial(call, self.monai, "versus.training_theirs", "hippocampus", data=data, folds=folds)
        self._time_to_dice(data, theirs, [DYNUNETS], search_minutes=0.75, target=0.86)

    def head_neck(self) -> None:
        data = self.public / "head_neck_ct"
        held_out = self.ours("held_out", data=data, scratch=self.scratch / "workspace")["validation"]
        with tempfile.TemporaryDirectory(dir=self.scratch) as kept:
            theirs = partial(
                call, self.monai, "versus.training_theirs", "head_neck", data=data, held_out=held_out, kept=kept
            )
            choices = [DYNUNETS, HEAD_NECK_GRIDS, HEAD_NECK_RATES]
            self._time_to_dice(data, theirs, choices, search_minutes=1.5, target=0.75)

    def _time_to_dice(
        self, data: Path, theirs: Callable, choices: list[list[dict]], search_minutes: float, target: float
    ) -> None:
        """MONAI gets the faster precision, and from each choice in turn what scores best on the held-out cases."""
        best = {key: value for options in choices for key, value in options[0].items()}
        precision = self.precisions[0]
        if self.precisions[1:]:
            precision = max(self.precisions, key=lambda p: theirs(**best, precision=p, minutes=0.1)["steps"])
        theirs = cache(partial(theirs, precision=precision))
        for options in choices:
            candidates, dices = [best | option for option in options], []
            for candidate in candidates:
                dices.append(theirs(**candidate, minutes=search_minutes)["dice"])
                print(f"  MONAI in {precision} with {candidate}: Dice {dices[-1]:.4f}", flush=True)
            best = candidates[np.argmax(dices)]
        ours = partial(self.ours, "train", data=data, scratch=self.scratch / "workspace")
        times = [
            _seconds_to_target("segtrial", ours, 0.25, target),
            _seconds_to_target("MONAI", partial(theirs, **best), search_minutes, target),
        ]
        show(f"Training to {target} Dice on {data.name}", *(({"seconds": seconds},) for seconds in times))

    def registration(self) -> None:
        data, folds = self.public / "Task04_Hippocampus", self.public / "reference" / "hippocampus_folds.json"
        ours = partial(call, sys.executable, "versus.registration_ours", data=data, scratch=self.scratch)
        theirs = partial(call, self.monai, "versus.registration_theirs", "train", data=data, folds=folds, minutes=2)
        runs = {rate: theirs(learning_rate=rate) for rate in (1e-3, 3e-3)}
        for rate, run in runs.items():
            print(
                f"  MONAI at a learning rate of {rate}: Dice {run['dice']:.4f} after {run['steps']} steps", flush=True
            )
        best = max(runs.values(), key=lambda run: run["dice"])
        seconds = _seconds_to_target("segtrial", partial(ours, "train"), 0.25, best["dice"])
        show(f"Registering to MONAI's {best['dice']:.3f} Dice", ({"seconds": seconds},), (best,))
        batched, plain = ours("validation").values()
        print(f"Validating a pair: {batched['seconds']:.4f} s, and {plain['seconds']:.4f} s in a plain loop", end="")
        difference = np.abs(np.subtract(batched["scores"], plain["scores"])).max()
        print(f", ratio {plain['seconds'] / batched['seconds']:.2f}. The scores differ by at most {difference:.1g}")

    def _model(self, bed: str) -> tuple[Path, Path, dict | None]:
        """A bed's data, a model trained on it once and kept, and its labels."""
        data, model = build(bed, self.public, self.scratch / bed)[0], self.scratch / "models" / bed
        labels = THREE_CLASSES if bed.startswith("patient") else None
        if not (model / "model.json").exists():
            # One stage, since MONAI's side runs the same network over the whole scan.
            settings = {"labels": labels, "steps": 800, "stages": 1} | (FINER if bed == "patient-chest" else {})
            self.ours("train_and_save", data=data, scratch=self.scratch / "workspace", model=model, **settings)
        return data, model, labels


def _seconds_to_target(name: str, train: Callable, minutes: float, target: float) -> float:
    """Each budget is a run with its own schedule. Between the two round the target, time is read on a log scale."""
    below = above = None
    while not (below and above):
        run = train(minutes=minutes)
        print(f"  {name}: Dice {run['dice']:.4f} after {run['seconds']:.0f} s", flush=True)
        below, above = (below, run) if run["dice"] >= target else (run, above)
        minutes *= 0.5 if above else 2
        if minutes > 32:
            return math.inf
    share = (target - below["dice"]) / (above["dice"] - below["dice"])
    return below["seconds"] * (above["seconds"] / below["seconds"]) ** share


def main(monai: str, public: str, scratch: str, *chosen: str) -> None:
    Path(scratch).mkdir(parents=True, exist_ok=True)
    names = [name for name in vars(Stages) if not name.startswith("_")]
    if unknown := [name for name in chosen if name not in names]:
        sys.exit(f"There is no stage '{unknown[0]}'. Give any of {', '.join(names)}.")
    stages = Stages(monai, Path(public).resolve(), Path(scratch).resolve())
    for name in chosen or names:
        getattr(stages, name)()


if __name__ == "__main__":
    main(*sys.argv[1:])
