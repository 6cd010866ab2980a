import math
from pathlib import Path

import numpy as np
import pytest

from builders import rewrite, with_voxel, write_config, write_dataset
from segpilot.config import load_config
from segpilot.config.resolver import mirrored_axes, nearest_patch
from segpilot.planning import sizing

CT = {"modality": {"0": "CT"}}


def init(cli, *options):
    text = cli("init", "data", "--out", "mine.yaml", *options)
    cli("preflight", "--config", "mine.yaml")
    return load_config("mine.yaml"), text


def test_every_choice_has_its_reason(cli):
    write_dataset("data", **CT)
    config, _ = init(cli)
    assert (config.num_classes, config.preprocess.spacing, config.model.name) == (3, (1.5, 1.5, 2), "unetr")
    low, high = config.preprocess.window[0]
    assert -200 < low < 20 and 230 < high < 400
    lines = [line.strip() for line in Path("mine.yaml").read_text().splitlines()]
    settings = [n for n, line in enumerate(lines) if ": " in line and not line.startswith(("#", "-"))]
    assert len(settings) > 10 and all(lines[n - 1].startswith("#") for n in settings)
    assert "exists" in cli("init", "data", "--out", "mine.yaml", status=2)


def test_it_asks_for_the_modality(cli):
    write_dataset("data")
    assert "--modality" in cli("init", "data", "--out", "mine.yaml", status=2)
    assert init(cli, "--modality", "MR")[0].preprocess.window is None


@pytest.mark.parametrize("value", [3, 9])
def test_a_stray_value_does_not_become_a_class(value, cli):
    write_dataset("data", **CT)
    rewrite("data/labelsTr/case1.nii.gz", with_voxel(value))
    config, text = init(cli)
    assert (config.num_classes, config.labels.map) == (3, {value: 0})
    assert "slip" in text and "slip" in Path("mine.yaml").read_text()


@pytest.mark.parametrize(("value", "slices"), [(255, 2), (3, 16)])
def test_not_annotated_does_not_become_a_class(value, slices, cli):
    def relabel(label):
        return np.where((label == 0) & (np.arange(16) < slices) & (np.arange(18)[:, None] > 1), value, label)

    write_dataset("data", relabel=lambda label: relabel(label).astype(np.uint8), **CT)
    config, text = init(cli)
    assert (config.num_classes, config.labels.ignore) == (3, value)
    assert "nobody annotated" in text


@pytest.mark.parametrize(("names", "flipped"), [(["liver", "lung"], [0]), (["lkid", "rkid"], [])])
def test_sided_classes_are_not_mirrored(names, flipped, cli):
    write_dataset("data", labels=dict(enumerate(["background", *names])), **CT)
    assert mirrored_axes(init(cli)[0]) == flipped


def test_thick_slices_go_last_and_are_not_turned_out_of_their_plane(cli):
    write_dataset("data", **CT)
    for number, spacing in enumerate([(1, 1, 4), (1, 6, 1), (6, 1, 1), (1, 1, 6)]):
        for kind in "images", "labels":
            rewrite(f"data/{kind}Tr/case{number}.nii.gz", affine=np.diag([*spacing, 1]))
    config, _ = init(cli, "--model", "dynunet")
    assert (config.preprocess.orientation, config.preprocess.spacing) == ("slices-last", (1, 1, 4.4))
    assert config.augment[1].arguments["rotate_range"] == [0, 0, 0.26]


def test_a_fault_without_a_sure_cure_is_left_to_the_user(cli):
    write_dataset("data", **CT)
    rewrite("data/labelsTr/case1.nii.gz", affine=np.eye(4))
    assert "grid-mismatch" in cli("init", "data", "--out", "mine.yaml", status=1)
    assert not load_config("mine.yaml").labels.use_image_header


def test_minutes_are_measured_on_this_machine(cli):
    write_dataset("data", **CT)
    config, _ = init(cli, "--model", "dynunet", "--minutes", 0.01)
    assert (config.train.max_minutes, config.train.steps, config.model.arguments["filters"][0]) == (0.01, None, 8)


@pytest.mark.parametrize("model", sizing.SIZES)
def test_less_memory_or_time_gives_a_smaller_patch_that_the_network_takes(model):
    def patch(memory, minutes=None):
        changes = {"model": {"name": model}, "patch_size": 64, "preprocess": {"spacing": [1, 1, 3]}}
        config = load_config(write_config(**changes, train={"max_minutes": minutes}))
        chosen = sizing.choose(config, [400, 400, 150], memory, lambda c: math.prod(c.patch_size) / 1e6)
        assert nearest_patch(config, chosen["patch_size"].value) == tuple(chosen["patch_size"].value)
        return math.prod(chosen["patch_size"].value)

    assert patch(40) > patch(4) and patch(40) > patch(40, minutes=5)


@pytest.mark.parametrize(("values", "expected"), [([0, 128, 255], {128: 1, 255: 2}), ([255, 1, 2], {255: 0})])
def test_255_can_be_a_class_or_the_background(values, expected, cli):
    write_dataset("data", relabel=np.uint8(values).__getitem__, **CT)
    config, _ = init(cli)
    assert (config.num_classes, config.labels.map, config.labels.ignore) == (3, expected, None)
