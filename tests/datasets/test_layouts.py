import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from builders import alarms, make_case, preflight, read_json, save, write_config, write_dataset
from segpilot.config import load_config
from segpilot.datasets.datalists import read_datalist
from segpilot.datasets.layouts import read_dataset
from segpilot.datasets.splits import split
from segpilot.errors import ConfigError

NUMBERS = (1, 2, 10, 11)
TRUTH = sum(np.bincount(make_case(number)[1].ravel()) for number in NUMBERS).tolist()
FOLDERS = {  # the images' patterns, the label's, and the name of case 10
    "plain": (["images/c#"], "labels/c#", "c10"),
    "suffix and letter case": (["Images/Case_#"], "masks/case_#_SEG", "Case_10"),
    "flat": (["image_#"], "label_#", "image_10"),
    "flat with a suffix": (["p#"], "p#-mask", "p10"),
    "other script": (["imagesTr/患者 #"], "labelsTr/患者 #_gt", "患者 10"),
    "a folder a case": (["case_#/imaging"], "case_#/segmentation", "case_10"),
    "a folder a case, by modality": (["s#/ct"], "s#/mask", "s10"),
    "train and val": (["@/images/c#"], "@/labels/c#", "c10"),
    "a file a modality": (["b#/b#_flair", "b#/b#_t1"], "b#/b#_seg", "b10"),
    "a folder a modality": (["flair/c#", "t1/c#"], "labels/c#", "c10"),
    "nnU-Net": (["imagesTr/c_#_0000", "imagesTr/c_#_0001"], "labelsTr/c_#", "c_10"),
    "a file a structure": (["s#/ct"], "s#/segmentations/%", "s10"),
    "structures in one folder": (["images/c#"], "labels/c#_%", "c10"),
}


def write_layout(images, labels, numbers=NUMBERS):
    def path(pattern, number):
        return f"data/{pattern}.nii.gz".replace("#", str(number)).replace("@", "val" if number == 11 else "train")

    for number in numbers:
        image, label = make_case(number)
        for channel, pattern in enumerate(images):
            save(path(pattern, number), image + channel)
        if "%" in labels:
            for value, structure in enumerate(["liver", "spleen"], 1):
                save(path(labels, number).replace("%", structure), (label == value).astype(np.uint8) * 255)
        else:
            save(path(labels, number), label)


def cases(**changes):
    config = load_config(write_config(**changes))
    return {case.name: case for case in split(read_dataset(config), config.data)}


@pytest.mark.parametrize("layout", FOLDERS)
def test_folders_are_read_and_init_writes_a_config_that_trains(layout, cli):
    images, labels, name = FOLDERS[layout]
    write_layout(images, labels)
    Path("data/._image_1.nii.gz").write_text("litter")
    report = preflight(data={"modality": ["CT"] * len(images)})
    assert not alarms(report)
    assert report.survey.class_voxels() == TRUTH
    case = next(case for case, _ in report.survey.scanned if case.name == name)
    assert all("10" in str(file) for file in (*case.images, *case.label_files))
    assert [file.as_posix() for file in case.images] == sorted(file.as_posix() for file in case.images)
    cli(
        "init",
        "data",
        "--out",
        "mine.yaml",
        "--model",
        "segresnet",
        "--memory",
        1.05,
        "--modality",
        *["CT"] * len(images),
    )
    cli("train", "--config", "mine.yaml", "--set", "train.steps=1")


def test_a_missing_partner_or_channel_shifts_nothing():
    write_layout(["b#/b#_flair", "b#/b#_t1"], "b#/b#_seg")
    Path("data/b2/b2_flair.nii.gz").unlink()
    Path("data/b10/b10_seg.nii.gz").unlink()
    found = alarms(preflight(data={"modality": ["t1", "flair"]}))
    assert found["file-missing"].files == ["b2/b2_flair.nii.gz"]
    assert found["file-unpaired"].files == ["b10/b10_flair.nii.gz", "b10/b10_t1.nii.gz"]
    assert [file.name for file in cases(data={"modality": ["T1", "FLAIR"]})["b1"].images] == [
        "b1_t1.nii.gz",
        "b1_flair.nii.gz",
    ]


def test_patterns_fix_the_order_and_the_subset():
    write_layout(["#/a", "#/b", "#/c"], "#/drawn/%")
    data = {"images": ["{case}/c.nii.gz", "{case}/A.nii.gz"], "labels": "{case}/drawn/{structure}.nii.gz"}
    report = preflight(num_classes=2, data=data | {"modality": ["CT", "CT"]}, labels={"structures": ["spleen"]})
    assert [file.name for file in report.survey.scanned[0].case.images] == ["c.nii.gz", "a.nii.gz"]
    assert report.survey.class_voxels() == [TRUTH[0] + TRUTH[1], TRUTH[2]]


def test_btcvs_archive_gets_its_names_and_split():
    for number in (1, 2, 35, 40):
        image, label = make_case(number, 14)
        save(f"data/RawData/Training/img/img{number:04}.nii.gz", image)
        save(f"data/RawData/Training/label/label{number:04}.nii.gz", label)
    save("data/RawData/Testing/img/img0061.nii.gz", image)
    report = preflight(num_classes=14)
    assert not alarms(report)
    assert report.config.names[1:4] == ["spleen", "right kidney", "left kidney"]
    assert [case.name for case, _ in report.survey.scanned if case.part == "validation"] == ["img0035", "img0040"]


def test_nnunet_regions_ignore_and_saved_folds(cli):
    write_layout(["imagesTr/c_#_0000"], "labelsTr/c_#")
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    Path("data/dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": labels}))
    folds = [{"train": ["c_1", "c_2", "c_10"], "val": ["c_11"]}, {"train": ["c_1", "c_11"], "val": ["c_2", "c_10"]}]
    Path("data/splits_final.json").write_text(json.dumps(folds))
    config = preflight().config
    assert (config.names[2], config.regions, config.labels.ignore) == ("core", {"whole": [1, 2]}, 3)
    assert {name for name, case in cases(data={"fold": 1}).items() if case.part == "validation"} == {"c_2", "c_10"}
    cli("init", "data", "--out", "mine.yaml", "--model", "segresnet", "--memory", 1.05)
    cli("train", "--config", "mine.yaml", "--set", "train.steps=1")
    assert read_json("runs/mine/metrics.json")["regions"][0]["name"] == "whole"


CSV = "image,label,split,patient\n" + "".join(
    f"imagesTr/case{n}.nii.gz,labelsTr/case{n}.nii.gz,{part},Müller {n}\n"
    for n, part in enumerate(["train", "train", "train", "val"])
)


@pytest.mark.parametrize(
    "raw",
    [
        CSV.encode(),
        CSV.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.upper().replace(" ", "\N{NO-BREAK SPACE}").replace("/", "\\").encode("utf-8-sig"),
        ("Our study, 2026\n\n" + CSV.replace("\n", "\n,,,\n")).encode(),
        CSV.replace("image,label", "Image path , Mask_File").replace(",", ", ").encode(),
    ],
    ids=["plain", "Excel in Europe", "Unicode text", "upper case", "title and empty rows", "other headers"],
)
def test_a_csv_however_it_was_saved(raw):
    write_dataset("data")
    Path("data/dataset.json").unlink()
    Path("data/cases.csv").write_bytes(raw)
    found = [(case.name, case.label.as_posix(), case.part, case.patient) for case in cases().values()]
    parts = ["training"] * 3 + ["validation"]
    assert found == [(f"case{n}", f"data/labelsTr/case{n}.nii.gz", part, f"müller {n}") for n, part in enumerate(parts)]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", CSV.replace(",val,", ",maybe,"), "line 5"),
        ("a.csv", "x,y\n1,2", "header row"),
        ("a.csv", "image,label\n,\n", "no row under"),
        ("a.json", '{"training": [{"image": "a.nii"}]}', '"label"'),
        ("a.json", '{"training": [], "Training": []}', "twice"),
        ("a.json", '{"training": [\n{]}', "line 2"),
        ("a.json", "[" * 100_000, "recursion"),
        ("a.json", "[" + "{}," * 1_000_001, "limit"),
        ("a.csv", "image,label\n" + "a,b\n" * 100_001, "100,000"),
        ("a.json", json.dumps({"test": ["a"] * 100_001}), "100,000"),
    ],
    ids=lambda value: value[:12],
)
def test_a_faulty_datalist_is_refused_with_its_cause(name, text, said):
    Path("data").mkdir()
    Path("data", name).write_text(text)
    finding = alarms(preflight(data={"datalist": name}))["file-unreadable"]
    assert name in finding.files[0]
    assert said in finding.message


def test_folds_cover_every_case_once_and_keep_patients_together():
    write_layout(["images/p#_a"], "labels/p#_a", range(7))
    write_layout(["images/p#_b"], "labels/p#_b", range(7))
    folds = [cases(data={"fold": fold, "group": r"^(p\d+)_"}) for fold in range(5)]
    held_out = [{name for name, case in fold.items() if case.part == "validation"} for fold in folds]
    assert sorted(name for names in held_out for name in names) == sorted(folds[0])
    assert all({name[:-1] + "b" for name in names} <= names for names in held_out)


def test_an_unknown_case_to_exclude_is_an_error():
    write_dataset("data")
    assert "case1" not in cases(data={"exclude": ["CASE1"]})
    with pytest.raises(ConfigError, match="Did you mean case1"):
        cases(data={"exclude": ["case_1"]})


def test_fold_0_is_nnunets(real_data):
    root = real_data / "hippocampus"
    ours = {case.images[0].name for case in cases(data={"root": str(root)}).values() if case.part == "validation"}
    assert ours == {Path(entry["image"]).name for entry in read_json(root / "fold0.json")["validation"]}


def test_real_datalists(real_data):
    shutil.copytree(real_data / "datalists", "lists")
    btcv, prostate, flare = (read_datalist(path, Path("x"), ["CT"]) for path in sorted(Path("lists").iterdir()))
    assert [sum(case.part == part for case in btcv.cases) for part in ("training", "validation", "test")] == [24, 6, 20]
    assert (prostate.modality, prostate.value_names[2]) == (["T2", "ADC"], "TZ")
    assert (flare.modality, flare.value_names[13]) == (["CT"], "left kidney")


def test_test_cases_stay_out_under_other_titles():
    write_layout(["Train_Data/images/c#"], "Train_Data/labels/c#", (1, 2))
    write_layout(["test_set/images/c#"], "test_set/labels/c#", (3,))
    assert cases().keys() == {"c1", "c2"}
    rows = [
        f"Train_Data/images/c{n}.nii.gz,Train_Data/labels/c{n}.nii.gz,{part}" for n, part in ((1, "train"), (2, "test"))
    ]
    Path("data/list.csv").write_text("\n".join(["image,label,phase", *rows]))
    assert cases().keys() == {"c1"}
    Path("data/list.csv").write_text("\n".join(["in,out", *(row.rpartition(",")[0] for row in rows)]))
    assert alarms(preflight())["file-unpaired"].files == ["list.csv"]


def test_a_file_that_misses_a_pattern_only_by_its_ending_is_reported():
    write_layout(["i/c#"], "l/c#")
    for folder in "il":
        Path(f"data/{folder}/c2.nii.gz").rename(f"data/{folder}/c2.nii")
    report = preflight(data={"images": "i/{case}.nii.gz", "labels": "l/{case}.nii.gz"})
    assert alarms(report)["file-unpaired"].files == ["i/c2.nii", "l/c2.nii"]


def test_scans_of_one_patient_on_both_sides_are_noticed():
    write_layout(["patient1/patient1_frame#"], "patient1/patient1_frame#_gt", (1, 2))
    write_layout(["patient2/patient2_frame#"], "patient2/patient2_frame#_gt", (3, 4))
    assert not alarms(preflight(**alarms(preflight())["split-leak"].fix))


def test_channels_take_the_places_that_name_them():
    write_layout(["c#_ct", "c#_suv"], "c#_seg")
    assert [file.name for file in cases(data={"modality": ["PET", "CT"]})["c1"].images] == [
        "c1_suv.nii.gz",
        "c1_ct.nii.gz",
    ]
