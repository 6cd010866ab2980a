import gzip
import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from builders import AFFINE, alarms, make_case, preflight, save, voxels
from segpilot.errors import DataError
from segpilot.formats.readers import open_volume

OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, 0.1, 0.3)) @ AFFINE


def write_dicom(folder, image):
    Path(folder).mkdir(parents=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    cosines = "\\".join(f"{value:.8f}" for value in np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel())
    for index in range(image.GetDepth()):
        plane = image[:, :, index]
        position = "\\".join(f"{value:.6f}" for value in image.TransformIndexToPhysicalPoint((0, 0, index)))
        tags = {"0020|0032": position, "0020|0037": cosines, "0008|0060": "CT", "0020|000e": "1.2.3.4"}
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(f"{folder}/{index * 7 % image.GetDepth()}.dcm")  # names out of order
        writer.Execute(plane)


def write_segments(path, layers, segments):
    """`segments` are (name, layer, value), as 3D Slicer records them."""
    image = sitk.GetImageFromArray(np.stack([layer.T for layer in layers], -1).astype(np.uint8), isVector=True)
    image.CopyInformation(sitk.ReadImage(save("like.nii", layers[0])))
    for number, segment in enumerate(segments):
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True):
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path, useCompression=True)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "series"])
def test_the_same_scan_in_another_format_lands_on_the_same_coordinates(name):
    array, _ = make_case(0)
    image = sitk.ReadImage(save("a.nii", array, OBLIQUE))
    write_dicom(name, image) if name == "series" else sitk.WriteImage(image, name, useCompression=True)
    volume = open_volume(Path(name))
    assert np.allclose(volume.grid.affine, OBLIQUE, atol=1e-3)
    assert np.array_equal(volume.read()[..., 0], array)


def test_a_dicom_series_with_a_gap_is_refused():
    write_dicom("series", sitk.ReadImage(save("a.nii", make_case(0)[0])))
    Path("series/3.dcm").unlink()
    with pytest.raises(DataError, match="is one missing"):
        open_volume(Path("series"))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    sitk.WriteImage(sitk.Image(4, 4, 4, sitk.sitkUInt8), "a.nrrd")
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(DataError, match=r'pip install "\.\[formats\]"'):
        open_volume(Path("a.nrrd"))


@pytest.mark.parametrize(("unit", "millimetres"), [("meter", 1000), ("micron", 0.001), ("unknown", 1)])
def test_the_spatial_unit_is_applied(unit, millimetres):
    image = nib.Nifti1Image(make_case(0)[0], np.diag([*[1 / millimetres] * 3, 1]) @ AFFINE)
    image.header.set_xyzt_units(unit)
    nib.save(image, "a.nii")
    assert np.allclose(open_volume(Path("a.nii")).grid.affine, AFFINE)


def test_a_zero_voxel_size_is_not_turned_into_one():
    nib.save(nib.Nifti1Image(make_case(0)[0], None), "a.nii")
    raw = Path("a.nii").read_bytes()
    Path("a.nii").write_bytes(raw[:80] + bytes(4) + raw[84:])
    assert open_volume(Path("a.nii")).spacing_fault().code == "spacing-implausible"


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.nrrd", "a.mha"])
def test_a_file_that_is_cut_short_is_refused(name):
    sitk.WriteImage(sitk.ReadImage(save("b.nii", make_case(0)[0])), name, useCompression=True)
    Path(name).write_bytes(Path(name).read_bytes()[:-3])
    with pytest.raises(DataError, match="ends early"):
        open_volume(Path(name)).read()


def test_a_header_that_claims_too_much_is_refused_before_reading():
    raw = save("a.nii", make_case(0)[0]).read_bytes()
    Path("a.nii.gz").write_bytes(gzip.compress(raw[:42] + np.int16([2000] * 3).tobytes() + raw[48:]))
    with pytest.raises(DataError) as error:
        open_volume(Path("a.nii.gz"))
    assert error.value.code == "volume-too-large"


def test_slicer_segments_are_matched_by_name():
    truth = 0
    for number in range(3):
        image, label = make_case(number)
        truth += np.bincount(label.ravel())
        save(f"data/case{number}.nii.gz", image)
        renumbered, names = (label, ["liver", "spleen"]) if number != 1 else ((3 - label) % 3, ["Spleen", "liver"])
        write_segments(f"data/case{number}.seg.nrrd", [renumbered], [(n, 0, v) for v, n in enumerate(names, 1)])
    report = preflight()
    assert not alarms(report)
    assert report.config.names == ["background", "liver", "spleen"]
    assert report.survey.class_voxels() == truth.tolist()
    assert preflight(labels={"map": {"spleen": 1, "liver": 2}}).survey.class_voxels() == truth[[0, 2, 1]].tolist()
    assert preflight(num_classes=2, labels={"map": {"spleen": 1}, "others": 0}).survey.class_voxels()[1] == truth[2]
    assert "liver" in alarms(preflight(num_classes=2, labels={"map": {"spleen": 1}}))["label-out-of-range"].message


def test_slicer_names_are_pinned_by_init_and_doubted_when_misspelt(cli):
    for number, names in enumerate([["liver", "tumor"], ["liver", "tumor"], ["tumor", "liver"]]):
        image, label = make_case(number)
        save(f"data/case{number}.nii.gz", image)
        write_segments(f"data/case{number}.seg.nrrd", [label], [(n, 0, v) for v, n in enumerate(names, 1)])
    cli("init", "data", "--out", "mine.yaml", "--modality", "CT")
    assert "map: {liver: 1, tumor: 2}" in Path("mine.yaml").read_text()
    assert "by name" in cli("preflight", "data", "--set=labels.map={2: 1}", status=2)
    write_segments("data/case2.seg.nrrd", [label], [("liver", 0, 1), ("tumour", 0, 2)])
    assert "Did you mean tumor" in alarms(preflight(labels={"structures": ["liver", "tumor"]}))["class-outlier"].message


def test_overlapping_segments_need_an_order():
    for number in range(2):
        image, label = make_case(number)
        save(f"data/case{number}.nii.gz", image)
        layers = [(label > 0).astype(np.uint8), (label == 2).astype(np.uint8)]
        write_segments(f"data/case{number}.seg.nrrd", layers, [("organ", 0, 1), ("tumour", 1, 1)])
    assert "labels.structures" in alarms(preflight())["label-channels"].message
    truth = sum(np.bincount(make_case(number)[1].ravel()) for number in range(2))
    assert preflight(labels={"structures": ["organ", "tumour"]}).survey.class_voxels() == truth.tolist()


def test_every_real_file_is_read_as_its_own_library_reads_it(real_data):
    paths = [path for path in real_data.rglob("*.nii*") if "hippocampus" not in path.parts or "001" in path.name]
    assert len(paths) > 10
    for path in paths:
        if "dconn" in path.name:
            with pytest.raises(DataError, match="CIFTI"):
                open_volume(path)
            continue
        volume = open_volume(path)
        assert np.allclose(volume.grid.affine, nib.load(path).affine)
        np.testing.assert_allclose(volume.read().squeeze(), voxels(path), rtol=1e-6)


def test_real_slicer_files(real_data):
    for name, file in ("a", "Segmentation"), ("b", "SegmentationOverlapping"):
        Path(name).mkdir()
        shutil.copy(real_data / "slicer/CTChest4.nrrd", f"{name}/chest.nrrd")
        shutil.copy(real_data / f"slicer/{file}.seg.nrrd", f"{name}/chest.seg.nrrd")
    plain = preflight(num_classes=8, data={"root": "a"})
    stored = sitk.GetArrayFromImage(sitk.ReadImage("a/chest.seg.nrrd"))
    assert plain.survey.class_voxels() == np.bincount(stored.ravel()).tolist()
    layers = sitk.GetArrayFromImage(sitk.ReadImage("b/chest.seg.nrrd")) == 1
    both = preflight(data={"root": "b"}, labels={"structures": ["ribs", "overlapping sphere"]})
    assert both.survey.class_voxels()[1:] == [(layers[..., 0] & ~layers[..., 1]).sum(), layers[..., 1].sum()]
