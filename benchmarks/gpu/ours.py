"""segtrial's side of the stages that only the GPU benchmark has. Those that yield give a row at a time."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import ablation
from benchmarks.versus import ours, side
from segtrial import library
from segtrial.doctor.devices import try_devices
from segtrial.doctor.installation import versions
from segtrial.doctor.speed import BusyMeter
from segtrial.networks.runtime import has_gpu
from segtrial.planning.budget import Budget
from segtrial.plugins.catalogue import BUILT_IN
from segtrial.system.machine import processor_name, usable_cores


def machine() -> dict:
    found = try_devices()
    return {
        "device": found.device,
        "model": found.devices[0],
        "precision": found.precision,
        "host": f"{processor_name()}, {usable_cores()} usable cores",
        **versions(),
    }


def predict(model: str, scan: str, out: str) -> Iterator[dict]:
    """With all windows last, since that mask is the one to compare with MONAI's."""
    yield {"name": "segtrial, shortcuts"} | ours.predict(model, scan, out, shortcuts=True)
    yield {"name": "segtrial, all windows"} | ours.predict(model, scan, out, shortcuts=False)


def optimisations(data: str, model: str, scratch: str, timed_steps: int) -> Iterator[dict]:
    return ablation.table(Path(data), Path(model), Path(scratch), timed_steps, gpu_rows=True)


def busy(data: str, scratch: str, steps_each: int, **settings: object) -> Iterator[dict]:
    """Each method gets the plan that the settings' budget gives, but trains for only `steps_each` steps.

    No case is held out, since validation is not training time.
    """
    for method in BUILT_IN["method"]:
        request = library.Settings.model_validate(settings | {"method": method, "stages": 1, "fold": "all"})
        prepared, meter = library.prepare(data, request, workspace=scratch), BusyMeter(int(has_gpu()))
        shortened = replace(prepared, recipe=prepared.recipe.model_copy(update={"budget": Budget(steps=steps_each)}))
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            epochs = library.train_model(shortened, folder, meter).epochs
        steps, last = epochs[-1].step - (epochs[-2].step if epochs[1:] else 0), epochs[-1].metrics
        yield {
            "name": method,
            "busy_percent": meter.percent(),
            "steps_per_second": steps / last["epoch/seconds"],
            # This is only the batch if the teacher found nothing, so that no unlabelled patch was drawn.
            "patches_a_step": round(last["epoch/patches_per_second"] * last["epoch/seconds"] / steps),
            "batch": prepared.card.plan.batch,
            "patch": prepared.card.plan.patch,
        }


if __name__ == "__main__":
    side.serve(globals())
