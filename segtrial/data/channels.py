"""The names of a scan's channels, and how they are matched with those that a model takes."""

import re
from collections.abc import Sequence

from segtrial.errors import InputError

_CONTRAST = r"(c(?! \d)|ce|gd|gad|km|post|contrast)( contrast)?"
_SPELLINGS = {
    "T1c": rf"t1(c|ce|gd)|t ?1( ?w)?( mprage)? {_CONTRAST}|ce( gd| gad)? ?t ?1w?",
    "T1": r"t1[wn]?( pre( contrast)?| native| flair)?|t 1 pre|mprage",
    "FLAIR": r"(t ?2w? )?flair|t2f",
    "T2star": r"t2s|t2 ?star",
    "T2": r"t2w?",
    "PD": r"pdw?",
    "ADC": r"(dwi )?adc",
    "DWI": r"dwi|hbv",
    "SWI": r"swi",
    "PSIR": r"psir",
    "LGE": r"lge",
    "PET": r"pet|suv",
    "arterial": r"(ct )?arterial",
    "venous": r"(ct )?(portal venous|portal|venous)",
    "delayed": r"(ct )?delayed",
    "CTA": r"cta",
    "CT": r"ct|ctres|ncct",
}
"""Each sequence's usual name, and its spellings in `plain` text. A spelling stands before those that it starts with."""
SEQUENCES = re.compile("|".join(rf"\b(?P<{name}>{spellings})\b" for name, spellings in _SPELLINGS.items()))
_WORD = re.compile(r"(?<![^\W\d_])t[12](?:ce|gd|star|[wcnfs])?(?![^\W_])|[^\W\d_]+|\d+")


class ChannelMismatch(InputError):
    """A scan's channels are not the wanted ones. The message is a sentence whose subject is the scan."""


def plain(name: str) -> str:
    """A name as lower-case words with spaces between them: `Case07_T1c` is `case 7 t1c`."""
    return " ".join(word.lstrip("0") or "0" for word in _WORD.findall(name.casefold()))


def sequence_of(name: str) -> str | None:
    """The usual name of the one sequence that a name mentions: `c7-t2f` gives FLAIR. None for none, or several."""
    found = {match.lastgroup for match in SEQUENCES.finditer(plain(name))}
    return found.pop() if len(found) == 1 else None


def usual_names(names: Sequence[str]) -> tuple[str, ...]:
    """Spell each name in the usual way, unless two are the same sequence and only their own spellings differ."""
    sequences = [sequence_of(name) for name in names]
    return tuple(
        sequence if sequence and sequences.count(sequence) == 1 else name
        for name, sequence in zip(names, sequences, strict=True)
    )


def channel_order(wanted: Sequence[str], given: Sequence[str], in_stated_order: bool = False) -> list[int]:
    """For each wanted channel, its index among the given ones. Those that are not wanted are left out.

    Args:
        given: A name for each of a scan's channels, which is empty if it has none.
        in_stated_order: A person put them in this order, which then counts unless a name contradicts it.

    Raises:
        ChannelMismatch: If neither names nor order tell which is which.
    """
    found = [index for name in wanted if (index := _index_of(name, given)) is not None]
    if len(set(found)) == len(wanted):
        return found
    in_order = (in_stated_order or not any(given)) and len(given) == len(wanted)
    if in_order and not any(_contradicts(name, place, wanted) for place, name in enumerate(given)):
        return list(range(len(wanted)))
    raise ChannelMismatch(
        f"has the channels {', '.join(name or '(no name)' for name in given)}, but needs {', '.join(wanted)}. "
        f"Add or rename its files, or say which is which in a case list, with a column such as `image:{wanted[0]}`."
    )


def require_same_channels(wanted: Sequence[str], given: Sequence[str], model: str) -> None:
    """Refuse channels that `model` would get in other places than in its training. Either may have no names."""
    if len(wanted) > 1 and given and any(_contradicts(name, place, wanted) for place, name in enumerate(given)):
        columns = ",".join(f"image:{name}" for name in wanted)
        raise InputError(
            f"The scans have the channels {', '.join(given)}, but {model} takes {', '.join(wanted)}. "
            f"Give those in that order, as in a case list with the columns {columns}."
        )


def numbered(names: Sequence[str]) -> str:
    """Say which name each index has: `0 FLAIR, 1 T1`."""
    return ", ".join(f"{index} {name}" for index, name in enumerate(names))


def says_ct(name: str) -> bool | None:
    """Whether a channel's name in `dataset.json` is that of CT. None if it does not say."""
    if name.upper() == "CT":
        return True
    return False if re.search(r"MR|T1|T2|FLAIR|PSIR|LGE|ADC|DWI|SWI|QSM|PET|ZSCORE", name.upper()) else None


def _index_of(name: str, names: Sequence[str]) -> int | None:
    """The place of the only name that is spelled alike, or else of the only one that means the same sequence."""
    same = [index for index, other in enumerate(names) if plain(other) == plain(name)]
    if not same and (sequence := sequence_of(name)):
        same = [index for index, other in enumerate(names) if sequence_of(other) == sequence]
    return same[0] if len(same) == 1 else None


def _contradicts(name: str, place: int, wanted: Sequence[str]) -> bool:
    """Whether a channel of this name is not the one that is wanted at this place."""
    if (index := _index_of(name, wanted)) is not None:
        return index != place
    sequences = {sequence_of(name), sequence_of(wanted[place]) if place < len(wanted) else None}
    return None not in sequences and len(sequences) > 1
