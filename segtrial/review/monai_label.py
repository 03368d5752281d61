"""The part of MONAI Label's protocol that its plug-in for 3D Slicer needs to fetch a case and to hand a mask back.

The plug-in takes a label map's values for the positions of the labels, counted from 1, so masks travel as classes.
"""

import json
import random
import secrets
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import httpx
import numpy as np
from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel, ValidationError

from segtrial.data.cases import name_key
from segtrial.data.formats import format_by_name
from segtrial.data.formats.nifti import encode_nifti
from segtrial.data.layers import mapped
from segtrial.data.scans import value_counts
from segtrial.errors import InputError
from segtrial.prediction.outputs import mask_output
from segtrial.prediction.records import CaseReview
from segtrial.review.decisions import Reviewer, Ticket, UnknownCase
from segtrial.review.volumes import ShownMask, Volumes, require_storable
from segtrial.text import first_few

_MODEL = "segtrial"
_STRATEGIES = {"least-trusted": "The waiting mask with the lowest confidence", "random": "Any waiting mask"}


class LabelInfo(BaseModel):
    name: str
    idx: int


class Parameters(BaseModel):
    client_id: str | None = None
    result_extension: Literal[".nrrd", ".seg.nrrd", ".nii", ".nii.gz"] = ".nii.gz"
    label_info: list[LabelInfo] = []


def monai_label_routes(volumes: Volumes) -> APIRouter:
    routes, folder = APIRouter(), volumes.folder
    handed_out: dict[str, float] = {}
    """When each case was last given to someone, by its key."""
    submitted: dict[str, Ticket] = {}
    """By the id of a sample, what its holder's own last submission made of the case."""

    def cases() -> list[CaseReview]:
        return [each for each in folder.records() if each.mask and not each.is_removed]

    def ticket_of(image: str) -> Ticket:
        return submitted.get(image) or Ticket.parse(image.partition(".")[0])

    @routes.get("/info/")
    def info() -> dict[str, Any]:
        records = cases()
        labels = list(dict.fromkeys(name for each in records for name in each.assessment.legend.values()))
        model = {"type": "segmentation", "dimension": 3, "description": "The case's current mask", "config": {}}
        return {
            "name": f"segtrial: {folder.root.name}",
            "description": "Predicted masks to review",
            "labels": labels,
            "models": {_MODEL: model | {"labels": {name: index for index, name in enumerate(labels, start=1)}}},
            "trainers": {},
            "strategies": {name: {"description": text} for name, text in _STRATEGIES.items()},
            "scoring": {},
            "train_stats": {},
            "datastore": {"total": len(records), "completed": sum(each.state != "waiting" for each in records)},
        }

    @routes.post("/activelearning/{strategy}")
    def next_sample(strategy: str) -> dict[str, Any]:
        if strategy not in _STRATEGIES:
            raise UnknownCase(f"There is no strategy '{strategy}'. Give {' or '.join(_STRATEGIES)}.")
        waiting = [each for each in cases() if each.state == "waiting"]
        if strategy == "random":
            random.shuffle(waiting)
        # A case that someone holds comes again only after all the others.
        waiting.sort(key=lambda each: handed_out.get(each.key, 0))
        if not (record := next((each for each in waiting if each.is_of(each.scans)), None)):
            return {}
        handed_out[record.key] = time.time()
        # Slicer keeps its downloads by name, and would show an earlier patient of the same name.
        name = f"{record.case}-{record.scan_digest[:12]}.nii.gz"
        return {"id": f"{Ticket.of(record)}.{secrets.token_hex(4)}", "name": name, "case": record.case}

    @routes.get("/datastore/")
    def datastore() -> dict[str, Any]:
        return {"objects": {str(Ticket.of(each)): {"image": {"name": each.case}, "labels": {}} for each in cases()}}

    @routes.get("/datastore/image")
    def scan_file(image: str) -> Response:
        """The first channel as NIfTI, whatever the scan's own format."""
        scan = volumes.scan(ticket_of(image).record(folder))
        content = encode_nifti(scan.as_stored(scan.voxels[..., 0]), scan.header)
        headers = {"Content-Disposition": 'attachment; filename="scan.nii.gz"'}
        return Response(content, media_type="application/gzip", headers=headers)

    @routes.post("/infer/{model}")
    def current_mask(model: str, image: str, params: Annotated[str, Form()] = "{}") -> Response:
        if model != _MODEL:
            raise UnknownCase(f"There is no model '{model}'. Give {_MODEL}.")
        record = (ticket := ticket_of(image)).record(folder)
        scan, mask = volumes.scan(record), volumes.mask(ticket)
        names, origin = dict(enumerate(mask.names.values(), start=1)), record.predictions[-1].origin
        with tempfile.TemporaryDirectory() as scratch:
            path = (
                Path(scratch)
                / f"{ticket}{'.seg.nrrd' if _needs_layers(record, mask) else _parsed(params).result_extension}"
            )
            numbers = mapped(mask.encoding().to_classes, mask.values)
            format_by_name(path).module.write(path, mask_output(scan.as_stored(numbers), scan, names, origin))
            return _multipart({"label_names": {name: index for index, name in names.items()}}, path)

    @routes.put("/datastore/label")
    def submit(image: str, label: UploadFile, params: Annotated[str, Form()] = "{}") -> dict[str, Any]:
        record, given = (ticket := ticket_of(image)).record(folder), _parsed(params)
        names = (current := volumes.mask(ticket)).names
        sent, is_named = volumes.uploaded(ticket, label.file, label.filename or "", names)
        if _needs_layers(record, current) and not is_named:
            raise InputError(
                "These structures overlap, which a label map would lose. In MONAI Label's settings, allow overlapping "
                "segments, and choose the file extension .seg.nrrd."
            )
        mask = sent if is_named else _by_position(sent.values, given.label_info, names)
        require_storable(record, mask)
        reviewer = Reviewer(folder, (given.client_id or "3D Slicer")[:100])
        record = reviewer.submit(ticket, volumes.scan(record), mask.values, mask.names)
        # Only an id with a suffix is one person's.
        if "." in image:
            submitted[image] = Ticket.of(record)
        return {"image": image, "label": image, "case": record.case, "state": record.state}

    return routes


def _needs_layers(record: CaseReview, mask: ShownMask) -> bool:
    return record.assessment.may_overlap or mask.values.ndim == 4


def _parsed(params: str) -> Parameters:
    try:
        return Parameters.model_validate_json(params)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"params is not understood at {list(first['loc'])}: {first['msg']}.") from error


def _by_position(numbers: np.ndarray, listed: list[LabelInfo], names: dict[int, str]) -> ShownMask:
    """Turn a label map's numbers into mask values, by the names that came with it, or else as they were sent."""
    drawn = set(value_counts(numbers))
    listed = sorted((each for each in listed if each.name != "background"), key=lambda each: each.idx)
    # Slicer numbers the voxels by a segment's position in the list, whatever its `idx`. A script goes by `idx`.
    by_position = dict(enumerate([each.name for each in listed] or names.values(), start=1))
    readings = [by_position, {each.idx: each.name for each in listed}]
    fitting = {tuple(each[number] for number in sorted(drawn)) for each in readings if drawn <= set(each)}
    if len(fitting) != 1:
        raise InputError(f"The mask holds {sorted(drawn)}, which label_info does not name clearly. Send a .seg.nrrd.")
    values = {name_key(name): value for value, name in names.items()}
    lookup = np.zeros(max(drawn, default=0) + 1, np.min_scalar_type(max(names)))
    for number, name in zip(sorted(drawn), fitting.pop(), strict=True):
        if name_key(name) not in values:
            known = first_few(list(names.values()), 20)
            raise InputError(f"The mask has the segment '{name}', and the model has {known}. Rename or remove it.")
        lookup[number] = values[name_key(name)]
    return ShownMask(lookup[numbers], names)


def _multipart(parameters: dict[str, Any], file: Path) -> Response:
    fields: dict[str, Any] = {
        "params": (None, json.dumps(parameters), "application/json"),
        "image": (file.name, file.read_bytes()),
    }
    request = httpx.Request("POST", "/", files=fields)
    return Response(request.read(), media_type=request.headers["Content-Type"])
