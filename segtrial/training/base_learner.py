"""The training step that segmentation and registration share: gradients, optimiser and weight average."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from segtrial.errors import FileError, SegtrialError
from segtrial.networks.devices import training_devices
from segtrial.networks.runtime import has_gpu, keras, tf
from segtrial.networks.weights import Variables, assign, named_variables, named_weights, sublayers, values_of
from segtrial.planning.plan import Plan
from segtrial.plugins.catalogue import Definition
from segtrial.plugins.faults import place_of
from segtrial.text import format_size
from segtrial.training.methods.context import Losses
from segtrial.training.optimiser import Optimiser
from segtrial.training.records import Optimisation

logger = logging.getLogger(__name__)

_MAX_GRADIENT_NORM = 1.0
_XLA_REFUSALS = ("unsupported operations when trying to compile", "tf2xla conversion failed")
"""What TensorFlow says when a graph cannot be translated for XLA. Its exceptions' types do not tell."""

StepMetrics = dict[tuple[str, ...], tf.Tensor]
"""A dict with one entry: its key names a step's losses and tallies, and its value is their vector on the device."""
MetricColumns = dict[str, np.ndarray]
"""By name, a value for each step."""

AVERAGE_DECAY = 0.99
_DECAY_WARM_UP_STEPS = 10
"""Early on the average covers only about the last tenth of the steps, so that the initial weights fade quickly."""


class OutOfMemory(SegtrialError):
    """A training step does not fit the device's memory."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan

    def __str__(self) -> str:
        return (
            f"A step of {self.plan.batch} patches of {format_size(self.plan.patch)} ran out of memory. Lower batch "
            "or patch, or choose a narrower network; `segtrial init` writes the planned values to a file."
        )


class BaseLearner(ABC):
    """Train `student`, and keep a moving average of its weights in `teacher`, which becomes the saved model."""

    plugins: Sequence[Definition] = ()
    """The plug-ins that the step runs. An error in the step is reported as theirs."""

    def __init__(
        self,
        plan: Plan,
        optimisation: Optimisation,
        weights: Mapping[str, np.ndarray] | None = None,
        devices: Sequence[str] | None = None,
    ) -> None:
        self._plan, self.optimisation, settings = plan, optimisation, optimisation.request
        self.groups, devices = optimisation.groups, devices or training_devices()
        # Use the largest number of devices among which the groups divide evenly.
        self._replicas = max(count for count in range(1, len(devices) + 1) if self.groups % count == 0)
        mirrored = self._replicas > 1
        self.input_device = devices[0] if has_gpu() and not mirrored else None
        """The GPU to which all of a step's input goes, if there is just one."""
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

    def step(self, groups: Sequence[tuple], progress: ArrayLike, learning_rate: ArrayLike) -> StepMetrics:
        """Queue one update on the device, without waiting for it. The figures are means over the groups."""
        try:
            figures = self._traced(tuple(groups), tf.cast(progress, tf.float32), tf.cast(learning_rate, tf.float32))
        except tf.errors.ResourceExhaustedError as error:
            raise OutOfMemory(self._plan) from error
        except tf.errors.OpError as error:
            if not (self._probing and any(refusal in error.message for refusal in _XLA_REFUSALS)):
                if not self.plugins:
                    raise
                cause = " ".join(error.message.strip().splitlines()[-2:])[:400]
                raise self._fault(f"a step with this plug-in failed with {type(error).__name__}: {cause}") from error
            logger.warning("XLA cannot compile the step here, so it runs without (%s).", error.message[:200])
            self._probing = False
            self._trace(xla=False)
            return self.step(groups, progress, learning_rate)
        return figures

    def read(self, steps: Sequence[StepMetrics]) -> tuple[MetricColumns, MetricColumns]:
        """Wait for these steps, and copy their figures to the host: the losses with their total, and the tallies."""
        [names] = steps[0]
        table = tf.stack([step[names] for step in steps], axis=1).numpy().astype(float)
        columns = dict(zip(names, table, strict=True))
        losses = {name.removeprefix("loss/"): values for name, values in columns.items() if name.startswith("loss/")}
        tallies = {name: values for name, values in columns.items() if not name.startswith("loss/")}
        return losses | {"total": np.sum(list(losses.values()), axis=0)}, tallies

    def tally_metrics(self, tallies: MetricColumns) -> dict[str, float]:
        """What an epoch logs of its tallies."""
        return {}

    @abstractmethod
    def new_network(self, sliced: bool, precision: str) -> keras.Layer:
        """Build a network with random weights from the run's seed."""

    @abstractmethod
    def losses(self, group: Any, progress: tf.Tensor) -> tuple[Losses, Losses]:
        """The losses whose sum is minimised, and figures that are only logged."""

    def weights(self) -> dict[str, np.ndarray]:
        """Return the teacher's weights, which are those that the model saves."""
        return values_of(named_weights(self.teacher))

    def snapshot(self) -> dict[str, tf.Tensor]:
        """All that a checkpoint needs, still on the device. Later steps do not change these tensors."""
        return {name: tf.convert_to_tensor(variable) for name, variable in self._variables().items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        assign(self._variables(), state)

    def _build(self, weights: Mapping[str, np.ndarray] | None) -> None:
        settings, precision = self.optimisation.request, self.optimisation.precision
        sliced = settings.convolution == "sliced" or (settings.convolution == "auto" and not has_gpu())
        self.student, self.teacher = (self.new_network(sliced, precision) for _ in range(2))
        if weights is not None:
            assign(named_weights(self.student), weights)
        self.teacher.set_weights(self.student.get_weights())
        self._average = WeightAverage(self.student, self.teacher)
        # The last kernel gives the logits, and Muon is for hidden layers.
        hidden = [weight for weight in self.student.trainable_weights if weight.name == "kernel" and weight.ndim > 1]
        kernels = hidden[:-1] if settings.optimiser == "muon" else []
        pretrained = self.student.encoder.trainable_weights if self._plan.network.abilities.pretrained else []
        self._inner = Optimiser(kernels, settings.weight_decay, _MAX_GRADIENT_NORM / self._replicas, pretrained)
        # In float16 small gradients would vanish, unless the loss is scaled up first.
        self.optimiser = keras.optimizers.LossScaleOptimizer(self._inner) if precision == "float16" else self._inner
        self.optimiser.build(self.student.trainable_weights)

    def _variables(self) -> Variables:
        student, teacher = named_variables(self.student), named_variables(self.teacher)
        names = {id(variable): name for name, variable in student.items()}
        optimiser = self._inner.state([names[id(weight)] for weight in self.student.trainable_weights])
        inner = set(map(id, self._inner.variables))
        return {
            **{f"student/{name}": variable for name, variable in student.items()},
            **{f"teacher/{name}": variable for name, variable in teacher.items()},
            **{f"loss_scale/{each.name}": each for each in self.optimiser.variables if id(each) not in inner},
            **optimiser,
        }

    def _trace(self, xla: bool) -> None:
        self._differentiate = (
            tf.function(self._gradients, jit_compile=True, autograph=False) if xla else self._gradients
        )
        self._traced = tf.function(self._step, autograph=False)

    def _step(self, groups: tuple[tuple, ...], progress: tf.Tensor, learning_rate: tf.Tensor) -> StepMetrics:
        if self._strategy is None:
            return self._on_device(groups, progress, learning_rate)
        portions = self._strategy.experimental_distribute_values_from_function(
            lambda context: groups[context.replica_id_in_sync_group :: self._replicas]
        )
        parts = self._strategy.run(self._on_device, (portions, progress, learning_rate))
        return {names: self._strategy.reduce("sum", values, axis=None) for names, values in parts.items()}

    def _on_device(self, groups: tuple[tuple, ...], progress: tf.Tensor, learning_rate: tf.Tensor) -> StepMetrics:
        """Compute the gradients of one device's groups, and apply the update. The optimiser sums over devices."""
        found = [self._differentiate(group, progress) for group in groups]
        if self.groups > 1:
            found = [tf.nest.map_structure(lambda *values: tf.add_n(values) / self.groups, *found)]
        gradients, figures = found[0]
        if self._strategy:
            # Keras clips, and looks for overflow, on each device before it adds them up. So all must hold the same.
            gradients = tf.distribute.get_replica_context().all_reduce("mean", gradients)
        self._update(gradients, learning_rate)
        return figures

    def _gradients(self, group: tuple, progress: tf.Tensor) -> tuple[list[tf.Tensor], StepMetrics]:
        with tf.GradientTape() as tape:
            losses, tallies = self.losses(group, progress)
            total = self.optimiser.scale_loss(tf.add_n(list(losses.values())))
        weights = self.student.trainable_weights
        gradients = tape.gradient(total, weights)
        if all(gradient is None for gradient in gradients):
            raise self._fault("no loss depends on the student, so nothing would be learned. Check for stop_gradient.")
        # A plug-in's network may hold weights that no loss depends on, or give sparse gradients.
        pairs = zip(gradients, weights, strict=True)
        dense = [tf.zeros_like(w) if g is None else tf.convert_to_tensor(g) for g, w in pairs]
        figures = {f"loss/{name}": value for name, value in losses.items()} | tallies
        return dense, {tuple(figures): tf.stack(list(figures.values()))}

    def _apply(self, gradients: list[tf.Tensor], learning_rate: tf.Tensor) -> None:
        steps = tf.cast(self._inner.iterations, tf.float32)
        self._inner.learning_rate.assign(learning_rate)
        self.optimiser.apply(gradients)
        self._average.update(steps)

    def _fault(self, message: str) -> FileError:
        """For an error of the step as a whole, which any of the run's plug-ins may have caused."""
        return FileError("; ".join(place_of(each.function) for each in self.plugins), message)


class WeightAverage:
    def __init__(self, student: keras.Layer, teacher: keras.Layer) -> None:
        self._pairs = list(zip(teacher.weights, student.weights, strict=True))
        self._averaged = set(map(id, student.trainable_weights))
        for layer in sublayers(student):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable and not layer.renorm:
                # The student holds the last batch's statistics, and the teacher averages them over the same steps as
                # its weights. With Keras's own momentum they would lag far behind the weights in a short run.
                layer.momentum = 0.0
                self._averaged |= {id(layer.moving_mean), id(layer.moving_variance)}

    def update(self, steps: tf.Tensor) -> None:
        """Update the teacher after `steps` earlier steps. Frozen weights and other state are copied exactly."""
        decay = tf.minimum(AVERAGE_DECAY, steps / (steps + _DECAY_WARM_UP_STEPS))
        for average, current in self._pairs:
            average.assign(decay * average + (1 - decay) * current if id(current) in self._averaged else current)
