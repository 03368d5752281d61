"""List the cases of a data set, whether it is a folder, a `dataset.json` or a CSV case list."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from segtrial.data.cases import MAX_CASES, Dataset, case_name
from segtrial.data.layouts.case_list import read_case_list
from segtrial.data.layouts.channel_files import with_channel_names
from segtrial.data.layouts.folders import read_folder
from segtrial.data.layouts.index import read_index_alone
from segtrial.data.layouts.subjects import ids_in_paths, with_subjects
from segtrial.data.layouts.walk import NOT_UTF_8, is_utf_8
from segtrial.data.partial import with_unknowns
from segtrial.data.segments import with_segments
from segtrial.errors import FileError
from segtrial.settings import Reading
from segtrial.text import shown_path


def find_cases(
    data: Path,
    reading: Reading = Reading(),
    known: Mapping[int, str] | None = None,
    labels: Mapping[str, Sequence[int]] | None = None,
    channels: Sequence[str] = (),
) -> Dataset:
    """List a data folder, an index or a CSV case list. Problems with single files become findings.

    `known` are the label names of a model, whose values the masks' segments of the same names are given.
    `labels` is the setting, whose names a case list may use too.
    `channels` are the names of a model's channels, which each case is then given in that order.
    """
    data = data_source(data)
    if data.is_dir():
        dataset = read_folder(data)
    elif data.suffix.lower() == ".json":
        dataset = read_index_alone(data)
    else:
        dataset = read_case_list(data)
    if len(dataset.cases) > MAX_CASES:
        raise FileError(data, f"has {len(dataset.cases):,} cases; the limit is {MAX_CASES:,}. Use fewer cases.")
    chosen = {name: tuple(values) for name, values in (labels or {}).items()}
    dataset = dataset.model_copy(update={"chosen_labels": chosen, "organs": reading.organs})
    dataset = with_channel_names(dataset, not data.is_dir(), channels)
    named = {name: [value] for value, name in (known or {}).items()} | dict(labels or {})
    dataset = with_unknowns(with_segments(dataset, reading.segments, known), reading, named)
    dataset = dataset.model_copy(update={"warnings": (*ids_in_paths(dataset), *dataset.warnings)})
    return with_subjects(dataset, reading.subject_pattern)


def data_source(data: Path) -> Path:
    """Return the full path of the data folder or case list. For a `dataset.json`, that is its folder."""
    data = data.expanduser().resolve()
    if not data.exists():
        raise FileError(data, "does not exist. Give a data folder or a CSV case list.")
    if not is_utf_8(data):
        raise FileError(shown_path(str(data)), NOT_UTF_8)
    if data.is_file() and case_name(data):
        raise FileError(data, "is a single scan. Give the folder that holds all scans and masks.")
    return data.parent if data.name.lower() == "dataset.json" else data
