"""Labelling in rounds: corrected drafts join the training cases, and nothing else does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import SimpleITK as sitk

from builders import make_case, preflight, read_json, rewrite, save, voxels, with_voxel, write_config
from datasets_builders import cases, layout_alarms, names_in, only_alarm, write_layout
from formats_builders import edit, write_patient, write_series
from inference_builders import masks_in, predict_with_oracle
from segpilot.commands.export.exported import card_of
from segpilot.config import load_config
from segpilot.core.models import load_model
from segpilot.datasets.discovery.layouts import read_dataset
from segpilot.errors import ConfigError

DRAFTS = {"data": {"drafts": "drafts"}}
SCRIPTS = Path(__file__).parents[3] / "scripts"
LABELLED = {"case0", "case1"}


@pytest.fixture(autouse=True)
def study():
    """Two labelled scans, three without a label, and two that are held out."""
    for number in range(7):
        image, label = make_case(number)
        folder = Path("data/val" if number > 4 else "data")
        save(folder / f"images/case{number}.nii.gz", image)
        if number not in (2, 3, 4):
            save(folder / f"labels/case{number}.nii.gz", label)


def draft(cli, *arguments, out="data/drafts/round1"):
    predict_with_oracle(cli, *arguments or ["data/images"], "--out", out)


def correct(name, folder="data/drafts/round1"):
    rewrite(f"{folder}/{name}.nii.gz", with_voxel(1, at=(3, 4, 4)))


def run(command, *words):
    done = subprocess.run([sys.executable, SCRIPTS / f"{command}.py", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_two_rounds_by_the_manual():
    write_config(**DRAFTS)
    assert "file-unpaired" not in run("train", "--config", "config.yaml", "--set", "run_dir=runs/round1")
    said = run("predict", "--run", "runs/round1", "--out", "data/drafts/round1", "data/images")
    assert masks_in("data/drafts/round1") == ["case2", "case3", "case4"]
    assert "case3.nii.gz" in said.partition("Correct these")[2]

    save("data/drafts/round1/case3.nii.gz", make_case(3)[1])
    run("train", "--config", "config.yaml", "--set", "run_dir=runs/round2")
    first, second = (read_json(f"runs/round{number}/split.json") for number in (1, 2))
    assert (set(first["training"]), set(second["training"])) == (LABELLED, LABELLED | {"case3"})
    assert first["validation"] == second["validation"] == ["case5", "case6"]
    assert "draft" not in Path("runs/round1/model_card.md").read_text()
    for card in Path("runs/round2/model_card.md").read_text(), card_of(load_model("runs/round2")):
        assert "In 1 training case, the label is a corrected draft" in card
    assert "case3,images/case3.nii.gz,drafts/round1/case3.nii.gz" in Path("config.cases.csv").read_text()

    os.chdir("data")  # a run finds its data from any directory
    run("predict", "--run", "../runs/round2", "--out", "drafts/round2", ".")
    assert masks_in("drafts/round2") == ["case2", "case4"]
    run("compare", "../runs/round1", "../runs/round2", "--json", "../rounds.json")
    assert [case["name"] for case in read_json("../rounds.json")["cases"]] == ["case5", "case6"]


@pytest.mark.parametrize("format", ["nifti", "nrrd"])
@pytest.mark.parametrize("folder", ["drafts", "masks"])
def test_uncorrected_drafts_are_no_labels_whatever_they_are_called(folder, format, cli):
    draft(cli, "data/images", "--format", format, out=f"data/{folder}")
    assert names_in("training", data={"drafts": folder}) == LABELLED
    assert not layout_alarms(data={"drafts": folder})


def test_saving_a_draft_in_a_viewer_is_no_correction(cli):
    draft(cli)
    rewrite("data/drafts/round1/case2.nii.gz", lambda mask: mask.astype("int16"))
    correct("case3")
    assert names_in("training", **DRAFTS) == LABELLED | {"case3"}
    assert names_in("training") == LABELLED


def test_a_viewer_that_reorders_the_axes_makes_no_correction(cli):
    draft(cli)
    correct("case4")
    for name in "case3", "case4":
        path = f"data/drafts/round1/{name}.nii.gz"
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), "SPL"), path)
    assert set(cases(**DRAFTS)) == {*LABELLED, "case4", "case5", "case6"}


def test_a_correction_that_is_undone_leaves_the_training_cases_again(cli):
    draft(cli)
    predicted = voxels("data/drafts/round1/case3.nii.gz").copy()
    correct("case3")
    read_dataset(load_config(write_config(**DRAFTS))).table_update.save()
    assert "case3" in Path("config.cases.csv").read_text()
    save("data/drafts/round1/case3.nii.gz", predicted)
    assert names_in("training", **DRAFTS) == LABELLED


def test_a_draft_never_replaces_a_label_nor_trains_on_a_held_out_scan(cli):
    save("data/test/images/case7.nii.gz", make_case(7)[0])
    draft(cli, "data")
    for name in "case0", "case5", "case7":
        correct(name)
    found = cases(**DRAFTS)
    assert {name: case.label.parent.name for name, case in found.items()} == dict.fromkeys(
        [*LABELLED, "case5", "case6"], "labels"
    )
    assert len(only_alarm("file-unpaired", **DRAFTS).files) == 3


def test_a_held_out_patients_other_scan_stops_the_run(cli):
    draft(cli)
    correct("case3")
    assert only_alarm("split-leak", data={"drafts": "drafts", "group": "case(?=[35])|.+"}).severity == "error"


def test_two_corrections_of_one_scan_are_refused(cli):
    for folder in "data/drafts/round1", "data/drafts/round2":
        draft(cli, out=folder)
        correct("case3", folder)
    finding = only_alarm("file-unpaired", **DRAFTS)
    assert finding.severity == "error" and [Path(file).parent.name for file in finding.files] == ["round1", "round2"]


@pytest.mark.parametrize("name", ["Untitled.nii.gz", "case3_seg.nii.gz", "case3.seg.nrrd", "../case3.nii.gz"])
def test_a_correction_under_another_name_is_reported(name, cli):
    draft(cli, "data/images", "--probabilities")
    sitk.WriteImage(sitk.ReadImage("data/drafts/round1/case3.nii.gz"), f"data/drafts/round1/{name}")
    assert names_in("training", **DRAFTS) == LABELLED
    finding = only_alarm("file-unpaired", **DRAFTS)
    assert "over its draft" in finding.message and len(finding.files) == 1


@pytest.mark.parametrize("folder", ["drafts", "labels", "."])
def test_a_folder_of_masks_without_receipts_is_refused(folder, cli):
    draft(cli)
    shutil.rmtree("data/drafts/round1/.segpilot")
    with pytest.raises(ConfigError, match="only for drafts"):
        cases(data={"drafts": folder})


def test_drafts_find_their_scans_after_the_project_has_moved(cli):
    write_series("data/new/series", make_case(8)[0])
    draft(cli, "data/images", "data/new")
    for name in set(masks_in("data/drafts/round1")) - LABELLED - {"case2", "case4"}:
        correct(name)
    shutil.move("data", "moved")
    report = preflight(data={"root": "moved", "drafts": "drafts"})
    drafted = [case for case, _ in report.survey.scanned if "drafts" in case.label.parts]
    assert {str(case.images[0]) for case in drafted} == {"moved/images/case3.nii.gz", "moved/new/series"}
    assert report.ok


def test_held_out_cases_that_the_table_names_stay_the_same(cli):
    for folder in "images", "labels":
        shutil.copytree(f"data/val/{folder}", f"data/{folder}", dirs_exist_ok=True)
    shutil.rmtree("data/val")
    read_dataset(load_config(write_config(**DRAFTS))).table_update.save()
    table = Path("config.cases.csv")
    table.write_text(table.read_text().replace(",val,", ",train,").replace(",train,", ",val,", 2))
    draft(cli)
    for name in "case2", "case3", "case4":
        correct(name)
        read_dataset(load_config("config.yaml")).table_update.save()
        assert names_in("validation", **DRAFTS) == {"case0", "case1"}
    assert len(names_in("training", **DRAFTS)) == 5


def test_a_draft_joins_cases_that_have_a_file_for_each_structure(cli):
    shutil.rmtree("data")
    write_layout(["s#/ct"], "s#/segmentations/%")
    save("data/s3/ct.nii.gz", make_case(3)[0])
    draft(cli, "data")
    correct("s3")
    report = preflight(**DRAFTS)
    assert report.ok and not layout_alarms(report)
    assert "s3" in {case.name for case, _ in report.survey.scanned}


def write_export_with_a_new_series(patient):
    """P0 and P1 train, P2 validates, and data/new holds a series without a label."""
    shutil.rmtree("data")
    for number, part in enumerate(["train", "train", "val"]):
        write_patient(f"data/{part}/{'abc'[number]}", number)
    write_series("data/new", make_case(8)[0], patient=patient)


@pytest.mark.parametrize(("patient", "alarms"), [("P2", ["split-leak"]), ("P3", [])])
def test_a_draft_of_a_dicom_series_has_its_patient_id(patient, alarms, cli):
    write_export_with_a_new_series(patient)
    draft(cli, "data/new")
    correct("new")
    assert cases(**DRAFTS)["new"].patient == patient.lower()
    report = preflight(class_names=["background", "liver", "spleen"], **DRAFTS)
    assert [finding.code for finding in layout_alarms(report)] == alarms and report.ok == (not alarms)


def test_a_dicom_export_takes_no_draft_for_a_label_of_its_own(cli):
    write_export_with_a_new_series("P3")
    labels = {case.label for case in cases(**DRAFTS).values()}
    draft(cli, "data/val", "--format", "dicom-seg")
    edit(next(Path("data/drafts/round1").glob("*.dcm")), Manufacturer="A viewer")
    assert {case.label for case in cases(**DRAFTS).values()} == labels


@pytest.mark.parametrize("format", ["dicom-seg", "rtstruct"])
def test_a_dicom_draft_is_corrected_only_if_its_voxels_change(format, cli):
    write_series("data/new", make_case(8)[0])
    draft(cli, "data/new", "--format", format)
    edit("data/drafts/round1/new.dcm", Manufacturer="A viewer")
    assert names_in("training", **DRAFTS) == LABELLED

    predict_with_oracle(cli, "data/new", "--format", format, preprocess={"spacing": [4, 4, 4]})
    shutil.copy("masks/new.dcm", "data/drafts/round1/new.dcm")
    assert names_in("training", **DRAFTS) == LABELLED | {"new"}


def test_a_viewer_that_renumbers_the_segments_makes_no_correction(cli):
    draft(cli, "data/images", "--format", "nrrd")
    for name, renumbered in ("case2", True), ("case3", False):
        path = f"data/drafts/round1/{name}.seg.nrrd"
        mask = sitk.ReadImage(path)
        exchanged = sitk.ChangeLabel(mask, {1: 2, 2: 1})
        for key in mask.GetMetaDataKeys():
            value = mask.GetMetaData(key)
            exchanged.SetMetaData(key, str(3 - int(value)) if renumbered and key.endswith("LabelValue") else value)
        sitk.WriteImage(exchanged, path)
    assert names_in("training", **DRAFTS) == LABELLED | {"case3"}


def test_a_draft_joins_the_patient_whom_a_datalist_names_for_its_other_scan(cli):
    shutil.rmtree("data")
    write_layout(["images/p#_v1"], "labels/p#_v1", range(6))
    rows = [f"images/p{n}_v1.nii.gz,labels/p{n}_v1.nii.gz,id-{n},{'train' if n else 'val'}" for n in range(6)]
    Path("data/list.csv").write_text("\n".join(["image,label,patient,split", *rows]))
    save("data/images/p0_v2.nii.gz", make_case(8)[0])
    draft(cli, "data/images/p0_v2.nii.gz")
    correct("p0_v2")
    assert cases(**DRAFTS)["p0_v2"].patient == "id-0"
    assert only_alarm("split-leak", **DRAFTS).severity == "error"
