"""FreeSurfer's .mgz and .mgh files."""

from pathlib import Path

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, header_dtype

from segpilot.formats.raw import DAMAGED_HEADER, RawVolume, Storage, damaged_header
from segpilot.formats.streams import read_start, wrong_start

_VERSION_FIELD = (1).to_bytes(4, "big")


class Mgh(RawVolume):
    def __init__(self, path: Path) -> None:
        start = read_start(path, DATA_OFFSET)
        if len(start) < DATA_OFFSET or not start.startswith(_VERSION_FIELD):
            raise wrong_start(path, start, "MGH")
        fields = np.frombuffer(start, header_dtype, count=1)[0]
        try:
            header = MGHHeader(fields.tobytes(), check=False)
            storage = Storage(path, DATA_OFFSET, header.get_data_dtype())
            with np.errstate(all="ignore"):
                affine = header.get_affine().astype(np.float64)
        except DAMAGED_HEADER as error:
            raise damaged_header(path, error) from error
        super().__init__(path, tuple(fields["dims"]), affine, storage)
        self.has_position = bool(fields["goodRASFlag"])
