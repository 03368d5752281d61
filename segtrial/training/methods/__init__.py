"""Training methods. To add one, write a module with a `losses` function and name it in `config.MethodName`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, cast

from segtrial.networks.runtime import tf
from segtrial.training.patches import Group

Losses = dict[str, tf.Tensor]


@dataclass(frozen=True)
class Context:
    student: Callable[[tf.Tensor], tf.Tensor]
    """Images to logits."""
    teacher: Callable[[tf.Tensor], tf.Tensor]
    """The same with the averaged weights."""
    progress: tf.Tensor
    """The share of the run that is done, from 0 to 1."""
    classes: int
    unlabelled_weight: float | None
    """The user's choice, or None for the method's own."""
    guessed: list[tuple[tf.Tensor, ...]] = field(default_factory=list)

    def note(self, guess: tf.Tensor, logits: tf.Tensor, target: tf.Tensor) -> None:
        """For the log: the guessed probabilities, and the student's logits beside their guessed target."""
        self.guessed.append((guess, tf.stop_gradient(logits), target))

    def weight(self, default: float) -> float:
        return default if self.unlabelled_weight is None else self.unlabelled_weight

    def ramp(self, start: float, end: float) -> tf.Tensor:
        """Rises linearly from 0 to 1 between two shares of the run."""
        return tf.clip_by_value((self.progress - start) / (end - start), 0.0, 1.0)


class Method(Protocol):
    def losses(self, context: Context, group: Group) -> Losses:
        """Named, weighted losses, whose sum the loop minimises."""


def load_method(name: str) -> Method:
    return cast(Method, importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))
