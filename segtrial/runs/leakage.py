"""The rule against leakage: a model is never scored on a scan or a subject that it learned from."""

import json
import logging
from collections.abc import Sequence

from segtrial.data.cases import name_key
from segtrial.data.facts import CaseFacts
from segtrial.data.learned import unseen
from segtrial.data.survey import Survey
from segtrial.errors import FileError
from segtrial.inference.familiarity import wrong_units
from segtrial.models.card import ModelCard
from segtrial.storage.workspace import Workspace

logger = logging.getLogger(__name__)


def scorable_cases(survey: Survey, card: ModelCard, workspace: Workspace, testing: bool) -> tuple[list[CaseFacts], int]:
    """Return the labelled cases that the model never learned from, and the number left out because it did.

    If the data has test cases, only those are used when `testing`, and only the others when not.
    """
    _require_same_values(survey, card)
    reserved = set(survey.dataset.reserved)
    candidates = [case for case in survey.cases if case.is_reference]
    if not candidates:
        raise FileError(
            survey.dataset.source, "has only uncorrected predictions as masks. Give masks that people drew."
        )
    if tests := sum(case.name in reserved for case in candidates):
        candidates = [case for case in candidates if (case.name in reserved) == testing]
        logger.info("%s the %d test cases.", "Scoring only" if testing else "Leaving out", tests)
    cases = unseen(candidates, card.trained_on, workspace, survey.cases)
    if left_out := len(candidates) - len(cases):
        logger.info("Leaving out %d labelled cases that the model learned from.", left_out)
    if not cases:
        others = "test cases and " if tests and not testing else ""
        raise FileError(
            survey.dataset.source,
            f"holds only {others}cases that the model learned from ({left_out}). Give unseen ones. If these are other "
            "people under the same names or subject ids, give those a prefix.",
        )
    if card.channels > 1 and survey.dataset.channel_names and not card.channel_names:
        order = ", ".join(survey.dataset.channel_names)
        logger.warning("The model knows no names for its channels, and gets them in the order %s.", order)
    return _in_the_models_units(cases, card), left_out


def _require_same_values(survey: Survey, card: ModelCard) -> None:
    """Otherwise a structure would be scored against another's mask."""
    names = {value: name_key(name) for value, name in (survey.dataset.label_names or {}).items()}
    for value, name in card.value_names.items():
        if names.get(value) != name_key(name) and name_key(name) in names.values():
            wanted = json.dumps({own: number for number, own in card.value_names.items()}, ensure_ascii=False)
            raise FileError(
                survey.dataset.source,
                f"gives '{name}' another value than the model's training data did. Number the masks' structures as "
                f"{wanted}; for named segments, those `labels` in a dataset.json are enough.",
            )


def _in_the_models_units(cases: Sequence[CaseFacts], card: ModelCard) -> list[CaseFacts]:
    """Leave out the scans that `predict` would refuse, and name them."""
    faults = {case.name: fault for case in cases if (fault := wrong_units(card, case.image))}
    if len(faults) == len(cases):
        raise FileError(cases[0].case.images[0], faults[cases[0].name])
    for name, fault in faults.items():
        logger.warning("%s is not scored. It %s", name, fault)
    return [case for case in cases if case.name not in faults]
