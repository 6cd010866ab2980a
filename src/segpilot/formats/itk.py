"""NRRD, MetaImage and DICOM series, through the optional SimpleITK."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from segpilot.errors import DataError, missing_extra
from segpilot.formats.volume import Segment, Volume

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@contextmanager
def _simpleitk(path: Path) -> Iterator[Any]:
    try:
        import SimpleITK
    except ImportError:
        raise DataError("file-unreadable", path, missing_extra("formats", "this format")) from None
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        yield SimpleITK
    except (RuntimeError, ValueError, TypeError, OSError, zlib.error) as error:
        cause = str(error).strip().splitlines()[-1][-160:]
        raise DataError("file-unreadable", path, f"SimpleITK can't read it: {cause}") from error


def _header(sitk: Any, file: Path | str) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(file))
    reader.ReadImageInformation()
    return reader


def _affine(header: Any) -> np.ndarray:
    count, affine = header.GetDimension(), np.eye(4)
    if count >= 3:
        affine[:3, :3] = (np.reshape(header.GetDirection(), (count, count)) * header.GetSpacing())[:3, :3]
        affine[:3, 3] = header.GetOrigin()[:3]
    return _LPS_TO_RAS @ affine


def _voxels(sitk: Any, image: Any, volume: Volume) -> np.ndarray:
    array = sitk.GetArrayFromImage(image)
    array = np.moveaxis(array, -1, 0) if image.GetNumberOfComponentsPerPixel() > 1 else array
    return array.T.reshape((*volume.grid.shape, volume.channels))


class ItkFile(Volume):
    def __init__(self, path: Path) -> None:
        with _simpleitk(path) as sitk:
            header = _header(sitk, path)
            size, components = header.GetSize(), header.GetNumberOfComponents()
            fields = {key: header.GetMetaData(key) for key in header.GetMetaDataKeys()}
            numbers = sorted(int(m[1]) for key in fields if (m := re.fullmatch(r"Segment(\d+)_Name", key)))
            self.segments = tuple(
                Segment(  # before Slicer 4.11, each segment had a layer to itself
                    fields[f"Segment{number}_Name"].strip(),
                    int(fields.get(f"Segment{number}_Layer", number)),
                    int(fields.get(f"Segment{number}_LabelValue", 1)),
                )
                for number in numbers
            )
        super().__init__(path, (*size, components) if len(size) > 2 else size, _affine(header))
        if any(segment.layer not in range(self.channels) for segment in self.segments):
            raise DataError("file-unreadable", path, "its segments name layers that it doesn't have")

    def read(self) -> np.ndarray:
        with _simpleitk(self.path) as sitk:
            _verify_stream(self.path)
            return _voxels(sitk, sitk.ReadImage(str(self.path)), self)


def _verify_stream(path: Path) -> None:
    """ITK stops reading before the checksum, and takes damaged compressed data for voxels."""
    with path.open("rb") as file:
        header = file.read(2**22)
        packed = re.search(rb"^(CompressedData *= *True|encoding: *gz)", header, re.M | re.I)
        end = re.search(rb"^(ElementDataFile *= *LOCAL)?\r?\n", header, re.M)
        if not packed or not end or len(companions(path)) > 1:
            return
        file.seek(end.end())
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        while not stream.eof and (chunk := stream.unconsumed_tail or file.read(2**20)):
            stream.decompress(chunk, 2**22)
        stream.flush()
        if not stream.eof:
            raise ValueError("it ends early, as after a broken download")


def companions(path: Path) -> list[Path]:
    """All the files that make up a volume: a series' slices, or a header and its detached voxels."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
    if path.suffix.lower() not in (".mhd", ".nhdr"):
        return [path]
    with path.open(encoding="utf-8", errors="replace") as file:
        named = re.search(r"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", file.read(2**20), re.M)
    return [path, path.parent / named[1]] if named and (path.parent / named[1]).is_file() else [path]


class DicomSeries(Volume):
    """A folder that holds the slices of one series."""

    def __init__(self, path: Path) -> None:
        with _simpleitk(path) as sitk:
            series = sitk.ImageSeriesReader.GetGDCMSeriesIDs(str(path))
            if len(series) != 1:
                raise ValueError(f"it holds {len(series)} DICOM series; give each a folder of its own")
            self._files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path), series[0])
            headers = [_header(sitk, file) for file in self._files]
        read = {Path(file).name for file in self._files}
        for file in companions(path):
            if file.suffix.lower() == ".dcm" and file.name not in read:
                raise DataError("file-unreadable", path, f"its slice {file.name} is damaged")
        affine, (width, height, frames) = _affine(headers[0]), headers[0].GetSize()
        if len(headers) > 1:
            steps = np.diff([_affine(header)[:3, 3] for header in headers], axis=0)
            affine[:3, 2] = steps.mean(axis=0)  # not the slices' normal, which a tilted gantry leaves
            gaps = np.linalg.norm(steps, axis=1)
            if np.ptp(gaps) > 0.1 * np.median(gaps):
                cause = f"its slices lie {gaps.min():.3g} to {gaps.max():.3g} mm apart: is one missing?"
                raise DataError("spacing-implausible", path, cause)
        shape = (width, height, frames * len(headers), headers[0].GetNumberOfComponents())
        super().__init__(path, shape, affine)

    def read(self) -> np.ndarray:
        with _simpleitk(self.path) as sitk:  # as floats, since each slice may have its own slope
            source = self._files if len(self._files) > 1 else self._files[0]
            return _voxels(sitk, sitk.ReadImage(source, sitk.sitkFloat32), self)
