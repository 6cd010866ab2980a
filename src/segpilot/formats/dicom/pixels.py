"""The values that a DICOM file stores, whatever its compression. They are never inverted for display."""

import tempfile
from pathlib import Path

import numpy as np

from segpilot.errors import DataError
from segpilot.formats.dicom.tags import Tags, number
from segpilot.formats.itk import simpleitk
from segpilot.formats.volume import ENDS_EARLY

_PIXEL_TAGS = ("Rows", "Columns", "NumberOfFrames", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")


def stored_values(tags: Tags, path: Path) -> np.ndarray:
    """All frames, as (frame, row, column)."""
    import pydicom

    if not any(keyword in tags for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise DataError("file-unreadable", path, f"it has no pixels; perhaps {ENDS_EARLY}")
    syntax = tags.file_meta.TransferSyntaxUID
    is_twelve_bit_jpeg = syntax == pydicom.uid.JPEGExtended12Bit  # pydicom tries Pillow on these, which fails
    if pydicom.pixels.get_decoder(syntax).is_available and not is_twelve_bit_jpeg:
        values = pydicom.pixels.pixel_array(tags)
    else:
        values = _decoded_by_itk(tags, path)
    count = int(number(tags, "NumberOfFrames", 1))
    return values.reshape(-1, tags.Rows, tags.Columns)[:count]


def _decoded_by_itk(tags: Tags, path: Path) -> np.ndarray:
    """For lossless JPEG, which archives often use, and for which pydicom's own plug-in is under the GPL.

    ITK is given the pixels alone, since it would rescale all frames alike and invert MONOCHROME1.
    """
    import pydicom

    bare = pydicom.Dataset()
    bare.file_meta = pydicom.dataset.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = tags.file_meta.TransferSyntaxUID
    bare.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID = pydicom.uid.generate_uid()
    bare.SamplesPerPixel = 1
    bare.PhotometricInterpretation = "MONOCHROME2"
    for keyword in (*_PIXEL_TAGS, "PixelData"):
        if keyword in tags:
            bare.add(tags[keyword])
    with tempfile.TemporaryDirectory() as folder, simpleitk(path) as sitk:
        file = str(Path(folder, "pixels.dcm"))
        bare.save_as(file, enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(file))
