"""`runs`, `models` and `delete`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import CommonFlags
from segtrial.errors import FileError
from segtrial.runs.listing import ListedEntry, Sort
from segtrial.storage.tables import Tabular, write_csv

_MOST_SHOWN = 30


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Filters:
    data: str | None = None
    """Only those whose data set's name holds this text."""
    method: str | None = None
    """Only those of this method."""
    name: str | None = None
    """Only those whose run's or model's name holds this text."""
    sort: Sort = "newest"
    """The order. Default: newest."""
    limit: int | None = None
    """At most this many. Default: all, of which the terminal shows 30."""
    csv: Path | None = None
    """Also write the list, with all its columns, to this new file."""

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("data", "method", "name", "sort", "limit")}


def runs(
    run_id: Annotated[str | None, Parameter(help="Show this run's settings. The start of its id is enough.")] = None,
    /,
    *,
    filters: Filters = Filters(),
    common: CommonFlags = CommonFlags(),
) -> None:
    """List what was run, with each run's Dice and model."""
    result = api.runs(run_id, **filters.arguments(), workspace=common.workspace)
    rows = [
        {"Run": str(run.run_id)[:8], "Started": f"{run.created.astimezone():%Y-%m-%d %H:%M}"}
        | _cells(run, run.method or run.name.split(" ")[0].lower())
        | {"Status": run.status.lower(), "Model": (run.model_uri or "").removeprefix("models:/")}
        for run in result.runs[: filters.limit or _MOST_SHOWN]
    ]
    _show(result, rows, filters, common, result.settings)


def models(*, filters: Filters = Filters(), common: CommonFlags = CommonFlags()) -> None:
    """List the versions in the model registry, with their Dice and aliases."""
    result = api.models(**filters.arguments(), workspace=common.workspace)
    rows = [
        {"Model": model.model_uri, **_cells(model, model.method or "")}
        | {"State": ", ".join(model.aliases) or model.decision or ""}
        for model in result.models[: filters.limit or _MOST_SHOWN]
    ]
    _show(result, rows, filters, common)


def delete(
    target: Annotated[str, Parameter(help="A run's id as `runs` shows it, or a model as models:/NAME/VERSION.")],
    /,
    *,
    dry_run: Annotated[bool, Parameter(help="Only say what would be deleted.")] = False,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Delete a run or a model with its files. A champion, and what something else needs, is refused."""
    result = api.delete(target, dry_run=dry_run, workspace=common.workspace)
    verb = "Would delete" if dry_run else "Deleted"
    named = [*(f"run {run_id}" for run_id in result.runs), *result.models, *map(str, result.folders)]
    output.show(result, common, notes=[*(f"{verb} {name}" for name in named), *result.kept])


def _cells(row: ListedEntry, method: str) -> dict[str, str]:
    dice = "" if row.dice is None else f"{row.dice:.3f}"
    cells = {"Data": row.data or "", "Method": method, "Labelled scans": str(row.labelled or "")}
    return cells | {"Fold": row.fold or "", "Seed": "" if row.seed is None else str(row.seed), "Dice": dice}


def _show(
    result: Tabular, rows: Sequence[dict], filters: Filters, common: CommonFlags, settings: dict | None = None
) -> None:
    [records] = result.tables().values()
    if filters.csv:
        if filters.csv.exists():
            raise FileError(filters.csv, "exists. Remove it, or give another --csv.")
        write_csv(filters.csv, records)
    more = f", of which {len(rows)} are shown. --limit shows more, and --csv writes all" if records[len(rows) :] else ""
    output.show(result, common, [rows], settings, [] if settings else [f"{result.headline()}{more}."])
