"""The atlas method (after Zhao et al. 2019): learn from labelled scans warped into the shapes of unlabelled ones."""

import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from segtrial.data.cache import Cache, PreparedCase, model_spacing
from segtrial.data.facts import CaseFacts
from segtrial.data.intensity import background
from segtrial.errors import InputError
from segtrial.models.card import ModelCard
from segtrial.plugins.catalogue import method
from segtrial.registration.feed import PairFeed, batch_of
from segtrial.registration.learner import RegistrationLearner
from segtrial.registration.model import RegistrationCard
from segtrial.registration.pairs import Pair, Pairing
from segtrial.registration.placing import place
from segtrial.registration.planning import plan_grid
from segtrial.registration.registrar import Registrar
from segtrial.registration.volumes import Volumes, has_whole_mask
from segtrial.settings import Registration, Settings
from segtrial.storage.workspace import Workspace
from segtrial.training.listeners import PartOfRun
from segtrial.training.locator import Located
from segtrial.training.loop import Listener, fit
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group
from segtrial.training.records import CHECKPOINT_FILE

_FRACTION = 0.25
"""Of the budget, for learning to register."""
_MOST_SHAPES = 48
_WARPED_FOR_EACH_TRUE = 2


def with_warped_cases(
    first: Located, card: ModelCard, folder: Path, workspace: Workspace, listener: Listener
) -> Located:
    """The run's labelled cases with warped copies of them, and the budget that is left."""
    sources = [case for case in first.labelled if has_whole_mask(case.facts)]
    if not sources:
        raise InputError("The atlas method needs a whole mask to warp. Complete one, or choose another method.")
    order = np.random.default_rng(first.settings.seed).permutation(len(first.unlabelled))[:_MOST_SHAPES]
    shapes = [first.unlabelled[index] for index in order]
    own, rest = _divided(first.settings)
    volumes = _placed({f"{i}": case for i, case in enumerate([*sources, *shapes])}, card, own, workspace)
    pairs = [Pair(f"{i}", f"{len(sources) + j}") for j in range(len(shapes)) for i in range(len(sources))]
    learner = RegistrationLearner(volumes.card, own, Registration(), 0)
    feed = PairFeed(Pairing((), tuple(pairs), ()), volumes, own, prefers_masks=False)
    progress = first.progress + _FRACTION * (1 - first.progress)
    done = fit(learner, feed, folder / CHECKPOINT_FILE, PartOfRun(listener, first.progress, progress, "atlas/"))
    started, registrar, warped = time.perf_counter(), Registrar(volumes.card, learner.teacher), []
    cache = Cache(workspace, card.plan.resampling, card.labels)
    for index in range(len(shapes)):
        source, pair = sources[index % len(sources)], pairs[index * len(sources) + index % len(sources)]
        field = registrar.fields(batch_of(volumes, [pair])).field[0]
        mapping = registrar.mapping(volumes[pair.moving], volumes[pair.fixed], field)
        moving, fixed = (volumes.cases[name].image.grid for name in pair)
        image = mapping.linear(source.image(), moving, fixed, background(source.image_entry().intensities))
        one_hot = np.eye(card.labels.classes, dtype=np.uint8)[source.classes()]
        classes = (
            mapping.linear(one_hot, moving, fixed, np.eye(card.labels.classes)[0]).argmax(axis=-1).astype(np.uint8)
        )
        warped.append(cache.store_copy(source, image, classes, folder / str(index)))
    repeats = math.ceil(len(warped) / _WARPED_FOR_EACH_TRUE / len(first.labelled))
    seconds = done.train_seconds + time.perf_counter() - started
    if rest.minutes and first.settings.minutes:
        rest = rest.model_copy(update={"minutes": max(first.settings.minutes - seconds / 60, rest.minutes / 2)})
    return replace(
        first,
        labelled=[*first.labelled] * repeats + warped,
        unlabelled=[],
        settings=rest,
        steps=first.steps + done.step,
        seconds=first.seconds + seconds,
        progress=progress,
    )


@method("atlas", unlabelled=True, teacher=False, cost=1.3, more_cases=with_warped_cases)
def losses(context: Context, group: Group) -> Losses:
    return context.supervised_losses(context.student(group.images), group)


def _divided(settings: Settings) -> tuple[Settings, Settings]:
    """The settings of the registration, and the run's own with the rest of the budget."""
    shared = {name: getattr(settings, name) for name in ("seed", "groups", "precision", "convolution", "xla")}
    if settings.steps:
        steps = math.ceil(_FRACTION * settings.steps)
        return Settings(steps=steps, **shared), settings.model_copy(update={"steps": max(1, settings.steps - steps)})
    minutes = settings.minutes or 0
    return Settings(minutes=_FRACTION * minutes, **shared), settings.model_copy(
        update={"minutes": (1 - _FRACTION) * minutes}
    )


def _placed(cases: dict[str, PreparedCase], card: ModelCard, settings: Settings, workspace: Workspace) -> Volumes:
    """Each case's box counts as an upright scan of its own."""
    facts: dict[str, CaseFacts] = {}
    for name, case in cases.items():
        spacing = model_spacing(case.facts.image, card.plan.resampling)
        changes = {"shape": case.image().shape[:3], "spacing": spacing, "affine": np.diag([*spacing, 1]).tolist()}
        facts[name] = case.facts.model_copy(update={"image": case.facts.image.model_copy(update=changes)})
    # A budget of steps, so that the grid does not depend on the machine.
    plan = plan_grid([each.image for each in facts.values()], 0, Settings(steps=1), workspace)
    own = RegistrationCard(plan=plan, normalisation=card.normalisation, align="centres", trained_on=())
    held = {
        name: place(case.image(), None, facts[name].image, own, None, case.facts.name) for name, case in cases.items()
    }
    return Volumes(facts, card.labels, own, held)
