"""The stages that compare whole commands, and the feeding of a GPU, with version 0.1.0 in its own environment."""

import json
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.accuracy import build
from benchmarks.versus.turns import in_turns, show

OLD = "0.1.0"
# A small launcher, since a process's peak memory starts at that of its parent.
_MEASURED = (
    "import os, sys; _, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0);"
    "print(usage.ru_maxrss * 1024 / 1e6); sys.exit(os.waitstatus_to_exitcode(status))"
)


def whole_command(*command: object, cwd: Path | None = None) -> dict:
    """Its seconds, its peak memory, and the JSON that it prints."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-S", "-c", _MEASURED, *map(str, command)], capture_output=True, cwd=cwd)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr.decode())
    *printed, peak = done.stdout.splitlines()
    return json.loads(b"".join(printed)) | {"seconds": seconds, "peak_mb": float(peak)}


def overlap(*masks: Path) -> str:
    first, second = (np.asarray(nib.load(path).dataobj) for path in masks)
    dice = 2 * np.sum((first == second) & (first > 0)) / (np.sum(first > 0) + np.sum(second > 0))
    return f"Dice {dice:.4f}, with {np.sum(first != second)} voxels different"


class BesideRelease:
    def __init__(self, release: Path, monai: str, public: Path, scratch: Path) -> None:
        self.release, self.monai, self.public, self.scratch = release, monai, public, scratch
        self.ours = partial(self._segtrial, Path(sys.executable).parent, scratch / "commands")
        self.old = partial(self._segtrial, release / ".venv" / "bin", scratch / f"commands-{OLD}")

    def start(self) -> None:
        seeds = count(int(time.time()) % 10**6)

        def train(run: Callable) -> dict:
            # A new seed each time, or the finished run would be reused.
            return run("train", self.public / "Task04_Hippocampus", "--steps", 1, "--seed", next(seeds))

        sides = [partial(train, run) for run in (self.ours, self.old)]
        in_turns(*sides, rounds=1)
        show("A one-step training", *in_turns(*sides), other=OLD)

    def validate(self) -> None:
        model = self._model(data := self.public / "head_neck_ct")

        def validate(run: Callable) -> dict:
            result = run("validate", model, data)
            with closing(sqlite3.connect(result["workspace"] / "mlflow.db")) as database:
                query = "select value from metrics where run_uuid = ? and key = 'stage/validate_seconds'"
                return result | {"scoring_seconds": database.execute(query, [result["run_id"]]).fetchone()[0]}

        sides = [partial(validate, run) for run in (self.ours, self.old)]
        in_turns(*sides, rounds=1)
        ours, old = in_turns(*sides)
        for key in ("scoring_seconds", "seconds"):
            show("Validating head and neck scans", ours, old, key, OLD)
        print(f"  Dice {ours[0]['metrics']['dice']:.4f} and {old[0]['metrics']['dice']:.4f}")

    def onnx(self) -> None:
        data = build("patient-example", self.public, self.scratch / "patient-example")[0]
        model = self._model(data, "labels={liver: [5], pancreas: [7]}")
        scan, file = self.public / "abdominal_ct" / "chest_ct.nii.gz", self.scratch / "model.onnx"
        file.unlink(missing_ok=True)
        self.ours("export", model, file)

        def predict(run: Callable, source: Path, name: str) -> dict:
            shutil.rmtree(self.scratch / name, ignore_errors=True)
            return run("predict", source, scan, self.scratch / name)

        script = {"model": model / "data" / "model", "scan": scan, "out": self.scratch / "monai.nii.gz"}
        ours, old, theirs = in_turns(
            partial(predict, self.ours, file, "from-onnx"),
            partial(predict, self.old, model, "from-folder"),
            partial(
                whole_command,
                self.monai,
                "-m",
                "benchmarks.versus.theirs",
                "predict_once",
                json.dumps(script, default=str),
            ),
            rounds=5,
        )
        for key in ("seconds", "peak_mb"):
            show("A CT to its mask, whole command", ours, old, key, OLD)
            show("A CT to its mask, whole command", ours, theirs, key)
        print(f"  Beside {OLD}'s mask: {overlap(Path(ours[0]['outputs'][0]), Path(old[0]['outputs'][0]))}")

    def feed(self) -> None:
        data = build("abdomens", self.public, self.scratch / "abdomens")[0]
        script = Path(__file__).with_name("feeding.py")
        for method in ("supervised", "mean-teacher"):
            ours, old = in_turns(
                partial(whole_command, sys.executable, script, data, self.scratch / "commands", method, cwd=Path.cwd()),
                partial(
                    whole_command,
                    self.release / ".venv/bin/python",
                    script,
                    data,
                    self.scratch / f"commands-{OLD}",
                    method,
                    cwd=self.release,
                ),
                rounds=1,
            )
            show(f"The host's work for a GPU's {method} batch", ours, old, "cpu_seconds", OLD)

    def _model(self, data: Path, *settings: str) -> Path:
        """One that the release trained and exported, so that both versions can use it. It is kept."""
        if not (
            folder := self.scratch / "models" / f"{OLD}-{data.parent.name if data.is_file() else data.name}"
        ).exists():
            self.old("export", self.old("train", data, "--steps", 800, *settings)["model_uri"], folder)
        return folder

    @staticmethod
    def _segtrial(programs: Path, workspace: Path, *arguments: object) -> dict:
        return whole_command(programs / "segtrial", *arguments, "--workspace", workspace, "--json") | {
            "workspace": workspace
        }
