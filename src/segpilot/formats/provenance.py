"""A predicted mask's record of the models that made it, and of its scan. It holds digests, and no name.

The record is in the mask's own header, so it survives copying and renaming. For a format that can't hold it, it lies
in a hidden folder beside the mask, under the digest of the mask's bytes.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict, Field

from segpilot.errors import SegpilotError
from segpilot.files import write_text
from segpilot.formats.readers import is_dicom, open_label_file
from segpilot.formats.volume import Mask
from segpilot.formats.writers import MaskFormat

HIDDEN_FOLDER = ".segpilot"


class Provenance(BaseModel):
    """Where a mask came from.

    Example:
        record = read_provenance(Path("labels/case7.nii.gz"))
        is_a_prediction = record is not None and record.uncorrected
    """

    model_config = ConfigDict(frozen=True)

    scan: str  # the start of its `CaseFacts.image_hash`
    models: tuple[str, ...]  # the digest of each model's weights
    was_trained_on: bool  # one of the models, or the weights that it started from, has trained on the scan
    job: str = ""  # from `segpilot.predict`: one digest of the scan's files, the models and their settings
    voxels: str = ""  # the digest of the mask as it was written
    uncorrected: bool = Field(default=True, exclude=True)


def read_provenance(path: Path) -> Provenance | None:
    """The mask's record. None if segpilot didn't predict it, or an editor has dropped the record. Never raises."""
    with suppress(SegpilotError, OSError, ValueError):
        if (path.parent / HIDDEN_FOLDER).is_dir() and path.is_file() and (beside := _file_beside(path)).exists():
            return Provenance.model_validate_json(beside.read_bytes())
        if not is_dicom(path) and (volume := open_label_file(path, None)).comment:
            record = Provenance.model_validate_json(volume.comment)
            return record.model_copy(update={"uncorrected": digest_of_voxels(volume.read()) == record.voxels})
    return None


def is_uncorrected_prediction(path: Path) -> bool:
    record = read_provenance(path)
    return record is not None and record.uncorrected


def write_with_provenance(path: Path, mask: Mask, format: MaskFormat, record: Provenance) -> None:
    text = record.model_copy(update={"voxels": digest_of_voxels(mask.source_values())}).model_dump_json()
    format.write(path, replace(mask, comment=text))
    if not is_uncorrected_prediction(path):  # DICOM has no comment, and NRRD renumbers what Slicer can't hold
        write_text(_file_beside(path), text)


def _file_beside(path: Path) -> Path:
    return path.parent / HIDDEN_FOLDER / f"{digest_of_bytes(path)}.json"


def digest_of_bytes(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def digest_of_voxels(values: np.ndarray) -> str:
    """A digest of the mask's runs of equal values, which doesn't depend on its data type."""
    flat = values.ravel(order="F")
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), flat.size - 1)
    return xxhash.xxh3_64_hexdigest(ends.astype("<i8").tobytes() + flat[ends].astype("<f8").tobytes())
