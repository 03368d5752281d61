"""`doctor`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from segtrial.api.paths import PathOrText

if TYPE_CHECKING:
    from segtrial.doctor.results import DoctorResult


def doctor(*, workspace: PathOrText | None = None) -> DoctorResult:
    """Try training and prediction on this machine, with generated scans. A failed check does not raise: see `ok`.

    All work is done in a temporary folder. `workspace` is taken as everywhere, but is neither read nor created.
    """
    from segtrial.doctor.examination import examine
    from segtrial.system.machine import usable_cores
    from segtrial.system.progress import show_messages

    show_messages()
    # A bad SEGTRIAL_THREADS is bad input, and no fault of the machine.
    usable_cores()
    return examine()
