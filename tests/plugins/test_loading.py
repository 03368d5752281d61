import importlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from segtrial import extend, library
from segtrial.comparison.design import expand_runs
from segtrial.errors import InputError
from segtrial.plugins import catalogue, loading
from segtrial.settings import Comparison, Settings
from segtrial.settings.files import load_settings
from segtrial.system.processes import in_own_process
from segtrial.training.plugins_used import plugin_digest, plugin_sources
from tests.support import PLUGIN_HEAD, tiny, write_plugin

LOSS = '@extend.loss("mine")\ndef mine(logits, targets, valid):\n    return tf.reduce_mean(logits)\n'
METHOD = '@extend.method("mine")\ndef mine(context, group):\n    logits = context.student(group.images)\n'
NETWORK = '@extend.network("mine")\ndef mine(channels, classes):\n    x = keras.Input((None, None, None, channels))\n'
USES = {LOSS: {"loss": "mine"}, METHOD: {"method": "mine"}, NETWORK: {"network": {"name": "mine"}}}


@pytest.mark.parametrize(
    ("start", "ending", "line", "message"),
    [
        (LOSS, "import nothing_like_it", 7, "raised ModuleNotFoundError"),
        (LOSS, "def (", 7, "raised SyntaxError"),
        (LOSS, "raise SystemExit(3)", 7, "raised SystemExit"),
        (LOSS, '@extend.method("mixmatch")\ndef other(): ...', 7, "defined already, in segtrial"),
        (LOSS, "@extend.method\ndef other(): ...", 7, "needs a name in brackets"),
        (LOSS, '@extend.method("a,b")\ndef other(): ...', 7, "cannot be a name"),
        (LOSS, '@extend.network("n", multiple=(2, 2))\ndef other(): ...', 7, "three whole numbers"),
        (LOSS, '@extend.loss("mine")\ndef other(a, b, valid):\n    return valid', 7, "shape (4, 16, 16, 16)"),
        (LOSS, '@extend.loss("mine")\ndef other(a, b): ...', 7, "takes 2 positional arguments but 3"),
        (METHOD, "    return 1 / 0", 7, "the method 'mine' raised ZeroDivisionError"),
        (METHOD, "    return context.supervised_losses(logits[..., :2], group)", 7, "Dimensions must be equal"),
        (METHOD, "    return {'each': logits}", 4, "'each' is a tensor of shape (4, 16, 16, 16, 3)"),
        (METHOD, "    pass", 4, "is None"),
        (METHOD, "    return {'total': tf.reduce_mean(logits)}", 4, "names a loss 'total'"),
        (METHOD, "    return {'a': tf.reduce_mean(context.teacher(group.images))}", 4, "no loss depends on"),
        (
            METHOD,
            "    return tf.gather(tf.reshape(logits, [-1]), -1 - tf.size(tf.where(logits > 0)))",
            4,
            "failed with",
        ),
        (NETWORK, "    return keras.Model(x, layers.Dense(unknown)(x))", 7, "raised NameError"),
        (NETWORK, "    return keras.Model(x, layers.Dense(classes + 1)(x))", 4, "it gave (1, 16, 16, 16, 4)"),
        (NETWORK, "    return keras.Model(x, extend.Conv3D(classes, 3)(x))", 4, "it gave (1, 14, 14, 14, 3)"),
        (NETWORK, "    return x", 4, "must return a keras.Model"),
        (NETWORK, "    return keras.Model(x, ONE(x))\nONE = layers.Dense(3)", 4, "same layers each time"),
    ],
    ids=range(21),
)
def test_a_fault_is_reported_at_the_plugins_own_line(phantoms, workspace, tmp_path, start, ending, line, message):
    file = write_plugin(tmp_path, start + ending)
    with pytest.raises(InputError) as raised:
        prepared = library.prepare(phantoms, tiny(plugins=file, **USES[start]), workspace=workspace.root)
        library.train_model(prepared, tmp_path / "run")
    assert str(raised.value).startswith(f"{file}, line {line}: "), raised.value
    assert message in str(raised.value)


def test_what_is_no_plugin_is_refused(tmp_path):
    for plugin, message in (
        (tmp_path / "missing.py", "missing.py: cannot be read"),
        ("no_such_module", "not an installed module"),
        (write_plugin(tmp_path, "x = 1", "empty.py"), "defines no method"),
    ):
        with pytest.raises(InputError, match=message):
            extend.load(plugin)
    extend.load(first := write_plugin(tmp_path / "a", LOSS))
    with pytest.raises(InputError, match=f"defined already, in {first}, line 4"):
        extend.load(write_plugin(tmp_path / "b", LOSS))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_plugin_loads_however_it_was_saved_and_named(tmp_path, encoding):
    (file := tmp_path / "my löss, v2.PY").write_bytes(
        f"# Größe\n{PLUGIN_HEAD}{LOSS}".replace("\n", "\r\n").encode(encoding)
    )
    assert load_settings(None, ["loss=mine"], plugins=[str(file)]).plugins == (str(file),)


def test_a_settings_file_names_plugins_from_its_own_folder_and_the_flag_adds_to_them(tmp_path, monkeypatch):
    files = write_plugin(tmp_path, METHOD, "random.py"), write_plugin(tmp_path / "lab", LOSS)
    (file := tmp_path / "lab" / "s.yaml").write_text("plugins: mine.py\nloss: mine")
    monkeypatch.chdir(tmp_path)
    assert load_settings(file, [], {"method": "mine"}, plugins=["random.py"]).plugins == files
    with pytest.raises(InputError, match=r"no method 'mien'.*'mine'"):
        load_settings(file, ["method=mien"])
    with pytest.raises(InputError, match="no network 'mine'"):
        expand_runs(tiny(plugins=files), Comparison(variants={"a": {"network": {"name": "mine"}}}))
    with pytest.raises(InputError, match="sets plugins"):
        expand_runs(tiny(), Comparison(variants={"a": {"plugins": ["random.py"]}}))


def test_building_settings_runs_no_code(tmp_path):
    file = write_plugin(tmp_path, LOSS)
    assert Settings(plugins=[Path(file)], loss="mine").plugins == (file,)
    assert "mine" not in catalogue.names("loss")
    with pytest.raises(InputError, match="a flow never loads code"):
        loading.require_loaded([file])


def test_the_digest_follows_the_source_and_its_helpers_but_not_the_place(tmp_path, monkeypatch):
    def digest_of(folder, body, helper):
        loading.unload()
        monkeypatch.setattr(sys, "path", list(sys.path))
        sys.modules.pop("lab_helper", None)
        file = write_plugin(tmp_path / folder, f"from lab_helper import WEIGHT\n{body}")
        (tmp_path / folder / "lab_helper.py").write_text(helper)
        extend.load(file)
        sys.path.remove(str(tmp_path / folder))
        return plugin_digest(Settings(loss="mine"))

    first = digest_of("a", LOSS, "WEIGHT = 1")
    assert plugin_sources(Settings(loss="mine")).keys() == {"mine.py", "lab_helper.py"}
    assert plugin_digest(Settings()) == ""
    assert digest_of("moved", LOSS, "WEIGHT = 1") == first
    assert len({first, digest_of("b", LOSS + "# Edited", "WEIGHT = 1"), digest_of("c", LOSS, "WEIGHT = 2")}) == 3


def test_an_edit_reaches_the_next_load_but_not_the_processes_of_this_one(tmp_path):
    extend.load(file := write_plugin(tmp_path, LOSS + METHOD.replace("def mine", "def other")))
    before = plugin_digest(settings := Settings(loss="mine"))
    write_plugin(tmp_path, LOSS)
    assert in_own_process(plugin_digest, settings) == plugin_digest(settings) == before
    extend.load(file)
    assert plugin_digest(settings) != before
    assert "mine" not in catalogue.names("method")


def test_a_helper_that_changed_after_its_import_is_refused_until_it_is_reloaded(tmp_path):
    (helper := tmp_path / "edited_helper.py").write_text("WEIGHT = 1")
    extend.load(file := write_plugin(tmp_path, f"import edited_helper\n{LOSS}"))
    before = plugin_digest(Settings(loss="mine"))
    helper.write_text("WEIGHT = 20")
    with pytest.raises(InputError, match=r"edited_helper\.py: has changed since Python imported it"):
        extend.load(file)
    importlib.reload(sys.modules["edited_helper"])
    extend.load(file)
    assert plugin_digest(Settings(loss="mine")) != before


def test_a_plugin_may_import_another_that_is_loaded(tmp_path):
    first = write_plugin(tmp_path, LOSS, "imported_plugin.py")
    extend.load(first, write_plugin(tmp_path, f"import imported_plugin\n{METHOD}"))
    assert "imported_plugin.py" in plugin_sources(Settings(method="mine"))
    catalogue.forget("imported_plugin")


@pytest.mark.parametrize(
    "cell",
    [
        "def used(x, *, weight=VALUE): return weight",
        "class Scale:\n    def __call__(self, x): return x * VALUE\nused = Scale()",
        "class Base:\n    def get(self): return VALUE\nclass used(Base): ...",
        "import functools\nused = functools.partial(lambda x, y: x * VALUE, 2)",
        "used = {'a': [lambda x: x * VALUE]}",
    ],
)
def test_a_notebooks_function_is_known_by_all_that_it_reaches(cell):
    def digest_with(value, shape):
        loss = '@extend.loss("mine")\ndef mine(logits, targets, valid): return used(logits.shape)'
        exec(f"{cell}\n{loss}", {"__name__": "__main__", "extend": extend, "VALUE": value, "shape": shape})
        return plugin_digest(Settings(loss="mine"))

    assert digest_with(1, shape=1) == digest_with(1, shape=2) != digest_with(2, shape=1)


def test_a_cell_that_is_edited_after_prepare_is_refused(phantoms, workspace, tmp_path):
    exec(LOSS.replace("(logits)", "(logits) * K"), cells := {"__name__": "__main__", "extend": extend, "K": 1})
    prepared = library.prepare(phantoms, tiny(loss="mine"), workspace=workspace.root)
    cells["K"] = 2
    with pytest.raises(InputError, match="Call `prepare` again"):
        library.train_model(prepared, tmp_path)


def test_only_a_definition_that_is_used_must_be_sendable():
    exec(LOSS.replace("(logits)", "(LOCK)"), {"__name__": "__main__", "extend": extend, "LOCK": threading.Lock()})
    assert in_own_process(catalogue.names, "loss") == list(catalogue.BUILT_IN["loss"])
    with pytest.raises(InputError, match="cannot be sent to another process"):
        expand_runs(tiny(loss="mine"), Comparison())


def test_a_served_plugin_that_is_broken_fails_the_flow_and_not_its_import(tmp_path, monkeypatch):
    monkeypatch.setenv(loading.SERVED, write_plugin(tmp_path, "1 / 0"))
    loading.load_served()
    with pytest.raises(InputError, match="line 4: the plug-in raised ZeroDivisionError"):
        loading.require_loaded([])


def test_a_function_at_the_prompt_is_known_by_the_values_that_it_uses():
    script = """
import numpy as np
from segtrial import extend
from segtrial.settings import Settings
from segtrial.training.plugins_used import plugin_digest

def weighted(x):
    return WEIGHTS * x

@extend.loss("mine")
def mine(logits, targets, valid):
    return weighted(logits)

for WEIGHTS in np.array([[1, 2], [1, 2], [1, 3]]):
    extend.load()
    print(plugin_digest(Settings(loss="mine")))
"""
    first, same, other = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout.split()
    assert first == same != other
