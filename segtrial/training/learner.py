"""The student, its running average and the optimiser: all that one step changes."""

import numpy as np

from segtrial.config import Settings
from segtrial.inference.model import ModelCard
from segtrial.inference.segmenter import build_network
from segtrial.networks.precision import fastest_precision
from segtrial.networks.runtime import has_gpu, keras, tf
from segtrial.training.guesses import tally
from segtrial.training.methods import Context, Losses, load_method
from segtrial.training.patches import Group

AVERAGE_DECAY = 0.99
_MAX_GRADIENT_NORM = 1.0


class Learner:
    """`teacher` is the average of the student's weights. It is the model that every method reports."""

    def __init__(self, card: ModelCard, settings: Settings, weights: list[np.ndarray] | None = None) -> None:
        sliced = settings.convolution == "sliced" or (settings.convolution == "auto" and not has_gpu())
        precision = fastest_precision() if settings.precision == "auto" else settings.precision
        self.student, self.teacher = (build_network(card, sliced, precision) for _ in range(2))
        if weights is None:
            self.student.initialise(settings.seed)
        else:
            self.student.set_weights(weights)
        self.teacher.set_weights(self.student.get_weights())
        self.optimiser = keras.optimizers.AdamW(
            weight_decay=settings.weight_decay, beta_2=0.99, global_clipnorm=_MAX_GRADIENT_NORM
        )
        self.optimiser.exclude_from_weight_decay(var_names=["scale", "offset", "bias"])
        self.optimiser.build(self.student.weights)
        self._method = load_method(settings.method)
        self._classes, self._unlabelled_weight = len(card.labels) + 1, settings.unlabelled_weight
        self._update = tf.function(self._apply, jit_compile=True, autograph=False)
        self._traced_step = tf.function(self._step, autograph=False)

    def step(self, group: Group, progress: float, learning_rate: float) -> list[dict[str, float]]:
        """Returns the losses, and the tally of the guesses if the method makes any."""
        parts = self._traced_step(group, np.array(progress, np.float32), np.array(learning_rate, np.float32))
        return [{name: float(value) for name, value in part.items()} for part in parts]

    def losses(self, group: Group, progress: tf.Tensor) -> tuple[Losses, Losses]:
        context = Context(self.student, self.teacher, progress, self._classes, self._unlabelled_weight)
        losses = self._method.losses(context, group)
        return losses, tally(*context.guessed[0], group.classes) if context.guessed else {}

    def state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self._variables()]

    def restore(self, state: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables(), state, strict=True):
            variable.assign(value)

    def _variables(self) -> list[keras.Variable]:
        return [*self.student.weights, *self.teacher.weights, *self.optimiser.variables]

    def _step(self, group: Group, progress: tf.Tensor, learning_rate: tf.Tensor) -> tuple[Losses, Losses]:
        with tf.GradientTape() as tape:
            losses, guesses = self.losses(group, progress)
            total = tf.add_n(list(losses.values()))
        self._update(tape.gradient(total, self.student.weights), learning_rate)
        return losses, guesses

    def _apply(self, gradients: list[tf.Tensor], learning_rate: tf.Tensor) -> None:
        decay = tf.minimum(AVERAGE_DECAY, 1 - 1 / (tf.cast(self.optimiser.iterations, tf.float32) + 1))
        self.optimiser.learning_rate.assign(learning_rate)
        self.optimiser.apply(gradients)
        for average, current in zip(self.teacher.weights, self.student.weights, strict=True):
            average.assign(decay * average + (1 - decay) * current)
