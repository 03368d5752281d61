"""The cases on which a trained model may be scored."""

import logging

from segtrial.data.facts import CaseFacts
from segtrial.data.survey import Survey
from segtrial.errors import FileError
from segtrial.inference.model import ModelCard
from segtrial.training.recipe import unseen_cases

logger = logging.getLogger(__name__)


def held_out(survey: Survey, card: ModelCard) -> tuple[list[CaseFacts], int]:
    """The labelled cases that the model never learned from, and how many others there are."""
    cases = unseen_cases(survey.labelled, [card])
    if not card.trained_on:
        logger.warning("This model does not say what it learned from. Make sure that these cases were not among it.")
    if left_out := len(survey.labelled) - len(cases):
        logger.info("Leaving out %d labelled cases that the model learned from.", left_out)
    if not cases:
        raise FileError(
            survey.dataset.source,
            f"holds only cases that the model learned from ({left_out}). Give unseen ones. If these are other "
            "people under the same subject ids, give the ids a prefix.",
        )
    return cases, left_out
