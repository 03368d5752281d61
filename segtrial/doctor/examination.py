"""Run all of the doctor's trials, so that none that fails or crashes hides the others."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from segtrial.doctor.installation import versions
from segtrial.doctor.results import Check, DoctorResult, describe_error
from segtrial.errors import SegtrialError
from segtrial.plugins.catalogue import BUILT_IN
from segtrial.system.processes import in_own_process

logger = logging.getLogger(__name__)

TRIALS = ("devices", *BUILT_IN["method"], "learning", "prediction")


def examine(names: Sequence[str] = TRIALS) -> DoctorResult:
    """Run the trials in a temporary folder, and in another process, since a broken library may abort its process.

    After a crash, a new process goes on with the next trial.
    """
    result = DoctorResult(versions=versions())
    with tempfile.TemporaryDirectory(prefix="segtrial-doctor-") as scratch:
        folder = Path(scratch)
        while due := _unfinished(names, folder):
            try:
                in_own_process(_run_trials, due, folder)
            except SegtrialError as error:
                for name in _unfinished(names, folder)[:1]:
                    _record(name, _failure(name, error), folder)
        for name in names:
            result = result.joined(DoctorResult.model_validate_json(_record_file(name, folder).read_text()))
    return result


def _run_trials(names: Sequence[str], folder: Path) -> None:
    # The trials' own messages are about phantoms, and would only mislead.
    logging.getLogger("segtrial").setLevel(logging.CRITICAL)
    logger.setLevel(logging.INFO)
    for name in names:
        logger.info("Trying %s.", name)
        try:
            result = _trial(name)(folder)
        except Exception as error:
            result = _failure(name, error)
        _record(name, result, folder)


def _trial(name: str) -> Callable[[Path], DoctorResult]:
    # Imported here, so that a TensorFlow that cannot be imported is a failed check.
    from segtrial.doctor import devices, prediction, training

    others = {
        "devices": lambda folder: devices.try_devices(),
        "learning": training.try_speed,
        "prediction": prediction.try_prediction,
    }
    return others.get(name) or partial(training.try_method, name)


def _failure(name: str, error: Exception) -> DoctorResult:
    return DoctorResult(checks=(Check(name=name, ok=False, detail=describe_error(error)),))


def _unfinished(names: Sequence[str], folder: Path) -> list[str]:
    return [name for name in names if not _record_file(name, folder).exists()]


def _record(name: str, result: DoctorResult, folder: Path) -> None:
    _record_file(name, folder).write_text(result.model_dump_json(exclude_unset=True))


def _record_file(name: str, folder: Path) -> Path:
    return folder / f"{name}.json"
