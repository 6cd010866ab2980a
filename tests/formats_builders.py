"""Tiny DICOM files, written with pydicom alone, so that they owe nothing to segpilot's own writers."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from pydicom import uid

from builders import AFFINE, make_case

LPS = np.diag([-1.0, -1, 1, 1])
OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, 0.1, 0.3)) @ np.diag([1, 0.8, 1, 1]) @ AFFINE
TILTED = AFFINE + np.array([[0, 0, 0, 0], [0, 0, 0.5, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
PATIENT_NAME = "Zebedee Quux"  # without a caret, which makes libraries quote it in a warning
BIRTH_DATE = "19370521"


def tags_of(**values):
    tags = pydicom.Dataset()
    for keyword, value in values.items():
        setattr(tags, keyword, value)
    return tags


def save_tags(path, tags):
    tags.file_meta = pydicom.dataset.FileMetaDataset()
    tags.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tags.save_as(path, enforce_file_format=True)
    return Path(path)


def edit(path, **values):
    """Set tags in a file. None removes one."""
    tags = pydicom.dcmread(path)
    for keyword, value in values.items():
        if value is None:
            delattr(tags, keyword)
        else:
            setattr(tags, keyword, value)
    tags.save_as(path)


def _pixel_tags(columns, rows, bits, signed):
    return {
        "Columns": columns,
        "Rows": rows,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(signed),
    }


@dataclass
class WrittenSeries:
    files: list
    affine: np.ndarray
    shape: tuple
    shared: dict  # the patient's and the study's tags
    uid: str

    def points(self, voxels):
        return nib.affines.apply_affine(LPS @ self.affine, voxels).round(6).ravel().tolist()

    def plane(self):
        steps = (LPS @ self.affine)[:3, :2]
        spacing = np.linalg.norm(steps, axis=0)
        return (steps / spacing).T.round(8).ravel().tolist(), spacing[::-1].round(8).tolist()

    def groups(self, depths):
        """The functional groups of a multi-frame file with frames at these depths."""
        cosines, spacing = self.plane()
        shared = tags_of(
            PlaneOrientationSequence=[tags_of(ImageOrientationPatient=cosines)],
            PixelMeasuresSequence=[tags_of(PixelSpacing=spacing)],
        )
        positions = [tags_of(ImagePositionPatient=self.points([0, 0, depth])) for depth in depths]
        return {
            "NumberOfFrames": len(depths),
            "SharedFunctionalGroupsSequence": [shared],
            "PerFrameFunctionalGroupsSequence": [tags_of(PlanePositionSequence=[entry]) for entry in positions],
        }


def _series(array, affine, patient, like):
    shared = {
        "PatientName": PATIENT_NAME,
        "PatientBirthDate": BIRTH_DATE,
        "PatientID": patient,
        "StudyInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
    }
    return WrittenSeries([], affine, array.shape, like.shared if like else shared, uid.generate_uid())


def write_series(folder, array, affine=AFFINE, patient="P0", like=None, **changes):
    """One file a slice, under names without an order or an ending. With `like`, in that series' study."""
    series = _series(array, affine, patient, like)
    cosines, spacing = series.plane()
    for depth in range(array.shape[2]):
        values = {
            **series.shared,
            **_pixel_tags(*array.shape[:2], bits=16, signed=True),
            "SOPClassUID": uid.CTImageStorage,
            "SOPInstanceUID": uid.generate_uid(),
            "SeriesInstanceUID": series.uid,
            "SeriesNumber": 3,
            "Modality": "CT",
            "ImagePositionPatient": series.points([0, 0, depth]),
            "ImageOrientationPatient": cosines,
            "PixelSpacing": spacing,
            "SliceThickness": 2,
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
            "PixelData": (array[:, :, depth].T + 1024).astype("<i2").tobytes(),
        }
        tags = tags_of(**(values | changes))
        series.files.append(save_tags(Path(folder, f"IM{tags.SOPInstanceUID[-10:]}"), tags))
    return series


def write_multiframe(path, array, depths, affine=AFFINE):
    """Frame n holds the slice depths[n] of `array`, with a slope of its own."""
    series = _series(array, affine, "P0", None)
    tags = tags_of(
        **series.shared,
        **series.groups(depths),
        **_pixel_tags(*array.shape[:2], bits=16, signed=True),
        SOPClassUID=uid.EnhancedCTImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=series.uid,
        Modality="CT",
    )
    frames = []
    for depth, groups in zip(depths, tags.PerFrameFunctionalGroupsSequence, strict=True):
        scale = 2 ** (depth % 3)
        groups.PixelValueTransformationSequence = [tags_of(RescaleSlope=1 / scale, RescaleIntercept=0)]
        frames.append(array[:, :, depth].T * scale)
    tags.PixelData = np.array(frames, "<i2").tobytes()
    series.files.append(save_tags(path, tags))
    return series


def square(left, top, right, bottom, depth):
    """A contour around the voxels left..right and top..bottom."""
    left, top, right, bottom = left - 0.5, top - 0.5, right + 0.5, bottom + 0.5
    return [[left, top, depth], [right, top, depth], [right, bottom, depth], [left, bottom, depth]]


def boxes_of(mask):
    """Contours for a mask whose slices each hold one rectangle."""
    contours = []
    for depth in np.flatnonzero(mask.any(axis=(0, 1))):
        inside = np.argwhere(mask[:, :, depth])
        contours.append(square(*inside.min(axis=0), *inside.max(axis=0), depth))
    return contours


def write_contours(path, series, structures, **changes):
    """An RTSTRUCT. `structures` has each name's contours, in voxel coordinates; one of a single point is a POINT."""
    study = tags_of(RTReferencedSeriesSequence=[tags_of(SeriesInstanceUID=series.uid)])
    frame = tags_of(FrameOfReferenceUID=series.shared["FrameOfReferenceUID"], RTReferencedStudySequence=[study])
    tags = tags_of(
        **series.shared,
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[],
        ROIContourSequence=[],
    )
    for number, (name, contours) in enumerate(structures.items(), start=7):
        tags.StructureSetROISequence.append(tags_of(ROINumber=number, ROIName=name))
        drawn = []
        for contour in contours:
            kind = "POINT" if len(contour) == 1 else "CLOSED_PLANAR"
            points = series.points(contour)
            drawn.append(tags_of(ContourGeometricType=kind, NumberOfContourPoints=len(contour), ContourData=points))
        tags.ROIContourSequence.insert(0, tags_of(ReferencedROINumber=number, ContourSequence=drawn))
    tags.update(tags_of(**changes))
    return save_tags(path, tags)


def write_frames(path, series, structures, kind="BINARY"):
    """A SEG without its empty frames, and with the others shuffled. `structures` has each name's mask."""
    layers = dict(enumerate(structures.values(), start=1))
    if kind == "LABELMAP":
        layers = {0: sum(number * mask for number, mask in layers.items())}
    frames = [(n, int(depth)) for n, mask in layers.items() for depth in np.flatnonzero(mask.any(axis=(0, 1)))]
    frames = [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]
    tags = tags_of(
        **series.shared,
        **series.groups([depth for _, depth in frames]),
        **_pixel_tags(*series.shape[:2], bits=1 if kind == "BINARY" else 8, signed=False),
        SOPClassUID=uid.SegmentationStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        Modality="SEG",
        SegmentationType=kind,
        ReferencedSeriesSequence=[tags_of(SeriesInstanceUID=series.uid)],
        SegmentSequence=[tags_of(SegmentNumber=n, SegmentLabel=name) for n, name in enumerate(structures, start=1)],
    )
    pixels = np.array([layers[number][:, :, depth].T for number, depth in frames])
    if kind == "FRACTIONAL":
        tags.MaximumFractionalValue = 200
        pixels = pixels * 200
    pixels = pixels.astype(np.uint8)
    tags.PixelData = pydicom.pixels.pack_bits(pixels) if kind == "BINARY" else pixels.tobytes()
    if kind != "LABELMAP":
        for (number, _), groups in zip(frames, tags.PerFrameFunctionalGroupsSequence, strict=True):
            groups.SegmentIdentificationSequence = [tags_of(ReferencedSegmentNumber=number)]
    return save_tags(path, tags)


def write_patient(folder, number, patient=None, names=("liver", "spleen"), **changes):
    """The scan of make_case(number), labelled by an RTSTRUCT for even numbers and by a SEG for odd ones."""
    image, label = make_case(number)
    series = write_series(folder, image, patient=patient or f"P{number}", **changes)
    masks = {name: label == value for value, name in enumerate(names, start=1)}
    if number % 2:
        write_frames(Path(folder, f"label{number}"), series, masks)
    else:
        write_contours(Path(folder, f"label{number}"), series, {name: boxes_of(mask) for name, mask in masks.items()})
    return series


def write_export(folder, patients=4):
    """Labelled series, a scout, a dose and an unlabelled MR series, all in one folder."""
    written = [write_patient(folder, number) for number in range(patients)]
    image = make_case(50)[0]
    write_series(
        folder, image[:, :, :2], like=written[0], SeriesNumber=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    write_series(folder, image[:, :, :1], like=written[0], Modality="RTDOSE", SOPClassUID=uid.RTDoseStorage)
    write_series(folder, image, like=written[1], Modality="MR", SOPClassUID=uid.MRImageStorage)
    return written
