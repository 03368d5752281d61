"""Scans and masks as other programs write them. Affines lead to RAS, as in nibabel."""

import highdicom
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from segtrial.data.cases import Case
from segtrial.data.cases import Dataset as Cases
from segtrial.data.masks import read_case_mask
from segtrial.data.segments import with_segments

LPS = np.diag([-1.0, -1, 1, 1])
TISSUE = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")


def save_itk(path, voxels, affine, **fields):
    """A fourth axis becomes the components of each voxel."""
    image = sitk.GetImageFromArray(voxels.transpose(2, 1, 0, *range(3, voxels.ndim)), isVector=voxels.ndim == 4)
    axes = (LPS @ affine)[:3]
    image.SetSpacing(spacing := np.linalg.norm(axes[:, :3], axis=0).tolist())
    image.SetDirection((axes[:, :3] / spacing).ravel().tolist())
    image.SetOrigin(axes[:, 3].tolist())
    for key, text in fields.items():
        image.SetMetaData(key, str(text))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, str(path), useCompression=True)
    return path


def save_slicer(path, mask, affine, names):
    fields = {}
    for index, (value, name) in enumerate(names.items()):
        fields |= {f"Segment{index}_Name": name, f"Segment{index}_LabelValue": value, f"Segment{index}_Layer": 0}
    return save_itk(path, mask, affine, **fields)


def _dataset(kind, **tags):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.update({"SOPClassUID": kind, "SOPInstanceUID": generate_uid(), **tags})
    return dataset


def _item(**tags):
    item = Dataset()
    item.update(tags)
    return item


def _decimals(values):
    return [f"{value:.6f}" for value in values]


def save_series(folder, voxels, affine, slices=None, **tags):
    """Files without endings, whose names are in no order and whose intercepts differ. Returns their datasets."""
    folder.mkdir(parents=True, exist_ok=True)
    axes = (LPS @ affine)[:3]
    spacing = np.linalg.norm(axes[:, :3], axis=0)
    shared = {
        **dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"), ""),
        **{key: generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        **{"Modality": "CT", "PatientID": "", "PatientName": "", "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"]},
        "ImageOrientationPatient": _decimals((axes[:, :2] / spacing[:2]).T.ravel()),
        "PixelSpacing": _decimals(spacing[1::-1]),
        "SliceThickness": _decimals(spacing[2:]),
    }
    written = []
    for index in range(voxels.shape[2]) if slices is None else slices:
        image = _dataset(CTImageStorage, **shared | tags, RescaleSlope=1, RescaleIntercept=-1024 - index)
        image.ImagePositionPatient = _decimals(axes @ [0, 0, index, 1])
        pixels = (voxels[:, :, index].T.astype(int) + 1024 + index).astype(np.uint16)
        image.set_pixel_data(pixels, "MONOCHROME2", 16)
        image.save_as(folder / f"IM{image.SOPInstanceUID[-12:]}", enforce_file_format=True)
        written.append(image)
    return written


def save_seg(path, series, segments):
    """`segments` are (i, j, k) booleans by name."""
    seg = highdicom.seg.Segmentation(
        series,
        np.stack([inside.T for inside in segments.values()], axis=-1).astype(np.uint8),
        "BINARY",
        [highdicom.seg.SegmentDescription(n, name, TISSUE, TISSUE, "MANUAL") for n, name in enumerate(segments, 1)],
        generate_uid(), 2, generate_uid(), 1, "test", "test", "1", "1",
    )  # fmt: skip
    path.parent.mkdir(parents=True, exist_ok=True)
    seg.save_as(path)
    return path


def save_rtstruct(path, series, affine, outlines):
    """`outlines` are lists of (points, 3) voxel coordinates by name."""
    first = series[0]
    study = _item(RTReferencedSeriesSequence=[_item(SeriesInstanceUID=first.SeriesInstanceUID)])
    frame = _item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    structures = _dataset(RTStructureSetStorage, Modality="RTSTRUCT", ReferencedFrameOfReferenceSequence=[frame])
    structures.StructureSetROISequence = [_item(ROINumber=n, ROIName=name) for n, name in enumerate(outlines, 1)]
    structures.ROIContourSequence = []
    for number, own in enumerate(outlines.values(), 1):
        world = [np.pad(points, [(0, 0), (0, 1)], constant_values=1) @ (LPS @ affine)[:3].T for points in own]
        contours = [_item(ContourGeometricType="CLOSED_PLANAR", ContourData=_decimals(each.ravel())) for each in world]
        structures.ROIContourSequence.append(_item(ReferencedROINumber=number, ContourSequence=contours))
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, structures, enforce_file_format=True)
    return path


def box_outlines(inside):
    """Of a box-shaped structure, along the outer edges of its voxels."""
    where = np.argwhere(inside)
    (left, front, _), (right, back, _) = where.min(axis=0) - 0.5, where.max(axis=0) + 0.5
    corners = [(left, front), (right, front), (right, back), (left, back)]
    return [np.array([(*corner, index) for corner in corners]) for index in np.unique(where[:, 2])]


def named_mask(path, scan, *order):
    case = Case(name="a", images=(), label=path)
    found = with_segments(Cases(source=path, cases=(case,)), order)
    return read_case_mask(found.cases[0], scan.canvas)[0].layers, found.label_names
