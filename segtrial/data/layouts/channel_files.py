"""Tell which channel each file of a scan holds, and give all cases of a data set the same order."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segtrial.data.cases import Case, Dataset, case_name
from segtrial.data.channels import ChannelMismatch, channel_order, numbered, plain, sequence_of, usual_names
from segtrial.data.findings import Finding
from segtrial.data.formats import DICOM, format_by_name
from segtrial.errors import FileError

_STEMS = ("t1", "t1w", "t2", "t2w")
_SERIAL = re.compile(r"(?<=[^\W\d])[\W_]\d{5,}$")
_NUMBERED_STEMS = ("b", "phase", "echo", "te", "ti")


def names_of_files(files: Sequence[Path]) -> tuple[str, ...]:
    """Name the channels of a scan by the words in which their paths differ, or else by their DICOM tags.

    The names are empty if only numbers differ, as in nnU-Net's `case_0000` and `case_0001`.
    """
    paths = list(map(_telling_words, files))
    start = _shared_words(paths)
    # In `t1` and `t1_gd`, or in `b0` and `b800`, the last shared word is part of both names.
    stems = _NUMBERED_STEMS if all(_is_number(path[start : start + 1]) for path in paths) else _STEMS
    if start and paths[0][start - 1] in stems:
        start -= 1
    end = _shared_words([path[start:][::-1] for path in paths])
    own = [path[start : len(path) - end] for path in paths]
    names = usual_names(["" if _is_number(words) else " ".join(words) for words in own])
    if not all(map(sequence_of, names)):
        tagged = [_named_by_tags(file) for file in files]
        if all(tagged) and len(set(tagged)) == len(tagged):
            return tuple(tagged)
    return names


def in_order(case: Case, wanted: Sequence[str], declared: Sequence[str], listed: bool) -> Case:
    """The case with only the wanted channels, in their order.

    Args:
        declared: The names that a `dataset.json` gives to numbered files, and to the channels within one file.
        listed: A person put the case's files in their order.
    """
    given = _names_of_case(case, declared)
    try:
        if len(case.images) > 1:
            order = channel_order(wanted, given, listed or given == usual_names(declared))
            columns = tuple(case.channels[index] for index in order) if case.channels else ()
            return case.model_copy(update={"images": tuple(case.images[index] for index in order), "channels": columns})
        if len(given) > 1 and channel_order(wanted, given, in_stated_order=True) != list(range(len(given))):
            raise ChannelMismatch(
                f"holds the channels {', '.join(given)}, as dataset.json says, but needs {', '.join(wanted)}. "
                "Save it with those in that order, or as a file for each channel."
            )
    except ChannelMismatch as error:
        raise FileError(case.images[0], str(error)) from error
    return case


def with_channel_names(dataset: Dataset, listed: bool, wanted: Sequence[str] = ()) -> Dataset:
    """Name the channels, and put each case's in one order: `wanted`, which is a model's, or else that of most cases."""
    declared, own = dataset.modalities or (), _usual_names(dataset)
    names = tuple(wanted) or own
    if len(names) == 1 and len(own) <= 1:
        # A lone scan's name may mean anything, such as a time point, so it decides nothing.
        return dataset.model_copy(update={"channel_names": own})
    if not names:
        return dataset
    cases, errors = [], list(dataset.errors)
    for case in dataset.cases:
        try:
            cases.append(in_order(case, names, declared, listed))
        except FileError as error:
            errors.append(Finding.of(error))
    changes = {
        "cases": tuple(cases),
        "errors": tuple(errors),
        "channel_names": names,
        "modalities": names if declared and names != own else dataset.modalities,
        "notes": (*dataset.notes, f"The channels are {numbered(names)}."),
    }
    return dataset.model_copy(update=changes)


def _usual_names(dataset: Dataset) -> tuple[str, ...]:
    """The names that most labelled cases give their channels. Empty if they do not tell each channel from the rest."""
    cases = [case for case in dataset.cases if case.label] or dataset.cases
    found = [_names_of_case(case, dataset.modalities or ()) for case in cases]
    for names, _ in Counter(found).most_common(1):
        is_usual = 2 * sum(set(each) == set(names) for each in found) > len(found)
        are_sequences = len(names) > 1 and all(map(sequence_of, names))
        if (is_usual or are_sequences) and all(names) and len(set(names)) == len(names):
            return names
    return ()


def _names_of_case(case: Case, declared: Sequence[str]) -> tuple[str, ...]:
    if any(case.channels):
        return usual_names(case.channels)
    if len(case.images) == 1:
        return usual_names(declared) or (sequence_of(case_name(case.images[0]) or case.images[0].name) or "",)
    names = names_of_files(case.images)
    return usual_names(declared) if not any(names) and len(declared) == len(names) else names


def _telling_words(file: Path) -> list[str]:
    """The words of a path, without a folder that only repeats the file's name, and without a serial number."""
    stem = case_name(file) or file.name
    if file.parent.name == stem or case_name(file.parent):
        file, stem = file.parent, case_name(file.parent) or stem
    return plain(f"{file.parent} {_SERIAL.sub('', stem)}").split()


def _shared_words(paths: Sequence[Sequence[str]]) -> int:
    """How many words all paths start with."""
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False))))


def _is_number(words: Sequence[str]) -> bool:
    return all(map(str.isdecimal, words))


def _named_by_tags(path: Path) -> str:
    """The sequence of a DICOM series, or nothing. Its free text is never passed on, as that may name a person."""
    if not (path.is_dir() or format_by_name(path) is DICOM):
        return ""
    from segtrial.data.formats.dicom_index import explained, files_of, read_header

    # A series that cannot be read is named when its voxels are.
    with suppress(FileError), explained(path):
        header = read_header(files_of(path)[0])
        modality, described = header.get("Modality"), sequence_of(str(header.get("SeriesDescription") or ""))
        if modality == "CT":
            return described if described in ("arterial", "venous", "delayed", "CTA") else "CT"
        return "PET" if modality == "PT" else described or ""
    return ""
