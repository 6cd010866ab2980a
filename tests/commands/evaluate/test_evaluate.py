"""The command `evaluate`, from mask files to scores."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import segpilot
from builders import AFFINE, AXIS_ORDERS, make_case, read_json, save, write_config, write_dataset
from evaluation_builders import line, old_run, save_pairs
from segpilot.config import load_config
from segpilot.datasets.cases import Case, Dataset
from segpilot.datasets.stored import write_cases
from segpilot.evaluation.scores import Lesions
from segpilot.formats.digests import Store
from segpilot.formats.provenance import Provenance, write_with_provenance
from segpilot.formats.readers import open_volume
from segpilot.formats.volume import Mask, MaskClass
from segpilot.formats.writers import mask_format

SAME = (line(1, 2), line(1, 2))


@pytest.fixture
def evaluate(cli):
    def run(*options, status=0):
        return cli("evaluate", "--pred", "pred", "--truth", "truth", *options, status=status)

    return run


def left_out(scores):
    return [file for entry in scores.left_out for file in entry.files]


def test_missed_and_invented_structures_stay_in_the_mean_and_absent_ones_out(evaluate):
    save_pairs(
        a=(line(1, 1, 0, 2), line(1, 0, 0, 0)),
        b=(line(0, 0, 0, 2), line(1, 1, 0, 2)),
        c=(line(0, 0), line(0, 0)),
    )
    evaluate("--num-classes", 4, "--set=regions.all=[1, 2]", "--json", "s.json")
    scores = read_json("s.json")
    first, second, absent = scores["classes"]
    assert (first["dice"], first["precision"], first["recall"]) == (1 / 3, 0.25, 0.5)
    assert (first["missed"], first["invented"], second["missed"], second["invented"]) == (1, 0, 0, 1)
    assert (second["dice"], absent["dice"]) == (0.5, None)
    assert second["hd95_mm"] == pytest.approx(np.linalg.norm([6, 3, 4]) / 2)
    assert scores["mean_dice"] == pytest.approx((1 / 3 + 0.5) / 2)
    assert scores["regions"][0]["dice"] == 0.5
    assert scores["cases"][0]["mean_dice"] == pytest.approx(1 / 3)  # of the classes alone
    assert scores["cases"][0]["classes"][0]["truth_ml"] == pytest.approx(4 * 4.5 / 1000)


def test_the_function_gives_a_runs_own_score_and_prints_nothing(capsys):
    write_dataset("data")
    run = old_run()
    scores = segpilot.evaluate(run / "validation", "data/labelsTr", run=run)
    assert scores.mean_dice == read_json(run / "metrics.json")["mean_dice"]
    assert left_out(scores) == [f"data/labelsTr/case{number}.nii.gz" for number in range(3)]
    assert capsys.readouterr().out == ""


def test_a_bare_checkpoint_gives_the_classes():
    save_pairs(a=SAME)
    shutil.move(old_run() / "last.pt", "model.pt")
    scores = segpilot.evaluate("pred", "truth", run="model.pt")
    assert [structure.name for structure in scores.classes] == ["liver", "spleen"]


def test_both_sides_are_mapped_and_ignored_voxels_left_out():
    save_pairs(a=(line(7, 7, 7, 0), line(8, 7, 255, 0)))
    config = load_config(write_config(num_classes=2, labels={"map": {7: 1, 8: 1}, "ignore": 255}))
    scores = segpilot.evaluate("pred", "truth", config=config)
    assert (scores.mean_dice, scores.classes[0].hd95_mm) == (1, 0)


def test_the_tolerance_comes_from_the_config():
    save_pairs(a=(line(1, 1, 1, 1), line(1, 1, 0, 0)))
    narrow = segpilot.evaluate("pred", "truth", num_classes=2)
    wide = segpilot.evaluate("pred", "truth", num_classes=2, overrides=["evaluation.tolerance_mm=3"])
    assert narrow.classes[0].surface_dice < wide.classes[0].surface_dice == 1


def test_lesions_are_summed_over_the_cases(evaluate):
    save_pairs(a=(line(1, 0, 0, 2, 0, 2), line(1, 0, 1, 2, 0, 0)), b=(line(1, 0, 1, 0, 1), line(1, 0, 0, 0, 0)))
    varying, single = segpilot.evaluate("pred", "truth", num_classes=3).classes
    assert (varying.lesions, single.lesions) == (Lesions(found=2, missed=1, false=2), Lesions(1, 0, 1))
    assert "class 1, 2 of 3 true connected components were" in evaluate("--num-classes", 3, "--html", "s.html")
    assert "components detected" in Path("s.html").read_text(encoding="utf-8")


def test_the_terminal_has_one_table_and_counts_components_only_where_one_is_wrong(evaluate):
    both, one, with_a_speck = line(1, 0, 1, 0, 0, 2), line(1, 0, 0, 0, 0, 2), line(1, 0, 1, 0, 1, 2)
    save_pairs(a=(both, both), b=(one, both), c=(one, one), d=(both, with_a_speck))
    text = evaluate("--num-classes", 3, "--set=class_names=[background, kidneys, tumour]")
    assert "kidneys, 6 of 8 true" in text and "has 0 false components." in text and text.count("tumour") == 1
    table = [row for row in text.splitlines() if row.lstrip().startswith(("structure", "kidneys", "tumour"))]
    assert len(table) == 3 and max(len(row.rstrip()) for row in table) <= 80


def save_picture(path, mask):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(np.uint8(mask)).save(path)


def square(shift=0):
    return np.roll(np.pad(np.ones((10, 10)), 10), shift, axis=0)


def test_without_a_pixel_size_distances_are_in_pixels_and_nothing_is_in_ml(evaluate):
    save_picture("pred/a.png", square(3))
    save_picture("truth/a.png", square())
    text = evaluate("--num-classes", 2, "--json", "s.json", "--csv", "s.csv", "--html", "s.html")
    scores = read_json("s.json")
    [structure] = scores["classes"]
    assert (scores["distance_unit"], structure["hd95_mm"]) == ("pixels", 3)
    assert (structure["truth_ml"], structure["truth_voxels"]) == (None, 100)
    assert "hd95_pixels" in Path("s.csv").read_text(encoding="utf-8")
    for shown in text, Path("s.html").read_text(encoding="utf-8"):
        assert "(pixels)" in shown and "(mm)" not in shown and "(mL)" not in shown


def test_a_micrograph_is_scored_at_its_own_scale(evaluate):
    microns = np.diag([1e-4, 1e-4, 1e-4, 1])
    save("pred/a.nii.gz", np.uint8(square(5)[..., None]), microns)
    save("truth/a.nii.gz", np.uint8(square()[..., None]), microns)
    text = evaluate("--num-classes", 2, "--json", "s.json")
    assert "surface Dice is 0.2 µm" in text and " 0.50 " in text
    assert 0.2 < read_json("s.json")["classes"][0]["surface_dice"] < 0.8


@pytest.mark.parametrize("pattern", ["site_a", "site_a_seg"])
def test_a_class_that_a_case_does_not_annotate_is_not_scored_there(pattern):
    save_pairs(site_a=(line(1, 2), line(1, 0)), site_b=SAME)
    config = write_config(labels={"annotated": {pattern: [1]}}, regions={"both": [1, 2], "first": [1]})
    scores = segpilot.evaluate("pred", "truth", config=config, html="s.html")
    assert [(entry.dice, entry.cases, entry.invented) for entry in scores.structures] == [
        (1, 2, 0),
        (1, 1, 0),
        (1, 1, 0),
        (1, 2, 0),
    ]
    assert "In 1 case, only the classes of labels.annotated are scored." in scores.remarks()


def test_cases_keep_the_names_and_patients_of_the_data_set():
    write_dataset("data")
    Path("data/dataset.json").unlink()
    rows = [f"imagesTr/case{n}.nii.gz,labelsTr/case{n}.nii.gz,p{n // 2}" for n in range(4)]
    Path("data/cases.csv").write_text("\n".join(["image,label,patient", *rows]))
    for number in range(4):
        save(f"pred/case{number}_pred.nii.gz", make_case(number)[1])
    config = write_config(labels={"annotated": {"case0": [1]}})
    scores = segpilot.evaluate("pred", "data/labelsTr", config=config)
    assert scores.patients == ["p0", "p0", "p1", "p1"]
    assert scores.classes[1].cases == 3


def test_masks_are_scored_without_the_data_set_but_a_broken_one_is_named(evaluate):
    save_pairs(a=SAME)
    assert "warning" not in evaluate("--config", write_config())
    write_dataset("data")
    Path("data/dataset.json").write_text("{")
    assert "The data set can't be read" in evaluate("--config", "config.yaml")


def test_the_group_gives_the_patients_of_new_cases(evaluate):
    save_pairs(p1_a=SAME, p1_b=SAME, p2_a=SAME, p3_a=SAME, other=SAME)
    text = evaluate("--num-classes", 3, r"--set=data.group=^(p\d)_")
    assert "resampling the 4 patients" in text and "finds no patient in other" in text


def test_the_patients_of_new_cases_are_guessed_as_in_training(evaluate):
    save_pairs(**{f"p{patient}_frame{frame}": SAME for patient in range(5) for frame in (1, 7 + patient)})
    assert "resampling the 5 patients" in evaluate("--num-classes", 3)
    assert "resampling the 10 cases" in evaluate("--num-classes", 3, "--set=data.group=.+")


def test_what_cannot_be_scored_is_an_error(evaluate):
    save_pairs(a=(line(5, 1), line(0, 1)))
    assert "a.nii.gz: the label holds 5" in evaluate("--num-classes", 2, status=1)
    save_pairs(a=(line(0, 1, 0), line(0, 1)))
    assert "the prediction pred/a.nii.gz has 3 x" in evaluate("--num-classes", 2, status=1)
    save("truth/b.nii.gz", line(0, 1))
    assert "no prediction for truth/b.nii.gz" in evaluate("--num-classes", 2, status=1)
    save("pred/a_old.nii.gz", line(0, 1))
    assert "named like one case" in evaluate("--num-classes", 2, status=1)
    assert "one of --config" in evaluate(status=2)


def test_btcvs_names_pair_and_another_axis_order_is_fine():
    label = make_case(0)[1]
    save("truth/label0035.nii.gz", label)
    turned = nib.Nifti1Image(label, AFFINE).as_reoriented(AXIS_ORDERS[29])
    save("pred/img0035.nii.gz", np.asanyarray(turned.dataobj), turned.affine)
    assert segpilot.evaluate("pred", "truth", num_classes=3).mean_dice == 1


def test_a_bids_data_set_serves_as_the_truth():
    for number in 1, 2:
        image, label = make_case(number)
        save(f"truth/rawdata/sub-{number}/anat/sub-{number}_ct.nii.gz", image)
        save(f"truth/derivatives/sub-{number}/anat/sub-{number}_seg-vert_msk.nii.gz", label)
        save(f"pred/sub-{number}_ct.nii.gz", label)
    scores = segpilot.evaluate("pred", "truth", num_classes=3)
    assert (len(scores.cases), scores.mean_dice) == (2, 1)


def test_masks_of_one_structure_each_on_either_side(evaluate):
    image, label = make_case(0)
    for case in "s1", "s2":
        save(f"truth/{case}/ct.nii.gz", image)
        for value, structure in enumerate(["liver", "rib_1", "unlisted"], start=1):
            save(f"truth/{case}/segmentations/{structure}.nii.gz", (label == value).astype(np.uint8))
    save("pred/s1.nii.gz", label)
    save("pred/s2/liver.nii.gz", (label == 1).astype(np.uint8))
    structures = "labels.structures=[liver, rib_1]"
    assert "Missed entirely: rib_1 in 1 case" in evaluate("--num-classes", 3, "--set", structures)
    save("pred/s2/rib_1.nii.gz", label * 0)
    scores = segpilot.evaluate("pred", "truth", num_classes=3, overrides=[structures])
    assert [entry.dice for entry in scores.classes] == [1, 0.5]
    assert sorted(Path(file).name for file in left_out(scores)) == ["ct.nii.gz"] * 2 + ["unlisted.nii.gz"] * 2


@pytest.mark.parametrize("drawn_in", [["s1"], []])
def test_the_user_says_whether_a_missing_structure_makes_a_false_positive(evaluate, drawn_in):
    label = make_case(0)[1]
    for case in "s1", "s2":
        save(f"pred/{case}.nii.gz", label)
        save(f"truth/{case}/liver.nii.gz", np.uint8(label == 1))
    for case in drawn_in:
        save(f"truth/{case}/spleen.nii.gz", np.uint8(label == 2))
    structures = "labels.structures=[liver, spleen]"
    text = evaluate("--num-classes", 3, "--set", structures, status=2)
    assert "spleen" in text and "labels.missing" in text
    not_drawn = "labels.missing={all: unannotated}"
    scores = segpilot.evaluate("pred", "truth", num_classes=3, overrides=[structures, not_drawn])
    assert (scores.mean_dice, scores.classes[1].cases) == (1, len(drawn_in))
    scores = segpilot.evaluate("pred", "truth", num_classes=3, overrides=[structures, "labels.missing={all: absent}"])
    assert scores.classes[1].invented == 2 - len(drawn_in)


def test_labels_missing_applies_to_label_maps_too():
    label = make_case(0)[1]
    save("pred/s1.nii.gz", label)
    save("truth/s1.nii.gz", label * (label == 1))
    assert segpilot.evaluate("pred", "truth", num_classes=3).mean_dice == 0.5
    not_drawn = "labels.missing={2: unannotated}"
    assert segpilot.evaluate("pred", "truth", num_classes=3, overrides=[not_drawn]).mean_dice == 1


def test_a_cropped_prediction_cannot_cut_the_truth_down(evaluate):
    label = make_case(0)[1]
    options = "--num-classes", 3, "--set=labels.resample=all"
    save_pairs(a=(label[:8], label))
    assert "only a part" in evaluate(*options, status=1)
    save_pairs(a=(label, label[:16]))
    assert "Mean Dice 1.000" in evaluate(*options)


def test_every_file_that_is_not_scored_is_named(evaluate):
    save_pairs(a=SAME)
    volumes = [save("pred/spare.nii.gz", line(1, 2)), save("truth/a.nii.gz", line(90, 80))]
    for other in "truth/b_seg.npy", "truth/readme.txt", "truth/.DS_Store", "pred/colours_slicer.ctbl":
        Path(other).write_text("?")
    save("pred/probabilities/a.nii.gz", line(1, 2))
    expected = sorted([*map(str, volumes), "truth/b_seg.npy"])
    assert sorted(left_out(segpilot.evaluate("pred", "truth", num_classes=3))) == expected
    text = evaluate("--num-classes", 3, "--html", "s.html")
    page = Path("s.html").read_text(encoding="utf-8")
    assert all(file in text and file in page for file in expected)
    assert text.count("warning") == 2


def test_cases_that_a_run_trained_on_are_left_out_unless_they_are_asked_for(cli):
    write_dataset("data")
    options = "--truth", "data/labelsTr", "--run", old_run(), "--json", "s.json"
    assert "trained on them: case0, case1 and case2" in cli("evaluate", "--pred", "data/labelsTr", *options)
    assert [case["name"] for case in read_json("s.json")["cases"]] == ["case3"]
    assert len(read_json("s.json")["left_out"][0]["files"]) == 3
    text = cli("evaluate", "--pred", "data/labelsTr", *options, "--include-trained")
    assert "trained on case0, case1 and case2, which flatters" in text and "on 4 cases" in text
    assert read_json("s.json")["trained_on"] == ["case0", "case1", "case2"]
    Path("data/labelsTr/case3.nii.gz").unlink()
    assert "--include-trained" in cli("evaluate", "--pred", "data/labelsTr", *options, status=1)


def test_a_training_case_is_known_by_its_content_and_not_by_its_name():
    write_dataset("data")
    run = old_run()
    save("data/labelsTr/case0.nii.gz", make_case(1)[1])  # corrected since
    assert len(segpilot.evaluate("data/labelsTr", "data/labelsTr", run=run).cases) == 1
    save_pairs(case1=SAME, case2=SAME)
    shutil.copy("data/labelsTr/case2.nii.gz", "pred")
    shutil.copy("data/labelsTr/case2.nii.gz", "truth")
    Path("truth/case2_seg.nii.gz").unlink()
    assert [case.name for case in segpilot.evaluate("pred", "truth", run=run).cases] == ["case1"]


def test_what_any_member_of_an_ensemble_trained_on_is_left_out():
    write_dataset("data")
    other = old_run("other")
    label = Path("data/labelsTr/case3.nii.gz")
    case = Case("case3", (Path("data/imagesTr/case3.nii.gz"),), label, part="training")
    write_cases(other, Dataset([case]), [case], {str(label): Store("cache").digest(label)}, "data")
    with pytest.raises(segpilot.SegpilotError, match="trained on each of these cases"):
        segpilot.evaluate("data/labelsTr", "data/labelsTr", run=[old_run(), other])


@pytest.mark.parametrize(("format", "ending"), [("nifti", "nii.gz"), ("tiff", "tif")])
def test_a_masks_own_record_says_whether_its_models_trained_on_it(cli, format, ending):
    write_dataset("data")
    table = [MaskClass(str(number), number, (0, 0, 0)) for number in range(3)]
    for number in range(4):
        mask = Mask(make_case(number)[1], open_volume(Path(f"data/imagesTr/case{number}.nii.gz")), table)
        record = Provenance(scan="", models=("a",), was_trained_on=number == 3)
        write_with_provenance(Path(f"pred/case{number}.{ending}"), mask, mask_format(format), record)
    for classes in (
        {"num_classes": 3, "images": "data/imagesTr"},
        {"run": old_run()},
    ):  # another fold, which trained on the first three
        scores = segpilot.evaluate("pred", "data/labelsTr", **classes)
        assert (len(scores.cases), scores.mean_dice, left_out(scores)) == (3, 1, [f"pred/case3.{ending}"])
    assert "own predictions" in cli("evaluate", "--pred", "pred", "--truth", "pred", "--num-classes", 3)


@pytest.mark.parametrize("option", ["--json", "--csv", "--html"])
@pytest.mark.parametrize("file", ["data/dataset.json", "old/metrics.json", "old/split.json", "link.txt"])
def test_a_report_never_replaces_an_input(evaluate, cli, option, file):
    write_dataset("data")
    save_pairs(a=SAME)
    Path("link.txt").symlink_to("data/labelsTr/case0.nii.gz")
    old_run()
    before = Path(file).read_bytes()
    assert "is never written to" in evaluate("--run", "old", option, file, status=2)
    assert "is never written to" in cli("evaluate", "--run", "old", option, file, status=2)
    assert Path(file).read_bytes() == before


def test_the_guard_knows_configs_masks_and_datalists_without_a_run():
    write_dataset("data")
    save_pairs(a=SAME)
    Path("mine.yml").write_text(f"extends: {write_config()}")
    for file in "mine.yml", "config.yaml", "pred/a.nii.gz", "truth/a_seg.nii.gz":
        with pytest.raises(segpilot.SegpilotError, match="is never written to"):
            segpilot.evaluate("pred", "truth", config="mine.yml", json=file)
    shutil.move("data/dataset.json", "list.json")
    with pytest.raises(segpilot.SegpilotError, match="is never written to"):
        segpilot.evaluate("pred", "truth", num_classes=3, json="list.json")


def test_reports_can_be_written_again_and_beside_the_data(evaluate):
    save_pairs(a=SAME)
    for _ in range(2):
        evaluate("--num-classes", 3, "--json", "truth/s.json", "--csv", "truth/s.csv")
    assert read_json("truth/s.json")["mean_dice"] == 1


def test_files_where_folders_belong_and_the_reverse(evaluate, cli):
    save_pairs(a=SAME)
    count = "--num-classes", 3
    assert "--json: pred is a folder" in evaluate(*count, "--json", "pred", status=2)
    assert "where a folder is needed" in evaluate(*count, "--csv", "pred/a.nii.gz/s.csv", status=2)
    assert "both name" in evaluate(*count, "--csv", "s", "--json", "s", status=2)
    assert "--images: gone is not a folder" in evaluate(*count, "--images", "gone", status=2)
    assert "--pred: pred/a" in cli("evaluate", "--pred", "pred/a.nii.gz", "--truth", "truth", *count, status=2)
    assert "can't read this config" in evaluate("--config", "pred", status=2)


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"training_labels": 3}', '{"training_labels": [["a"]]}', None])
@pytest.mark.parametrize("name", ["split.json", "config.yaml"])
def test_a_damaged_file_of_the_run_is_named(evaluate, name, text):
    save_pairs(a=SAME)
    file = old_run() / name
    file.unlink()
    if text is None:
        file.mkdir()
    else:
        file.write_text(text)
    assert name in evaluate("--run", "old", status=2)


def test_an_empty_mask_is_not_taken_for_another_cases_empty_mask():
    run = old_run()
    masks = {"a": line(0, 0), "b": line(1, 2)}
    labels = [save(f"data/{case}/seg.nii.gz", mask) for case, mask in masks.items()]
    cases = [Case(label.parent.name, (label.with_name("ct.nii.gz"),), label, part="training") for label in labels]
    write_cases(run, Dataset(cases), cases, {str(label): Store("cache").digest(label) for label in labels}, "data")
    for case, source in {"a": "a", "healthy": "a", "renamed": "b"}.items():
        Path(f"truth/{case}").mkdir(parents=True)
        shutil.copy(f"data/{source}/seg.nii.gz", f"truth/{case}")
        save(f"pred/{case}.nii.gz", line(1, 0))
    scores = segpilot.evaluate("pred", "truth", run=run)
    assert ([case.name for case in scores.cases], scores.classes[0].invented) == (["healthy"], 1)
