import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from builders import (
    AFFINE,
    REPOSITORY,
    alarms,
    make_case,
    preflight,
    read_json,
    rewrite,
    save,
    voxels,
    with_voxel,
    write_config,
    write_dataset,
)
from segpilot.formats import streams
from segpilot.preflight.scan import case as scan

IMAGE, LABEL = "data/imagesTr/case1.nii.gz", "data/labelsTr/case1.nii.gz"
TRUTH = sum(np.bincount(make_case(number)[1].ravel()) for number in range(4)).tolist()


def renumbered(*values):
    return np.array(values, np.int16).__getitem__


@pytest.mark.parametrize(
    ("classes", "declared", "relabel", "said"),
    [
        (2, 14, lambda a: a, "class-absent: num_classes is 14"),
        (14, 2, lambda a: a, "but num_classes is 2, which allows 0 and 1"),
        (2, 2, renumbered(0, 255), "4 of 4 labels hold the value 255"),
        (3, 3, renumbered(-1, 0, 1), "the labels start at -1"),
        (3, 3, renumbered(1, 2, 3), "the labels start at 1"),
        (3, 3, None, "labelsTr/case3.nii.gz: 1 voxel, the first at (1, 2, 3)"),
    ],
)
def test_training_stops_before_a_model_exists(classes, declared, relabel, said):
    write_dataset("data", classes=classes, relabel=relabel or (lambda a: a))
    if relabel is None:
        rewrite("data/labelsTr/case3.nii.gz", with_voxel(3))
    command = [sys.executable, "-X", "importtime", REPOSITORY / "scripts/train.py", "--config"]
    done = subprocess.run([*command, write_config(num_classes=declared)], capture_output=True, text=True)
    assert done.returncode == 1
    assert said in done.stdout
    assert " torch\n" not in done.stderr and " numpy\n" in done.stderr
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("relabel", "declared", "fix"),
    [
        (renumbered(0, 1, 2), 2, {"num_classes": 3}),
        (renumbered(0, 1, 2), 14, {"num_classes": 3}),
        (renumbered(0, 1, 4), 3, {"labels": {"map": {4: 2}}}),
        (renumbered(0, 1, 4), 5, {"num_classes": 3, "labels": {"map": {4: 2}}}),
        (renumbered(-1, 0, 1), 3, {"labels": {"map": {-1: 0, 0: 1, 1: 2}}}),
        (renumbered(1, 2, 3), 4, {"num_classes": 3, "labels": {"map": {1: 0, 2: 1, 3: 2}}}),
        (renumbered(0, 127, 255), 3, {"labels": {"map": {127: 1, 255: 2}}}),
        (renumbered(0, 205, 600), 14, {"num_classes": 3, "labels": {"map": {205: 1, 600: 2}}}),
        (with_voxel(255, (0, slice(None))), 3, {"labels": {"ignore": 255}}),
        (with_voxel(-1, (0, slice(None)), np.int8), 3, {"labels": {"ignore": -1}}),
    ],
)
def test_the_written_fix_cures_the_data_set(relabel, declared, fix, cli):
    write_dataset("data", relabel=relabel)
    config = write_config(data={"root": "elsewhere"}, num_classes=declared)
    arguments = "--set", "data.root=data", "--json", "a.json", "--write-fix", "sub/fixed.yaml"
    cli("preflight", "--config", config, *arguments, status=1)
    errors = [finding for finding in read_json("a.json")["findings"] if finding["severity"] != "note"]
    assert len(errors) == 1, "no echo buries the fault"
    assert next(iter(alarms(preflight(num_classes=declared)).values())).fix == fix
    cli("preflight", "--config", "sub/fixed.yaml", "--json", "b.json", "--strict")
    assert read_json("b.json")["class_voxels"][1:] == TRUTH[1:]
    assert "this assumes that" in Path("sub/fixed.yaml").read_text()


def test_two_plausible_cures_are_both_given():
    write_dataset("data", classes=2, relabel=renumbered(0, 255))
    message = alarms(preflight(num_classes=2))["label-out-of-range"].message
    assert message.index("labels: {map: {255: 1}}") < message.index("labels: {ignore: 255}")


def test_masks_of_1_and_of_255_in_one_data_set():
    write_dataset("data", classes=2)
    rewrite(LABEL, lambda a: a * 255)
    finding = alarms(preflight(num_classes=2))["label-out-of-range"]
    assert (finding.fix, finding.files) == ({"labels": {"map": {255: 1}}}, ["labelsTr/case1.nii.gz"])


def test_a_fix_keeps_the_map_that_is_there():
    write_dataset("data", relabel=renumbered(0, 200, 600))
    assert alarms(preflight(labels={"map": {200: 1}}))["label-out-of-range"].fix == {
        "labels": {"map": {200: 1, 600: 2}}
    }


def test_256_classes_are_never_proposed():
    write_dataset("data", classes=256)
    for finding in alarms(preflight(num_classes=2)).values():
        assert all(cure.fix.get("num_classes") != 256 for cure in finding.cures)
    assert not preflight(num_classes=2).ok


def test_ranges_merges_and_others_with_names_that_follow():
    write_dataset("data", classes=6, labels=dict(enumerate(["background", *"abcde"])))
    report = preflight(labels={"map": {"2..3": 2, "e": 1}, "others": 0})
    counts = sum(np.bincount(make_case(number, 6)[1].ravel()) for number in range(4))
    assert not alarms(report)
    assert report.survey.class_voxels() == [counts[[0, 1, 4]].sum(), counts[5], counts[2:4].sum()]
    assert report.config.names == ["background", "e", "b + c"]


def test_one_bad_file_hides_no_other():
    write_dataset("data", cases=6)
    Path(IMAGE).write_bytes(b"")
    rewrite(LABEL, with_voxel(9))
    rewrite("data/imagesTr/case2.nii.gz", with_voxel(np.nan, dtype=np.float32))
    rewrite("data/labelsTr/case2.nii.gz", lambda a: with_voxel(8)(a)[:-1])
    Path("data/labelsTr/case3.nii.gz").unlink()
    rewrite("data/imagesTr/case3.nii.gz", lambda a: a + 1024)
    assert {code: finding.files for code, finding in alarms(preflight()).items()} == {
        "file-unreadable": ["imagesTr/case1.nii.gz"],
        "label-out-of-range": ["labelsTr/case1.nii.gz", "labelsTr/case2.nii.gz"],
        "image-not-finite": ["imagesTr/case2.nii.gz"],
        "grid-mismatch": ["labelsTr/case2.nii.gz"],
        "file-missing": ["labelsTr/case3.nii.gz"],
        "not-hounsfield": ["imagesTr/case3.nii.gz"],
    }


@pytest.mark.parametrize(
    ("file", "change", "affine", "fix"),
    [
        (IMAGE, with_voxel(np.nan, dtype=np.float32), AFFINE, {"preprocess": {"replace_non_finite": -1024}}),
        (LABEL, lambda a: a, np.eye(4), {"labels": {"use_image_header": ["case1"]}}),
        (
            LABEL,
            lambda a: a[2:],
            AFFINE @ nib.affines.from_matvec(np.eye(3), [2, 0, 0]),
            {"labels": {"resample": ["case1"]}},
        ),
    ],
)
def test_declared_cures_train_and_leave_the_files_alone(file, change, affine, fix, config, cli):
    rewrite(file, change, affine)
    before = Path(file).read_bytes()
    assert [finding.fix for finding in alarms(preflight()).values()] == [fix]
    cli("train", "--config", write_config(**fix))
    assert read_json("run/preflight.json")["class_voxels"] == TRUTH
    assert Path(file).read_bytes() == before


def test_a_header_is_never_copied_onto_a_label_in_another_axis_order(config):
    flipped = nib.load(LABEL).as_reoriented(np.array([[0, -1], [1, 1], [2, 1]]))
    save(LABEL, np.asanyarray(flipped.dataobj), nib.affines.from_matvec(np.eye(3), [4, 0, 0]) @ flipped.affine)
    assert [cure.fix for cure in alarms(preflight())["grid-mismatch"].cures] == [{"labels": {"resample": ["case1"]}}]


def test_a_leak_is_found_in_another_type_and_axis_order(config):
    for kind in "images", "labels":
        turned = nib.load(f"data/{kind}Tr/case1.nii.gz").as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
        save(f"data/{kind}Tr/case3.nii.gz", turned.get_fdata(), turned.affine)
    assert alarms(preflight())["split-leak"].files == ["imagesTr/case1.nii.gz", "imagesTr/case3.nii.gz"]
    rewrite("data/imagesTr/case3.nii.gz", with_voxel(-99.5), turned.affine)
    assert "split-leak" not in alarms(preflight())
    assert "the same patient" in alarms(preflight(data={"group": "case"}))["split-leak"].message


def test_class_tables():
    write_dataset("data", labels={"0": "background", "1": "liver"})
    assert alarms(preflight())["class-table-mismatch"].files == ["dataset.json"]
    assert "class_names names 4" in alarms(preflight(class_names=[*"abcd"]))["class-table-mismatch"].message
    assert not alarms(preflight(class_names=[*"abc"]))


def test_a_class_that_the_crop_or_the_spacing_erases(config):
    rewrite(LABEL, with_voxel(3, (0, 5, 5)))
    finding = alarms(preflight(num_classes=4))["class-erased"]
    assert (finding.severity, finding.fix) == ("error", {"preprocess": {"crop_foreground": False}})
    rewrite("data/labelsTr/case2.nii.gz", with_voxel(3, (15, 15, 15)))
    assert alarms(preflight(num_classes=4))["class-erased"].severity == "warning"
    assert alarms(preflight(num_classes=4, preprocess={"spacing": [3, 3, 4]}))["class-erased"].severity == "error"


def test_a_stray_voxel_does_not_hide_a_misplaced_mask():
    write_dataset("data", cases=7)
    rewrite(LABEL, lambda label: np.roll(label, 5, 0))
    rewrite("data/labelsTr/case2.nii.gz", with_voxel(9))
    files = {code: finding.files for code, finding in alarms(preflight()).items()}
    assert files == {"label-out-of-range": ["labelsTr/case2.nii.gz"], "class-outlier": ["labelsTr/case1.nii.gz"]}


def test_a_dominant_class():
    write_dataset("data", relabel=lambda a: np.where(np.arange(16) < 14, np.where(a, a, 3), 0).astype(np.uint8))
    assert alarms(preflight(num_classes=4))["class-dominant"].fix == {"num_classes": 3, "labels": {"ignore": 3}}


def test_thick_slices_along_different_axes(config):
    for number in range(4):
        for kind in "images", "labels":
            rewrite(f"data/{kind}Tr/case{number}.nii.gz", affine=np.diag([1, 4, 1, 1] if number == 1 else [1, 1, 4, 1]))
    finding = alarms(preflight())["slice-axis-varies"]
    assert finding.files == ["imagesTr/case1.nii.gz"]
    assert "slice-axis-varies" not in alarms(preflight(**finding.fix))


def test_accepting_for_named_cases_or_all(config, cli):
    for number in 0, 1:
        rewrite(f"data/labelsTr/case{number}.nii.gz", np.zeros_like)
    cli("preflight", "--config", config)
    cli("preflight", "--config", config, "--strict", status=1)
    assert alarms(preflight(preflight={"accept": {"label-empty": ["case0"]}}))["label-empty"].files == [LABEL[5:]]
    assert not alarms(preflight(preflight={"accept": ["label-empty"]}))


def test_notes(config):
    def notes(**changes):
        return {finding.code for finding in preflight(**changes).findings}

    flip = [{"name": "RandFlipd", "spatial_axis": 0}]
    assert notes(augment=flip) == {"cache-size", "validation-memory"}
    assert "sided-flip" in notes(augment=flip, class_names=["background", "kidney_left", "kidney_right"])
    assert "num-heads" in notes(model={"name": "unetr", "num_heads": 3})
    for number in range(4):
        rewrite(f"data/labelsTr/case{number}.nii.gz", lambda a: with_voxel(2, (15, 8))(with_voxel(1, (4, 8))(a * 0)))
    assert "sided-flip" in notes(augment=flip)


def test_unchanged_files_are_not_read_again_and_a_changed_one_always_is(config, monkeypatch):
    monkeypatch.setattr(streams, "SETTLED_NS", -1)
    label = save("data/labelsTr/case1.nii", voxels(LABEL))
    Path("data/dataset.json").write_text(Path("data/dataset.json").read_text().replace(LABEL[5:], LABEL[5:-3]))
    assert preflight().ok
    with monkeypatch.context() as patch:
        patch.delattr(scan, "CaseScan")
        patch.delattr(streams.DigestingFile, "digest")
        assert preflight().ok
    stat = label.stat()
    label.write_bytes(label.read_bytes()[:-1] + b"\x07")
    os.utime(label, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "label-out-of-range" in alarms(preflight())


def test_a_folder_without_a_config(cli):
    write_dataset("data", relabel=renumbered(0, 1, 4))
    assert "the value 4" in cli("preflight", "data", "--write-fix", "fixed.yaml", status=1)
    cli("preflight", "--config", "fixed.yaml")
    assert "class-absent" in cli("preflight", "data", "--num-classes", 5, status=1)


def test_without_btcv_it_says_where_to_get_it(cli):
    shutil.copytree(REPOSITORY / "configs", "configs")
    for command in ["preflight"], ["train", "--config", "configs/btcv.yaml"]:
        text = cli(*command, status=1)
        assert all(words in text for words in ("synapse.org", "data/btcv/RawData", "segpilot demo"))


def test_inputs_are_never_overwritten(config, cli):
    before = config.read_text()
    cli("preflight", "--config", config, "--write-fix", config, status=2)
    cli("preflight", "--config", config, "--json", "data/dataset.json", status=2)
    assert "under data.root" in cli("preflight", "--config", config, "--set", "cache_dir=data/cache", status=2)
    assert config.read_text() == before


def test_the_page_has_pictures_and_keeps_names_as_text(cli):
    name = "<img src=x onerror=alert(1)>[red]$\\x$"
    write_dataset("data", labels={"0": "background", "1": name, "2": "b"})
    rewrite(LABEL, with_voxel(7))
    assert name in cli("preflight", "--config", write_config(), "--html", "page.html", status=1)
    page = Path("page.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page
    assert page.count("data:image/jpeg") == 3 and "http" not in page.replace("base64", " ").split("data:")[0]


def test_real_scans_raise_few_alarms(real_data):
    data = {"root": str(real_data / "hippocampus"), "modality": "MR"}
    report = preflight(data=data, preprocess={"window": None}, patch_size=[32, 48, 32])
    assert report.ok and len(report.survey.scanned) == 260
    assert len({culprit.case.name for finding in alarms(report).values() for culprit in finding.culprits}) <= 5


def test_two_conventions_for_one_class():
    write_dataset("data")
    rewrite(LABEL, renumbered(0, 1, 4))
    assert alarms(preflight())["label-out-of-range"].fix == {"labels": {"map": {4: 2}}}


@pytest.mark.parametrize("names", [{}, {"class_names": ["background", "liver", "kidney", "spleen"]}])
def test_names_stay_with_their_values_when_a_class_goes(names, cli):
    write_dataset("data", relabel=renumbered(0, 1, 3), labels=["liver", "kidney", "spleen"])
    cli("preflight", "--config", write_config(num_classes=4, **names), "--write-fix", "fixed.yaml", status=1)
    assert "2 spleen" in cli("preflight", "--config", "fixed.yaml")
    assert preflight(labels={"map": {3: 2}}).config.names == ["background", "liver", "spleen"]


def test_a_fix_drops_the_map_entry_of_a_class_that_goes(config):
    fix = alarms(preflight(labels={"map": {1: 0, 2: 1, 9: 2}, "others": 0}))["class-absent"].fix
    assert fix == {"num_classes": 2, "labels": {"map": {1: 0, 2: 1}}}
    assert alarms(preflight(labels={"ignore": 0}))["class-absent"].fix is None


def test_a_fix_never_replaces_a_config_that_is_extended(config, cli):
    cli("preflight", "--config", config, "--write-fix", "first.yaml")
    cli("preflight", "--config", "first.yaml", "--write-fix", "second.yaml")
    cli("preflight", "--config", "second.yaml", "--write-fix", "first.yaml", status=2)
    with pytest.raises(SystemExit):
        cli("preflight", "--config", config, "--json", LABEL)
