"""Pairs of a .hdr and an .img file: Analyze 7.5, and NIfTI's own pairs. The .hdr stands for both."""

from pathlib import Path

import nibabel as nib
import numpy as np

from segpilot.errors import DataError
from segpilot.formats.nifti import NIFTI1_HEADER_BYTES, NIFTI2_HEADER_BYTES, Nifti, nifti_version
from segpilot.formats.raw import DAMAGED_HEADER, RawVolume, Storage, damaged_header
from segpilot.formats.streams import read_start, wrong_start
from segpilot.formats.volume import Volume

HEADER_ENDINGS = (".hdr", ".hdr.gz")
DATA_ENDINGS = (".img", ".img.gz")
_HEADER_SIZE_FIELDS = (NIFTI1_HEADER_BYTES.to_bytes(4, "little"), NIFTI1_HEADER_BYTES.to_bytes(4, "big"))


def open_pair(path: Path) -> Volume:
    """Open a pair by either of its files."""
    header_file = _sibling(path, HEADER_ENDINGS)
    data_file = _sibling(path, DATA_ENDINGS)
    if not header_file.is_file():
        raise DataError("file-missing", path, f"its header, {header_file.name}, is not beside it")
    if not data_file.is_file():
        raise DataError("file-missing", path, f"it is only a header, and its data file, {data_file.name}, is missing")
    start = read_start(header_file, NIFTI2_HEADER_BYTES)
    if nifti_version(start, is_pair=True):
        return Nifti(header_file, data_file)
    if len(start) < NIFTI1_HEADER_BYTES or not start.startswith(_HEADER_SIZE_FIELDS):
        raise wrong_start(header_file, start, "Analyze or NIfTI")
    return Analyze(header_file, data_file, start[:NIFTI1_HEADER_BYTES])


def pair_files(path: Path) -> list[Path]:
    """The header, the data file, and the .mat in which SPM keeps the position: those that exist."""
    files = [_sibling(path, endings) for endings in (HEADER_ENDINGS, DATA_ENDINGS, (".mat",))]
    return [file for file in files if file.is_file()] or [path]


def has_header_beside(path: Path) -> bool:
    """Whether `path` is the .img of a pair."""
    return path.name.lower().endswith(DATA_ENDINGS) and _sibling(path, HEADER_ENDINGS).is_file()


def _sibling(path: Path, endings: tuple[str, ...]) -> Path:
    """The file of the same name with one of these endings; with the first, if there is none."""
    if path.name.lower().endswith(endings):
        return path
    name = path.name
    if name.lower().endswith(".gz"):
        name = name[: -len(".gz")]
    stem = name.rpartition(".")[0]
    for ending in (*endings, *map(str.upper, endings)):
        if path.with_name(stem + ending).is_file():
            return path.with_name(stem + ending)
    return path.with_name(stem + endings[0])


class Analyze(RawVolume):
    """Analyze 7.5 records no orientation. It is placed as nibabel and SPM place it: by a .mat file, or else as LAS."""

    def __init__(self, path: Path, data_file: Path, header_bytes: bytes) -> None:
        header = nib.Spm2AnalyzeHeader(header_bytes, check=False)
        try:
            slope, intercept = header.get_slope_inter()
            offset = max(header.get_data_offset(), 0)
            storage = Storage(data_file, offset, header.get_data_dtype(), slope, intercept)
            shape = header.get_data_shape()
            header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
            with np.errstate(all="ignore"):
                affine = header.get_best_affine()
        except DAMAGED_HEADER as error:
            raise damaged_header(path, error) from error
        position_file = _sibling(path, (".mat",))
        self.has_position = position_file.is_file()
        if self.has_position:
            affine = _spm_affine(path, position_file)
        super().__init__(path, shape, affine, storage)


def _spm_affine(header_file: Path, position_file: Path) -> np.ndarray:
    files = {"header": str(header_file), "image": str(header_file), "mat": str(position_file)}
    try:
        return nib.Spm2AnalyzeImage.from_file_map(nib.Spm2AnalyzeImage.make_file_map(files)).affine
    except Exception as error:  # SciPy's reader of MATLAB files raises errors of many kinds
        raise DataError("file-unreadable", position_file, f"it holds no position as SPM writes it ({error})") from error
