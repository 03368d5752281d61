"""Record the cases that a model learns from, and recognise them and their subjects later.

A model's `trained_on` holds only hashes of voxels, since a model may be given to anyone. What is derived from a case's
name or subject stays in the workspace, in a roster that `trained_on` refers to.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from segtrial.data.facts import CaseFacts
from segtrial.data.folds import subject_groups
from segtrial.data.pseudonyms import Pseudonyms
from segtrial.storage.records import Stored, digest
from segtrial.storage.workspace import Workspace

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=Any)
_CONTENT = "content:"
_ROSTER = re.compile(r"roster:([0-9a-f]{20})")
_PLAIN_HASH = re.compile(r"[0-9a-f]{20}")
"""Up to version 0.2.0, a model held plain hashes of voxels, names and subjects, which cannot be told apart."""


class Roster(Stored):
    VERSION = 1

    marks: tuple[str, ...]


def record_training(cases: Sequence[CaseFacts], workspace: Workspace) -> tuple[str, ...]:
    """Keep the cases' roster, and return the `trained_on` of a model that learns from them."""
    scans = Counter(mask for mask, _ in {(case.mask.digest, case.image.voxels) for case in cases if case.mask})
    # A mask that several scans share tells none of them.
    shared = {_CONTENT + digest("mask", mask) for mask, count in scans.items() if count > 1}
    content = sorted({mark for case in cases for mark in _content_marks(case)} - shared)
    pseudonyms = Pseudonyms.of(workspace)
    marks = {mark for case in cases for mark in _personal_marks(case, pseudonyms)}
    return (*content, _keep_roster(digest(content), marks, workspace))


def unseen(
    cases: Sequence[CaseFacts], trained_on: Iterable[str], workspace: Workspace, surveyed: Sequence[CaseFacts]
) -> list[CaseFacts]:
    """The cases from which, and from whose subjects, a model did not learn.

    `surveyed` are all cases of their data. A scan among those that the model knows gives its subject away, also in a
    workspace that has no roster.
    """
    pseudonyms = Pseudonyms.of(workspace)
    seen, groups = _marks_of(trained_on, workspace, pseudonyms), subject_groups([*surveyed, *cases])
    known = {groups[case.name] for case in (*surveyed, *cases) if _content_marks(case) & seen}
    return [case for case in cases if groups[case.name] not in known and not _personal_marks(case, pseudonyms) & seen]


def shares_content(cases: Sequence[CaseFacts], trained_on: Iterable[str], workspace: Workspace) -> bool:
    """Whether a model learned from a scan or a mask of these cases."""
    seen = _marks_of(trained_on, workspace, Pseudonyms.of(workspace))
    return any(_content_marks(case) & seen for case in cases)


def is_record_of(cases: Sequence[CaseFacts], trained_on: Sequence[str], workspace: Workspace) -> bool:
    """Whether a model learned from all these cases, and from no other."""
    pseudonyms = Pseudonyms.of(workspace)
    own = {mark for case in cases for mark in _content_marks(case) | _personal_marks(case, pseudonyms)}
    entries = [_readings(entry, pseudonyms) for entry in trained_on if not _ROSTER.fullmatch(entry)]
    scans = {_CONTENT + case.image.voxels for case in cases}
    return scans <= set().union(*entries) and all(readings & own for readings in entries)


def leakage_doubts(trained_on: Sequence[str], workspace: Workspace) -> list[str]:
    """A warning if `unseen` cannot be sure for this model."""
    if trained_on and all(path.exists() for path in _rosters(trained_on, workspace)):
        return []
    if all(map(_ROSTER.fullmatch, trained_on)):
        return ["This model does not say what it learned from. It may have seen these cases."]
    return [
        "Only the workspace that trained this model knows its patients. Here they are recognised only by training "
        "scans that lie in this data, so it may have seen other scans of these patients."
    ]


def without_ids(model: Model, workspace: Workspace) -> Model:
    """A segmentation or registration model whose plain hashes have moved into a roster, if the workspace exists.

    Those that the workspace knows as hashes of scans stay in the model too.
    """
    if not (plain := set(filter(_PLAIN_HASH.fullmatch, model.card.trained_on))):
        return model
    kept = set(model.card.trained_on) - plain
    if workspace.marker.exists():
        pseudonyms = Pseudonyms.of(workspace)
        kept.add(_keep_roster(model.content(), _marks_of(plain, workspace, pseudonyms), workspace))
        for path in (*workspace.splits.glob("*.json"), *workspace.cache.glob("facts/*.json")):
            kept |= {_CONTENT + each for each in re.findall(r"voxels\W+(\w{20})", path.read_text()) if each in plain}
    if all(map(_ROSTER.fullmatch, kept)):
        logger.warning(
            "This workspace knows none of the older model's training scans, so others cannot leave them out of its "
            "scores. Run `segtrial check` on its training data here, and export it again."
        )
    return replace(model, card=model.card.model_copy(update={"trained_on": tuple(sorted(kept))}))


def _content_marks(case: CaseFacts) -> set[str]:
    """Empty masks are all alike, so they have no mark."""
    mask = [digest("mask", case.mask.digest)] if case.mask and case.mask.counts else []
    return {_CONTENT + each for each in (case.image.voxels, *mask)}


def _personal_marks(case: CaseFacts, pseudonyms: Pseudonyms) -> set[str]:
    """By its name and grid, a case is recognised even after its scan and mask were edited."""
    place = pseudonyms.of_hash(digest("place", case.name, case.image.shape, case.image.spacing))
    return {place, *([case.case.subject] if case.case.subject else [])}


def _readings(entry: str, pseudonyms: Pseudonyms) -> set[str]:
    return {_CONTENT + entry, pseudonyms.of_hash(entry)} if _PLAIN_HASH.fullmatch(entry) else {entry}


def _marks_of(trained_on: Iterable[str], workspace: Workspace, pseudonyms: Pseudonyms) -> set[str]:
    entries = set(trained_on)
    kept = [Roster.read(path).marks for path in _rosters(entries, workspace) if path.exists()]
    return set[str]().union(*kept, *(_readings(entry, pseudonyms) for entry in entries))


def _rosters(trained_on: Iterable[str], workspace: Workspace) -> list[Path]:
    """A roster is of no use without the secret that it was made with, so each secret has a folder of its own."""
    folder = workspace.subjects / Pseudonyms.of(workspace).fingerprint
    return [folder / f"{found[1]}.json" for entry in trained_on if (found := _ROSTER.fullmatch(entry))]


def _keep_roster(content: str, marks: set[str], workspace: Workspace) -> str:
    """Returns the entry that refers to it. The same scans may have been learned from under other names before."""
    # Another workspace may know the same scans under other ids, and must not take its roster for this one.
    [path] = _rosters([entry := f"roster:{digest(content, Pseudonyms.of(workspace).fingerprint)}"], workspace)
    with workspace.lock("subjects"):
        earlier = Roster.read(path).marks if path.exists() else ()
        Roster(marks=tuple(sorted(marks.union(earlier)))).write(path)
    return entry
