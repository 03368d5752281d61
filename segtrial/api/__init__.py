"""What the commands do, for scripts and notebooks.

    from segtrial import api
    result = api.train("Task04_Hippocampus", api.Settings(minutes=2))
    api.predict(result.model_uri, "new_scans", "masks")

`workspace` defaults as on the command line. Bad input raises `InputError`; building `Settings` from bad values raises
pydantic's `ValidationError`. Heavy libraries are imported inside each function, once their workspace is set.
"""

from segtrial.api.data import check, download, init, score
from segtrial.api.machine import doctor
from segtrial.api.prediction import predict, tune, validate
from segtrial.api.records import clean, delete, export, models, rollback, runs
from segtrial.api.registration import registration_apply, registration_train, registration_validate
from segtrial.api.reviewing import review, review_app
from segtrial.api.training import compare, crossval, demo, report, request_of, resume, retrain, train
from segtrial.errors import InputError, SegtrialError
from segtrial.settings import (
    Cluster,
    Code,
    Comparison,
    Reading,
    Registration,
    Retraining,
    Settings,
    Sweep,
    WindowChange,
)

__all__ = [
    "Cluster", "Code", "Comparison", "InputError", "Reading", "Registration", "Retraining", "SegtrialError", "Settings",
    "Sweep", "WindowChange",
    "check", "clean", "compare", "crossval", "delete", "demo", "doctor", "download", "export", "init", "models",
    "predict", "registration_apply", "registration_train", "registration_validate", "report", "request_of", "resume",
    "retrain", "review", "review_app", "rollback", "runs", "score", "train", "tune", "validate",
]  # fmt: skip
