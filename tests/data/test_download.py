import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from segtrial.data.download import CHECKSUMS, download_task
from tests.support import assert_exit

TASK = "Task09_Spleen"


@pytest.fixture
def server(monkeypatch):
    """Serves one archive on loopback. `cut` ends the next reply early, and `ranges` turns resumption on."""
    state = SimpleNamespace(content=b"", cut=None, ranges=True, starts=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers["Range"][6:-1]) if state.ranges else 0
            state.starts.append(start)
            self.send_response(416 if start >= len(state.content) else 206 if state.ranges else 200)
            self.send_header("Content-Length", str(len(state.content) - start))
            self.end_headers()
            self.wfile.write(state.content[start : state.cut])
            state.cut = None

        def log_message(self, *_):
            pass

    def offer(*extra):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name in (f"{TASK}/dataset.json", f"{TASK}/imagesTr/a.nii.gz", f"._{TASK}", *extra):
                member = tarfile.TarInfo(name) if isinstance(name, str) else name
                member.size = 4 * member.isfile()
                tar.addfile(member, io.BytesIO(b"data"))
        state.content = archive.getvalue()
        monkeypatch.setitem(CHECKSUMS, TASK, hashlib.md5(state.content).hexdigest())

    state.offer = offer
    offer()
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        monkeypatch.setenv("SEGTRIAL_DECATHLON_URL", f"http://127.0.0.1:{http.server_port}")
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http.shutdown()


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes(server, cli, tmp_path, ranges):
    server.cut, server.ranges = 3000, ranges
    broken = cli("download", "spleen", tmp_path)
    assert_exit(broken, 1, "again to resume")
    assert cli("download", "9", tmp_path).json == {"path": str(tmp_path / TASK)}
    assert server.starts == [0, 3000 * ranges]
    assert files(tmp_path) == [f"{TASK}/dataset.json", f"{TASK}/imagesTr/a.nii.gz"]


def test_progress_reaches_the_end_and_a_whole_task_is_not_fetched_again(server, tmp_path):
    shares = []
    assert download_task(TASK, tmp_path, shares.append) == download_task(TASK, tmp_path)
    assert (shares[-1], len(server.starts)) == (1, 1)


def test_a_wrong_checksum_leaves_nothing(server, cli, tmp_path):
    server.content = server.content[:-1] + b"x"
    assert "checksum" in cli("download", TASK, tmp_path).err
    assert not files(tmp_path)


@pytest.mark.parametrize("kind", ["dots", "absolute", "link"])
def test_nothing_is_extracted_outside_the_folder(server, cli, tmp_path, kind):
    link = tarfile.TarInfo(f"{TASK}/link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    server.offer({"dots": f"{TASK}/../../outside", "absolute": str(tmp_path / "outside"), "link": link}[kind])
    code = cli("download", TASK, tmp_path / "into").code
    if kind == "absolute":
        # tarfile's filter makes such a name relative, and it is then not in the task's folder.
        assert (code, files(tmp_path)) == (0, [f"into/{TASK}/dataset.json", f"into/{TASK}/imagesTr/a.nii.gz"])
    else:
        assert (code, files(tmp_path)) == (1, [f"into/{TASK}.tar.partial"])


def test_an_unknown_task_lists_the_known_ones(server, cli, tmp_path):
    done = cli("download", "kidney", tmp_path)
    assert_exit(done, 2, "Task07_Pancreas")
