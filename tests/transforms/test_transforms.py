from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from builders import AFFINE, AXIS_ORDERS, make_case, preflight, rewrite, save, with_voxel, write_config, write_dataset
from segpilot.config import load_config
from segpilot.config.schema import Component
from segpilot.datasets.cases import Case
from segpilot.errors import ConfigError, SegpilotError
from segpilot.transforms import CheckLabelsd
from segpilot.transforms.batches import Batches
from segpilot.transforms.cache import cached
from segpilot.transforms.configured import build_transforms
from segpilot.transforms.preprocessing import preprocess

KEYS = ["image", "label"]


def cache(report):
    return [cached(case, facts.digests, report.config) for case, facts in report.survey.scanned]


def batches(rank=0, ranks=1, **changes):
    report = preflight(**changes)
    return Batches(report.config, cache(report), torch.device("cpu"), rank, ranks)


@pytest.mark.parametrize(("value", "said"), [(255, "255 (2 voxels)"), (-1, "-1 (2 voxels)"), (0.5, "0.5 (2 voxels)")])
def test_check_labels_in_a_compose_of_ones_own(value, said):
    save("label.nii.gz", with_voxel(value, (0, 0, slice(2)), np.float32)(make_case(0)[1]))
    with pytest.raises(RuntimeError) as wrapped:
        mt.Compose([mt.LoadImaged("label"), CheckLabelsd("label", 3)])({"label": "label.nii.gz"})
    error = wrapped.value.__cause__
    assert isinstance(error, ValueError)
    assert all(words in str(error) for words in ("label.nii.gz", said, "0 to 2"))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_check_labels_rounds_what_one_hot_would_truncate(kind):
    label = kind([[0.01, 0.9999, 2.04, 255]])
    assert mt.AsDiscrete(to_onehot=3)(label[:, :2])[0].tolist() == [1, 1]
    checked = CheckLabelsd("label", 3, ignore=255)({"label": label})["label"]
    assert type(checked) is type(label)
    assert checked.tolist() == [[0, 1, 2, 255]]


@pytest.mark.parametrize("order", AXIS_ORDERS[::7])
@pytest.mark.parametrize("angle", [0, 0.3])
def test_preprocessing_equals_monais(order, angle):
    turn = nib.affines.from_matvec(nib.eulerangles.euler2mat(angle, angle / 2))
    for key, array in zip(KEYS, make_case(0), strict=True):
        nib.save(nib.Nifti1Image(array, turn @ AFFINE).as_reoriented(order), f"{key}.nii.gz")
    spacing = [1.13, 2.07, 1.71]  # with no sample half-way between two voxels
    config = load_config(write_config(preprocess={"spacing": spacing, "crop_foreground": False}))
    ours = preprocess(Case("a", (Path("image.nii.gz"),), Path("label.nii.gz")), config)
    modes, target = ("bilinear", "nearest"), ours["resampling"].target
    steps = [mt.Orientationd(KEYS, "RAS", labels=None), mt.Spacingd(KEYS, spacing, mode=modes)]
    if angle:  # Spacing centres an oblique grid, so MONAI is given ours
        steps = [mt.ResampleToMatchd(KEYS, "grid", modes)]
    window = mt.ScaleIntensityRanged("image", -175, 250, 0, 1, clip=True)
    chain = mt.Compose([mt.LoadImaged(KEYS, ensure_channel_first=True), *steps, window])
    theirs = chain({key: f"{key}.nii.gz" for key in KEYS} | {"grid": MetaTensor(ours["image"], target.affine)})
    np.testing.assert_allclose(ours["image"], theirs["image"], atol=1e-4)
    np.testing.assert_allclose(target.affine, theirs["image"].affine, atol=1e-4)
    assert np.array_equal(ours["label"], theirs["label"])


def test_the_crop_is_monais_and_is_what_the_preflight_expects(config):
    report = preflight()
    case, facts = report.survey.scanned[0]
    whole = preprocess(case, preflight(preprocess={"crop_foreground": False}).config)["image"]
    cropped = preprocess(case, report.config)["image"]
    assert cropped.equal(mt.CropForeground()(whole).as_tensor())
    assert list(cropped.shape[1:]) == facts.target_shape == [18, 18, 16]
    assert preprocess(case, preflight(preprocess={"window": [900, 999]}).config)["image"].shape == whole.shape


def test_z_scores_equal_monais(config):
    report = preflight(preprocess={"window": None, "crop_foreground": False})
    expected = mt.NormalizeIntensity()(make_case(0)[0][None].astype(np.float32))
    np.testing.assert_allclose(preprocess(report.survey.scanned[0].case, report.config)["image"], expected, atol=1e-5)


def test_a_corrected_label_is_never_served_stale(config):
    before = cache(preflight())
    rewrite("data/labelsTr/case1.nii.gz", with_voxel(2, (17, 2, 3)))
    after = cache(preflight())
    assert [old.folder == new.folder for old, new in zip(before, after, strict=True)] == [True, False, True, True]
    assert after[1].array("label")[0, 15, 2, 3] == 2
    assert cache(preflight(labels={"map": {1: 2, 2: 1}}))[0].folder != before[0].folder


def test_a_file_that_changes_after_the_preflight_is_refused(config):
    report = preflight()
    rewrite("data/labelsTr/case1.nii.gz", with_voxel(2))
    with pytest.raises(SegpilotError, match="changed since the preflight"):
        cache(report)


@pytest.mark.parametrize("name", ["image.npy", "label.npy", "positions.npy", "case.json"])
def test_a_damaged_cache_file_is_built_again(name, config, caplog):
    file = cache(preflight())[0].folder / name
    sound = file.read_bytes()
    file.write_bytes(sound[:-5] + b"\x55" + sound[-4:])
    cache(preflight())
    assert file.read_bytes() == sound
    assert "damaged" in caplog.text


def test_a_batch_depends_on_seed_step_and_rank_alone(config):
    augment = [{"name": "RandAffined", "prob": 1, "rotate_range": 0.5}, {"name": "RandGaussianNoised", "prob": 1}]
    plain = batches(augment=augment)
    stream = batches(augment=augment, train={"loader_threads": 3}).starting_at(2)
    assert all(next(stream).image.equal(plain[step].image) for step in range(2, 12))
    others = plain[1], batches(augment=augment, seed=1)[0], batches(1, 2, augment=augment)[0]
    assert not any(other.image.equal(plain[0].image) for other in others)
    assert sorted(plain[0].cases + plain[1].cases) == ["case0", "case1", "case2", "case3"]


@pytest.mark.parametrize("held", [False, True])
def test_a_transform_that_works_in_place_leaves_the_cache_alone(held, config):
    brightened = batches(augment=[{"name": "own_parts.brighten_in_place"}], train={"cache_on_device": held})
    assert all(brightened[0].image.equal(batches()[0].image + 1) for _ in range(2))


def test_patches_are_padded_as_monai_pads(config):
    report = preflight(patch_size=[24, 24, 24])
    case = cache(report)[0]
    image = Batches(report.config, [case], torch.device("cpu"))[0].image[0]
    assert image.equal(mt.SpatialPad([24] * 3)(np.array(case.array("image"))).as_tensor())


def test_a_transform_fires_as_often_as_its_prob_says(config):
    plain = batches(patch_size=32, train={"batch_size": 300})[0].image
    flip = {"name": "RandFlipd", "spatial_axis": 1, "prob": 0.2}
    drawn = batches(patch_size=32, train={"batch_size": 300}, augment=[flip])[0].image
    flipped = (drawn != plain).flatten(1).any(1)
    assert 40 < flipped.sum() < 80
    assert drawn[flipped].equal(plain[flipped].flip(3))


def test_balancing_finds_a_rare_class():
    write_dataset("data", classes=2, relabel=with_voxel(2, (19, 17, 15)))

    def patches_with_it(**train):
        drawn = batches(patch_size=4, model={"name": "own_parts.Network"}, train={"batch_size": 200, **train})[0]
        return (drawn.label == 2).flatten(1).any(1).sum()

    assert patches_with_it() < 5
    assert 30 < patches_with_it(balance_classes=True) < 70


@pytest.mark.parametrize(
    "transform",
    [
        {"name": "RandAffined", "rotate_range": 0.5},
        {"name": "RandRotated", "range_x": 0.5},
        {"name": "RandZoomd", "min_zoom": 0.7, "max_zoom": 0.8, "mode": "trilinear", "align_corners": True},
        {"name": "Rand3DElasticd", "sigma_range": [2, 3], "magnitude_range": [50, 60]},
        {"name": "RandGridDistortiond", "distort_limit": 0.3},
    ],
    ids=lambda transform: transform["name"],
)
def test_labels_move_with_the_image_and_are_never_interpolated(transform):
    write_dataset("data", classes=2, relabel=lambda label: label * 2)
    moved, still = (batches(augment=a, train={"batch_size": 16})[0] for a in ([transform | {"prob": 1}], []))
    assert moved.label.unique().tolist() == [0, 2]
    off_moved, off_still = (((moved.image > 0.53) != (batch.label == 2)).sum() for batch in (moved, still))
    assert off_moved < off_still / 4


@pytest.mark.parametrize("zoom", [0.6, 1.4])
@pytest.mark.parametrize("mode", ["trilinear", ["trilinear", "nearest"]])
def test_zooming_leaves_the_label_centred_on_the_image(zoom, mode):
    ramp = torch.arange(40.0).expand(1, 40, 40, 40)
    (transform,) = build_transforms("augment", [Component(name="Zoomd", zoom=zoom, mode=mode, keep_size=False)])
    zoomed = transform({"image": ramp, "label": ramp})
    assert abs((zoomed["label"] - zoomed["image"]).mean()) < 0.1


@pytest.mark.parametrize(
    ("transform", "said"),
    [
        ({"name": "RandFlipp"}, "Did you mean RandFlip"),
        ({"name": "RandFlip"}, "not a dictionary transform"),
        ({"name": "RandFlipd", "probs": 1}, "Did you mean prob"),
        ({"name": "RandFlipd", "keys": "image"}, "must be image and label"),
        ({"name": "RandAffined", "mode": ["bilinear", "bilinear"]}, "must not be interpolated"),
        ({"name": "Rotate90d", "spatial_axes": [0, 2]}, "two axes of one length"),
        ({"name": "own_parts.Addd", "keys": "label", "amount": 0.5}, "values other than 0 to 2"),
        ({"name": "own_parts.Missing"}, "can't import"),
    ],
)
def test_a_faulty_transform_is_explained(transform, said, config):
    with pytest.raises(ConfigError, match=said):
        batches(augment=[transform], patch_size=[16, 16, 32])[0]


def test_a_transform_of_ones_own_drops_in(config):
    add = [{"name": "own_parts.Addd", "keys": "image", "amount": 2}]
    assert batches(augment=add)[0].image.equal(batches()[0].image + 2)
    assert batches(preprocess={"extra": add})[0].image.equal(batches()[0].image + 2)


@pytest.mark.parametrize("extra", [{"name": "Flipd", "spatial_axis": 0}, {"name": "RandGaussianNoised"}])
def test_extra_may_neither_move_the_scan_nor_be_random(extra, config):
    with pytest.raises(ConfigError, match=r"preprocess\.extra"):
        batches(preprocess={"extra": [extra]})
