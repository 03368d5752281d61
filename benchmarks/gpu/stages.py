"""The stages of the GPU benchmark: the processes that each starts, their work, and the time that each is allowed."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.accuracy import THREE_CLASSES
from segtrial.data.phantoms import write_phantoms
from segtrial.planning.architecture import NETWORK_SIZES

STAGES = ("step", "predict", "hippocampus", "head_neck", "busy", "ablation")
DEFAULT_STAGES = ("step", "predict")
RATIOS = {
    "step": [("PyTorch, eager", "segtrial"), ("torch.compile", "segtrial")],
    "predict": [("MONAI", "segtrial, all windows"), ("MONAI", "segtrial, shortcuts")],
}
"""The rows whose seconds are divided, so that a ratio over 1 favours segtrial."""


@dataclass(frozen=True)
class Job:
    """One process. Only one runs at a time, so each has the GPU to itself."""

    stage: str
    name: str
    seconds: float
    """The least that it is allowed, with its imports and compiling. An estimate for a data centre's card."""
    module: str
    function: str
    arguments: dict = field(default_factory=dict)
    python: str | None = sys.executable
    """None if it needs PyTorch, and there is none."""


MACHINE = Job("machine", "segtrial", 45, "gpu.ours", "machine")


@dataclass(frozen=True)
class Work:
    """The size of the work. Each of the dicts at the end holds a data set under `data`, and settings to train with."""

    device: str
    """As PyTorch names it."""
    public: Path | None
    """The scans from which test beds are built. None if no bed is needed."""
    scan: Path
    step: dict
    """The patch and levels of the timed step."""
    timed_steps: int
    """The steps that are queued before the device is waited for."""
    busy_steps: int
    predict: dict
    hippocampus: dict
    head_neck: dict
    busy: dict
    ablation: dict


def full_size(public: Path, scratch: Path) -> Work:
    patch, levels, head_neck = [128] * 3, _levels(NETWORK_SIZES[-1].channels), public / "head_neck_ct"
    plan = {"spacing": [1.5] * 3, "patch": patch, "batch": 2, "network": {"levels": levels}}
    return Work(
        device="cuda",
        public=public,
        scan=public / "abdominal_ct" / "chest_ct.nii.gz",
        step={"patch": patch, "levels": levels},
        timed_steps=10,
        busy_steps=300,
        predict={"data": scratch / "patient-example" / "cases.csv", "labels": THREE_CLASSES, "steps": 300, **plan},
        hippocampus={"data": public / "Task04_Hippocampus", "minutes": 1},
        head_neck={"data": head_neck, "minutes": 3},
        busy={"data": head_neck, "minutes": 3, "labelled": 20},
        ablation={"data": scratch / "abdomens" / "cases.csv", "steps": 800},
    )


def toy_size(scratch: Path) -> Work:
    data, levels = write_phantoms(scratch / "phantoms", labelled=5, unlabelled=2), _levels((8, 8))
    plan = {"spacing": [6] * 3, "patch": [8] * 3, "batch": 2, "network": {"levels": [{"channels": 4}]}}
    tiny = {"data": data, "steps": 2, **plan}
    # Long enough to find something, so that the two sides' masks can be compared. MONAI's side normalises only CT.
    learning = {"steps": 60, "learning_rate": 0.02, "network": {"levels": levels}, "normalisation": "ct"}
    return Work(
        device="cpu",
        public=None,
        scan=data / "images" / "phantom_006.nii.gz",
        step={"patch": [8] * 3, "levels": levels[:1]},
        timed_steps=1,
        busy_steps=4,
        predict=tiny | learning | {"spacing": [4] * 3, "patch": [12] * 3},
        hippocampus=tiny,
        head_neck=tiny,
        busy=tiny,
        ablation=tiny,
    )


def _levels(widths: tuple[int, ...]) -> list[dict]:
    """As in nnU-Net, the first level is at full resolution, and each further one at half that of the last."""
    return [
        {"channels": width, "stride": [2 if index else 1] * 3, "kernel": [3] * 3} for index, width in enumerate(widths)
    ]


class Stages:
    """Each method gives the jobs of the stage that has its name."""

    def __init__(self, work: Work, torch: str | None, scratch: Path, out: Path) -> None:
        self.work, self.torch, self.scratch, self.out = work, torch, scratch, out
        self.workspace = {"scratch": scratch / "workspace"}
        self.pytorch = {"device": work.device, "precision": "auto", "norm": "instance"}

    def step(self) -> list[Job]:
        size = self.work.step | {"steps": self.work.timed_steps}
        theirs = size | self.pytorch
        return [
            Job("step", "segtrial", 80, "versus.ours", "step", size | {"precision": "auto"}),
            Job("step", "PyTorch, eager", 50, "versus.theirs", "step", theirs, self.torch),
            Job("step", "torch.compile", 130, "versus.theirs", "step", theirs | {"compiled": True}, self.torch),
        ]

    def predict(self) -> list[Job]:
        files = {"model": self.out / "predict-model", "scan": self.work.scan}
        ours, theirs = self.out / "segtrial.nii.gz", self.out / "monai.nii.gz"
        both = {"masks": [ours, theirs]}
        return [
            *self._model("predict", "patient-example", self.work.predict, seconds=130),
            Job("predict", "segtrial", 75, "gpu.ours", "predict", files | {"out": ours}),
            Job("predict", "MONAI", 45, "versus.theirs", "predict", files | {"out": theirs} | self.pytorch, self.torch),
            Job("predict", "the two masks", 10, "versus.ours", "agreement", both, self.torch and sys.executable),
        ]

    def hippocampus(self) -> list[Job]:
        return [Job("hippocampus", "segtrial", 180, "versus.ours", "train", self.work.hippocampus | self.workspace)]

    def head_neck(self) -> list[Job]:
        return [Job("head_neck", "segtrial", 360, "versus.ours", "train", self.work.head_neck | self.workspace)]

    def busy(self) -> list[Job]:
        arguments = self.work.busy | self.workspace | {"steps_each": self.work.busy_steps}
        return [Job("busy", "the methods", 500, "gpu.ours", "busy", arguments)]

    def ablation(self) -> list[Job]:
        files = {"data": self.work.ablation["data"], "model": self.out / "ablation-model"}
        arguments = files | self.workspace | {"timed_steps": self.work.timed_steps}
        return [
            *self._model("ablation", "abdomens", self.work.ablation, seconds=120),
            Job("ablation", "the rows", 330, "gpu.ours", "optimisations", arguments),
        ]

    def _model(self, stage: str, bed: str, settings: dict, seconds: float) -> list[Job]:
        """Build a test bed, and train on it. The model has one stage, as the pipelines that it is set against have."""
        arguments = settings | self.workspace | {"model": self.out / f"{stage}-model", "stages": 1}
        training = Job(stage, "training its model", seconds, "versus.ours", "train_and_save", arguments)
        if self.work.public is None:
            return [training]
        folders = {"bed": bed, "public": self.work.public, "folder": self.scratch / bed}
        return [
            Job(stage, "building its data", 60 if bed == "abdomens" else 20, "versus.ours", "bed", folders),
            training,
        ]
