"""Prepare and train a registration model. A run's folder holds its card, its checkpoint and its model."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segtrial.data.facts import CaseFacts
from segtrial.data.intensity import CtWindow
from segtrial.data.labels import LabelEncoding
from segtrial.data.learned import record_training, without_ids
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.models.saved import REGISTRATION_CARD
from segtrial.planning.normalisation import ct_channels
from segtrial.registration.feed import PairFeed
from segtrial.registration.learner import RegistrationLearner
from segtrial.registration.model import RegistrationCard, RegistrationModel
from segtrial.registration.network import Registrar
from segtrial.registration.pairs import PairSplit
from segtrial.registration.planning import plan_grid
from segtrial.registration.scoring import PairValidator
from segtrial.registration.volumes import Volumes, has_whole_mask, place_cases
from segtrial.settings import AUTO, UNET, Reading, Registration, Settings
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress
from segtrial.training.checkpoint import Checkpoint
from segtrial.training.loop import Listener, fit
from segtrial.training.recipe import checked_labels, optimisation_for
from segtrial.training.records import CHECKPOINT_FILE, MODEL_FOLDER, Optimisation

logger = logging.getLogger(__name__)

CT_WINDOW = CtWindow(low=-300, high=500, mean=0, deviation=200)
"""Air and dense bone would otherwise outweigh all soft tissue."""
_CURVE_PAIRS, _CURVE_VOXELS = 4, 1e6
"""The learning curve scores this many pairs, and about this many voxels for each epoch."""
SETTINGS_USED = (
    *("labelled", "fold", "seed", "steps", "minutes", "experiment", "name", "labels", *Reading.model_fields),
    *("normalisation", "spacing", "batch", "groups", "optimiser", "learning_rate", "weight_decay", "epoch_steps"),
    *("convolution", "precision", "xla", "network"),
)


@dataclass(frozen=True)
class PreparedRegistration:
    optimisation: Optimisation
    options: Registration
    pairing: PairSplit
    volumes: Volumes
    template: np.ndarray | None
    workspace: Workspace
    folder: Path

    @property
    def card(self) -> RegistrationCard:
        return self.volumes.card


def require_supported(settings: Settings, options: Registration, pairing: PairSplit) -> None:
    """Refuse what a registration cannot do, before it leaves a failed run behind."""
    unused = [name for name, default in Settings() if name not in SETTINGS_USED and getattr(settings, name) != default]
    if settings.network.name not in (AUTO, UNET):
        unused.append("network.name")
    if settings.network.weights:
        unused.append("network.weights")
    if unused:
        raise InputError(f"{unused[0]} is a setting of segmentation, and has no effect on registration. Leave it out.")
    if options.dice_weight and sum(map(has_whole_mask, pairing.training)) < 2:
        raise InputError("registration.dice_weight needs at least two training scans with whole masks. Leave it out.")


def prepare_registration(
    survey: Survey,
    pairing: PairSplit,
    settings: Settings,
    options: Registration,
    workspace: Workspace,
    folder: Path,
    progress: Progress | None = None,
) -> PreparedRegistration:
    """Plan the grid, or keep that of the run's first start, and place the scans on it."""
    optimisation = optimisation_for(settings, UNET, workspace)
    labels = checked_labels(survey, settings)
    if not (path := folder / REGISTRATION_CARD).exists():
        _new_card(survey, pairing, labels, optimisation, options, workspace).write(path)
    card, template = RegistrationCard.read(path), None
    if card.align == "affine":
        typical = pairing.training[0] if options.atlas else _typical(pairing.training)
        template = np.array(place_cases([typical], labels, card, None, workspace)[typical.name].image[..., 0])
    held_out = survey.named(name for pair in pairing.validation for name in pair)
    volumes = place_cases([*held_out, *pairing.training], labels, card, template, workspace, progress)
    return PreparedRegistration(optimisation, options, pairing, volumes, template, workspace, folder)


def train_registration(prepared: PreparedRegistration, listener: Listener) -> Checkpoint:
    """Train until the budget is spent, from the checkpoint if there is one, and write the averaged weights."""
    options, volumes = prepared.options, prepared.volumes
    learner = RegistrationLearner(prepared.card, prepared.optimisation, options, volumes.labels.classes - 1)
    validator = PairValidator(Registrar(prepared.card, learner.teacher), volumes, prepared.workspace, 1)
    scored = [pair for pair in prepared.pairing.validation if all(volumes.cases[name].is_reference for name in pair)]
    pairs = scored[:_CURVE_PAIRS]
    every = math.ceil(sum(math.prod(volumes.cases[pair.fixed].image.shape) for pair in pairs) / _CURVE_VOXELS)

    def validate(epoch: int) -> float | None:
        return validator.score(pairs, distances=False).metrics["dice"] if pairs and epoch % every == 0 else None

    if (prepared.folder / CHECKPOINT_FILE).exists():
        logger.info("Resuming from the last checkpoint.")
    feed = PairFeed(prepared.pairing, volumes, prepared.optimisation.request, prefers_masks=bool(options.dice_weight))
    done = fit(learner, feed, prepared.folder / CHECKPOINT_FILE, listener, validate, len(pairs))
    model = RegistrationModel(prepared.card, learner.weights(), prepared.template)
    without_ids(model, prepared.workspace).write(prepared.folder / MODEL_FOLDER)
    return done


def _new_card(
    survey: Survey,
    pairing: PairSplit,
    labels: LabelEncoding,
    optimisation: Optimisation,
    options: Registration,
    workspace: Workspace,
) -> RegistrationCard:
    images, settings = [case.image for case in pairing.training], optimisation.request
    ct = ct_channels(pairing.training, settings.normalisation, survey.dataset.modalities)
    plan = plan_grid(images, len(labels) if options.dice_weight else 0, settings, optimisation.budget, workspace)
    return RegistrationCard(
        plan=plan.with_keep_negative(not all(ct)),
        normalisation=tuple(CT_WINDOW if is_ct else None for is_ct in ct),
        align=options.align,
        trained_on=record_training(pairing.training, workspace),
    )


def _typical(cases: tuple[CaseFacts, ...]) -> CaseFacts:
    """The scan whose size is nearest the median."""
    extents = np.array([np.multiply(case.image.shape, case.image.spacing) for case in cases])
    return cases[int(np.abs(extents - np.median(extents, axis=0)).sum(axis=1).argmin())]
