"""Label values that do not fit the config, and their cures."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from builders import (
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


def test_class_tables():
    write_dataset("data", labels={"0": "background", "1": "liver"})
    assert alarms(preflight())["class-table-mismatch"].files == ["dataset.json"]
    assert "class_names names 4" in alarms(preflight(class_names=[*"abcd"]))["class-table-mismatch"].message
    assert not alarms(preflight(class_names=[*"abc"]))


def test_a_dominant_class():
    write_dataset("data", relabel=lambda a: np.where(np.arange(16) < 14, np.where(a, a, 3), 0).astype(np.uint8))
    assert alarms(preflight(num_classes=4))["class-dominant"].fix == {"num_classes": 3, "labels": {"ignore": 3}}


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


@pytest.mark.parametrize(("stored", "listed"), [(2, 4), (5, 2)])
def test_a_renumbered_class_is_mapped_and_not_dropped(stored, listed):
    write_dataset("data", relabel=renumbered(0, 1, stored))
    fix = alarms(preflight(labels={"map": {1: 1, listed: 2}, "others": 0}))["class-absent"].fix
    assert fix == {"labels": {"map": {1: 1, stored: 2}}}


def test_no_cure_guesses_which_of_several_unlisted_values_is_the_class():
    write_dataset("data", classes=4, relabel=renumbered(0, 1, 7, 8))
    finding = alarms(preflight(labels={"map": {1: 1, 4: 2}, "others": 0}))["class-absent"]
    assert finding.fix is None
    assert "voxels of the values 7 and 8" in finding.message


def test_a_cure_says_how_many_labelled_voxels_it_gives_up(config, cli):
    rewrite(LABEL, with_voxel(9, (1, 2, slice(3))))
    said = "This trains 3 voxels of the value 9 as background."
    assert said in cli("preflight", "--config", config, "--write-fix", "fixed.yaml", status=1)
    assert said in " ".join(Path("fixed.yaml").read_text().replace("#", " ").split())


def blurred(sigma, top=255, dtype=np.uint8):
    return lambda label: (
        ndimage.gaussian_filter((label > 0) * float(top), sigma).round(3 if top == 1 else 0).astype(dtype)
    )


@pytest.mark.parametrize(("sigma", "top"), [(0.4, 255), (0.6, 255), (1.2, 255), (0.6, 100)])
def test_a_blurred_mask_is_called_blurred_and_cured_by_a_threshold(sigma, top):
    write_dataset("data", classes=2, relabel=blurred(sigma, top))
    [finding] = alarms(preflight(num_classes=2)).values()
    assert finding.code == "label-out-of-range" and "interpolated" in finding.message
    report = preflight(num_classes=2, **finding.fix)
    assert not alarms(report)
    assert report.as_json()["class_voxels"][1] == pytest.approx(sum(TRUTH[1:]), rel=0.2)


def test_a_soft_mask_is_not_called_a_scan():
    write_dataset("data", classes=2, relabel=blurred(2, 1, np.float32))
    assert list(alarms(preflight(num_classes=2))) == ["label-not-integer"]


def test_a_scan_is_called_swapped_only_where_the_image_is_a_mask(config):
    image, label = voxels(IMAGE), voxels(LABEL)
    save(LABEL, image)
    assert "swapped" not in alarms(preflight())["label-is-image"].message
    save(IMAGE, label)
    assert "swapped" in alarms(preflight())["label-is-image"].message
