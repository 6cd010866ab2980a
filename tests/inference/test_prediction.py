import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import SpatialResample

import own_parts
from builders import (
    AFFINE,
    AXIS_ORDERS,
    REPOSITORY,
    TINY_UNETR,
    make_case,
    read_json,
    rewrite,
    save,
    voxels,
    with_voxel,
    write_config,
    write_dataset,
)
from segpilot.config import load_config
from segpilot.config.schema import Preprocess
from segpilot.inference.models import load_model
from segpilot.inference.postprocessing import keep_largest_components
from segpilot.inference.scan_grid import to_scan_grid
from segpilot.inference.sliding_window import stitched_scores
from segpilot.modeling.checkpoints import read_checkpoint
from segpilot.modeling.devices import Runtime
from segpilot.training.state import State
from segpilot.volumes.grid import Grid, Resampling

ORACLE = {"model": {"name": "own_parts.Oracle"}}
OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.2, 0.4)) @ AFFINE @ np.diag([1, 0.5, 1.5, 1])


def predict_with_oracle(cli, *inputs, **changes):
    torch.save(own_parts.Oracle(3).state_dict(), "oracle.pt")
    return cli(
        "predict", "--run", "oracle.pt", "--config", write_config(**ORACLE, **changes), "--out", "masks", *inputs
    )


@pytest.mark.parametrize("affine", [AFFINE, OBLIQUE], ids=["straight", "oblique"])
@pytest.mark.parametrize(("patch", "orientation"), [(24, "RAS"), (96, "slices-last")], ids=["windows", "padded"])
def test_masks_line_up_in_all_48_axis_orders(affine, patch, orientation, cli):
    image, label = make_case(0)
    Path("scans").mkdir()
    for number, order in enumerate(AXIS_ORDERS):
        nib.save(nib.Nifti1Image(image, affine).as_reoriented(order), f"scans/s{number}.nii.gz")
    settings = {"spacing": [0.75, 0.75, 1.0], "orientation": orientation}
    predict_with_oracle(cli, "scans", patch_size=patch, preprocess=settings, inference={"overlap": 0.1})
    for number, order in enumerate(AXIS_ORDERS):
        mask, scan = nib.load(f"masks/s{number}.nii.gz"), nib.load(f"scans/s{number}.nii.gz")
        assert np.array_equal(mask.affine, scan.affine)
        assert np.array_equal(mask.dataobj, nib.orientations.apply_orientation(label, order))


def test_the_way_back_equals_monais_resampling_of_scores():
    grid = Grid((20, 18, 16), OBLIQUE[:, [2, 0, 1, 3]] @ np.diag([1, -1, 1, 1]))
    resampling = Resampling.plan(grid, Preprocess(spacing=(2.1, 1.7, 2.3)))
    scores = torch.randn(4, *resampling.target.shape, generator=torch.Generator().manual_seed(0))
    theirs = SpatialResample()(MetaTensor(scores, resampling.target.affine), torch.tensor(grid.affine), grid.shape)
    maps = np.empty((*grid.shape, 4), np.float32)
    assert np.array_equal(to_scan_grid([(scores, resampling)], maps), theirs.argmax(0))
    np.testing.assert_allclose(maps, theirs.softmax(0).permute(1, 2, 3, 0), atol=1e-5)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
def test_a_mask_has_its_scans_header_and_no_scaling(kind, cli):
    scan = kind(make_case(0)[0].astype(np.float32), AFFINE, dtype=np.int16)
    scan.set_qform(OBLIQUE, 1, update_affine=False)
    scan.header.set_xyzt_units("mm", "sec")
    nib.save(scan, "scan.nii")
    predict_with_oracle(cli, "scan.nii", preprocess={"spacing": 1})
    scan, mask = nib.load("scan.nii"), nib.load("masks/scan.nii.gz")
    for form in "get_qform", "get_sform":
        np.testing.assert_equal(getattr(mask, form)(coded=True), getattr(scan, form)(coded=True))
    assert (mask.get_data_dtype(), mask.dataobj.slope, mask.dataobj.inter) == (np.uint8, 1, 0) != scan.dataobj.slope


@pytest.mark.parametrize(
    ("on_disk", "label_map", "expected"),
    [
        ([200, 500, 600], {200: 0, 500: 1, 600: 2}, [200, 500, 600]),
        ([0, 2, 1], {2: 1, 1: 2}, [0, 2, 1]),
        ([-1, 0, 1], {-1: 0, 0: 1, 1: 2}, [-1, 0, 1]),
        ([0, 7, 2], {"5..7": 1}, [0, 7, 2]),
    ],
    ids=["hundreds", "permutation", "negative", "merge"],
)
def test_masks_hold_the_users_own_values(on_disk, label_map, expected, cli):
    write_dataset("data", relabel=np.int16(on_disk).__getitem__)
    if 7 in on_disk:
        rewrite("data/labelsTr/case0.nii.gz", with_voxel(5, (4, 4, 4)))
    cli("train", "--config", write_config(**ORACLE, labels={"map": label_map}))
    shutil.rmtree("data/labelsTr")
    assert "--trust-imports" in cli("predict", "--run", "run/best.pt", "--out", "masks", "data/imagesTr", status=2)
    cli("predict", "--run", "run/best.pt", "--out", "masks", "data/imagesTr", "--trust-imports")
    assert np.array_equal(voxels("masks/case1.nii.gz"), np.array(expected)[make_case(1)[1]])
    assert read_json("run/metrics.json")["mean_dice"] == 1


def test_a_loaded_network_rounds_as_it_did_in_training(config, cli):
    cli("train", "--config", write_config(model=TINY_UNETR | {"feature_size": 8}, patch_size=32, precision="bf16"))
    model = load_model("run")
    in_training = State(model.config, model.runtime, read_checkpoint("run")).model.eval()
    image = torch.rand(2, 1, 32, 32, 32, generator=torch.Generator().manual_seed(0))
    with model.runtime.autocast():
        assert model.network(image).equal(in_training(image))


def test_predict_then_evaluate_gives_the_runs_metrics_again(trained, cli):
    cli("predict", "--run", trained, "--out", "masks", "data/imagesTr/case3.nii.gz")
    cli("evaluate", "--run", trained / "last.pt", "--pred", "masks", "--truth", "data/labelsTr", status=1)
    cli("evaluate", "--run", trained, "--pred", "masks", "--truth", "data/labelsTr", "--json", "scores.json")
    assert read_json("scores.json") | {"step": 60} == read_json(trained / "metrics.json")
    assert Path("masks/colours_slicer.ctbl").read_text().splitlines()[2] == "1 liver 255 38 38 255"
    assert Path("masks/colours_itksnap.txt").read_text().splitlines()[2] == '1 255 38 38 1 1 1 "liver"'


def test_one_bad_input_stops_no_other(trained, cli):
    image = make_case(5)[0]
    save("scans/a/same.nii.gz", image)
    save("scans/b/same.nii.gz", image + 1024, AFFINE * [[4], [4], [4], [1]])
    sitk.WriteImage(sitk.ReadImage("scans/a/same.nii.gz"), "scans/other.mha")
    save("scans/nan.nii.gz", with_voxel(np.nan, dtype=np.float32)(image))
    Path("scans/broken.nii.gz").write_text("x")
    text = cli("predict", "--run", trained, "--out", "masks", "scans", "absent.nii", status=1)
    assert "No mask for absent, broken and nan" in text
    assert "warning: not-hounsfield" in text and "field of view" in text
    assert sorted(path.name for path in Path("masks").glob("*.gz")) == [
        "a_same.nii.gz",
        "b_same.nii.gz",
        "other.nii.gz",
    ]
    assert np.array_equal(voxels("masks/other.nii.gz"), voxels("masks/a_same.nii.gz"))
    np.testing.assert_allclose(nib.load("masks/other.nii.gz").affine, AFFINE)


def test_nothing_is_overwritten_unless_asked_and_inputs_never(trained, cli):
    command, scan = ("predict", "--run", trained, "--out"), "data/imagesTr/case0.nii.gz"
    cli(*command, "masks", scan)
    assert "--overwrite" in cli(*command, "masks", scan, status=1)
    cli(*command, "masks", scan, "--overwrite")
    assert "is an input" in cli(*command, "data/imagesTr", scan, "--overwrite", status=1)
    assert np.array_equal(voxels(scan), make_case(0)[0])


@pytest.mark.parametrize(
    ("suffixes", "data"),
    [
        (["0000", "0001"], {}),
        (["pet", "ct"], {"modality": ["PET", "CT"]}),
        (["z", "a"], {"images": ["x/{case}_z.nii.gz", "x/{case}_a.nii.gz"], "labels": "{case}.nii.gz"}),
    ],
)
def test_channels_are_grouped_in_the_training_order(suffixes, data, cli):
    for number in 1, 2:
        save(f"scans/p{number}_{suffixes[0]}.nii.gz", make_case(number)[0])
        save(f"scans/p{number}_{suffixes[1]}.nii.gz", make_case(number)[0][::-1])
    predict_with_oracle(cli, "scans", data={"modality": ["CT", "CT"]} | data, preprocess={"spacing": [1.5, 1.5, 2]})
    assert all(np.array_equal(voxels(f"masks/p{n}.nii.gz"), make_case(n)[1]) for n in (1, 2))


def test_files_that_hold_all_channels_are_a_case_each(cli):
    for number in 1, 2:
        save(f"scans/p{number}.nii.gz", np.stack([make_case(number)[0]] * 2, axis=3))
    predict_with_oracle(cli, "scans", data={"modality": ["CT", "CT"]}, preprocess={"spacing": [1.5, 1.5, 2]})
    assert all(np.array_equal(voxels(f"masks/p{n}.nii.gz"), make_case(n)[1]) for n in (1, 2))


def test_a_datalists_test_section(trained, cli):
    Path("data/more.json").write_text(json.dumps(read_json("data/dataset.json") | {"test": ["imagesTr/case1.nii.gz"]}))
    cli("predict", "--run", trained, "--out", "masks", "data/more.json")
    assert [path.name for path in Path("masks").glob("*.gz")] == ["case1.nii.gz"]


def test_folds_pool_and_average(config, cli):
    for fold in 0, 1:
        cli("train", "--config", config, "--set=data.folds=2", f"--set=data.fold={fold}", f"--set=seed={fold}")
        cli("predict", "--run", f"run/fold_{fold}", "--out", fold, "--probabilities", "data/imagesTr/case0.nii.gz")
    both = "--run", "run/fold_0", "--run", "run/fold_1"
    cli("evaluate", *both, "--json", "pooled.json", "--html", "pooled.html")
    assert [case["name"] for case in read_json("pooled.json")["cases"]] == ["case0", "case1", "case2", "case3"]
    assert "twice" in cli("evaluate", *both, *both, status=2)
    cli("predict", *both, "--out", "both", "--probabilities", "data/imagesTr/case0.nii.gz")
    first, second, mean = (voxels(f"{out}/probabilities/case0.nii.gz") for out in (0, 1, "both"))
    np.testing.assert_allclose(mean, (first + second) / 2, atol=1e-6)
    assert np.array_equal(voxels("both/case0.nii.gz"), mean.argmax(3)) and not np.allclose(first, second)
    cli("train", "--config", config, "--set=run_dir=swapped", "--set=labels.map={1: 2, 2: 1}")
    assert "Can't average" in cli("predict", *both, "--run", "swapped", "--out", "x", "data/imagesTr", status=2)


def test_mirroring_uses_only_the_axes_that_training_flipped(trained, cli):
    def scores(out, *settings):
        cli("predict", "--run", trained, "--out", out, "--probabilities", *settings, "data/imagesTr/case0.nii.gz")
        return voxels(f"{out}/probabilities/case0.nii.gz")

    plain, mirror = scores("plain"), "--set=inference.mirror=true"
    assert np.array_equal(plain, scores("no_flips", mirror))
    flipping = mirror, "--set=augment=[{name: RandFlipd, spatial_axis: 1}]"
    mirrored = scores("flips", *flipping)
    rewrite("data/imagesTr/case0.nii.gz", lambda image: image[:, ::-1])
    np.testing.assert_allclose(scores("of_flipped", *flipping)[:, ::-1], mirrored, atol=1e-4)
    assert not np.allclose(plain, mirrored, atol=1e-3)


def test_largest_component_of_chosen_classes_only():
    classes = np.int16([1, 1, 0, 1, 2, 0, 2, 2]).reshape(-1, 1, 1)
    keep_largest_components(classes, [1])
    assert classes.ravel().tolist() == [1, 1, 0, 0, 2, 0, 2, 2]


def test_stitching_moves_to_the_cpu_when_the_gpu_is_full(monkeypatch, caplog):
    def on_a_full_gpu(image, **settings):
        if image.device.type != "cpu":
            raise torch.OutOfMemoryError
        return image

    monkeypatch.setattr("segpilot.inference.sliding_window.sliding_window_inference", on_a_full_gpu)
    runtime = Runtime(torch.device("meta"), "fp32")
    assert stitched_scores(None, torch.ones(1, 2, 2, 2), load_config(write_config()), runtime).is_cpu
    assert "stitched on the CPU" in caplog.text


def test_the_files_of_release_0_1_still_open(cli):
    shutil.copytree(REPOSITORY / "tests/fixtures/0.1", "run")
    write_dataset("data")
    cli("predict", "--run", "run", "--out", "masks", "data/imagesTr/case3.nii.gz")
    assert np.array_equal(voxels("masks/case3.nii.gz"), voxels("run/validation/case3.nii.gz"))
    cli("evaluate", "--run", "run", "--json", "scores.json")
    assert read_json("scores.json")["classes"] == read_json("run/metrics.json")["classes"]
    cli("train", "--config", "run/config.yaml", "--resume", "--set=train.steps=41")
    assert read_json("run/metrics.json")["step"] == 41


def test_extra_transforms_travel_in_the_checkpoint(config, cli):
    shift = {"extra": [{"name": "ShiftIntensityd", "offset": -150 / 425}]}
    cli("train", "--config", write_config(**ORACLE, preprocess=shift))
    cli("predict", "--run", "run", "--out", "masks", "--trust-imports", "data/imagesTr/case0.nii.gz")
    assert np.array_equal(voxels("masks/case0.nii.gz"), make_case(0)[1] == 2)


def test_the_channel_order_of_a_datalist_travels_in_the_checkpoint(cli):
    entries = []
    for number in range(3):
        image, label = make_case(number)
        files = save(f"data/p{number}_z.nii.gz", image), save(f"data/p{number}_a.nii.gz", image[::-1])
        entries.append(
            {"image": [file.name for file in files], "label": save(f"data/p{number}_seg.nii.gz", label).name}
        )
    Path("data/dataset.json").write_text(json.dumps({"training": entries}))
    cli("train", "--config", write_config(**ORACLE, data={"modality": ["CT", "CT"]}))
    save("data/p1_unused.nii.gz", image)
    cli("predict", "--run", "run", "--out", "masks", "--trust-imports", "data")
    assert all(np.array_equal(voxels(f"masks/p{n}.nii.gz"), make_case(n)[1]) for n in range(3))
    others = save("q_x.nii.gz", image), save("q_y.nii.gz", image)
    assert "end in z and a" in cli("predict", "--run", "run", "--out", "masks", "--trust-imports", *others, status=1)


def test_numbered_cases_are_not_taken_for_channels(cli):
    for number in range(3):
        save(f"scans/case_{number:04}.nii.gz", make_case(number)[0])
    predict_with_oracle(cli, "scans", preprocess={"spacing": 2})
    assert sorted(path.name for path in Path("masks").glob("*.gz")) == [f"case_000{n}.nii.gz" for n in range(3)]
