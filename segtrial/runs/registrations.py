"""The folder in which one training of a registration model is kept."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import Timeout

from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.registration.pairs import Pairing
from segtrial.registration.results import RegistrationSummary, RegistrationTrainResult
from segtrial.runs.identity import source_digest
from segtrial.settings import Registration, Settings
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.training.records import CHECKPOINT_FILE, MODEL_FOLDER

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RegistrationFolder:
    path: Path

    @classmethod
    def of(
        cls, workspace: Workspace, survey: Survey, pairing: Pairing, settings: Settings, options: Registration
    ) -> Self:
        """The same data, pairs, settings and code give the same folder, so that the run is resumed or reused."""
        scans = [(case.name, case.image.affine) for case in pairing.training]
        # The validation's batch changes only its speed.
        own = options.model_dump(mode="json", exclude={"validation_batch"})
        parts = survey.digest(), scans, pairing.listed, pairing.validation, settings, own, source_digest()
        return cls(workspace.registrations / digest(*parts))

    @property
    def model(self) -> Path:
        return self.path / MODEL_FOLDER

    @contextmanager
    def claimed(self) -> Iterator[None]:
        workspace = Workspace(self.path.parents[1])
        try:
            held = workspace.lock(f"registration-{self.path.name}").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"This training is already running in {workspace.root}. Wait for it, or change --seed."
            ) from None
        with held:
            yield

    def result_of(self, run_id: str) -> RegistrationTrainResult | None:
        """If that run of MLflow's has finished here."""
        path = self.path / "summary.json"
        if not path.exists() or (result := RegistrationSummary.read(path).result).run_id != run_id:
            return None
        logger.info("Reusing the finished run %s.", run_id)
        return result

    def finish(self, result: RegistrationTrainResult) -> None:
        RegistrationSummary(result=result).write(self.path / "summary.json")
        (self.path / CHECKPOINT_FILE).unlink()
