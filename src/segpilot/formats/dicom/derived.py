"""What the SEG and RTSTRUCT files that are written share: their patient, their study, and who made them."""

import importlib.metadata
from datetime import datetime
from pathlib import Path

from segpilot.files import atomic
from segpilot.formats.dicom.headers import MANUFACTURER, Header
from segpilot.formats.dicom.series import DicomSeries, Slice
from segpilot.formats.dicom.tags import Tags, read_tags, reporting_damage, text
from segpilot.formats.volume import Volume

ALGORITHM = "segpilot"
DESCRIPTION = "segpilot: automatic, not approved"
SERIES_NUMBER = 9001  # sorts after the scanner's series
REQUIRED_FROM_SOURCE = (  # must be present, but may be empty
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "AccessionNumber",
    "ReferringPhysicianName",
    "PositionReferenceIndicator",
)
_OPTIONAL_FROM_SOURCE = ("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod")
_LONGEST_NAME = 64


def why_no_source(scan: Volume) -> str | None:
    """Why a DICOM object can't refer to this scan, as the rest of a sentence that starts with its name."""
    if not isinstance(scan, DicomSeries):
        return "is not a series of DICOM images"
    for entry in scan.slices:
        header = entry.header
        uids = {
            "StudyInstanceUID": header.study_uid,
            "FrameOfReferenceUID": header.frame_of_reference,
            "SOPClassUID": header.class_uid,
            "SOPInstanceUID": header.instance_uid,
        }
        for keyword, uid in uids.items():
            if not uid:
                return f"has no {keyword}"
    return None


def version() -> str:
    try:
        return importlib.metadata.version("segpilot")
    except importlib.metadata.PackageNotFoundError:  # run from a folder, without being installed
        return "unknown"


def new_uid() -> str:
    import pydicom

    return pydicom.uid.generate_uid(prefix=None)  # from a UUID, which needs no registered root


def dicom_name(name: str) -> str:
    """A class's name as DICOM can hold it: on one line, without backslashes, and in 64 characters."""
    return " ".join(name.replace("\\", "/").split())[:_LONGEST_NAME].strip()


def set_unchecked(tags: Tags, keyword: str, value: object) -> None:
    """Set a value from the source as it is. If it is malformed, pydicom would quote it in a warning."""
    import pydicom

    representation = pydicom.datadict.dictionary_VR(keyword)
    tags.add(pydicom.DataElement(keyword, representation, value, validation_mode=pydicom.config.IGNORE))


def item(**values: object) -> Tags:
    """A set of tags, by their keywords."""
    import pydicom

    tags = pydicom.Dataset()
    for keyword, value in values.items():
        set_unchecked(tags, keyword, value)
    return tags


def file_reference(header: Header) -> Tags:
    return item(ReferencedSOPClassUID=header.class_uid, ReferencedSOPInstanceUID=header.instance_uid)


def image_reference(entry: Slice) -> Tags:
    reference = file_reference(entry.header)
    if len(entry.header.frames) > 1:
        reference.ReferencedFrameNumber = entry.frame.index + 1
    return reference


def save_derived(path: Path, tags: Tags, series: DicomSeries) -> None:
    """File the object under its source's patient and study, mark it as ours and as unapproved, and write it."""
    header = series.slices[0].header
    tags.SpecificCharacterSet = "ISO_IR 192"  # UTF-8, for the classes' names
    with reporting_damage(header.path):
        source = read_tags(header.path)
        for keyword in (*REQUIRED_FROM_SOURCE, *_OPTIONAL_FROM_SOURCE):
            if keyword in source or keyword in REQUIRED_FROM_SOURCE:
                set_unchecked(tags, keyword, text(source, keyword))
    set_unchecked(tags, "StudyInstanceUID", header.study_uid)
    set_unchecked(tags, "FrameOfReferenceUID", header.frame_of_reference)
    now = datetime.now()
    tags.InstanceCreationDate = tags.SeriesDate = now.strftime("%Y%m%d")
    tags.InstanceCreationTime = tags.SeriesTime = now.strftime("%H%M%S")
    tags.SeriesDescription = DESCRIPTION
    tags.Manufacturer = MANUFACTURER
    tags.ManufacturerModelName = ALGORITHM
    tags.SoftwareVersions = version()
    tags.ApprovalStatus = "UNAPPROVED"
    with atomic(path) as partial:
        tags.save_as(partial, enforce_file_format=True)
