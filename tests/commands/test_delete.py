import pytest

from segtrial import api
from segtrial.errors import InputError
from segtrial.settings import Comparison
from segtrial.tracking.champion import promote
from segtrial.tracking.store import Store
from tests.support import assert_exit, for_blobs, write_cases


@pytest.fixture
def train(data, workspace, stand_in):
    write_cases(data)
    return lambda **changes: api.train(data, for_blobs(organs=[1], **changes), workspace=workspace.root)


def files_of(workspace):
    return {path for part in (workspace.artifacts, workspace.runs) for path in part.rglob("*") if path.is_file()}


def test_a_run_goes_with_all_its_files_and_nothing_else(train, workspace, cli, stand_in):
    kept, before = train(), files_of(workspace)
    doomed, at = train(seed=1), ["--workspace", workspace.root]
    both = files_of(workspace)
    assert_exit(cli("delete", doomed.run_id[:3], *at), 2, "too short")
    assert_exit(cli("delete", doomed.run_id[:8], "--dry-run", *at), 0, f"Would delete {doomed.model_uri}")
    assert files_of(workspace) == both > before
    assert cli("delete", doomed.run_id[:8], *at).json["runs"] == [doomed.run_id]
    assert files_of(workspace) == before
    assert [run.run_id for run in api.runs(workspace=workspace.root).runs] == [kept.run_id]
    assert [model.model_uri for model in api.models(workspace=workspace.root).models] == [kept.model_uri]
    assert (train(seed=1).model_uri, stand_in.trainings) == ("models:/data/3", 3)


def test_a_deleted_model_leaves_its_scores_and_no_weights(train, workspace):
    result = train()
    api.delete(result.model_uri, workspace=workspace.root)
    assert not list(workspace.root.rglob("weights.npz"))
    [run] = api.runs(workspace=workspace.root).runs
    assert (run.dice, run.model_uri) == (result.metrics["dice"], None)
    with pytest.raises(InputError, match="is not a model in"):
        api.delete(result.model_uri, workspace=workspace.root)
    api.delete(result.run_id, workspace=workspace.root)
    assert not files_of(workspace)


def test_champions_stay_until_no_rollback_needs_them(train, workspace):
    first, second, store = train(), train(seed=1), Store.open(workspace)
    for version in "12":
        promote(store, "data", version)
    before = files_of(workspace)
    for result, reason in ((first, "`segtrial rollback` needs it"), (second, "has the alias 'champion'")):
        for target in (result.run_id, result.model_uri):
            with pytest.raises(InputError, match=reason):
                api.delete(target, workspace=workspace.root)
    assert files_of(workspace) == before
    assert api.rollback("data", workspace=workspace.root).champion_version == "1"
    assert api.delete(second.model_uri, workspace=workspace.root).models == (second.model_uri,)


def test_a_run_stays_while_any_comparison_needs_it(train, data, workspace):
    alone, root = train(), workspace.root
    two, three = (
        api.compare(data, for_blobs(organs=[1]), Comparison(methods=["supervised"], seeds=seeds), workspace=root)
        for seeds in (2, 3)
    )
    with pytest.raises(InputError, match="needs it"):
        api.delete(alone.model_uri, workspace=root)
    gone = api.delete(two.run_id, workspace=root)
    assert (gone.runs, len(gone.kept)) == ((two.run_id,), 1)
    with pytest.raises(InputError, match=f"{three.run_id} needs it"):
        api.delete(alone.run_id, workspace=root)
    assert set(api.delete(three.run_id, workspace=root).runs) == {three.run_id, three.runs[2].run_id}
    assert api.delete(alone.run_id, workspace=root).models == (alone.model_uri,)


def test_a_comparison_leaves_the_run_that_it_only_reused(train, data, workspace):
    alone, root = train(), workspace.root
    both = api.compare(data, for_blobs(organs=[1]), Comparison(methods=["supervised"], seeds=2), workspace=root)
    assert both.runs[0].run_id == alone.run_id
    with workspace.lock(f"run-{both.run_id}"), pytest.raises(InputError, match="is at work"):
        api.delete(train(seed=7).run_id, workspace=root)
    assert set(api.delete(both.run_id, workspace=root).runs) == {both.run_id, both.runs[1].run_id}
    assert alone.model_uri in [model.model_uri for model in api.models(workspace=root).models]


def test_one_flag_repeats_a_run_with_a_change(train, workspace, cli):
    first, at = train(seed=4, fold=2, weight_decay=0.5, labels={"a": [1]}), ["--workspace", workspace.root]
    assert cli("train", "--like", first.run_id[:8], *at).json["run_id"] == first.run_id
    changed = cli("train", "--like", first.run_id[:8], "learning_rate=0.001", "--minutes", "1", *at).json["run_id"]
    before, after = (api.request_of(run_id, workspace=workspace.root) for run_id in (first.run_id, changed))
    assert after == (before[0], before[1].model_copy(update={"learning_rate": 0.001, "steps": None, "minutes": 1}))
    renamed = cli("train", "--like", first.run_id[:8], "labels={b: [1]}", *at)
    assert [label["name"] for label in renamed.json["labels"]] == ["b"]
    for command in ("runs", "models"):
        heading, *rows = (line.split() for line in cli(command, *at).err.splitlines() if "Seed" in line or "0." in line)
        assert heading[heading.index("Fold") + 1] == "Seed"
        assert all(" 2 4 " in " ".join(row) for row in rows)
        assert rows
