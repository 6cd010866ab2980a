import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from builders import AFFINE, make_case, save
from formats_builders import LPS, OBLIQUE, TILTED, edit, tags_of, write_multiframe, write_series
from segpilot.datasets.dicom_export import read_export
from segpilot.errors import DataError
from segpilot.formats.readers import open_volume, visible_files, volume_files

IMAGE = make_case(0)[0]


def read(path):
    return open_volume(Path(path)).read()[..., 0]


@pytest.mark.parametrize("affine", [AFFINE, OBLIQUE, TILTED], ids=["plain", "oblique", "tilted"])
def test_a_series_lies_where_its_tags_say(affine):
    series = write_series("series", IMAGE, affine)
    for path in Path("series"), series.files[5]:
        assert np.allclose(open_volume(path).grid.affine, affine, atol=1e-4)
        assert np.array_equal(read(path), IMAGE)


def test_itk_agrees_on_oblong_pixels():
    files = write_series("series", IMAGE, OBLIQUE).files
    sitk.WriteImage(sitk.ReadImage([str(file) for file in files]), "a.nii")
    assert open_volume(Path("a.nii")).grid.matches(open_volume(Path("series")).grid)


def test_monochrome1_is_not_inverted():
    write_series("series", IMAGE, PhotometricInterpretation="MONOCHROME1")
    assert np.array_equal(read("series"), IMAGE)


def test_frames_are_sorted_and_each_has_its_own_slope():
    write_multiframe("a.dcm", IMAGE, np.random.default_rng(0).permutation(16).tolist(), OBLIQUE)
    assert np.allclose(open_volume(Path("a.dcm")).grid.affine, OBLIQUE, atol=1e-4)
    assert np.array_equal(read("a.dcm"), IMAGE)


def test_uneven_frames_are_refused():
    write_multiframe("series/a.dcm", IMAGE, [0, 1, 2, 5, 6])
    with pytest.raises(DataError, match=r"2 to 6 mm apart: is one missing between frame 3 of a\.dcm and frame 4"):
        read("series")


def test_a_spect_file_steps_by_its_signed_spacing():
    series = write_multiframe("a.dcm", IMAGE, [15, 12, 9, 6, 3, 0])
    detector = tags_of(ImagePositionPatient=series.points([0, 0, 15]), ImageOrientationPatient=series.plane()[0])
    groups = {"SharedFunctionalGroupsSequence": None, "PerFrameFunctionalGroupsSequence": None}
    edit("a.dcm", **groups, DetectorInformationSequence=[detector], PixelSpacing=[1.5, 1.5], SpacingBetweenSlices=-6)
    assert np.allclose(open_volume(Path("a.dcm")).grid.affine, AFFINE @ np.diag([1, 1, 3, 1]))
    assert np.array_equal(read("a.dcm"), IMAGE[:, :, ::3])


def test_a_missing_slice_is_placed_by_its_neighbours():
    files = write_series("series", IMAGE).files
    files[3].unlink()
    with pytest.raises(DataError, match=f"is one missing between {files[2].name} and {files[4].name}"):
        read("series")


def test_a_slice_that_was_exported_twice_is_read_once_and_a_rival_is_refused():
    files = write_series("series", IMAGE).files
    shutil.copy(files[7], "series/again.dcm")
    assert np.array_equal(read("series"), IMAGE)
    assert "1 slice twice" in open_volume(Path("series")).notes[0]
    edit("series/again.dcm", RescaleIntercept=0)
    with pytest.raises(DataError, match=r"repeated: .*again\.dcm"):
        read("series")


def test_slices_that_drift_or_turn_are_refused():
    series = write_series("series", IMAGE)
    for depth, file in enumerate(series.files):
        edit(file, ImagePositionPatient=series.points([0.3 * min(depth, 15 - depth), 0, depth]))
    with pytest.raises(DataError, match="off an even stack"):
        read("series")
    edit(series.files[0], ImageOrientationPatient=[1, 0, 0, 0, 0, 1])
    with pytest.raises(DataError, match="differ in size or in orientation"):
        read("series")


def test_a_scout_within_a_series_is_no_slice_of_it():
    series = write_series("series", IMAGE)
    shutil.copy(series.files[0], "series/scout")
    edit("series/scout", ImageType=["DERIVED", "SECONDARY", "LOCALIZER"], ImageOrientationPatient=[1, 0, 0, 0, 0, 1])
    assert np.array_equal(read("series"), IMAGE)


def test_two_series_in_a_folder_are_told_apart_by_a_file():
    write_series("both", IMAGE)
    second = write_series("both", IMAGE + 1)
    with pytest.raises(DataError, match="holds 2 DICOM series"):
        read("both")
    assert np.array_equal(read(second.files[4]), IMAGE + 1)


def test_a_series_path_keeps_its_files_in_another_process():
    files = write_series("a", IMAGE).files
    Path("b").mkdir()
    files[0].rename("b/first")
    (series,) = read_export(visible_files(Path())).series
    path = pickle.loads(pickle.dumps(series.path))
    assert len(volume_files(path)) == 16
    assert np.array_equal(open_volume(path).read()[..., 0], IMAGE)


def test_files_without_a_preamble_are_dicom_too():
    for file in write_series("series", IMAGE).files:
        tags = pydicom.Dataset(pydicom.dcmread(file))
        pydicom.dcmwrite(file, tags, implicit_vr=True, little_endian=True)
        assert b"DICM" not in file.read_bytes()
    assert np.array_equal(read("series"), IMAGE)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_slices_give_their_stored_values(compressor):
    array = make_case(0, shape=(64, 64, 14))[0][:, :, 4:7]
    for depth, file in enumerate(write_series("series", array, PhotometricInterpretation="MONOCHROME1").files):
        stored = sitk.GetImageFromArray(np.ascontiguousarray(array[:, :, depth].T + 1024))
        sitk.WriteImage(stored, "packed.dcm", useCompression=True, compressor=compressor)
        packed, tags = pydicom.dcmread("packed.dcm"), pydicom.dcmread(file)
        assert packed.file_meta.TransferSyntaxUID.is_compressed
        tags.file_meta.TransferSyntaxUID = packed.file_meta.TransferSyntaxUID
        tags["PixelData"] = packed["PixelData"]
        tags.save_as(file)
    assert np.array_equal(read("series"), array)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    write_series("series", IMAGE)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(DataError, match=r'pip install "\.\[formats\]"'):
        read("series")


def test_a_folder_of_other_files_is_no_series():
    save("folder/a.nii", IMAGE)
    with pytest.raises(DataError, match="without DICOM files"):
        read("folder")


def test_real_series_are_read_as_itk_reads_them(real_data):
    dicom = real_data / "dicom"
    for folder in [*dicom.glob("sarcoma/STS_002/*/image"), dicom / "seg/24x38x3/image", dicom / "rt-utils"]:
        volume = open_volume(folder)
        image = sitk.ReadImage([str(entry.header.path) for entry in volume.slices], sitk.sitkFloat32)
        assert np.array_equal(volume.read()[..., 0], sitk.GetArrayFromImage(image).T)
        lps = LPS @ volume.grid.affine
        assert np.allclose(lps[:3, 3], image.GetOrigin())
        assert np.allclose(lps[:3, :3], np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing())
    assert np.array_equal(read(dicom / "seg/24x38x3/multiframe"), read(dicom / "seg/24x38x3/image"))
