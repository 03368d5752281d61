"""Draw a comparison's worst cases."""

from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.experiments.runs import RunFolder
from segtrial.experiments.summary import Picture
from segtrial.experiments.worst_cases import draw_worst_cases
from segtrial.orchestration.stage import uncached_task


@uncached_task
def illustrate(survey: Path, folders: list[Path], caption: str) -> list[Picture]:
    return draw_worst_cases(Survey.read(survey), list(map(RunFolder, folders)), caption)
