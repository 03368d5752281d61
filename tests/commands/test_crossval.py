import shlex
import shutil
from types import SimpleNamespace

import mlflow.pyfunc
import numpy as np
import pytest

from segtrial import api
from segtrial.data.phantoms import write_phantoms
from segtrial.errors import FileError, InputError
from segtrial.models.saved import SavedModel
from segtrial.runs.folder import RunFolder
from segtrial.storage.workspace import Workspace
from segtrial.tracking.store import Store
from tests.processes import SEGTRIAL, eventually, started
from tests.reports import assert_readable
from tests.support import TINY_PAIRS, assert_exit, for_blobs, load, tiny, write_cases


@pytest.fixture(scope="module")
def crossed(prefect_api, phantoms, tmp_path_factory):
    workspace = Workspace.open(tmp_path_factory.mktemp("crossed"))
    settings = tiny(steps=40, epoch_steps=20, learning_rate=0.02)
    return SimpleNamespace(
        result=api.crossval(phantoms, settings, workspace=workspace.root), settings=settings, workspace=workspace
    )


def test_every_case_is_scored_once_and_its_mask_gives_the_same_figures(crossed, phantoms):
    result, cases = crossed.result, sorted(path.name for path in (phantoms / "labels").iterdir())
    assert sorted(path.name for path in result.out_of_fold.iterdir()) == cases
    assert sorted(f"{case}.nii.gz" for fold in result.folds for case in fold.validation_cases) == cases
    assert {(row.case, row.label): row.dice for fold in result.folds for row in fold.cases} == {
        (row.case, row.label): row.dice for row in result.cases
    }
    again = api.score(result.out_of_fold, phantoms / "labels")
    for metric in ("dice", "hd95_mm", "nsd"):
        assert again.metrics[metric] == pytest.approx(result.metrics[metric], rel=1e-4)
        assert again.intervals[metric] == pytest.approx(result.intervals[metric], rel=1e-4)
    assert 0 < result.intervals["dice"][0] < result.metrics["dice"] < result.intervals["dice"][1]
    assert not any("Only" in warning for warning in result.warnings)


def test_the_folds_share_a_plan_and_give_one_model(crossed):
    result, root = crossed.result, crossed.workspace.root
    [model] = api.models(workspace=root).models
    assert (model.model_uri, model.fold, model.labelled) == (result.model_uri, "0,1,2,3,4", 10)
    assert model.dice == pytest.approx(result.metrics["dice"])
    folders = [RunFolder.find(crossed.workspace, fold.run_id) for fold in result.folds]
    assert len({SavedModel.read(folder.model).card.plan for folder in folders}) == 1
    assert len({SavedModel.read(folder.model).content() for folder in folders}) == 5


def test_the_ensemble_works_wherever_a_model_does(crossed, phantoms, tmp_path):
    uri, root = crossed.result.model_uri, crossed.workspace.root
    with pytest.raises(FileError, match=r"only cases that the model learned from \(10\)"):
        api.validate(uri, phantoms, workspace=root)
    fresh = write_phantoms(tmp_path / "fresh", labelled=16, unlabelled=0)
    validated = api.validate(uri, fresh, workspace=root)
    assert validated.metrics["dice"] > 0.5 * crossed.result.metrics["dice"]
    assert "averages the probabilities of 5 such networks" in validated.report.read_text()
    assert api.tune(
        uri, fresh, api.Sweep(rois=[(16, 16, 16)], overlaps=[0], batches=[4]), workspace=root
    ).recommended.dice
    scan = next((fresh / "images").iterdir())
    masks = [
        load(api.predict(model, scan, tmp_path / name, workspace=root).outputs[0])
        for name, model in {"uri": uri, "onnx": api.export(uri, tmp_path / "all.onnx", workspace=root)}.items()
    ]
    assert masks[0].any()
    assert np.mean(masks[0] != masks[1]) < 1e-4
    served = mlflow.pyfunc.load_model(str(api.export(uri, tmp_path / "export", workspace=root)))
    assert np.asarray(served.predict(load(scan).astype(np.float32))).any()
    onward = api.train(
        fresh, crossed.settings.model_copy(update={"start_from": uri, "steps": 2, "name": "on"}), workspace=root
    )
    assert onward.metrics["dice"] > 0
    api.delete(onward.run_id, workspace=root)


def test_the_report_says_what_was_done_and_its_command_repeats_it(crossed, cli, monkeypatch):
    folder = crossed.result.report.parent
    methods = (folder / "methods.txt").read_text()
    for part in ("5-fold cross-validation", "resampled to 4 x 4 x 4 mm", "8 labelled scans", "took 40 steps"):
        assert part in methods
    assert "two to be of one. Masks of 10 scans were" in methods
    assert "[1] Ronneberger" in methods
    assert f"{crossed.result.metrics['dice']:.3f}" in (folder / "tables" / "by-label-dice.tex").read_text()
    threads, _, *arguments = shlex.split(assert_readable(crossed.result.report))
    assert threads.startswith("SEGTRIAL_THREADS=")
    monkeypatch.chdir(folder)
    assert_exit(done := cli(*arguments, "--workspace", crossed.workspace.root), 0, "Nothing is left to train")
    assert (done.json["run_id"], done.json["model_uri"]) == (crossed.result.run_id, crossed.result.model_uri)
    assert done.json["intervals"]["dice"] == list(crossed.result.intervals["dice"])


def test_a_fold_that_fails_is_the_only_one_that_is_trained_again(data, workspace, stand_in, monkeypatch, cli):
    from segtrial.tasks import train

    def failing(prepared, *more, real=train.train_model):
        if prepared.recipe.request.fold == 3:
            raise InputError("It broke.")
        return real(prepared, *more)

    write_cases(data)
    with monkeypatch.context() as patch:
        patch.setattr(train, "train_model", failing)
        with pytest.raises(api.SegtrialError, match=r"1 fold\(s\) failed(.|\n)*fold 3, seed 0: It broke"):
            api.crossval(data, for_blobs(), workspace=workspace.root)
    assert (stand_in.trainings, api.models(workspace=workspace.root).models) == (4, ())
    monkeypatch.setattr("segtrial.tasks.crossval.log_model_folder", lambda folder, name, log: str(folder))
    assert len(api.crossval(data, for_blobs(), workspace=workspace.root).folds) == stand_in.trainings == 5
    assert_exit(cli("crossval", data, "--fold", "1", "--workspace", workspace.root), 2, "every fold is trained")


def test_deleting_a_cross_validation_takes_its_folds(crossed, tmp_path):
    root = shutil.copytree(crossed.workspace.root, tmp_path / "copy")
    with pytest.raises(InputError, match=f"cross-validation {crossed.result.run_id} needs it"):
        api.delete(crossed.result.folds[0].run_id, workspace=root)
    assert len(api.delete(crossed.result.run_id, workspace=root).runs) == 6
    assert not [*root.rglob("weights.npz"), *(root / "crossvals").iterdir()]
    assert Store.open(crossed.workspace).has_run(crossed.result.run_id)
    assert crossed.result.report.exists()


@pytest.mark.long
def test_a_killed_cross_validation_resumes_on_workers_to_the_same_result(crossed, phantoms, tmp_path, cli):
    arguments = ["crossval", phantoms, "--steps", "40", *TINY_PAIRS[1:], "epoch_steps=20", "learning_rate=0.02"]
    arguments += ["--workspace", root := tmp_path / "workspace"]
    with started([SEGTRIAL, *arguments]) as process:
        eventually(lambda: len(list(root.glob("runs/*/summary.json"))) >= 2, 300)
        process.kill()
    finished = {RunFolder(path.parent).read().run_id for path in root.glob("runs/*/summary.json")}
    assert_exit(done := cli(*arguments, "--workers", "2"), 0, "finished already")
    assert finished < {fold["run_id"] for fold in done.json["folds"]}
    assert done.json["metrics"]["dice"] == pytest.approx(crossed.result.metrics["dice"], abs=0.02)
