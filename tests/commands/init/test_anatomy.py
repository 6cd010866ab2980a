import numpy as np
import pytest
from scipy import ndimage

from builders import make_case, preflight, save
from segpilot.commands.init.anatomy import measure_anatomy, measure_label, spread_evenly
from segpilot.progress import silent

MILLIMETRES = np.ones(3)


def measured(classes, spacing=MILLIMETRES, coarser=4.0):
    return measure_label(classes, spacing, np.full((1, 3), coarser))


def test_a_labels_box_is_in_millimetres():
    classes = np.zeros((30, 30, 10), np.int16)
    classes[2:12, 5:9, 1:7] = 1
    classes[26:28, 5:25, 2:8] = 3
    classes[0] = -1
    assert measured(classes, np.array([1.0, 2.0, 5.0])).box.tolist() == [26, 40, 35]
    assert measured(np.zeros_like(classes)) is None


def test_the_labelled_box_holds_the_larger_cases_but_not_one_outlier():
    for number, length in enumerate([4] * 7 + [8] * 3 + [16]):
        image, label = make_case(number)
        label[:] = 0
        label[2 : 2 + length, 4:8, 4:8] = 1
        save(f"data/images/{number}.nii.gz", image, np.eye(4))
        save(f"data/labels/{number}.nii.gz", label, np.eye(4))
    survey = preflight(data={"fold": "all"}, preprocess={"spacing": 1}).survey
    assert measure_anatomy(survey, silent).labelled.tolist() == [8, 4, 4]


@pytest.mark.parametrize("step", [1, 3, 5])
def test_the_blur_is_the_dice_lost_by_resampling_down_and_back(step):
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(60, 60, 60)), 3)
    classes = np.digitize(field, np.quantile(field, [0.5, 0.65]))  # a thin shell around thick blobs
    back = classes[step // 2 :: step, step // 2 :: step, step // 2 :: step]
    back = back.repeat(step, 0).repeat(step, 1).repeat(step, 2)
    for number, blurs in measured(classes, coarser=step).blurs.items():
        true, resampled = classes == number, back == number
        dice = 2 * (true & resampled).sum() / (true.sum() + resampled.sum())
        assert blurs[0] == pytest.approx(1 - dice, abs=0.05)


def test_the_reach_is_how_far_the_other_classes_lie():
    classes = np.zeros((100, 10, 10), np.int16)
    classes[10] = 1
    assert measured(classes).reach == 0
    classes[50] = 2
    assert measured(classes, np.array([2.0, 1, 1])).reach == 80


def test_a_sample_comes_from_all_over_the_list():
    assert spread_evenly(range(100), 4) == [0, 25, 50, 75]
    assert spread_evenly([1, 2], 4) == [1, 2]
