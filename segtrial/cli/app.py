"""The commands, in the order of the help."""

from collections.abc import Callable
from importlib import metadata

from cyclopts import App, Parameter

from segtrial.cli import data, inference, machine, records, registration, review, service, training

app = App(
    name="segtrial",
    version=lambda: metadata.version("segtrial"),
    help="Train and fairly compare segmentation models for CT and MRI volumes.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: tuple[Callable[..., int | None], ...] = (
    training.demo,
    machine.doctor,
    data.download,
    data.check,
    data.init,
    training.train,
    training.crossval,
    training.compare,
    training.report,
    records.runs,
    records.models,
    inference.validate,
    inference.tune,
    inference.predict,
    review.review,
    inference.score,
    service.up,
    service.retrain,
    service.rollback,
    service.export,
    records.delete,
    service.clean,
)
for position, command in enumerate(_COMMANDS):
    app.command(command, sort_key=position)
_registration = App(name="registration", help="Align pairs of scans with VoxelMorph.", sort_key=len(_COMMANDS))
_registration.command(registration.train, sort_key=0)
_registration.command(registration.validate, sort_key=1)
_registration.command(registration.apply, sort_key=2)
app.command(_registration)
app.register_install_completion_command()
