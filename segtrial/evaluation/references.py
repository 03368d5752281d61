"""What a folder of reference masks shows of its labels. It is gathered while they are scored, so none is read twice."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from segtrial.data.cases import Case
from segtrial.data.findings import Finding
from segtrial.data.labels import Label, LabelEncoding, Region
from segtrial.data.layers import holds
from segtrial.data.numbered import are_counted, numbering_error
from segtrial.data.organs import Occurrence, judge, organ_values
from segtrial.data.partial import completed
from segtrial.data.scans import value_counts
from segtrial.data.undrawn import is_expected, segment_messages, without_segment


class References:
    def __init__(self, chosen: LabelEncoding, organs: Sequence[int] | None) -> None:
        """Both arguments are settings: `labels` and `organs`."""
        self.chosen, self.stated_organs = chosen, organs
        self.masks: list[tuple[Case, bool, dict[int, Occurrence | None]]] = []
        """Each reference, whether all its voxels are known, and the labels that it holds."""
        self.undrawn: dict[str, set[int]] = {}
        """By a reference's name, the organs for which it has no segment."""

    def add(self, case: Case, mask: np.ndarray, known: np.ndarray | None, spacing_mm: Sequence[float]) -> None:
        held = {}
        if self.stated_organs is None:
            filled = completed(mask, known, spacing_mm)
            held = {value: Occurrence.of(holds(filled, [value]), spacing_mm) for value in value_counts(mask)}
        self.masks.append((case, known is None, held))

    def find_undrawn(self, names: Mapping[int, str]) -> list[Finding]:
        """Take an organ without a segment as not drawn, as training does. Returns warnings."""
        labels = list(self.chosen) or [Label(name=name, values=(value,)) for value, name in names.items()]
        if self.stated_organs is None:
            expected = [label for label in labels if is_expected(label, self._found(label.value))]
        else:
            expected = [label for label in labels if label.value in self.stated_organs]
        warnings = []
        for case in (case for case, *_ in self.masks if not case.drawn_as_listed):
            missing = without_segment(case, labels)
            self.undrawn[case.name] = {label.value for label in missing if label in expected}
            warnings += [Finding(file=str(case.label), message=text) for text in segment_messages(missing, expected)]
        return warnings

    def is_drawn(self, region: Region, case: Case) -> bool:
        merged = {value for label in self.chosen if label.value in region.values for value in label.values}
        is_listed = case.drawn is None or {*region.values, *merged} <= set(case.drawn)
        return is_listed and self.undrawn.get(case.name, set()).isdisjoint(region.values)

    def organs(self, names: Mapping[int, str]) -> tuple[int, ...]:
        if self.stated_organs is not None:
            return tuple(self.stated_organs)
        kinds = []
        for value, name in names.items():
            region = Region(name=name, values=(value,), number=value)
            whole = [held for case, known, held in self.masks if known and self.is_drawn(region, case)]
            kinds.append(judge(value, name, self._found(value), sum(value not in held for held in whole), len(whole)))
        return organ_values(kinds)

    def numbered_lesions(self, names: Mapping[int, str], predicted: Collection[int]) -> Iterator[Finding]:
        """An error if the references count their lesions, while the predictions give them all the first number."""
        held, values = {case.label: sorted(own) for case, _, own in self.masks if own}, sorted(names)
        if self.chosen or list(predicted) != values[:1] or not are_counted(list(held.values()), values):
            return
        if not is_expected(Label(name=names[values[0]], values=(values[0],)), self._found(values[0])):
            yield numbering_error(min(str(file) for file, own in held.items() if own[1:]), values)

    def _found(self, value: int) -> list[Occurrence]:
        return [occurrence for *_, held in self.masks if (occurrence := held.get(value))]
