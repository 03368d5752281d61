"""Short trainings on phantoms: one with XLA for each method, and one that is timed."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from segtrial import library
from segtrial.data.phantoms import write_phantoms
from segtrial.doctor.graphs import Placement, gradient_placements
from segtrial.doctor.results import Check, DoctorResult
from segtrial.doctor.speed import BusyMeter, steps_per_second
from segtrial.models.network import build_network
from segtrial.models.saved import SavedModel
from segtrial.networks.devices import training_devices
from segtrial.networks.runtime import has_gpu, tf
from segtrial.networks.weights import named_weights, values_of
from segtrial.training.methods import find_method

TIMED_FOLDER = "timed"
_SHARED = {"fold": "all", "batch": 2, "keep_largest": []}
_COMPILED = {
    "xla": True,
    "steps": 4,
    "epoch_steps": 2,
    "patch": [8, 8, 8],
    "spacing": [6, 6, 6],
    "network": {"levels": [{"channels": 4}]},
    # Otherwise the weights would change even if every gradient were zero.
    "weight_decay": 0,
}
"""As small as can be, since XLA's convolutions are very slow on a CPU."""
_UNTIL_MASKS = {"steps": 20, "epoch_steps": 20, "learning_rate": 0.1}
"""A method that learns from whole-scan masks takes its own step only once the teacher finds something."""
_TIMED_ON_CPU = {
    "steps": 90,
    "epoch_steps": 30,
    "learning_rate": 0.02,
    "patch": [16, 16, 16],
    "spacing": [4, 4, 4],
    "network": {"levels": [{"channels": 8}]},
}
_TIMED_ON_GPU = {"steps": 300, "patch": [64, 64, 64], "spacing": [1, 1, 1]}
"""With the planned network, since a tiny one would leave any GPU idle."""
_LEAST_CHANGE = 1e-4
"""Averaging equal weights changes them by their rounding, which is far less."""


def try_method(method: str, folder: Path) -> DoctorResult:
    """A few steps in the default precision, with XLA and on all devices."""
    needs_masks = find_method(method).whole_masks
    prepared = _prepare(folder, method=method, **(_COMPILED | _UNTIL_MASKS if needs_masks else _COMPILED))
    with gradient_placements() as placements:
        trained = library.train_model(prepared, folder / method, library.Listener())
    faults = [*_learning_faults(trained), *placement_faults(placements)]
    devices = ", ".join(sorted(placement.device for placement in placements))
    passed = f"{trained.steps} steps with XLA on {devices}."
    if needs_masks and not _took_more_patches(trained):
        passed += " The teacher found nothing, so they used labelled patches only."
    return DoctorResult(checks=(Check(name=method, ok=not faults, detail=" ".join(faults) or passed),))


def try_speed(folder: Path) -> DoctorResult:
    """Time supervised training as it runs by default, and check that it learns. Its model stays in TIMED_FOLDER."""
    prepared = _prepare(folder, **(_TIMED_ON_GPU if has_gpu() else _TIMED_ON_CPU))
    meter = BusyMeter(gpus=len(training_devices()) if has_gpu() else 0)
    trained = library.train_model(prepared, folder / TIMED_FOLDER, meter)
    first, last = (trained.epochs[index].metrics["loss/total"] for index in (0, -1))
    detail = f"In {trained.steps} steps, the loss went from {first:.2f} to {last:.2f}."
    return DoctorResult(
        steps_per_second=steps_per_second(trained.epochs),
        busy_percent=meter.percent(),
        checks=(Check(name="learning", ok=last < first, detail=detail),),
    )


def placement_faults(placements: set[Placement]) -> list[str]:
    faults = []
    if uncompiled := sorted(placement.device for placement in placements if not placement.compiled):
        faults.append(f"The step ran without XLA on {', '.join(uncompiled)}.")
    expected = {
        f"{each.device_type}:{each.device_index}" for each in map(tf.DeviceSpec.from_string, training_devices())
    }
    if idle := sorted(expected - {placement.device for placement in placements}):
        faults.append(f"No gradients were computed on {', '.join(idle)}.")
    return faults


def _learning_faults(trained: library.TrainedRun) -> list[str]:
    faults = []
    if not all(math.isfinite(epoch.metrics["loss/total"]) for epoch in trained.epochs):
        faults.append("The loss is not finite.")
    model = SavedModel.read(trained.model)
    initial = values_of(named_weights(build_network(model.card, seed=trained.prepared.recipe.request.seed)))
    change = np.max([np.abs(model.weights[name] - weight).max() for name, weight in initial.items()])
    if not np.isfinite(change):
        faults.append("The weights are not finite.")
    elif change < _LEAST_CHANGE:
        faults.append("The weights did not change.")
    return faults


def _took_more_patches(trained: library.TrainedRun) -> bool:
    """Whether the last epoch's steps held more patches than the first's, which are all labelled."""
    steps = np.diff([0, *(epoch.step for epoch in trained.epochs)])
    patches = [epoch.metrics["epoch/patches_per_second"] * epoch.metrics["epoch/seconds"] for epoch in trained.epochs]
    return round(patches[-1] / steps[-1]) > round(patches[0] / steps[0])


def _prepare(folder: Path, **settings: Any) -> library.PreparedRun:
    data = write_phantoms(folder / "phantoms", labelled=5, unlabelled=2)
    return library.prepare(data, library.Settings.model_validate(_SHARED | settings), workspace=folder / "workspace")
