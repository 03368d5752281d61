"""Write a small workspace with this version, which every later one must open.

    python -m tests.stored.write tests/stored/workspace-N.tar.xz

Add an archive whenever a stored format changes. Never replace one.
"""

import json
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from segtrial import api
from segtrial.data.phantoms import make_phantom
from segtrial.settings.files import to_yaml
from tests.support import save, tiny


def write_small_phantom(index, images, labels):
    image, mask, affine = make_phantom(index)
    for folder, voxels in {images: image.astype(np.int16), labels: mask}.items():
        save(folder / f"phantom_{index}.nii.gz", voxels[::2, ::2, ::2], affine * [2, 2, 2, 1])


def write_small_phantoms(data):
    for index in range(8):
        write_small_phantom(index, data / "images", data / "labels")
    return data


def fill(root):
    data, at = write_small_phantoms(root / "phantoms"), {"workspace": root / "workspace"}
    settings = tiny(steps=100, epoch_steps=50, batch=2, name="kept", stages=2)
    (root / "settings.yaml").write_text(to_yaml(settings))
    api.retrain(data, settings, api.Retraining(minimum_dice=0, settle_seconds=0), **at)
    validated = api.validate("models:/kept@champion", data, **at)
    api.predict("models:/kept@champion", data / "images" / "phantom_0.nii.gz", root / "mask.nii.gz", **at)
    compared = api.compare(data, tiny(labelled=2), api.Comparison(methods=["supervised", "copy-paste"]), **at)

    api.export("models:/kept@champion", root / "kept.onnx", **at)
    aligning = api.registration_train(data, api.Settings(steps=20, name="aligning", network=settings.network), **at)

    from segtrial.runs.folder import RunFolder
    from segtrial.system import time_limit

    time_limit.near.set()
    with suppress(time_limit.TimeLimit):
        api.train(data, tiny(steps=6, seed=1), **at)
    runs = map(RunFolder, (root / "workspace" / "runs").iterdir())
    (stopped,) = (run.read().run_id for run in runs if not run.finished)
    expected = {
        "validated": validated.model_dump(mode="json"),
        "compared": compared.model_dump(mode="json"),
        "stopped": stopped,
        "aligning": api.registration_validate(aligning.model_uri, data, **at).model_dump(mode="json"),
    }
    (root / "expected.json").write_text(json.dumps(expected))


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if member.name.endswith((".log", ".pyc")) else member


def small(member):
    # A finished locator's checkpoint would be most of the archive.
    return None if member.name.endswith("locator/checkpoint.npz") else anonymous(member)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        with tarfile.open(sys.argv[1], "x:xz", preset=9) as archive:
            archive.add(folder, ".", filter=small)
