"""A methods paragraph for a paper, as a report stores it."""

from segtrial.settings.types import Frozen


class MethodsText(Frozen):
    paragraph: str
    references: tuple[str, ...]
    """The paragraph cites the first as [1]."""

    def as_text(self) -> str:
        listed = [f"[{number}] {reference}" for number, reference in enumerate(self.references, start=1)]
        return "\n".join([self.paragraph, "", *listed, ""])
