import csv
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import metrics
from monai.transforms import AsDiscrete
from scipy.ndimage import gaussian_filter

from builders import AFFINE, AXIS_ORDERS, make_case, read_json, save, write_config
from segpilot.evaluation.metrics import Structure, score_case
from segpilot.reports.pictures import views
from segpilot.volumes.grid import Grid


def line(*values):
    return np.tile(np.uint8(values).reshape(-1, 1, 1), (1, 2, 2))


def evaluate(cli, cases, *options, status=0):
    for name, (prediction, truth) in cases.items():
        save(f"pred/{name}.nii.gz", prediction)
        save(f"truth/{name}_seg.nii.gz", truth)
    text = cli("evaluate", "--pred", "pred", "--truth", "truth", "--json", "s.json", *options, status=status)
    return text if status else read_json("s.json")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(6))
def test_dice_and_distances_equal_monais_on_anisotropic_grids(seed):
    random = np.random.default_rng(seed)
    fields = gaussian_filter(random.normal(size=(2, 4, 30, 24, 12)), (0, 0, 3, 3, 2))
    truth, prediction = (
        f.argmax(0).astype(np.int16, order="CF"[seed % 2]) for f in (fields[0], fields[0] + fields[1] / 2)
    )
    spacing = random.uniform(0.5, 4, 3).tolist()
    ours = score_case(
        prediction, truth, Grid(truth.shape, np.diag([*spacing, 1])), [Structure("", [n]) for n in (1, 2, 3)], 2.0
    )
    hot = [AsDiscrete(to_onehot=4)(torch.tensor(mask)[None])[None] for mask in (prediction, truth)]
    theirs = {
        "dice": metrics.DiceMetric(include_background=False)(*hot),
        "iou": metrics.compute_iou(*hot, include_background=False),
        "hd95_mm": metrics.compute_hausdorff_distance(*hot, percentile=95, spacing=spacing),
        "mean_surface_distance_mm": metrics.compute_average_surface_distance(*hot, symmetric=True, spacing=spacing),
        "surface_dice": metrics.compute_surface_dice(*hot, [2.0] * 3, spacing=spacing, use_subvoxels=True),
    }
    for name, expected in theirs.items():
        assert [entry.value(name) for entry in ours] == pytest.approx(expected[0].tolist(), rel=1e-5), name


def test_missed_and_invented_structures_stay_in_the_mean_and_absent_ones_out(cli):
    cases = {"a": (line(1, 1, 0, 2), line(1, 0, 0, 0)), "b": (line(0, 0, 0, 2), line(1, 1, 0, 2))}
    scores = evaluate(cli, cases | {"c": (line(0, 0), line(0, 0))}, "--num-classes", 4, "--set=regions.all=[1, 2]")
    first, second, absent = scores["classes"]
    assert (first["dice"], first["precision"], first["recall"], first["missed"]) == (1 / 3, 0.25, 0.5, 1)
    assert (second["dice"], second["invented"], absent["dice"]) == (0.5, 1, None)
    assert second["hd95_mm"] == pytest.approx(np.linalg.norm([6, 3, 4]) / 2)
    assert scores["mean_dice"] == pytest.approx((1 / 3 + 0.5) / 2)
    assert scores["regions"][0]["dice"] == 0.5
    assert scores["cases"][0]["classes"][0]["truth_ml"] == pytest.approx(4 * 4.5 / 1000)


def test_both_sides_are_mapped_and_ignored_voxels_left_out(cli):
    config = write_config(num_classes=2, labels={"map": {7: 1, 8: 1}, "ignore": 255})
    scores = evaluate(cli, {"a": (line(7, 7, 7, 0), line(8, 7, 255, 0))}, "--config", config)
    assert (scores["mean_dice"], scores["classes"][0]["hd95_mm"]) == (1, 0)


def test_what_cannot_be_scored_is_an_error(cli):
    assert "a.nii.gz: the label holds 5" in evaluate(cli, {"a": (line(5, 1), line(0, 1))}, "--num-classes", 2, status=1)
    assert "the prediction pred/a.nii.gz has 3 x" in evaluate(
        cli, {"a": (line(0, 1, 0), line(0, 1))}, "--num-classes", 2, status=1
    )
    save("truth/b.nii.gz", line(0, 1))
    assert "no prediction for truth/b.nii.gz" in evaluate(cli, {}, "--num-classes", 2, status=1)
    assert "one of --config" in evaluate(cli, {}, status=2)


def test_btcvs_names_pair_and_another_axis_order_is_fine(cli):
    label = make_case(0)[1]
    save("truth/label0035.nii.gz", label)
    turned = nib.Nifti1Image(label, AFFINE).as_reoriented(AXIS_ORDERS[29])
    save("pred/img0035.nii.gz", np.asanyarray(turned.dataobj), turned.affine)
    assert evaluate(cli, {}, "--num-classes", 3)["mean_dice"] == 1


def test_names_stay_text_in_the_spreadsheet_and_the_page(cli):
    config = write_config(class_names=["background", "=1+1", "<b>ä</b>"])
    evaluate(cli, {"007": (line(1, 2), line(1, 2))}, "--config", config, "--csv", "s.csv", "--html", "s.html")
    rows = list(csv.DictReader(Path("s.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["case"], row["name"], row["dice"]) for row in rows] == [
        ("'007", "'=1+1", "1.0"),
        ("'007", "<b>ä</b>", "1.0"),
    ]
    page = Path("s.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;ä" in page and "<b>ä" not in page and page.count("data:image/jpeg") == 3


@pytest.mark.parametrize("order", AXIS_ORDERS[::5], ids=str)
def test_pictures_have_their_letters_on_the_right_sides(order):
    corner = np.zeros((4, 4, 4), np.float32)
    corner[2:, 2:, 2:] = 1  # right, anterior, superior
    turned = nib.Nifti1Image(corner, np.eye(4)).as_reoriented(order)
    image = np.asanyarray(turned.dataobj)
    for view in views(Grid(image.shape, turned.affine), np.argwhere(image)[0].tolist(), image, None):
        assert view.rgb[0, 0, 0] == 255 and not view.rgb[-1, :].any() and not view.rgb[:, -1].any()
        assert {view.letters[0], view.letters[3]} < set("RAS")


def test_masks_of_one_structure_each_on_either_side(cli):
    label = make_case(0)[1]
    for case in "s1", "s2":
        save(f"truth/{case}/ct.nii.gz", make_case(0)[0])
        for value, structure in enumerate(["liver", "rib_1", "unlisted"], 1):
            save(f"truth/{case}/segmentations/{structure}.nii.gz", (label == value).astype(np.uint8))
    save("pred/s1.nii.gz", label)
    save("pred/s2/liver.nii.gz", (label == 1).astype(np.uint8))
    options = "--num-classes", 3, "--set=labels.structures=[liver, rib_1]"
    assert "no mask for rib_1" in evaluate(cli, {}, *options, status=1)
    save("pred/s2/rib_1.nii.gz", label * 0)
    assert [entry["dice"] for entry in evaluate(cli, {}, *options)["classes"]] == [1, 0.5]


def test_a_cropped_prediction_cannot_cut_the_truth_down(cli):
    label = make_case(0)[1]
    options = "--num-classes", 3, "--set=labels.resample=all"
    assert "only a part" in evaluate(cli, {"a": (label[:8], label)}, *options, status=1)
    assert evaluate(cli, {"a": (label, label[:16])}, *options)["mean_dice"] == 1
