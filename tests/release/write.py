"""Record a release: what its user docs show, and what it stores.

    python -m tests.release.write NAME [METHOD ...]

Run it once, in a checkout of that release, and add NAME to `RELEASES` in archives.py. Never replace what it wrote.
Each METHOD is a built-in one that is about to be removed: a run of it is stored, and it is not promised.
"""

import json
import os
import shlex
import signal
import sys
import tarfile
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
import pytest

import segtrial
from segtrial import api, library
from segtrial.planning import plan
from segtrial.planning.architecture import NetworkSize
from segtrial.services.session import flow_session
from segtrial.storage.workspace import Workspace
from segtrial.system import time_limit
from tests.release import shown, surface
from tests.stored.write import anonymous, write_small_phantom, write_small_phantoms
from tests.support import TINY, save

FOLDER = Path(__file__).parent
TREE = Path(segtrial.__file__).parents[1]
REPEATABLE = TINY | {"batch": 2, "precision": "float32"}


def record_surface(name, removed_methods, root):
    docs = shown.user_docs(TREE)
    offered = {*surface.declared(), *surface.observed(write_small_phantoms(root / "phantoms"), root)}
    commands = [line for line in shown.command_lines(docs) if set(removed_methods).isdisjoint(shlex.split(line))]
    promised = [line for line in sorted(offered) if shown.is_promised(line, docs)]
    for kind, lines in {"surface": promised, "commands": commands}.items():
        with (FOLDER / f"{name}-{kind}.txt").open("x", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)


def record_stored(name, removed_methods, root):
    data = write_small_phantoms(root / "phantoms")
    shown.copy_files(TREE, root)
    expected = {
        "root": str(root),
        **store_two_stages(data, root),
        "registration": store_registration(data, root),
        "library": store_library_run(data, root),
        "removed_methods": {method: store_method(method, data, root) for method in removed_methods},
        "scheduled": store_scheduled_model(data, root),
    }
    (root / "expected.json").write_text(json.dumps(expected, default=lambda result: result.model_dump(mode="json")))
    with tarfile.open(FOLDER / f"{name}.tar.xz", "x:xz", preset=9) as archive:
        archive.add(root, ".", filter=small)


def store_two_stages(data, root):
    """A model with its exports and their masks, and the same run stopped in its second stage."""
    at = {"workspace": root / "workspace"}
    values = REPEATABLE | {"stages": 2, "method": "self-training", "labelled": 3, "steps": 200, "epoch_steps": 80}
    # No setting makes the locator smaller, and the planner's own would be most of the archive.
    with mock.patch.object(plan, "NETWORK_SIZES", (NetworkSize((8, 8), folded=True),)):
        unbroken = api.train(data, api.Settings(**values, name="two-stages"), **at)
        with stopped_after(root, "workspace/runs/*/checkpoint.npz"):
            api.train(data, api.Settings(**values, name="stopped"), **at)
    stopped = api.runs(**at).runs[0].run_id
    api.export(unbroken.model_uri, root / "unbroken", **at)
    for model, masks in {"export": "masks", "export.onnx": "onnx-masks"}.items():
        api.predict(api.export(unbroken.model_uri, root / model, **at), data / "images", root / masks, **at)
    return {"stopped": stopped, "unbroken": unbroken}


def store_registration(data, root):
    """A model with its export and one aligned pair, and the same run stopped."""
    at = {"workspace": root / "workspace"}
    values = {"steps": 40, "epoch_steps": 20, "network": TINY["network"], "precision": "float32"}
    trained = api.registration_train(data, api.Settings(**values, name="aligning"), **at)
    with stopped_after(root, "workspace/registrations/*/checkpoint.npz"):
        api.registration_train(data, api.Settings(**values, name="stopped-aligning"), **at)
    stopped = api.runs(**at).runs[0].run_id
    api.export(trained.model_uri, root / "registration-export", **at)
    moving, fixed = (data / "images" / f"phantom_{index}.nii.gz" for index in (0, 1))
    api.registration_apply(trained.model_uri, moving, fixed, root / "aligned", mask=data / "labels" / moving.name, **at)
    validated = api.registration_validate(trained.model_uri, data, **at)
    return {"settings": values, "trained": trained, "validated": validated, "stopped": stopped}


def store_library_run(data, root):
    """A folder of `library.train_model` that is stopped part way, and the model that it gives when it is not."""
    values = REPEATABLE | {"method": "mean-teacher", "labelled": 3, "steps": 40, "epoch_steps": 20}
    prepared = library.prepare(data, library.Settings(**values), workspace=root / "workspace")
    with tempfile.TemporaryDirectory() as other:
        api.export(library.train_model(prepared, other).model, root / "library-unbroken", workspace=root / "workspace")
    with stopped_after(root, "library-run/checkpoint.npz"):
        library.train_model(prepared, root / "library-run")
    return {"settings": values}


def store_method(method, data, root):
    """A finished run of this method, and its masks."""
    values = REPEATABLE | {"method": method, "name": method, "labelled": 3, "steps": 120, "epoch_steps": 60}
    result = api.train(data, api.Settings(**values), workspace=root / "workspace")
    api.predict(result.model_uri, data / "images", root / f"{method}-masks", workspace=root / "workspace")
    return result


def store_scheduled_model(data, root):
    """Two nights of a model with two incoming scans. Between them, one of the two masks is corrected."""
    values = REPEATABLE | {"steps": 100, "epoch_steps": 50, "name": "kept"}
    folders = {"incoming": str(root / "incoming"), "outgoing": str(root / "outgoing")}
    settings, rules = api.Settings(**values), api.Retraining(minimum_dice=0, settle_seconds=0, **folders)
    for index in (8, 9):
        write_small_phantom(index, root / "incoming", root / "drawn")
    api.retrain(data, settings, rules, workspace=root / "workspace")
    drawn = nib.load(root / "drawn" / "phantom_8.nii.gz")
    save(root / "outgoing" / "phantom_8.nii.gz", np.asarray(drawn.dataobj), drawn.affine)
    return {"settings": values, "last": api.retrain(data, settings, rules, workspace=root / "workspace")}


@contextmanager
def stopped_after(root, checkpoints):
    """Send SIGUSR1 once a new file matches the pattern `checkpoints`. The training in the block must stop for it."""
    known, ended = set(root.glob(checkpoints)), threading.Event()

    def watch():
        while not ended.wait(0.005):
            if set(root.glob(checkpoints)) - known:
                os.kill(os.getpid(), signal.SIGUSR1)
                return

    time_limit.listen()
    threading.Thread(target=watch).start()
    try:
        with pytest.raises(time_limit.TimeLimit):
            yield
    finally:
        ended.set()
        time_limit.near.clear()


def small(member):
    """Leave out what is made again when it is missing, and MLflow's pictures, which nothing reads."""
    if member.name.startswith(("./workspace/prefect", "./workspace/cache")) or member.name.endswith(".png"):
        return None
    # Tiny networks have smaller checkpoints. This one is of a network that a finished run of a METHOD planned itself.
    if member.name.endswith("checkpoint.npz") and member.size > 10**6:
        return None
    return anonymous(member)


@contextmanager
def recording():
    """One Prefect server for all the runs, and a user name for MLflow that is nobody's."""
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, LOGNAME="user"),
        flow_session(Workspace.open(home)),
    ):
        yield


if __name__ == "__main__":
    with recording():
        for record in (record_stored, record_surface):
            with tempfile.TemporaryDirectory() as folder:
                record(sys.argv[1], sys.argv[2:], Path(folder))
