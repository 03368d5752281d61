"""Find the files that show a labelled patient again, such as another sequence or a dose.

As unlabelled cases, they would teach the network a contrast that it never has to segment.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from segtrial.data.canvas import Canvas
from segtrial.data.cases import case_name
from segtrial.data.channels import sequence_of
from segtrial.data.facts import CaseFacts
from segtrial.data.findings import Finding
from segtrial.data.formats import series_summary
from segtrial.data.layouts.words import SIDES, folder_role, words

_SAME_CONTRAST = SIDES | {"ed", "es"}


def companions(cases: Sequence[CaseFacts]) -> dict[str, Finding]:
    """For the name of each unlabelled case that is such a file, or is named like one, a warning that it is left out."""
    labelled, unlabelled = ([case for case in cases if bool(case.mask) == kind] for kind in (True, False))
    folders = {case.case.images[0].parent for case in labelled}
    folder_for_each = len(folders) == len(labelled) > 1 and not any(folder_role(folder.name) for folder in folders)
    usual = set(map(_kind, labelled))
    # The name of a DICOM series tells nothing.
    others = [case for case in unlabelled if _frame_of_reference(case) or _kind(case) not in usual]
    owners = defaultdict(list)
    for case in labelled if others else ():
        for sign in _signs(case, folder_for_each, is_labelled=True):
            owners[sign].append(case)
    found = {
        case.name: owner
        for case in others
        for sign in _signs(case, folder_for_each, is_labelled=False)
        for owner in owners[sign]
        if _is_further_image(case, owner)
    }
    kinds = {_kind(case): found[case.name] for case in others if case.name in found and not _frame_of_reference(case)}
    found |= {case.name: kinds[_kind(case)] for case in others if case.name not in found and _kind(case) in kinds}
    message = (
        "is a further image of a patient, like that beside {}, and was left out. "
        "To use it as a channel or as a case, name it in a case list."
    )
    return {
        case.name: Finding(file=str(case.case.images[0]), message=message.format(found[case.name].case.images[0]))
        for case in others
        if case.name in found
    }


def _signs(case: CaseFacts, folder_for_each: bool, is_labelled: bool) -> list[tuple]:
    """Whatever a labelled case shares with a further image of its patient."""
    subject, folder, own = case.case.subject, case.case.images[0].parent, _words(case)
    if frame := _frame_of_reference(case):
        return [(subject, frame)]
    # `case7_adc` starts with `case7`, which is all of `case7_t2` up to its last number.
    numbered = max((place + 1 for place, word in enumerate(own) if word.isdecimal()), default=len(own))
    lengths = [0] if folder_for_each else [numbered] if is_labelled else range(1, len(own) + 1)
    return [*([(subject,)] if subject else []), *((folder, own[:length]) for length in lengths)]


def _is_further_image(case: CaseFacts, owner: CaseFacts) -> bool:
    """On another grid, a file with the same signs may be another person's scan. So its tags or name must say more."""
    if case.image.shape == owner.image.shape and Canvas(Path(), owner.image.grid).fit([case.image.grid]):
        return True
    if _frame_of_reference(case):
        return case.case.subject is not None
    own, labelled = (sequence_of(" ".join(_words(each))) for each in (case, owner))
    return own not in (None, labelled)


def _frame_of_reference(case: CaseFacts) -> str:
    """Empty unless the case is DICOM."""
    return found.frames_of_reference[0] if (found := series_summary(case.case.images[0])) else ""


def _words(case: CaseFacts) -> tuple[str, ...]:
    return words(case_name(case.case.images[0]) or case.case.images[0].name)


def _kind(case: CaseFacts) -> tuple[str, ...]:
    """What a file's name says besides its numbers."""
    return tuple(word for word in _words(case) if not word.isdecimal() and word not in _SAME_CONTRAST)
