from pathlib import Path

import pytest

from segtrial.errors import FileError, InputError
from segtrial.settings import Settings
from segtrial.settings.files import load_settings, to_yaml
from segtrial.storage.records import Stored, atomic_write
from segtrial.text import MAX_TEXT_BYTES, read_text, without_passwords

CONFIGS = sorted((Path(__file__).parents[1] / "configs").glob("*.yaml"))
TEXT = "experiment: Größe\nlearning_rate: 1e-3\nwindow:\n  roi: [32, 32, 16]\n"


def test_flags_and_pairs_override_the_file(tmp_path):
    (file := tmp_path / "s.yaml").write_text("seed: 1\nfold: 2\nminutes: 3\nwindow: {overlap: 0.25}")
    settings = load_settings(file, ["seed=5", "window.batch=2"], {"steps": 7, "fold": None, "window.roi": "8,8,4"})
    assert (settings.seed, settings.fold, settings.steps, settings.minutes) == (5, 2, 7, None)
    assert (settings.window.roi, settings.window.overlap, settings.window.batch) == ((8, 8, 4), 0.25, 2)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("learning_rat=1", "Did you mean 'learning_rate'"),
        ("overlap=0.2", "Did you mean 'window.overlap'"),
        ("window.roy=1", "Did you mean 'window.roi'"),
        ("method=mixmach", "'mixmatch'"),
        ("steps=0", "steps: Input should be greater"),
        ("steps=true", "steps:"),
        ("minutes=.nan", "finite"),
        ("patch=8,8", "patch"),
        ("labels={a: [1], b: [1]}", "only one of labels"),
        ("seed", "key=value"),
        ("experiment=a ${ b", "cannot be read"),
    ],
)
def test_a_bad_setting_is_named(pair, message):
    with pytest.raises(InputError, match=message):
        load_settings(None, [pair])


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("  ", "\t").encode(),
        TEXT.replace("  ", "\u00a0\u00a0").encode(),
        ("---\n# note\n" + TEXT.replace("[32, 32, 16]", "32,32,16") + "augment:\n\n").encode(),
    ],
)
def test_a_settings_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (file := tmp_path / "s.yaml").write_bytes(content)
    settings = load_settings(file)
    assert (settings.experiment, settings.learning_rate, settings.window.roi) == ("Größe", 0.001, (32, 32, 16))


@pytest.mark.parametrize("text", ["name: é\n", "name: °C ±5\n", "experiment: ${a}<>|~^&*\n", "name: ÄÖÜäöüß\n", ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_short_and_odd_texts_are_not_taken_for_another_encoding(tmp_path, text, encoding):
    (file := tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize("text", ["seed: 1\nseed: 2", "seed: [1", "- 1", "seed 1", "12"])
def test_a_broken_file_is_named(tmp_path, text):
    (file := tmp_path / "broken.yaml").write_text(text)
    with pytest.raises(InputError, match=r"broken\.yaml"):
        load_settings(file)


def test_a_huge_text_file_is_refused(tmp_path):
    (file := tmp_path / "s.yaml").write_bytes(b"#" * (MAX_TEXT_BYTES + 1))
    with pytest.raises(FileError, match="limit"):
        load_settings(file)


@pytest.mark.parametrize("name", ["${oc.env:HOME}", "???", "1e3", "no", "<b>"])
def test_settings_survive_yaml_and_text_stays_text(tmp_path, name):
    settings = Settings(experiment=name, spacing=(1, 1, None), labels={name: (1, 2)}, fold="all")
    (file := tmp_path / "s.yaml").write_text(to_yaml(settings))
    assert load_settings(file).training() == settings
    assert load_settings(flags={"experiment": name}).experiment == name


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.name)
def test_ready_files_load(file):
    assert load_settings(file).training() != Settings()


def test_a_newer_format_is_refused_by_name(tmp_path):
    (file := tmp_path / "record.json").write_text('{"format": 2, "future": 1}')
    with pytest.raises(FileError, match=r"Stored format 2.*Upgrade"):
        Stored.read(file)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (file := tmp_path / "kept").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(file) as partial:
        partial.write(b"new")
        raise OSError(28, "full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "old")]


def test_passwords_are_masked():
    assert without_passwords("at postgresql://me:p@ss/w@db/x failed") == "at postgresql://me:***@db/x failed"
    assert without_passwords("http://host:5000/#/runs") == "http://host:5000/#/runs"
