"""Say what a run's post-processing does, and choose it on tuning cases if the run has any."""

from collections.abc import Callable, Sequence

from segtrial.data.cache import PreparedCase
from segtrial.inference.locating import Locator
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator
from segtrial.models.card import ModelCard
from segtrial.models.network import as_predictor
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from segtrial.text import first_few


def describe_post_processing(card: ModelCard, settings: Settings, masks: int) -> str:
    """What the post-processing does and why, for the user. `masks` counts the labelled scans."""
    names = first_few([label.name for label in card.labels if label.value in card.keep_largest])
    keeps = f"Post-processing keeps only the largest cluster of {names}" if names else "There is no post-processing"
    if settings.keep_largest is not None:
        return f"{keeps}, as keep_largest says."
    if settings.tuning_cases:
        return f"{keeps}, as chosen on the tuning cases."
    if names:
        return (
            f"{keeps}, since each is in one piece in the {masks} labelled mask(s). "
            "If other scans may hold several, as with lesions, set keep_largest=[]."
        )
    return f"{keeps}, since the labelled masks do not show any label to be one organ. keep_largest turns it on."


def choose_post_processing(
    card: ModelCard,
    network: Callable,
    cases: Sequence[PreparedCase],
    workspace: Workspace,
    locator: Locator | None = None,
) -> ModelCard:
    """Keep only a label's largest cluster where that raises its Dice. A tie leaves the card's rule."""
    predictor = as_predictor(network)

    def dice_with(values: tuple[int, ...]) -> dict[int, float]:
        segmenter = Segmenter(card.model_copy(update={"keep_largest": values}), predictor, locator=locator)
        return Validator(segmenter, workspace).dice_by_label(cases, regions=False)

    values = tuple(label.value for label in card.labels)
    plain, processed = dice_with(()), dice_with(values)
    gains = {value: processed.get(value, 0.0) - plain.get(value, 0.0) for value in values}
    chosen = tuple(value for value, gain in gains.items() if gain > 0 or (gain == 0 and value in card.keep_largest))
    return card.model_copy(update={"keep_largest": chosen})
