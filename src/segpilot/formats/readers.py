"""The one way in for every volume, whatever its format."""

from collections.abc import Callable
from pathlib import Path

from segpilot.errors import DataError
from segpilot.formats.itk import DicomSeries, ItkFile
from segpilot.formats.nifti import Nifti
from segpilot.formats.volume import Volume
from segpilot.text import listed

READERS: dict[str, Callable[[Path], Volume]] = {
    ".nii.gz": Nifti,
    ".nii": Nifti,
    ".nrrd": ItkFile,
    ".nhdr": ItkFile,
    ".mha": ItkFile,
    ".mhd": ItkFile,
}


def ending(path: Path) -> str | None:
    return next((suffix for suffix in READERS if path.name.lower().endswith(suffix)), None)


def stem(path: Path) -> str:
    return path.name[: len(path.name) - len(ending(path) or "")]


def open_volume(path: Path) -> Volume:
    if not path.exists():
        cause = "it is a link to a file that is gone" if path.is_symlink() else "there is no such file"
        raise DataError("file-missing", path, cause)
    if path.is_dir():
        return DicomSeries(path)
    suffix = ending(path)
    if suffix is None or not path.is_file():
        raise DataError("file-unreadable", path, f"segpilot reads {listed(READERS)} files and DICOM folders")
    return READERS[suffix](path)


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() == ".dcm":
        return True
    if not path.is_file() or path.name.upper() == "DICOMDIR":
        return False
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def find_volumes(folder: Path, depth: int = 6) -> list[Path]:
    """Every volume and DICOM folder below `folder`. Hidden files, and the runs that we wrote, are skipped."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    found = [entry for entry in entries if ending(entry) and not entry.is_dir()]
    if not found and any(is_dicom(entry) for entry in entries[:5]):
        return [folder]
    for entry in entries:
        if not depth or not entry.is_dir() or folder.resolve().is_relative_to(entry.resolve()):  # a link back up
            continue
        if not (entry / "train.log").exists():
            found += find_volumes(entry, depth - 1)
    return found
