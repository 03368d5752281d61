"""Hash patients' ids with a secret that stays in the workspace. A plain hash is undone by trying every likely id."""

import hmac
import re
import secrets
from dataclasses import dataclass, field
from typing import Self

from segtrial.data.cases import Dataset
from segtrial.storage.records import Stored, digest
from segtrial.storage.workspace import Workspace

_PSEUDONYM = re.compile(r"person-[0-9a-f]{20}")


class Secret(Stored):
    VERSION = 1

    value: str


@dataclass(frozen=True)
class Pseudonyms:
    secret: str = field(repr=False)

    @classmethod
    def of(cls, workspace: Workspace) -> Self:
        path = workspace.subjects / "secret.json"
        with workspace.lock("subjects"):
            if not path.exists():
                Secret(value=secrets.token_hex()).write(path)
        return cls(Secret.read(path).value)

    @property
    def fingerprint(self) -> str:
        return digest(self.secret)

    def of_hash(self, plain_hash: str) -> str:
        return "person-" + hmac.digest(self.secret.encode(), plain_hash.encode(), "sha256").hex()[:20]

    def of_subject(self, subject: str) -> str:
        """A pseudonym stays as it is. The plain hash comes first, since older models hold nothing else."""
        return subject if _PSEUDONYM.fullmatch(subject) else self.of_hash(digest("subject", subject))

    def of_dataset(self, dataset: Dataset) -> Dataset:
        cases = [
            case.model_copy(update={"subject": self.of_subject(case.subject)}) if case.subject else case
            for case in dataset.cases
        ]
        return dataset.model_copy(update={"cases": tuple(cases)})
