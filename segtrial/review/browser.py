"""The requests of the app in the browser. Volumes travel in RAS order, with x varying fastest."""

import getpass
import io
import zipfile
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Form, Query, Response, UploadFile
from isal import igzip
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from segtrial.data.geometry import bounding_box
from segtrial.data.intensity import describe
from segtrial.data.labels import hex_colour
from segtrial.data.layers import tidied, top, widened
from segtrial.errors import InputError
from segtrial.prediction.listing import case_rows
from segtrial.prediction.outputs import drafted
from segtrial.prediction.records import CaseReview
from segtrial.review.decisions import Reviewer, Ticket, UnknownCase, edited_output
from segtrial.review.volumes import ShownMask, Volumes, require_storable, usual_window

Name = Annotated[str, Field(min_length=1, max_length=100)]
_QUEUE_FIELDS = {"case", "state", "confidence", "flags", "model", "use"}


class Edits(BaseModel):
    runs: list[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]] = []
    """The voxels that were painted, each run as its first flat index, its length and its class."""
    classes: Annotated[list[list[PositiveInt]], Field(max_length=256)] = []
    """The mask values of each of those classes."""


class Decision(Edits):
    verdict: Literal["accept", "reject", "restore"]
    by: Name
    note: str = ""
    event: int = 0
    """The event to restore."""


def browser_routes(volumes: Volumes) -> APIRouter:
    routes, folder = APIRouter(prefix="/api"), volumes.folder

    def described(record: CaseReview) -> dict[str, Any]:
        (row,) = case_rows([record], folder.schedule())
        return row.model_dump(mode="json") | {
            "key": record.key,
            "ticket": str(Ticket.of(record)) if record.mask else None,
            "assessment": record.assessment.model_dump(include={"labels", "members", "usual_ml", "notes"}),
            "history": [
                each.model_dump(include={"action", "state", "by", "at", "note", "version"}) for each in record.history
            ],
        }

    @routes.get("/cases")
    def queue() -> dict[str, Any]:
        records, schedule = [each for each in folder.records() if not each.is_removed], folder.schedule()
        rows = zip(records, case_rows(records, schedule), strict=True)
        return {
            "folder": folder.root.name,
            "reviewer": getpass.getuser(),
            "schedule": schedule and schedule.model_dump(mode="json", exclude={"fates"}),
            "cases": [row.model_dump(include=_QUEUE_FIELDS) | {"key": record.key} for record, row in rows],
        }

    @routes.get("/cases/{key}")
    def case(key: str) -> dict[str, Any]:
        if not key.isalnum() or not (record := folder.record(key)):
            raise UnknownCase("That case is no longer in the folder.")
        return described(record)

    @routes.get("/{ticket}/volume")
    def volume(ticket: str) -> dict[str, Any]:
        record = (seen := Ticket.parse(ticket)).record(folder)
        scan, mask = volumes.scan(record), volumes.mask(seen)
        channels = [
            {"name": name or f"Channel {index + 1}", "ct": own.ct, "window": usual_window(scan.voxels[..., index])}
            for index, (own, name) in enumerate(zip_longest(describe(scan.voxels, scan.modalities), record.channels))
        ]
        labels = [
            {"value": value, "name": name, "colour": hex_colour(index)}
            for index, (value, name) in enumerate(mask.names.items())
        ]
        box = (found := bounding_box(top(mask.values))) and [(part.start, part.stop) for part in found]
        grid: dict[str, Any] = {"shape": scan.grid.shape, "spacing": scan.grid.spacing, "box": box}
        pieces, classes = mask.pieces(), {value: index for index, value in enumerate(mask.names, start=1)}
        members = [[classes[value] for value in own] for own in mask.encoding().members]
        grid |= {"members": members, "mayOverlap": record.assessment.may_overlap or mask.values.ndim == 4}
        return grid | {"channels": channels, "labels": labels, "pieces": pieces, "opening": mask.opening_voxel(pieces)}

    @routes.get("/{ticket}/classes")
    def classes(ticket: str) -> Response:
        return _array(volumes.mask(Ticket.parse(ticket)).classes())

    @routes.get("/{ticket}/slice")
    def one_slice(
        ticket: str, axis: Annotated[int, Query(ge=0, le=2)], index: NonNegativeInt, channel: NonNegativeInt = 0
    ) -> Response:
        voxels = volumes.scan(Ticket.parse(ticket).record(folder)).voxels
        if index >= voxels.shape[axis] or channel >= voxels.shape[3]:
            raise UnknownCase("The scan has no such slice.")
        return _array(np.moveaxis(voxels[..., channel], axis, 0)[index].astype("<f4"))

    @routes.post("/{ticket}/decision")
    def decide(ticket: str, decision: Decision) -> dict[str, Any]:
        seen, reviewer = Ticket.parse(ticket), Reviewer(folder, decision.by, decision.note)
        if decision.verdict == "restore":
            return described(reviewer.restore(seen, decision.event))
        if decision.verdict == "reject":
            return described(reviewer.reject(seen))
        if not decision.runs:
            return described(reviewer.accept(seen))
        require_storable(seen.record(folder), mask := _painted(volumes.mask(seen), decision))
        return described(reviewer.submit(seen, volumes.scan(seen.record(folder)), mask.values, mask.names))

    @routes.post("/{ticket}/upload")
    def upload(ticket: str, file: UploadFile, by: Annotated[Name, Form()], note: Annotated[str, Form()] = "") -> Any:
        record = (seen := Ticket.parse(ticket)).record(folder)
        mask, _ = volumes.uploaded(seen, file.file, file.filename or "", record.assessment.legend)
        require_storable(record, mask)
        return described(Reviewer(folder, by, note).submit(seen, volumes.scan(record), mask.values, mask.names))

    @routes.post("/{ticket}/download")
    def download(ticket: str, edits: Edits) -> Response:
        """The ticket's version of the mask, with any edits that are not yet saved."""
        record = (seen := Ticket.parse(ticket)).record(folder)
        if not edits.runs:
            return _attachment(folder.version_file(record, record.history[seen.events - 1].version))
        mask = _painted(volumes.mask(seen), edits)
        output = edited_output(record, volumes.scan(record), mask.values, mask.names)
        with drafted(folder.own / record.mask, output) as draft:
            return _attachment(draft)

    return routes


def _painted(mask: ShownMask, edits: Edits) -> ShownMask:
    misfit = InputError("The edits do not fit the mask. Open the case again.")
    if not all(len(own) <= len(mask.names) and mask.names.keys() >= set(own) for own in edits.classes):
        raise misfit
    values = mask.values.astype(np.min_scalar_type(max(mask.names)), copy=False)
    layers = widened(values, max(map(len, edits.classes), default=1))
    flat = layers.reshape(-1, layers.shape[3], order="F")
    for start, length, index in edits.runs:
        if start + length > len(flat) or index >= len(edits.classes):
            raise misfit
        flat[start : start + length] = edits.classes[index] + [0] * (layers.shape[3] - len(edits.classes[index]))
    return ShownMask(tidied(layers), mask.names)


def _array(array: np.ndarray) -> Response:
    content = igzip.compress(array.ravel("F").data, compresslevel=1)
    return Response(content, media_type="application/octet-stream", headers={"Content-Encoding": "gzip"})


def _attachment(mask: Path) -> Response:
    """A mask that is alone in its folder. One that is a header beside its voxels comes as a ZIP archive."""
    if len(files := list(mask.parent.iterdir())) == 1:
        return Response(mask.read_bytes(), media_type="application/octet-stream")
    with zipfile.ZipFile(content := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for file in files:
            archive.write(file, file.name)
    return Response(content.getvalue(), media_type="application/zip")
