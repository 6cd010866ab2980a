"""A DICOM file's tags, through pydicom."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from segpilot.errors import DataError, missing_extra
from segpilot.formats.volume import ENDS_EARLY

Tags = Any  # a pydicom.Dataset
_UNDEFINED_LENGTH = 0xFFFFFFFF


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """pydicom parses a value when it is first used, so damage can show at any time, as an error of any kind."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except ImportError:
        raise DataError("file-unreadable", path, missing_extra("formats", "DICOM")) from None
    except Exception as error:
        # pydicom's own message is left out: it can quote the file's bytes, and with them the patient's name.
        cause = getattr(error, "strerror", None) or "its DICOM data is damaged or incomplete"
        raise DataError("file-unreadable", path, cause) from None


def read_tags(path: Path, pixels: bool = False) -> Tags:
    """Parse a file. Use it, and what it returns, under `reporting_damage`."""
    import pydicom

    tags = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    for element in tags.values():
        if element.is_raw and element.length != _UNDEFINED_LENGTH and len(element.value or b"") < element.length:
            raise DataError("file-unreadable", path, ENDS_EARLY)
    if "TransferSyntaxUID" not in tags.file_meta:  # a file without the preamble
        tags.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return tags


def code(tags: Tags, keyword: str) -> str:
    """A UID, a code or numbers, as the text in the file; empty if the tag is absent.

    Going past pydicom's conversion is many times as fast, and spares the user a warning for each malformed UID.
    """
    element = tags.get_item(keyword)
    if element is None or element.value is None:
        return ""
    if isinstance(element.value, bytes):
        return element.value.decode("latin-1").strip("\0 ")
    if element.VM > 1:
        return "\\".join(str(value) for value in element.value)
    return str(element.value)


def numbers(tags: Tags, keyword: str) -> np.ndarray:
    """The values of a tag that holds numbers as text. Empty if it is absent."""
    written = code(tags, keyword)
    if not written:
        return np.zeros(0)
    return np.array(written.split("\\"), np.float64)


def number(tags: Tags, keyword: str, default: float) -> float:
    values = numbers(tags, keyword)
    if not values.size:
        return default
    return float(values[0])


def text(tags: Tags, keyword: str) -> str:
    """Words for people, in the file's character set. Empty if the tag is absent. Not checked, like `code`."""
    from pydicom import charset

    element = tags.get_item(keyword)
    if element is None or not isinstance(element.value, bytes):
        return code(tags, keyword)
    encodings = charset.convert_encodings(tags.original_character_set)
    return charset.decode_bytes(element.value, encodings, set(b"\r\n\t\f")).strip("\0 ")


def items(tags: Tags, *sequences: str) -> list[Tags]:
    """The items of a sequence, or of sequences within sequences, in one list. Empty if any is absent."""
    found = [tags]
    for keyword in sequences:
        inner: list[Tags] = []
        for item in found:
            inner += item.get(keyword) or []
        found = inner
    return found
