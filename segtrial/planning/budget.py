"""How long a training may take."""

import math
from typing import Self

from segtrial.settings.types import Frozen

SHORT_STEPS, SHORT_MINUTES = 600, 3
_LOCATOR_STEPS, _LOCATOR_MINUTES = 0.2, 0.15
"""The locator's fraction of a budget of steps, and of one of minutes."""
_MOST_LOCATOR_STEPS, _MOST_LOCATOR_MINUTES = 4000, 10.0


class Budget(Frozen):
    """A number of steps, or of minutes. The other one is None."""

    steps: int | None = None
    minutes: float | None = None

    @property
    def amount(self) -> float:
        """In the budget's own unit."""
        return self.steps or self.minutes or 0

    def progress(self, step: int, seconds: float) -> float:
        """The fraction that is spent after these steps, which took these seconds."""
        return step / self.amount if self.steps else seconds / (60 * self.amount)

    @property
    def is_short(self) -> bool:
        """Whether it is too small to divide between two stages, and for a teacher to learn in time."""
        return self.amount < (SHORT_STEPS if self.steps else SHORT_MINUTES)

    def divided(self) -> tuple[Self, Self]:
        """The locator's part, and the second stage's."""
        if self.steps:
            return self.split(min(_LOCATOR_STEPS * self.steps, _MOST_LOCATOR_STEPS))
        return self.split(min(_LOCATOR_MINUTES * self.amount, _MOST_LOCATOR_MINUTES))

    def split(self, amount: float) -> tuple[Self, Self]:
        """So much of it in its own unit, with steps rounded up, and the rest."""
        if self.steps:
            return type(self)(steps=math.ceil(amount)), type(self)(steps=self.steps - math.ceil(amount))
        return type(self)(minutes=amount), type(self)(minutes=self.amount - amount)
