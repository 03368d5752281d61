"""An MLflow server whose artifacts lie in an S3-compatible store, both on loopback."""

import sys
from types import SimpleNamespace

import boto3
import pytest
import requests
from moto.server import ThreadedMotoServer

from segtrial import api
from segtrial.services.environment import variables
from segtrial.services.process import LOOPBACK, answers, free_port
from segtrial.services.servers import Address, mlflow_server
from segtrial.tracking.outbox import RunLog, deliver
from segtrial.tracking.store import Store
from tests.support import tiny


@pytest.fixture
def s3(workspace):
    (server := ThreadedMotoServer(LOOPBACK, port := free_port(), verbose=False)).start()
    chosen = {
        "MLFLOW_S3_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "MLFLOW_TRACKING_USERNAME": "admin",
        "MLFLOW_TRACKING_PASSWORD": (password := "for-mlflow-only"),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    address = Address(LOOPBACK, free_port())
    with variables(chosen), mlflow_server(workspace, address, Store.open(workspace).uri, password) as mlflow:
        (client := boto3.client("s3")).create_bucket(Bucket="lab")
        mlflow.wait_until(lambda: answers(f"{address.url}/health"))
        with variables({"MLFLOW_TRACKING_URI": address.url}):
            Store.open(workspace).client.create_experiment("segtrial", "s3://lab/artifacts")
            yield client
    server.stop()


@pytest.mark.long
def test_a_training_logs_to_s3_and_predict_loads_it(s3, prefect_api, phantoms, workspace, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "boto3", None)
        with pytest.raises(api.InputError, match=r"nothing was started.*`s3` extra"):
            api.train(phantoms, tiny(), workspace=workspace.root)
    assert not list(workspace.runs.glob("*/checkpoint.npz"))

    result = api.train(phantoms, tiny(), workspace=workspace.root)
    assert Store.open(workspace).client.get_run(result.run_id).data.metrics["dice"] == result.metrics["dice"]
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="lab", Prefix=f"artifacts/{result.run_id}")["Contents"]]
    assert any(key.endswith("weights.npz") for key in keys)
    scan = phantoms / "images" / "phantom_000.nii.gz"
    assert len(api.predict(result.model_uri, scan, tmp_path / "out", workspace=tmp_path / "elsewhere").outputs) == 1
    assert [model.model_uri for model in api.models(workspace=tmp_path / "elsewhere").models] == [result.model_uri]


@pytest.mark.parametrize(("status", "is_retried"), [(503, True), (403, False), (413, False)])
def test_metrics_pass_a_stuck_file_and_a_refused_one_is_set_aside(workspace, monkeypatch, status, is_retried):
    def refuse(*arguments):
        raise requests.HTTPError(response=SimpleNamespace(status_code=status))

    store = Store.open(workspace)
    log = RunLog(workspace, store.create_run("files", "run", 1))
    log.files({"large.txt": "text"})
    log.metrics({"later": 3})
    with monkeypatch.context() as patch:
        patch.setattr(store.client, "log_artifacts", refuse)
        assert (deliver(store, log.run_id) is not None) == is_retried
    assert store.client.get_run(log.run_id).data.metrics == {"later": 3}
    assert deliver(store, log.run_id) is None
    assert len(store.client.list_artifacts(log.run_id)) == is_retried
    assert len(list(workspace.logs.glob("refused/*/*/large.txt"))) == (not is_retried)
