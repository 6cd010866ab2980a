"""MetaImage: .mha, and .mhd with its data files."""

import os
from pathlib import Path

from segpilot.formats.itk import MAX_HEADER_BYTES, ItkFile, TextHeader, detached_files
from segpilot.formats.streams import reporting_damage, wrong_start

_POSITION_FIELDS = ("offset", "position", "origin", "transformmatrix", "rotation", "orientation")


class MetaImage(ItkFile):
    def __init__(self, path: Path) -> None:
        header = read_header(path)
        super().__init__(path, header)
        self.has_position = any(name in header.fields for name in _POSITION_FIELDS)


def metaimage_files(path: Path) -> list[Path]:
    return [path, *read_header(path).data_files]


def read_header(path: Path) -> TextHeader:
    """Lines of 'Name = value', of which ElementDataFile is the last."""
    fields: dict[str, str] = {}
    with reporting_damage(path), path.open("rb") as file:
        start = file.peek(32)
        while "elementdatafile" not in fields:
            line = file.readline(MAX_HEADER_BYTES)
            if not line or file.tell() > MAX_HEADER_BYTES:
                raise wrong_start(path, start, "MetaImage")
            name, _, value = os.fsdecode(line).partition("=")
            fields[name.strip().lower()] = value.strip()
        size = file.tell()
        data_files = []
        if fields["elementdatafile"].upper() != "LOCAL":
            following_lines = os.fsdecode(file.read(MAX_HEADER_BYTES)).splitlines()
            data_files = detached_files(path, fields["elementdatafile"], following_lines)
    return TextHeader(fields, size, data_files, is_deflated=fields.get("compresseddata", "").lower() == "true")
