"""Lists of what was run and which models there are, filtered and sorted."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal, TypeVar, get_args

from segtrial.errors import InputError
from segtrial.settings.types import Frozen
from segtrial.storage.tables import Records, Tabular

Sort = Literal["newest", "dice"]


class ListedEntry(Frozen):
    """What a run and a model version have in common. What does not apply is None."""

    name: str
    created: datetime
    data: str | None
    """The name of the data folder or case list."""
    method: str | None
    labelled: int | None
    fold: str | None
    seed: int | None
    dice: float | None
    run_id: str | None


class ListedRun(ListedEntry):
    status: str
    experiment: str
    steps: int | None
    train_seconds: float | None
    model_uri: str | None
    """The model that it trained, or that it scored."""


class ListedModel(ListedEntry):
    version: int
    model_uri: str
    aliases: tuple[str, ...]
    decision: str | None
    """That of the retraining gate, or `rolled back`."""


class RunList(Tabular):
    runs: tuple[ListedRun, ...]
    settings: dict[str, str] | None = None
    """If one run was asked for, all its parameters."""

    def headline(self) -> str:
        return f"{len(self.runs)} run(s)"

    def tables(self) -> dict[str, Records]:
        return {"runs": [dict(run) for run in self.runs]}


class ModelList(Tabular):
    models: tuple[ListedModel, ...]

    def headline(self) -> str:
        return f"{len(self.models)} model version(s)"

    def tables(self) -> dict[str, Records]:
        return {"models": [dict(model) | {"aliases": " ".join(model.aliases)} for model in self.models]}


class Deletion(Frozen):
    """What `delete` removed, or with `dry_run` would remove."""

    runs: tuple[str, ...]
    models: tuple[str, ...]
    folders: tuple[Path, ...]
    """Those in the workspace. The files in MLflow's artifact store go too."""
    kept: tuple[str, ...]
    """What stays because something else needs it, with the reason."""


Row = TypeVar("Row", bound=ListedEntry)


def select(
    rows: Sequence[Row], data: str | None, method: str | None, name: str | None, sort: Sort, limit: int | None
) -> tuple[Row, ...]:
    """Filter and sort the rows. `data` and `name` match substrings in any case; `name` also the model's URI."""
    if sort not in get_args(Sort):
        raise InputError(f"Cannot sort by '{sort}'. Give newest or dice.")
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be 1 or more; received {limit}.")
    # People also give the path that they trained with.
    data = data and Path(data).name

    def matches(row: Row) -> bool:
        names = f"{row.name}\n{getattr(row, 'model_uri', None) or ''}"
        parts = ((data, row.data or ""), (name, names))
        return method in (None, row.method) and all((part or "").casefold() in text.casefold() for part, text in parts)

    found = sorted(filter(matches, rows), key=lambda row: row.created, reverse=True)
    if sort == "dice":
        found.sort(key=lambda row: -1 if row.dice is None else row.dice, reverse=True)
    return tuple(found[:limit])
