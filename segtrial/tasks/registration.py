"""The tasks of the registration flows, each with what it logs."""

import logging
from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.orchestration.artifacts import show_median, show_table
from segtrial.orchestration.task_support import progress, uncached_task
from segtrial.registration.applying import apply_files
from segtrial.registration.model import RegistrationModel
from segtrial.registration.network import Registrar
from segtrial.registration.pairs import Pair, PairSplit
from segtrial.registration.pictures import draw_pairs
from segtrial.registration.results import PairScores, Registered
from segtrial.registration.scoring import PairValidator
from segtrial.registration.training import SETTINGS_USED, PreparedRegistration, prepare_registration, train_registration
from segtrial.registration.volumes import has_whole_mask, place_cases
from segtrial.settings import Registration, Settings
from segtrial.settings.files import to_yaml
from segtrial.storage.tables import to_csv
from segtrial.tasks.train import LoggingListener
from segtrial.text import format_size
from segtrial.tracking.models import log_model_folder
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.params import as_params
from segtrial.tracking.scores import log_warnings
from segtrial.tracking.store import safe_key
from segtrial.training.checkpoint import Checkpoint
from segtrial.training.recipe import checked_labels

logger = logging.getLogger(__name__)


@uncached_task
def prepare(
    survey: Path, pairing: PairSplit, settings: Settings, options: Registration, folder: Path, log: RunLog
) -> PreparedRegistration:
    data = Survey.read(survey)
    with progress("Preparing") as update:
        prepared = prepare_registration(data, pairing, settings, options, log.workspace, folder, update)
    plan, scans = prepared.card.plan, len(pairing.training)
    masks = sum(map(has_whole_mask, pairing.training)) if options.dice_weight else 0
    log.params(
        {key: value for key, value in as_params(settings).items() if key.split(".")[0] in SETTINGS_USED}
        | as_params(options, "registration.")
        | {"method": "registration", "data.digest": data.digest(), "grid": format_size(plan.patch)}
        | {"grid.spacing": format_size(plan.resampling.spacing), "pairs.validation": len(pairing.validation)}
        | {"cases.labelled": masks, "cases.unlabelled": scans - masks}
    )
    log.files({"settings.yaml": to_yaml(settings.model_dump(mode="json") | {"registration": options.model_dump()})})
    grid = f"{format_size(plan.patch)} voxels of {format_size(plan.resampling.spacing)} mm"
    logger.info("Plan: a grid of %s; %d scans, and %d pairs held out.", grid, scans, len(pairing.validation))
    return prepared


@uncached_task
def train(prepared: PreparedRegistration, log: RunLog) -> Checkpoint:
    latest: dict[str, str] = {}
    with progress("Training", latest) as update:
        done = train_registration(prepared, LoggingListener(log, update, latest))
    log.metrics({"steps": done.step, "train_seconds": done.train_seconds})
    logger.info("Trained for %d steps in %.0f seconds.", done.step, done.train_seconds)
    return done


@uncached_task
def validate(
    folder: Path, survey: Path, pairs: tuple[Pair, ...], settings: Settings, batch: int, log: RunLog
) -> PairScores:
    """Score the model in `folder` on the pairs, and log the scores and pictures."""
    model, data = RegistrationModel.read(folder), Survey.read(survey)
    cases, labels = data.named(name for pair in pairs for name in pair), checked_labels(data, settings)
    with progress("Preparing") as update:
        volumes = place_cases(cases, labels, model.card, model.template, log.workspace, update)
    validator = PairValidator(Registrar.of_model(model), volumes, log.workspace, batch)
    with progress("Validating") as update:
        scores = validator.score(pairs, update)
    pictures = draw_pairs(validator, scores)
    values = dict(scores.metrics)
    for label in scores.labels:
        own = label.model_dump(exclude={"label", "name"})
        values |= {f"{metric}/{label.label} {safe_key(label.name)}": value for metric, value in own.items()}
    log.metrics({name: value for name, value in values.items() if value is not None})
    log.files(
        {
            "pairs.csv": to_csv(scores.tables()["pairs"]),
            **{f"pictures/{rank}.png": png for rank, png in pictures.items()},
        }
    )
    log_warnings(log, scores.warnings)
    show_table("scores", scores.rows())
    show_median(pictures.get("median"), of_pairs=True)
    return scores


@uncached_task
def log_model(folder: Path, name: str, log: RunLog) -> str:
    return log_model_folder(folder, name, log)


@uncached_task
def apply(folder: Path, moving: Path, fixed: Path, out: Path, mask: Path | None, inverse: bool) -> Registered:
    return apply_files(RegistrationModel.read(folder), moving, fixed, out, mask, inverse)
