"""Record a release: what it offers, and a workspace, an export and a stopped run that it wrote.

    python -m tests.release.write NAME

Run it once, with the code of that release. Never replace what it wrote.
"""

import json
import os
import signal
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from segtrial import api
from segtrial.system import time_limit
from tests.release import surface
from tests.stored.write import anonymous, write_small_phantoms
from tests.support import tiny

FOLDER = Path(__file__).parent


def stop_a_run(data, root):
    """Leave a run after its first step. Returns its id, and the result that it has when it is not stopped."""
    settings = tiny(method="mean-teacher", labelled=3, steps=40, epoch_steps=20, batch=2, precision="float32")
    with tempfile.TemporaryDirectory() as other:
        unbroken = api.train(data, settings, workspace=other)
        api.export(unbroken.model_uri, root / "unbroken", workspace=other)
    known = set(root.glob("workspace/runs/*/run.json"))
    time_limit.listen()
    os.kill(os.getpid(), signal.SIGUSR1)
    with suppress(time_limit.TimeLimit):
        api.train(data, settings, workspace=root / "workspace")
    (record,) = set(root.glob("workspace/runs/*/run.json")) - known
    return {"stopped": json.loads(record.read_text())["run_id"], "unbroken": unbroken.model_dump(mode="json")}


def small(member):
    return None if member.name.startswith(("./workspace/prefect", "./workspace/cache")) else anonymous(member)


def record(name, root):
    data = write_small_phantoms(root / "phantoms")
    lines = {*surface.declared(), *surface.observed(data, root)}
    for kind, content in {"surface": lines, "names": set(surface.importable_names())}.items():
        with (FOLDER / f"{name}-{kind}.txt").open("x", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in sorted(content))
    (root / "expected.json").write_text(json.dumps(stop_a_run(data, root)))
    with tarfile.open(FOLDER / f"{name}.tar.xz", "x:xz", preset=9) as archive:
        archive.add(root, ".", filter=small)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(folder))
