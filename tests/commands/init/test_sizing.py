"""Plans for kinds of data that the tests have no files of, from their facts alone."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from segpilot.commands.init.anatomy import COARSENINGS, Anatomy
from segpilot.commands.init.draft import as_config
from segpilot.commands.init.recipe import ct_window
from segpilot.commands.init.sizes import WIDTHS
from segpilot.commands.init.sizing import Budget, Sizer
from segpilot.commands.init.timing import Measurement, count_windows
from segpilot.config.resolver import resolve
from segpilot.config.yaml_text import Entry


def anatomy(spacing, scan, labelled, thicknesses, cases=40, reach=0):
    """A class of some thickness loses more of itself the coarser the grid is."""
    spacings = min(spacing) * COARSENINGS
    blurs = np.mean([1 - np.exp(-(spacings - min(spacing)) / 1.5 / thickness) for thickness in thicknesses], axis=0)
    sizes = (np.array(sides, float) for sides in (spacing, scan, labelled))
    CLASSES[tuple(scan)] = len(thicknesses) + 1
    return Anatomy(*sizes, reach, blurs, cases)


CLASSES = {}  # by the scan's size
HEART = anatomy([1.5, 1.5, 10], [340, 400, 90], [110, 95, 85], [22, 11, 35], 160, reach=20)
ABDOMINAL_MRI = anatomy([1.5, 1.5, 10], [390, 390, 260], [270, 180, 200], [30, 15, 15, 18], 16, reach=40)
CORONAL_MRI = anatomy([1.5, 10, 1.5], [390, 200, 390], [270, 180, 200], [30, 15, 15, 18], 16, reach=40)
ABDOMINAL_CT = anatomy([0.76, 0.76, 3], [390, 330, 400], [280, 200, 260], [70, 30, 30, 35, 18, 16, 14, 8], 24, reach=70)
NECK_CT = anatomy([4, 4, 2], [400, 250, 320], [150, 180, 270], [20, 10, 18, 18, 14, 12, 28], 8, reach=75)
BRAIN_LESIONS = anatomy([1, 1, 1], [140, 170, 140], [100, 130, 80], [2])
HIPPOCAMPUS = anatomy([1, 1, 1], [35, 50, 36], [21, 37, 24], [7, 5], 208, reach=11)
BRAIN = anatomy([1, 1, 1], [150, 190, 145], [140, 180, 135], [3] * 97 + [0.5], 15, reach=52)
SARCOMA = anatomy([0.8, 0.8, 3.3], [380, 250, 260], [110, 110, 160], [50])
ALL = HEART, ABDOMINAL_MRI, CORONAL_MRI, ABDOMINAL_CT, BRAIN_LESIONS, HIPPOCAMPUS, BRAIN, SARCOMA


def machine(seconds_a_voxel=1e-6, peak_gb=lambda config: None):
    """A trial on a machine whose time follows the voxels and the network's width."""

    def trial(config, survey):
        width = (config.model.arguments.get("filters") or [16])[0] / 16
        window = seconds_a_voxel * width**1.5 * math.prod(config.patch_size)
        return Measurement(window * config.train.batch_size, window / 4, 0.02, peak_gb(config))

    return trial


def planned(facts, model="dynunet", memory=10, minutes=None, trial=None):
    entries = {
        "num_classes": Entry(CLASSES[tuple(facts.scan)]),
        "data.root": Entry("data"),
        "data.modality": Entry("MR"),
        "preprocess.spacing": Entry(facts.spacing.tolist()),
    }
    size = SimpleNamespace(target_shape=(facts.scan / facts.spacing).round().tolist())
    parts = ["training"] * facts.training_cases + ["validation"] * (facts.training_cases // 4)
    imaged = [(SimpleNamespace(part=part), size) for part in parts]
    survey = SimpleNamespace(config=as_config(entries), imaged=imaged, labelled=[])
    sizer = Sizer(entries, survey, facts, Budget(model, memory, minutes, trial or (minutes and machine())))
    sizing = sizer.choose()
    return as_config(sizer.entries_for(sizing)), sizing  # as_config refuses a patch that the network can't take


def view(config):
    return np.multiply(config.patch_size, config.preprocess.spacing)


@pytest.mark.parametrize("model", WIDTHS)
@pytest.mark.parametrize("facts", ALL)
def test_every_network_gets_a_plan_within_the_memory_and_never_finer_than_the_scans(facts, model):
    for memory, minutes in (3, None), (24, None), (10, 5):
        config, sizing = planned(facts, model, memory, minutes)
        assert sizing.candidate.estimated_gb <= memory
        assert (config.preprocess.spacing >= facts.spacing).all()


@pytest.mark.parametrize("facts", [ABDOMINAL_MRI, CORONAL_MRI])
@pytest.mark.parametrize("model", ["dynunet", "segresnet"])
def test_a_short_run_gives_up_resolution_and_depth_and_sees_far_across_the_abdomen(facts, model):
    config, _ = planned(facts, model, minutes=9)
    in_plane = [axis for axis in range(3) if axis != facts.slice_axis]
    assert (view(config)[in_plane] >= 2 * facts.reach).all()
    assert min(config.preprocess.spacing) > 2


@pytest.mark.parametrize("facts", [ABDOMINAL_CT, NECK_CT])
@pytest.mark.parametrize("model", ["dynunet", "unetr"])
def test_a_short_run_on_thin_slices_sees_as_far_along_them_as_across(facts, model):
    seen = view(planned(facts, model, minutes=9)[0])
    assert seen.min() >= 120 and seen[2] >= 0.6 * seen.max()


def test_many_classes_get_a_wider_network_and_a_wider_view_than_their_thinnest_would_allow():
    config, _ = planned(BRAIN, minutes=9, trial=machine(seconds_a_voxel=4e-6))
    assert config.model.arguments["filters"] == [16, 32, 64, 96] and view(config).min() >= 70
    assert config.loss.arguments["lambda_dice"] == 4
    assert "lambda_dice" not in planned(ABDOMINAL_CT, minutes=9)[0].loss.arguments
    assert min(planned(replace(BRAIN, reach=0), minutes=9)[0].preprocess.spacing) < 1.7


@pytest.mark.parametrize("model", WIDTHS)
def test_every_network_is_widened_for_many_classes(model):
    few, many = (planned(facts, model, minutes=0.1)[1].candidate for facts in (SARCOMA, BRAIN))
    assert many.size.width.bytes_per_voxel >= 2 * few.size.width.bytes_per_voxel


@pytest.mark.parametrize("slices", [3.3, 6])
def test_a_large_tumour_on_thick_slices_is_seen_whole_and_in_3d(slices):
    config, _ = planned(replace(SARCOMA, spacing=np.array([0.8, 0.8, slices])), minutes=9)
    assert min(config.patch_size) >= 16 and (view(config) >= SARCOMA.labelled).all()


def test_partial_labels_are_expected_to_need_more_memory():
    config, _ = planned(BRAIN)
    partial = config.model_copy(update={"labels": config.labels.model_copy(update={"annotated": {"a*": [1]}})})
    width = WIDTHS["dynunet"]["full"]
    assert width.gigabytes(1e6, partial) > width.gigabytes(1e6, config) + 1


def test_little_memory_gives_up_resolution_too():
    plenty, little = (planned(ABDOMINAL_CT, memory=memory)[0] for memory in (24, 2.2))
    assert min(little.preprocess.spacing) > 1.5 * min(plenty.preprocess.spacing)
    assert view(little)[0] >= 200


@pytest.mark.parametrize("facts", [HEART, HIPPOCAMPUS])
def test_the_scans_own_spacing_stays_where_the_patch_sees_enough(facts):
    assert planned(facts, minutes=30)[0].preprocess.spacing == tuple(facts.spacing)


@pytest.mark.parametrize(("facts", "axes"), [(BRAIN, [0, 1, 2]), (HEART, []), (HIPPOCAMPUS, [])])
def test_the_loss_interpolates_only_where_the_spacing_blurs_the_labels_much(facts, axes):
    config, _ = planned(facts, minutes=9)
    assert config.train.interpolate_logits == axes


def test_small_lesions_keep_their_resolution_though_they_lie_far_apart():
    assert max(planned(BRAIN_LESIONS, minutes=9)[0].preprocess.spacing) < 1.5


@pytest.mark.parametrize(("facts", "kernel"), [(HEART, [3, 3, 1]), (CORONAL_MRI, [3, 1, 3])])
def test_a_short_run_on_thick_slices_sees_one_slice_at_a_time(facts, kernel):
    config, _ = planned(facts, minutes=9)
    assert config.patch_size[facts.slice_axis] == 1
    assert config.model.arguments["kernel_size"] == [kernel] * len(resolve(config).network["strides"])
    assert config.train.short_axis_first and "batch" not in config.loss.arguments
    affine = next(entry.arguments for entry in config.batch_augment if entry.name == "RandAffine")
    assert np.flatnonzero(affine["rotate_range"]).tolist() == [facts.slice_axis]
    assert affine["scale_range"][facts.slice_axis] == 0


def test_a_usual_slice_is_predicted_in_four_windows():
    config, _ = planned(HEART, minutes=9)
    one_slice = [*(HEART.scan / config.preprocess.spacing)[:2], 1]
    assert count_windows(one_slice, config.inference.window_size, config.inference.overlap) == 4


def test_slices_are_held_in_memory_only_if_they_are_few():
    assert planned(HEART, minutes=9)[0].train.cache_on_device
    assert not planned(replace(HEART, training_cases=800), minutes=9)[0].train.cache_on_device


def test_a_gpu_gets_whole_small_scans_and_a_larger_batch():
    config, _ = planned(HIPPOCAMPUS)
    assert (config.patch_size, config.train.batch_size) == ((40, 56, 40), 7)
    config, _ = planned(HEART)
    assert (view(config) >= HEART.scan).all()
    assert resolve(config).network["kernel_size"][:2] == [[3, 3, 1]] * 2


def test_more_minutes_or_a_faster_machine_give_a_larger_plan():
    def work(**budget):
        config, _ = planned(ABDOMINAL_CT, **budget)
        return math.prod(config.patch_size) * config.model.arguments["filters"][0]

    assert work(minutes=2) < work(minutes=9) < work(minutes=60) < work(minutes=60, trial=machine(1e-8))


@pytest.mark.parametrize("minutes", [2, 9, 45])
@pytest.mark.parametrize("facts", [HEART, ABDOMINAL_MRI, HIPPOCAMPUS])
def test_training_and_all_else_add_up_to_the_minutes(facts, minutes):
    config, sizing = planned(facts, minutes=minutes)
    timetable = sizing.timetable
    assert config.train.max_minutes + timetable.other_seconds / 60 == pytest.approx(minutes, rel=0.01)
    assert timetable.other_seconds > 10
    assert 0.9 < timetable.steps * sizing.measured.step_seconds / 60 / config.train.max_minutes <= 1.01
    assert (config.inference.overlap, config.inference.mirror) == (timetable.overlap, timetable.mirror)


def test_slow_prediction_gives_up_overlap_and_mirroring():
    def with_slow_windows(config, survey):
        return replace(machine()(config, survey), window_seconds=0.5)

    quick = planned(HIPPOCAMPUS, minutes=9)[0].inference
    slow = planned(HIPPOCAMPUS, minutes=9, trial=with_slow_windows)[0].inference
    assert (quick.mirror, slow.mirror, slow.overlap) == (True, False, 0.25)


def test_a_real_peak_above_the_estimate_shrinks_the_plan():
    def peak_gb(config):
        return 2 + 4e-6 * math.prod(config.patch_size) * config.train.batch_size

    assert peak_gb(planned(ABDOMINAL_CT)[0]) > 10
    config, sizing = planned(ABDOMINAL_CT, trial=machine(peak_gb=peak_gb))
    assert 7 < sizing.measured.peak_gb == peak_gb(config) <= 10


def test_a_step_that_runs_out_of_memory_shrinks_the_plan():
    def trial(config, survey):
        return Measurement(math.inf if math.prod(config.patch_size) > 300_000 else 0.1)

    assert 50_000 < math.prod(planned(ABDOMINAL_CT, trial=trial)[0].patch_size) <= 300_000


def test_a_busy_machine_is_named_in_the_config():
    def busy(config, survey):
        return replace(machine()(config, survey), cpu_share=0.6)

    assert "only 60% of its cores" in planned(HEART, minutes=9, trial=busy)[1].contention
    assert not planned(HEART, minutes=9)[1].contention


LIVER, FAT, BONE, LUNG, AIRWAY = [90, 130], [-110, -80], [300, 1100], [-880, -760], [-1000, -960]


@pytest.mark.parametrize(
    ("classes", "window"),
    [
        ([LIVER], [-60, 280]),
        ([LIVER, FAT, BONE], [-260, 500]),
        ([BONE], [150, 1250]),
        ([LUNG, LIVER, BONE], [-990, 500]),
        ([AIRWAY], [-990, -810]),
    ],
)
def test_a_ct_window_keeps_soft_tissue_contrast_and_its_floor_above_air(classes, window):
    assert ct_window(np.array(classes)) == window
