import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import segpilot
from builders import make_case, rewrite, save, voxels, with_voxel, write_dataset
from segpilot.commands.init import trial
from segpilot.commands.init.timing import Measurement
from segpilot.config import load_config
from segpilot.config.changes import changes
from segpilot.config.resolver import mirrored_axes
from segpilot.core.losses import build_loss
from segpilot.core.preprocessing import preprocess_case
from segpilot.datasets.cases import Case
from segpilot.preflight import check

CT = {"modality": {"0": "CT"}}


def init(cli, *options):
    text = cli("init", "data", "--out", "mine.yaml", *options)
    cli("preflight", "--config", "mine.yaml")
    return load_config("mine.yaml"), text


def test_a_map_from_the_command_line_chooses_the_classes(cli):
    write_dataset("data", classes=5, labels=dict(enumerate(["background", "a", "b", "c", "d"])), **CT)
    config, _ = init(cli, "--set", "labels.map={1: 0, 2: 1, 3: 2, 4: 3}")
    assert config.num_classes == 4


def test_every_choice_has_its_reason(cli):
    write_dataset("data", **CT)
    config, text = init(cli)
    assert "AsDiscrete" in text and "out_channels" in Path("mine.yaml").read_text()
    assert (config.num_classes, config.preprocess.spacing, config.model.name) == (3, (1.5, 1.5, 2), "dynunet")
    assert "higher than a UNETR" in Path("mine.yaml").read_text().replace("\n# ", " ")
    low, high = config.preprocess.window[0]
    assert -200 < low < 20 and 230 < high <= 500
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


@pytest.mark.parametrize(
    ("first", "second", "flipped"),
    [((8, 6), (10, 6), []), ((3, 6), (8, 6), []), ((3, 2), (8, 9), [0])],
    ids=["close together", "off centre", "not side by side"],
)
def test_a_pair_without_names_is_not_mirrored_wherever_it_lies(first, second, flipped, cli):
    def relabel(label):
        label = np.zeros_like(label)
        for number, (x, y) in enumerate([first, second], start=1):
            label[x : x + 2, y : y + 6, 4:12] = number
        return label

    write_dataset("data", relabel=relabel, **CT)
    assert mirrored_axes(init(cli)[0]) == flipped


def test_thick_slices_go_last_and_are_not_turned_out_of_their_plane(cli):
    write_dataset("data", **CT)
    for number, spacing in enumerate([(1, 1, 4), (1, 6, 1), (6, 1, 1), (1, 1, 6)]):
        for kind in "images", "labels":
            rewrite(f"data/{kind}Tr/case{number}.nii.gz", affine=np.diag([*spacing, 1]))
    config, _ = init(cli, "--model", "dynunet")
    assert (config.preprocess.orientation, config.preprocess.spacing) == ("slices-last", (1, 1, 4.4))
    assert config.batch_augment[1].arguments["rotate_range"] == [0, 0, 0.52]


def test_a_fault_without_a_sure_cure_is_left_to_the_user(cli):
    write_dataset("data", **CT)
    rewrite("data/labelsTr/case1.nii.gz", affine=np.eye(4))
    assert "grid-mismatch" in cli("init", "data", "--out", "mine.yaml", status=1)
    assert not load_config("mine.yaml").labels.use_image_header


@pytest.mark.parametrize(("values", "expected"), [([0, 128, 255], {128: 1, 255: 2}), ([255, 1, 2], {255: 0})])
def test_255_can_be_a_class_or_the_background(values, expected, cli):
    write_dataset("data", relabel=np.uint8(values).__getitem__, **CT)
    config, _ = init(cli)
    assert (config.num_classes, config.labels.map, config.labels.ignore) == (3, expected, None)


@pytest.mark.parametrize("names", [{}, {"labels": {"0": "background", "1": "organ", "2": "lesion"}}])
def test_false_positives_cost_only_for_a_class_that_cases_lack(names, cli):
    write_dataset("data", cases=5, **names, **CT)
    rewrite("data/labelsTr/case1.nii.gz", lambda label: label.clip(max=1))
    config, _ = init(cli)
    assert config.loss.arguments["lambda_false"] == {"lesion" if names else "class 2": 0.25}
    completed = check(config).config
    assert build_loss(completed).criterion.lambda_false.tolist() == [0, 0, 0.25]


@pytest.mark.parametrize(("classes", "is_coarsened"), [(28, True), (2, False)])
def test_a_thin_class_decides_the_spacing_only_where_it_is_one_of_few(classes, is_coarsened, monkeypatch):
    blocks = 1 + np.arange(27).reshape(3, 3, 3).repeat(24, 0).repeat(24, 1).repeat(24, 2) % (classes - 1)
    for number in range(5):
        label = np.pad(blocks, 4).astype(np.uint8)
        label[1 + number % 3, 10:40, 10:40] = classes  # a sheet of one voxel, which some coarser grids miss
        save(f"data/images/{number}.nii.gz", 10.0 * label + make_noise(label.shape, number), np.eye(4))
        save(f"data/labels/{number}.nii.gz", label, np.eye(4))
    monkeypatch.setattr(trial, "measure", lambda config, survey: Measurement(1.0))
    planned = segpilot.plan("data", modality="MR", minutes=1, overrides=[f"num_classes={classes + 1}"])
    assert planned.report.ok
    assert (min(planned.config.preprocess.spacing) > 1.5) == is_coarsened


@pytest.mark.parametrize(
    ("frame", "darkest", "is_left_out"),
    [(2, 200, True), (2, 0, False), (12, 200, False), (0, 200, False)],
    ids=["padded", "as dark as the tissue", "an object on a background", "not padded"],
)
def test_padding_far_below_the_tissue_changes_no_z_score(frame, darkest, is_left_out):
    for number in range(5):
        label = np.pad(np.ones((8, 8, 8), np.uint8), 8)
        tissue = darkest + 20 * label + 10 * make_noise(label.shape, number)
        save(f"data/images/{number}.nii.gz", np.pad(tissue, [(frame, frame), (0, 0), (0, 0)]), np.eye(4))
        save(f"data/labels/{number}.nii.gz", np.pad(label, [(frame, frame), (0, 0), (0, 0)]), np.eye(4))
    config = segpilot.plan("data", modality="MR").config
    assert bool(config.preprocess.before) == is_left_out
    if is_left_out:
        image = preprocess_case(Case("last", (Path("data/images/4.nii.gz"),)), config).image[0].numpy()
        np.testing.assert_allclose(image[frame:-frame], (tissue - tissue.mean()) / tissue.std(), rtol=0.1, atol=1e-3)
        np.testing.assert_allclose(image[:frame], 0, atol=1e-3)


def make_noise(shape, seed):
    return np.random.default_rng(seed).uniform(1, 5, shape)


def test_it_writes_the_keys_of_this_release(cli):
    write_dataset("data", **CT)
    config, _ = init(cli)
    assert "lambda_false" not in config.loss.arguments
    assert config.train.patch_placement == "anywhere"
    assert config.batch_augment and not config.augment


def test_patterns_pair_what_no_layout_finds(cli):
    for number in range(5):
        image, label = make_case(number)
        for name, array in ("q", image), ("w", image + 5), ("e", label):
            save(f"data/c{number}/{name}.nii.gz", array)
    patterns = "--images", "{case}/w.nii.gz", "{case}/q.nii.gz", "--labels", "{case}/e.nii.gz"
    assert "they have 2" in cli("init", "data", "--out", "mine.yaml", *patterns, status=2)
    config, _ = init(cli, *patterns, "--modality", "T1,T2")
    assert (config.data.images, config.data.labels) == (["{case}/w.nii.gz", "{case}/q.nii.gz"], "{case}/e.nii.gz")


def test_a_patients_scans_stay_on_one_side(cli):
    for number in range(10):
        image, label = make_case(number)
        name = f"patient{number // 2}_frame{number % 2}.nii.gz"
        save(f"data/imagesTr/{name}", image)
        save(f"data/labelsTr/{name}", label)
    planned = segpilot.plan("data", modality="CT")
    validating = [case.name for case, _ in planned.report.survey.scanned if case.part == "validation"]
    assert len(validating) == 2
    assert len({name.partition("_")[0] for name in validating}) == 1


def test_an_own_split_that_leaks_patients_gives_way_to_a_fold():
    for number in range(10):
        image, label = make_case(number)
        part = "val" if number == 9 else "train"
        name = f"sub-{number // 2}_ses-{number % 2}.nii.gz"
        save(f"data/{part}/images/{name}", image)
        save(f"data/{part}/labels/{name}", label)
    planned = segpilot.plan("data", modality="CT")
    assert planned.report.ok
    assert planned.config.data.fold == 0
    assert any("data.fold" in assumption for assumption in planned.assumptions)


def test_nnunets_regions_are_trained_on(cli):
    for number in range(5):
        image, label = make_case(number)
        save(f"data/imagesTr/c{number}_0000.nii.gz", image)
        save(f"data/labelsTr/c{number}.nii.gz", label)
    labels = {"background": 0, "whole": [1, 2], "core": 2}
    described = {"channel_names": {"0": "CT"}, "labels": labels, "regions_class_order": [1, 2]}
    Path("data/dataset.json").write_text(json.dumps(described | {"file_ending": ".nii.gz"}))
    config, _ = init(cli)
    assert (config.num_classes, config.train_on, config.regions) == (3, "regions", {"whole": [1, 2], "core": [2]})
    assert "include_background" not in config.loss.arguments


def test_what_the_user_sets_is_planned_with_and_written():
    write_dataset("data", cases=6, **CT)
    settings = ["data.exclude=[case0]", "data.fold=1", "labels.map.2=1", "num_classes=2", "device=cpu"]
    planned = segpilot.plan("data", "mine.yaml", overrides=settings)
    config = planned.config
    assert (config.data.exclude, config.data.fold, config.device) == (["case0"], 1, "cpu")
    assert (config.num_classes, config.labels.map) == (2, {2: 1})
    assert planned.report.ok and len(planned.report.survey.scanned) == 5


def test_the_function_writes_only_when_asked_and_gives_what_the_file_holds():
    write_dataset("data", **CT)
    unwritten = segpilot.plan(Path("data"), model="DynUNet")
    assert unwritten.path is None and not list(Path().glob("*.yaml"))
    written = segpilot.plan("data", "configs/mine.yaml", model="dynunet")
    assert written.text == written.path.read_text()
    assert [change.key for change in changes(unwritten.config, written.config)] == ["data.cases", "run_dir"]
    assert written.config == load_config(written.path)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"out": "data/dataset.json"}, "exists"),
        ({"out": "data"}, "is a folder"),
        ({"out": "data/dataset.json/mine.yaml"}, "a folder is needed"),
        ({"model": "dynunett"}, "Did you mean dynunet"),
        ({"minutes": "9"}, "--minutes must be a number"),
        ({"minutes": float("nan")}, "--minutes must be a number"),
        ({"memory": 0}, "--memory must be a number"),
        ({"memory": 0.5}, "doesn't fit in 0.5 GB"),
        ({"images": "{case}.nii.gz"}, "go together"),
        ({"images": ["{case}a", "{case}b"], "labels": "{case}", "modality": "CT"}, "2 patterns"),
        ({"images": "a.nii.gz", "labels": "b.nii.gz"}, "needs {case}"),
        ({"images": "{case}.nii", "labels": "{case}_seg.nii"}, "no readable training case"),
        ({"overrides": ["patch_size=64"]}, "init plans this key"),
        ({"overrides": ["preprocess={spacing: 2}"]}, "init plans this key"),
        ({"overrides": ["data.fould=1"]}, "Did you mean fold"),
        ({"folder": "nowhere"}, "nowhere"),
        ({"folder": "data/imagesTr"}, "no readable training case"),
    ],
)
def test_a_mistake_gets_a_message_and_nothing_is_written(arguments, said):
    write_dataset("data", **CT)
    described = Path("data/dataset.json").read_text()
    with pytest.raises(segpilot.SegpilotError) as error:
        segpilot.plan(**{"folder": "data", "out": "mine.yaml"} | arguments)
    assert said in str(error.value)
    assert not Path("mine.yaml").exists()
    assert Path("data/dataset.json").read_text() == described


def empty_labels():
    for path in Path("data/labelsTr").iterdir():
        rewrite(path, np.zeros_like)


def damaged_labels():
    for path in Path("data/labelsTr").iterdir():
        path.write_bytes(b"not a volume")


def single_slices():
    for path in Path("data").glob("*/*.nii.gz"):
        rewrite(path, lambda array: array[:, :, 8:9])


def images_of_nan():
    for path in Path("data/imagesTr").iterdir():
        save(path, voxels(path) * np.float32("nan"))


def one_case():
    Path("data/dataset.json").unlink()
    for path in Path("data").glob("*/case[123].nii.gz"):
        path.unlink()


def images_as_labels():
    shutil.copytree("data/imagesTr", "data/labelsTr", dirs_exist_ok=True)


@pytest.mark.parametrize("model", ["unetr", "dynunet"])
@pytest.mark.parametrize(
    "spoil", [empty_labels, damaged_labels, single_slices, images_of_nan, one_case, images_as_labels]
)
def test_an_odd_data_set_gets_a_config_that_loads_or_a_message(spoil, model):
    write_dataset("data", **CT)
    spoil()
    try:
        planned = segpilot.plan("data", "mine.yaml", model=model, modality="CT")
    except segpilot.SegpilotError as error:
        assert "no readable training case" in str(error)
    else:
        assert load_config("mine.yaml") == planned.config


def test_a_dicom_export_is_planned_with_the_structures_that_are_chosen(real_data, cli):
    pytest.importorskip("pydicom")
    chosen = "--modality", "CT", "--set", "labels.structures=[GTV_Mass_CT]"
    cli("init", real_data / "dicom/sarcoma", "--out", "mine.yaml", *chosen)
    config = load_config("mine.yaml")
    assert (config.num_classes, config.labels.structures) == (2, ["GTV_Mass_CT"])
    assert config.preprocess.spacing == pytest.approx((0.9766, 0.9766, 3.27), abs=1e-3)
