"""Choose the post-processing on tuning cases, which neither train the model nor score it."""

from collections.abc import Callable, Sequence

from segtrial.data.cache import PreparedCase
from segtrial.inference.model import ModelCard
from segtrial.inference.predictor import as_predictor
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator
from segtrial.workspace import Workspace


def choose_post_processing(
    card: ModelCard, network: Callable, cases: Sequence[PreparedCase], workspace: Workspace
) -> ModelCard:
    """Keep only a label's main cluster where that raises its Dice. A tie leaves the card's rule."""
    predictor = as_predictor(network)

    def dice_with(values: tuple[int, ...]) -> dict[int, float]:
        segmenter = Segmenter(card.model_copy(update={"keep_largest": values}), predictor)
        return Validator(segmenter, workspace).dice_by_label(cases)

    values = tuple(label.value for label in card.labels)
    plain, processed = dice_with(()), dice_with(values)
    gains = {value: processed.get(value, 0.0) - plain.get(value, 0.0) for value in values}
    chosen = tuple(value for value, gain in gains.items() if gain > 0 or (gain == 0 and value in card.keep_largest))
    return card.model_copy(update={"keep_largest": chosen})
