"""The time of `segtrial runs` on a store of 5,000 runs, as a whole command.

    python -m benchmarks.listing

One real training is copied, with all its parameters, tags and latest metrics.
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

from segtrial import api
from segtrial.data.phantoms import write_phantoms
from segtrial.storage.workspace import Workspace
from tests.support import tiny

RUNS = 5000


def copy_run(workspace: Workspace, run_id: str, copies: int) -> None:
    with closing(sqlite3.connect(workspace.database)) as database, database:
        for table in ("runs", "params", "tags", "latest_metrics"):
            rows = database.execute(f"SELECT * FROM {table} WHERE run_uuid = ?", [run_id]).fetchall()
            for number in range(copies):
                new_id = uuid.uuid5(uuid.NAMESPACE_OID, str(number)).hex
                values = [[new_id if value == run_id else value for value in row] for row in rows]
                database.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", values)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace.open(Path(folder) / "workspace")
        result = api.train(write_phantoms(Path(folder) / "phantoms", labelled=10), tiny(), workspace=workspace.root)
        copy_run(workspace, result.run_id, RUNS - 1)
        command = [sys.executable, "-m", "segtrial", "runs", "--sort", "dice", "--json", "--workspace", workspace.root]
        for _ in range(3):
            started = time.perf_counter()
            printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            print(f"{len(json.loads(printed)['runs'])} runs in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
