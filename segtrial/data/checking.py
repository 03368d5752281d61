"""Add to a survey the warnings that depend on the settings and on the stored split."""

from collections.abc import Mapping, Sequence

from segtrial.data.outliers import label_outliers
from segtrial.data.splits import parted_subjects
from segtrial.data.survey import Survey
from segtrial.storage.workspace import Workspace

Labels = Mapping[str, Sequence[int]]


def measured_labels(survey: Survey, labels: Labels | None) -> Labels:
    """Return the mask values of each structure that is scored. `labels` is the setting of that name."""
    regions = {region.name: region.values for region in survey.dataset.regions}
    return labels or regions or {name: [value] for value, name in survey.label_names().items()}


def with_data_warnings(survey: Survey, labels: Labels | None, workspace: Workspace) -> Survey:
    """Add warnings of labels with unusual volumes, and of subjects that lie on both sides of the split."""
    # Two segments may be two spellings of one name, which nobody has seen side by side.
    declared = survey.dataset.label_names and not any(case.case.segments for case in survey.cases)
    declared = declared or any(case.case.drawn for case in survey.cases)
    # The volumes of a mask with unknown voxels are only estimates.
    whole = [case for case in survey.cases if case.mask and case.mask.known_fraction == 1]
    odd = label_outliers(whole, measured_labels(survey, labels), named=bool(labels or declared))
    return survey.model_copy(update={"warnings": (*parted_subjects(survey, workspace), *survey.warnings, *odd)})
