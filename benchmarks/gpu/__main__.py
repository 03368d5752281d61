"""Measure segtrial beside PyTorch and MONAI on one GPU, print a table, and write it as JSON. Linux only."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu.stages import DEFAULT_STAGES, MACHINE, RATIOS, STAGES, Job, Stages, full_size, toy_size
from benchmarks.versus.processes import command_for, run

_CLOSING_SECONDS = 10
"""What is kept back from the limit, to end the last process and write the results."""


class Report:
    """The table. Each row is printed and saved as soon as it is known."""

    def __init__(self, folder: Path, toy: bool) -> None:
        self.folder, self.toy, self.path = folder, toy, folder / "results.json"
        self.rows: list[dict] = []

    def add(self, stage: str, name: str, status: str = "ok", **figures: object) -> None:
        self.rows.append({"stage": stage, "name": name, "status": status, **figures})
        self.path.write_text(json.dumps({"toy": self.toy, "rows": self.rows}, indent=2))
        cells = [
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items()
        ]
        print(f"{stage:12} {name:44} {status:12} {', '.join(cells)}", flush=True)

    def add_ratios(self, stage: str) -> None:
        seconds = {row["name"]: row["seconds"] for row in self.rows if row["stage"] == stage and "seconds" in row}
        for theirs, ours in RATIOS.get(stage, ()):
            if theirs in seconds and ours in seconds:
                self.add(stage, f"{theirs} / {ours}", ratio=seconds[theirs] / seconds[ours])


def shares(jobs: Sequence[Job], deadline: float) -> Iterator[tuple[Job, float]]:
    """Each job with its seconds: its part of the time that is left, so that what one saves goes to the later ones."""
    for index, job in enumerate(jobs):
        yield job, (deadline - time.monotonic()) * job.seconds / sum(each.seconds for each in jobs[index:])


def measure(job: Job, seconds: float, report: Report) -> None:
    if job.python is None:
        report.add(job.stage, job.name, "skipped", reason="no Python with PyTorch was given")
        return
    outcome = run(command_for(job.python, job.module, job.function, job.arguments), seconds)
    for result in outcome.results:
        report.add(job.stage, **({"name": job.name} | result))
    (log := report.folder / f"{job.stage} - {job.name}.log").write_text(outcome.log)
    if outcome.exit_code is None:
        report.add(job.stage, job.name, "out of time", allowed_seconds=round(seconds), log=str(log))
    elif outcome.exit_code:
        error = outcome.log.strip().rpartition("\n")[2][:300]
        report.add(job.stage, job.name, "failed", exit_code=outcome.exit_code, error=error, log=str(log))


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("torch_python", help="A Python with PyTorch and MONAI, or `none` for segtrial's side alone.")
    parser.add_argument("data", type=Path, help="The folder of public scans that docs/benchmarks.md describes.")
    parser.add_argument("scratch", type=Path, help="A folder for caches, and for a new folder of results.")
    parser.add_argument("stages", nargs="*", default=DEFAULT_STAGES, help=f"Any of {', '.join(STAGES)}.")
    parser.add_argument("--minutes", type=float, default=10, help="The limit for the whole run. Default: 10.")
    parser.add_argument("--toy", action="store_true", help="Tiny work on phantoms in place of DATA. A CPU will do.")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage '{unknown[0]}'. Give any of {', '.join(STAGES)}.")
    if options.torch_python != "none" and not os.access(options.torch_python, os.X_OK):
        parser.error(f"{options.torch_python} is not a program. Give the path of a Python with PyTorch, or `none`.")
    if not (options.toy or options.data.is_dir()):
        parser.error(f"{options.data} is not a folder. Give the one with the scans that docs/benchmarks.md lists.")
    return options


def main(arguments: Sequence[str]) -> int:
    """The exit code is 1 if anything failed or ran out of time."""
    options = parse(arguments)
    deadline = time.monotonic() + 60 * options.minutes - _CLOSING_SECONDS
    # segtrial would train on all GPUs, and PyTorch on the first.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    (scratch := options.scratch.resolve()).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("gpu-%Y%m%d-%H%M%S-"), dir=scratch))
    work = toy_size(scratch) if options.toy else full_size(options.data.resolve(), scratch)
    stages = Stages(work, None if options.torch_python == "none" else options.torch_python, scratch, folder)
    jobs = [MACHINE, *(job for name in dict.fromkeys(options.stages) for job in getattr(stages, name)())]
    if (needed := sum(job.seconds for job in jobs) + _CLOSING_SECONDS) > 60 * options.minutes:
        folder.rmdir()
        sys.exit(f"These stages are allowed {needed / 60:.1f} minutes. Choose fewer, or raise --minutes.")

    report = Report(folder, options.toy)
    for job, seconds in shares(jobs, deadline):
        measure(job, seconds, report)
        if job is MACHINE and report.rows[0].get("device") != "GPU" and not options.toy:
            sys.exit("TensorFlow did not start on a GPU. `segtrial doctor` says why. To try this on a CPU, add --toy.")
        if job is [each for each in jobs if each.stage == job.stage][-1]:
            report.add_ratios(job.stage)
    print(f"The results are in {report.path}")
    return int(any(row["status"] not in ("ok", "skipped") for row in report.rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
