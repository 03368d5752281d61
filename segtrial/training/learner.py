"""The student, its running average and the optimiser: all that one step changes."""

import logging
from collections.abc import Sequence

import numpy as np

from segtrial.config import Settings
from segtrial.errors import SegtrialError
from segtrial.inference.model import ModelCard
from segtrial.inference.predictor import build_network
from segtrial.networks.devices import training_devices
from segtrial.networks.precision import fastest_precision
from segtrial.networks.runtime import has_gpu, keras, tf
from segtrial.text import by
from segtrial.training.guesses import tally
from segtrial.training.methods import Context, Losses, load_method
from segtrial.training.optimiser import Optimiser
from segtrial.training.patches import Group

logger = logging.getLogger(__name__)

AVERAGE_DECAY = 0.99
_AVERAGE_PARTS = 10
"""Early on, the average spans only the last of this many parts of the steps, or first weights would spoil it."""
_MAX_GRADIENT_NORM = 1.0


class Learner:
    """`teacher` is the average of the student's weights. It is the model that every method reports."""

    def __init__(
        self,
        card: ModelCard,
        settings: Settings,
        weights: list[np.ndarray] | None = None,
        devices: Sequence[str] | None = None,
    ) -> None:
        self._card, self._settings, self._method = card, settings, load_method(settings.method)
        self._groups, devices = settings.groups or 1, devices or training_devices()
        # As many devices as get an equal number of groups each.
        self._replicas = max(count for count in range(1, len(devices) + 1) if self._groups % count == 0)
        mirrored = self._replicas > 1
        # The default, collective operations, refuses a second network of another size in one process.
        exchange = tf.distribute.ReductionToOneDevice()
        self._strategy = tf.distribute.MirroredStrategy(devices[: self._replicas], exchange) if mirrored else None
        with (self._strategy or tf.distribute.get_strategy()).scope():
            self._build(weights)
        # XLA cannot compile the exchange of gradients between devices, and on a CPU it makes the update slower.
        fused = not mirrored and (has_gpu() or settings.xla)
        self._update = tf.function(self._apply, jit_compile=True, autograph=False) if fused else self._apply
        self._probing = settings.xla is None and has_gpu()
        self._trace(xla=bool(settings.xla) or self._probing)

    def step(self, groups: Sequence[Group], progress: float, learning_rate: float) -> list[dict[str, float]]:
        """Returns the losses, and the tally of the guesses if the method makes any: both means over the groups."""
        try:
            parts = self._traced(tuple(groups), np.array(progress, np.float32), np.array(learning_rate, np.float32))
        except tf.errors.ResourceExhaustedError as error:
            plan = self._card.plan
            raise SegtrialError(
                f"A step of {plan.batch} patches of {by(plan.patch)} ran out of memory. Lower batch or patch, or set "
                "narrower network.levels; `segtrial init` writes their planned values to a file."
            ) from error
        except tf.errors.OpError as error:
            if not self._probing:
                raise
            logger.warning("XLA cannot compile the step here, so it runs without (%s).", error.message[:200])
            self._probing = False
            self._trace(xla=False)
            return self.step(groups, progress, learning_rate)
        self._probing = False
        return [{name: float(value) for name, value in part.items()} for part in parts]

    def losses(self, group: Group, progress: tf.Tensor) -> tuple[Losses, Losses]:
        classes = len(self._card.labels) + 1
        context = Context(self.student, self.teacher, progress, classes, self._settings.unlabelled_weight)
        losses = self._method.losses(context, group)
        return losses, tally(*context.guessed[0], group.classes) if context.guessed else {}

    def state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self._variables()]

    def restore(self, state: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables(), state, strict=True):
            variable.assign(value)

    def _build(self, weights: list[np.ndarray] | None) -> None:
        settings = self._settings
        sliced = settings.convolution == "sliced" or (settings.convolution == "auto" and not has_gpu())
        precision = fastest_precision() if settings.precision == "auto" else settings.precision
        self.student, self.teacher = (build_network(self._card, sliced, precision) for _ in range(2))
        if weights is None:
            self.student.initialise(settings.seed)
        else:
            self.student.set_weights(weights)
        self.teacher.set_weights(self.student.get_weights())
        hidden = [
            weight for weight in self.student.weights if weight.ndim > 1 and weight is not self.student.head.kernel
        ]
        kernels = hidden if settings.optimiser == "muon" else []
        self._inner = Optimiser(kernels, settings.weight_decay, _MAX_GRADIENT_NORM / self._replicas)
        # In float16 small gradients would vanish, unless the loss is scaled up first.
        self.optimiser = keras.optimizers.LossScaleOptimizer(self._inner) if precision == "float16" else self._inner
        self.optimiser.build(self.student.weights)

    def _variables(self) -> list[keras.Variable]:
        return [*self.student.weights, *self.teacher.weights, *self.optimiser.variables]

    def _trace(self, xla: bool) -> None:
        self._differentiate = (
            tf.function(self._gradients, jit_compile=True, autograph=False) if xla else self._gradients
        )
        self._traced = tf.function(self._step, autograph=False)

    def _step(self, groups: tuple[Group, ...], progress: tf.Tensor, learning_rate: tf.Tensor) -> list[Losses]:
        if self._strategy is None:
            return self._on_device(groups, progress, learning_rate)
        shares = self._strategy.experimental_distribute_values_from_function(
            lambda context: groups[context.replica_id_in_sync_group :: self._replicas]
        )
        parts = self._strategy.run(self._on_device, (shares, progress, learning_rate))
        return tf.nest.map_structure(lambda value: self._strategy.reduce("sum", value, axis=None), parts)

    def _on_device(self, groups: tuple[Group, ...], progress: tf.Tensor, learning_rate: tf.Tensor) -> list[Losses]:
        """These groups' part of the mean over all. The optimiser adds up the devices' gradients."""
        found = [self._differentiate(group, progress) for group in groups]
        if self._groups > 1:
            found = [tf.nest.map_structure(lambda *values: tf.add_n(values) / self._groups, *found)]
        gradients, *parts = found[0]
        if self._strategy:
            # Keras clips, and looks for overflow, on each device before it adds them up. So all must hold the same.
            gradients = tf.distribute.get_replica_context().all_reduce("mean", gradients)
        self._update(gradients, learning_rate)
        return parts

    def _gradients(self, group: Group, progress: tf.Tensor) -> tuple[list[tf.Tensor], Losses, Losses]:
        with tf.GradientTape() as tape:
            losses, guesses = self.losses(group, progress)
            total = self.optimiser.scale_loss(tf.add_n(list(losses.values())))
        return tape.gradient(total, list(self.student.weights)), losses, guesses

    def _apply(self, gradients: list[tf.Tensor], learning_rate: tf.Tensor) -> None:
        steps = tf.cast(self._inner.iterations, tf.float32)
        decay = tf.minimum(AVERAGE_DECAY, steps / (steps + _AVERAGE_PARTS))
        self._inner.learning_rate.assign(learning_rate)
        self.optimiser.apply(gradients)
        for average, current in zip(self.teacher.weights, self.student.weights, strict=True):
            average.assign(decay * average + (1 - decay) * current)
