"""NIfTI 1 and 2. nibabel parses the header; the voxels are streamed here, so that every byte is checked."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.affines import apply_affine
from nibabel.spatialimages import HeaderDataError

from segpilot.errors import DataError
from segpilot.files import atomic
from segpilot.formats.volume import Volume, slab_depth
from segpilot.volumes.grid import Grid

_DAMAGED: tuple[Any, ...] = (igzip.BadGzipFile, isal_zlib.error)
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by the header's unit code; mm, and unknown, are 1
_GEOMETRY = ("qform_code", "sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units", "pixdim")
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"  # the name may say otherwise
            yield igzip.IGzipFile(fileobj=file) if packed else file
    except EOFError:
        raise DataError("file-unreadable", path, "it ends early, as after a broken download") from None
    except _DAMAGED as error:
        raise DataError("file-unreadable", path, f"its compressed data is damaged ({error})") from error
    except OSError as error:
        raise DataError("file-unreadable", path, error.strerror or str(error)) from error


class Nifti(Volume):
    def __init__(self, path: Path) -> None:
        with _opened(path) as file:
            header = _parse_header(path, file.read(540))
        try:
            self._dtype, self._offset = header.get_data_dtype(), header.get_data_offset()
            self._slope, self._intercept = header.get_slope_inter()
            shape = tuple(int(length) for length in header.get_data_shape())
            with np.errstate(all="ignore"):
                affine, qform = _affines(header)
        except (KeyError, ValueError, OverflowError, HeaderDataError) as error:
            raise DataError("file-unreadable", path, f"its header is damaged ({error})") from error
        self.colour = self._dtype.names is not None
        if not self.colour and (self._dtype.kind not in "iuf" or self._dtype.itemsize > 8):
            raise DataError("file-unreadable", path, f"it holds {self._dtype} values, not plain real numbers")
        super().__init__(path, (*shape, 3) if self.colour and len(shape) > 2 else shape, affine)
        self._offset = max(self._offset, header.single_vox_offset)  # some writers leave it at 0
        self.nifti_header = header
        self.has_position = bool(header["sform_code"] or header["qform_code"])
        if qform is not None and not self.spacing_fault():
            corners = np.array([[0, 0, 0], *np.diag(shape[:3])])
            apart = np.linalg.norm(apply_affine(affine - qform, corners), axis=1).max()
            if not apart <= self.grid.spacing.max():  # a qform can't hold shear, so allow a voxel
                self.conflict = f"they lie up to {apart:.3g} mm apart"

    def _blocks(self, counts: list[int]) -> Iterator[np.ndarray]:
        with _opened(self.path) as file:
            file.seek(min(self._offset, 2**40))
            for count in counts:
                block = np.empty(count, self._dtype)
                if file.readinto(block.view(np.uint8)) < block.nbytes:
                    raise EOFError
                yield self._scaled(block)
            while file.read(2**20):  # gzip's checksum is verified at the very end
                pass

    def _scaled(self, block: np.ndarray) -> np.ndarray:
        if self.colour:
            return block
        block = block.astype(block.dtype.newbyteorder("="), copy=False)
        if self._slope is None or (self._slope, self._intercept) == (1, 0):
            return block
        with np.errstate(all="ignore"):
            return (block * np.float64(self._slope) + self._intercept).astype(np.float32)

    def read(self) -> np.ndarray:
        channels = 1 if self.colour else self.channels
        size = math.prod(self.grid.shape) * channels
        array = np.concatenate(list(self._blocks([min(2**22, size - n) for n in range(0, size, 2**22)])))
        if self.colour:
            array = np.concatenate([array[name] for name in "RGB"])
        return array.reshape((*self.grid.shape, -1), order="F")

    def slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        if self.colour:
            yield from super().slabs()
            return
        (width, height, slices), depth = self.grid.shape, slab_depth(self.grid.shape)
        counts = [width * height * min(depth, slices - start) for start in range(0, slices, depth)]
        for index, block in enumerate(self._blocks(counts * self.channels)):
            yield index // len(counts), block.reshape((width, height, -1), order="F")


def _parse_header(path: Path, start: bytes) -> Any:
    # Unchecked, because nibabel's check would turn a voxel size of 0 into 1.
    if start[344:347] == b"n+1" and len(start) >= 348:
        return nib.Nifti1Header(start[:348], check=False)
    if start[4:7] == b"n+2" and len(start) >= 540:
        header = nib.Nifti2Header(start, check=False)
        if 3000 <= header["intent_code"] < 3100:
            raise DataError("not-3d", path, "it is a CIFTI file, which holds surface data and no volume")
        return header
    if start.startswith(b"version https://git-lfs"):
        raise DataError("file-unreadable", path, "it is a Git LFS pointer; `git lfs pull` fetches the scan")
    cause = f"it starts with {start[:16]!r}, not with a whole NIfTI header" if start else "it is empty"
    raise DataError("file-unreadable", path, cause)


def _affines(header: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The affine in mm: the sform, else the qform, else a guess. And the qform, if it was passed over."""
    header = header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    unit = np.diag([*[_MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)] * 3, 1.0])
    if not header["sform_code"]:
        return unit @ header.get_best_affine(), None
    try:
        qform = unit @ header.get_qform() if header["qform_code"] else None
    except ValueError:  # not a rotation: no reader will prefer it
        qform = None
    return unit @ header.get_sform(), qform


def write_nifti(path: Path, array: np.ndarray, grid: Grid, scan_header: Any = None) -> None:
    """Write `array` unscaled. With a scan's header, the qform, sform and units are exactly the scan's."""
    kind = nib.Nifti2Image if isinstance(scan_header, nib.Nifti2Header) else nib.Nifti1Image
    image = kind(array, None, dtype=array.dtype)
    if scan_header is None:
        image.header.set_qform(grid.affine, 1)
        image.header.set_sform(grid.affine, 1)
        image.header.set_xyzt_units("mm")
    else:
        for name in (*_GEOMETRY, *_QUATERNION):
            image.header[name] = scan_header[name]
    with atomic(path) as partial, partial.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, 0) as packed:
        packed.write(image.to_bytes())
