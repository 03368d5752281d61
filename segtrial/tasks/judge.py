"""Score challenger and champion alike, record the evidence, and move the alias if the gate allows."""

from pathlib import Path

from segtrial.config import Retraining
from segtrial.data.survey import Survey
from segtrial.errors import SegtrialError
from segtrial.experiments.results import Evidence
from segtrial.experiments.retraining import gather_evidence
from segtrial.experiments.runs import RunFolder
from segtrial.orchestration.artifacts import show_table
from segtrial.orchestration.stage import uncached_task
from segtrial.tracking.champion import apply_decision, read_version
from segtrial.tracking.registry import find_version
from segtrial.tracking.store import Store


@uncached_task
def judge(survey: Path, challenger: RunFolder, champion: str | None, name: str, rules: Retraining) -> Evidence:
    """`champion` is its version."""
    store, run_id = Store.open(challenger.workspace), challenger.read().run_id
    if (version := find_version(store, name, run_id)) is None:
        raise SegtrialError(
            f"The model of run {run_id} is not in the registry. Run this again once MLflow takes its files."
        )
    rival = read_version(store, name, champion) if champion else None
    evidence = gather_evidence(Survey.read(survey), challenger, rival, version, rules)
    evidence = apply_decision(store, name, run_id, evidence, champion)
    show_table("decision", [{"Version": version, "Decision": evidence.decision, "Reason": evidence.reason}])
    return evidence
