"""Folds, tables of the split, and patients."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from builders import alarms, preflight, read_json, save, write_config, write_dataset
from datasets_builders import cases, layout_alarms, names_in, noted_files, only_alarm, write_layout
from segpilot.config import load_config
from segpilot.config.schema import Data
from segpilot.datasets.cases import Case
from segpilot.datasets.discovery.layouts import read_dataset
from segpilot.datasets.patients import patient_of, with_patients
from segpilot.datasets.splits import split
from segpilot.errors import ConfigError

PARTS = {1: "train", 2: "train", 3: "train", 4: "val", 5: "test", 6: "test"}


def table(header, row, delimiter=","):
    rows = [row.format(number=number, part=part, age=7 - number) for number, part in PARTS.items()]
    return "\n".join(filter(None, [header, *rows])).replace(",", delimiter)


def names_by_part(*parts):
    return [f"s{number:04}" for number, part in PARTS.items() if part in parts]


SPLITS = {
    "TotalSegmentator": {"meta.csv": table("image_id,age,gender,split", "s000{number},{age},f,{part}", ";")},
    "no header": {"split.txt": table("", "s000{number} {part}")},
    "other titles": {
        "info/cohort.tsv": table("Our study\n\nage,Subject ID,usage", "{age},S000{number},{part} set", "\t")
    },
    "bare numbers": {"split.csv": table("age,id,split", "{age},{number},{part}")},
    "paths": {"split.csv": table("file,split", "C:\\scans\\s000{number},{part}")},
    "a column a part": {"split.csv": "train,val,test\ns0001,s0004,s0005\ns0002,,s0006\ns0003"},
    "JSON": {"split.json": json.dumps({part: names_by_part(part) for part in ("train", "val", "test")})},
    "JSON by case": {"parts.json": json.dumps({f"s{number:04}": part for number, part in PARTS.items()})},
    "lists": {f"splits/{part}_ids.txt": "\n".join(names_by_part(part)) for part in ("train", "val", "test")},
}


def write_files(files):
    for name, text in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)


@pytest.fixture
def subjects():
    write_layout(["s000#/ct"], "s000#/mask", PARTS)


@pytest.mark.parametrize("kind", SPLITS)
def test_a_table_of_the_split_is_followed(kind, subjects):
    write_files(SPLITS[kind])
    report = preflight()
    assert not layout_alarms(report)
    assert {case.name: case.part for case, _ in report.survey.scanned} == {
        "s0001": "training",
        "s0002": "training",
        "s0003": "training",
        "s0004": "validation",
    }
    assert {file[:5] for file in noted_files(report)} == {"s0005", "s0006"}


def test_the_test_set_stays_out_of_every_fold(subjects):
    write_files(SPLITS["TotalSegmentator"])
    assert cases(data={"fold": 1}).keys() == {*names_by_part("train", "val")}
    assert names_in("training", data={"fold": "all"}) == {*names_by_part("train", "val")}
    assert not names_in("validation", data={"fold": "all"})


def test_a_table_of_patients_splits_their_scans():
    write_layout(["sub-#_ses-1"], "sub-#_ses-1_seg", PARTS)
    write_layout(["sub-#_ses-2"], "sub-#_ses-2_seg", PARTS)
    write_files({"participants.tsv": table("participant_id,split", "sub-{number},{part}", "\t")})
    assert names_in("validation") == {"sub-4_ses-1", "sub-4_ses-2"}
    assert len(cases()) == 8


def test_a_column_of_folds_is_followed(subjects):
    write_files({"folds.csv": "case,fold\n" + "".join(f"s000{number},{1 + number % 3}\n" for number in PARTS)})
    assert names_in("validation") == {"s0003", "s0006"}
    assert names_in("validation", data={"fold": 2}) == {"s0002", "s0005"}
    with pytest.raises(ConfigError, match="lie in 3 folds"):
        cases(data={"fold": 3})


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"split.csv": table("id,split", "other{age}x,{part}")}, "names none of the cases"),
        ({"split.csv": table("id,split", "s000{number},{part}") + "\ns0001,test"}, "s0001 in two places"),
        ({"split.csv": table("id,split", "s000{number},{part}").replace("1,train", "1,")}, "no part to 1 case"),
        (
            {"split.csv": table("id,split", "s000{number},{part}").replace("1,train", "1,external")},
            "external for s0001",
        ),
        ({"folds.csv": table("id,fold", "s000{number},{age}").replace("1,6", "1,6x")}, "6x for s0001"),
        ({"folds.csv": table("id,split,fold", "s000{number},{part},{age}").replace(",6", ",b")}, "b for s0001"),
        ({"split.xlsx": "PK"}, "can't be read as one"),
    ],
)
def test_a_table_that_cant_be_followed_whole_is_reported(files, said, subjects):
    write_files(files)
    assert said in only_alarm("split-table").message


def test_of_two_tables_that_disagree_the_user_chooses(subjects):
    write_files({"a.csv": table("id,split", "s000{number},{part}"), "b.csv": table("id,split", "s000{age},{part}")})
    finding = only_alarm("split-table")
    assert (finding.severity, finding.files) == ("error", ["b.csv"])
    assert [cure.fix["data"]["datalist"] for cure in finding.cures] == ["b.csv", "a.csv"]
    assert preflight(**finding.fix).ok
    assert names_in("validation", data={"datalist": "b.csv"}) == {"s0003"}


def test_a_table_that_holds_out_what_the_datalist_trains_on_stops_the_run():
    write_dataset("data")
    write_files({"meta.csv": "id,split\ncase0,test\ncase1,train\ncase2,train\ncase3,val"})
    finding = only_alarm("split-table")
    assert (finding.severity, finding.fix) == ("error", {"data": {"exclude": ["case0"]}})
    assert not layout_alarms(**finding.fix)


def test_tables_of_other_things_raise_no_alarm(subjects):
    write_files(
        {
            "survival.csv": table("id,age,grade", "s000{number},{age},HGG"),
            "README.txt": "We train on these, and test elsewhere.\nSee the paper.",
            "notes.txt": "Try five fold validation.\ns0001 is too dark.",
            "training_notes.txt": "Started on Monday.\ns0001 looked odd.\nAsk about it.",
            "dataset_description.json": '{"Name": "test", "BIDSVersion": "1.8.0"}',
        }
    )
    assert not preflight().survey.dataset.findings


def test_parts_in_file_names_are_followed():
    write_layout(["images/train_#"], "labels/train_#", (1, 2))
    write_layout(["images/val_#"], "labels/val_#", (3,))
    write_layout(["images/test_#"], "labels/test_#", (4,))
    assert (names_in("training"), names_in("validation")) == ({"train_1", "train_2"}, {"val_3"})


def named(*paths):
    return [Case(Path(path).name, (Path("data", path, "ct.nii"),)) for path in paths]


@pytest.mark.parametrize(
    ("paths", "patients"),
    [
        (["patient001_frame01", "patient001_frame12", "patient002_frame01"], 2),
        (["sub-ab1_ses-1", "sub-ab1_ses-2", "sub-ab2_ses-1"], 2),
        (["BraTS-GLI-00005-100", "BraTS-GLI-00005-101", "BraTS-GLI-00006-100", "BraTS-GLI-00009-100"], 3),
        (["MS07_baseline", "MS07_followup", "MS08_baseline"], 2),
        (["case_1_tp1", "case_1_tp2", "case_1_tp3", "case_2_tp1"], 2),
        (["P1_20200131", "P1_20210502", "P2_20190907", "phantom"], 3),
        (["017_ED", "017_ES", "018_ED", "018_ES"], 2),
        (["p1/2019-01-31", "p1/2020-02-07", "p2/2018-03-04", "p3/2017-05-06"], 3),
        (["STS_001", "STS_001_2", "STS_001_3", "STS_002", "STS_002_2"], 2),
        (["K7", "K7 Kontrolle", "K8", "K9", "K9 Kontrolle"], 3),
        (["P07a", "P07b", "P08a", "P08b", "P70a"], 3),
        ([f"{when}_P{number}" for when in ("vorher", "nachher") for number in range(6)], 6),
        ([f"{name}_{when}" for name in ("ada", "bo", "cy", "di", "ed") for when in ("x", "y")], 5),
        ([f"p{patient}_day{day}_z{z}" for patient in range(5) for day in range(2) for z in range(4)], 5),
        ([f"visita{visit}_P{number}" for visit in (1, 2, 3) for number in range(8)], 8),
        ([f"V{visit}P{number:02}" for visit in (1, 2) for number in range(8)], 8),
        ([f"week{week}_m{number}" for week in (0, 4) for number in range(12 - 2 * week)], 12),
        ([f"{scan}_P{number}_{side}" for scan in ("pre", "post") for number in range(6) for side in "LR"], 6),
        ([f"{2015 + n % 7}-{n % 12 + 1:02}-{n + 1:02}_P{n % 9}" for n in range(18)], 9),
        ([f"{when}_{name}" for name in ("ada", "bo", "cy", "di", "ed") for when in ("x", "y")], 5),
        ([f"P{number}" for number in range(9)] + ["suivi_P3"], 9),
        ([f"scan{number:03}_P{number % 7}" for number in range(30)], 7),
        ([f"P{patient}_phase{phase}" for patient in range(6) for phase in range(10)], 6),
        ([f"klinik{site}_p{n}_{when}" for site in (1, 2, 3) for n in range(7) for when in "ab"], 7),
        ([f"{year}_P{n}" for year in (2019, 2020) for n in range(10)] + [f"P{n}" for n in range(10, 20)], 20),
        ([f"{visit}_H{n % 2}_P{n}_x" for visit in "ab" for n in range(8)], 8),
        ([f"MRN{n}443_{day}" for n in range(8) for day in ("2020-01-03", "03.04.2021")], 8),
        ([f"hospital{n // 4}_c{n % 4}" for n in range(12)], None),
        ([f"P{n}" for n in range(20)] + [f"P{n}_again" for n in range(3)], 20),
        ([f"P{n}" for n in range(9)] + [f"P{n}_{scan}" for n in range(2) for scan in (2, 3, 4)], 9),
        ([f"P{n}" for n in range(6, 30)] + [f"P{n}_{scan}" for n in range(6) for scan in ("a", "b")], 30),
        ([f"P{number}_202001{10 + number % 18}" for number in range(20)], None),
        ([f"centre{1 + number // 12}_exam{number:03}" for number in range(72)], None),
        ([f"centre{1 + number // 3}_exam{number:03}" for number in range(9)], None),
        ([f"site{site}_case{site}{case}_{scan}" for site in (1, 2) for case in range(6) for scan in "ab"], 12),
        (["hippocampus_001", "hippocampus_003", "hippocampus_004"], None),
        (["patient1", "patient2", "patient10"], None),
        ([f"site{1 + number // 10}_study{number:03}" for number in range(20)], None),
        ([f"klinik{1 + number % 4}_visit{number}" for number in range(28)], None),
        ([f"{organ}_{10 * n + len(organ)}" for organ in ("lung", "liver", "spleen") for n in range(9)], None),
        (["BraTS20_Training_001", "BraTS20_Training_002"], None),
        (["HGG/a1", "HGG/a2", "LGG/a3", "MEN/a4"], None),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else None,
)
def test_the_structure_of_the_names_groups_patients_where_enough_groups_remain(paths, patients):
    found = with_patients(named(*paths), Data(root="data", modality="CT"))
    assert len({case.group for case in found}) == (patients or len(paths))


@pytest.mark.parametrize("patients", [["ada", "bo", "cy", "di", "ed"], ["P1", "P2", "P3"]])
def test_a_patients_slices_stay_together_however_many_they_are(patients):
    save("data/slice.nii", np.ones((4, 4, 1), np.int16))
    counts = dict.fromkeys(patients, 8) | {patients[0]: 90}
    slices = [Case(f"{name}_z{z}", (Path("data/slice.nii"),)) for name in patients for z in range(counts[name])]
    found = with_patients(slices, Data(root="data", modality="CT"))
    assert Counter(case.patient for case in found) == {name.lower(): count for name, count in counts.items()}


def test_a_test_set_doesnt_hide_the_patients_of_the_other_cases():
    others = named(*(f"{when}_{number}" for when in ("pre", "post") for number in range(6)))
    tests = [Case(f"test_{number}", (Path("data/ct.nii"),), part="test") for number in range(6)]
    found = with_patients(others + tests, Data(root="data", modality="CT"))
    assert Counter(Counter(case.group for case in found).values()) == {2: 6, 1: 6}


def test_only_folders_called_train_val_and_test_are_a_split():
    for number, site in enumerate(["AMC", "VA", "TS", "TR", "dev", "Val de Grace", "test_centre"]):
        write_layout([f"{site}/images/c#"], f"{site}/labels/c#", [number])
    write_files({"sites.csv": "case,site\n" + "".join(f"c{n},{'VA' if n % 2 else 'TS'}\n" for n in range(7))})
    assert [case.part for case in read_dataset(load_config(write_config())).cases] == [None] * 7


def test_a_group_that_finds_no_patient_is_refused():
    with pytest.raises(ConfigError, match="finds no patient"):
        patient_of(named("patient1_frame1")[0], Data(root="data", modality="CT", group="^sub-(.)"))


@pytest.mark.parametrize(("patient", "severity"), [("sub-", "error"), ("p", "warning")])
def test_a_leak_in_the_data_sets_own_split_stops_the_run_unless_the_patient_is_only_guessed(patient, severity):
    write_layout([f"train/{patient}#_pre"], f"train/{patient}#_pre_seg", (1, 2, 3))
    write_layout([f"val/{patient}1_post"], f"val/{patient}1_post_seg", (4,))
    assert only_alarm("split-leak").severity == severity
    assert not layout_alarms(data={"fold": 0})

    Path("data/val").rename("data/test")
    finding = only_alarm("split-leak")
    assert (finding.severity, finding.fix) == (severity, {"data": {"exclude": [f"{patient}1_pre"]}})
    assert not layout_alarms(**finding.fix)


def test_cases_that_only_train_are_not_drawn():
    write_layout(["images/c#"], "labels/c#", range(8))
    config = load_config(write_config())
    barred = {f"c{number}" for number in range(3)}
    folds = [split(read_dataset(config), config.data.model_copy(update={"fold": fold}), barred) for fold in range(5)]
    assert sorted(case.name for fold in folds for case in fold if case.part == "validation") == [
        "c3",
        "c4",
        "c5",
        "c6",
        "c7",
    ]


@pytest.mark.parametrize("written", ["images", "data/images", "images/*_b.nii.gz", "**/{case}_b.*"])
def test_unlabelled_scans_are_of_no_patient_who_validates(written):
    write_layout(["images/patient#_a"], "labels/patient#_a", (1, 2, 3))
    write_layout(["images/patient#_b"], None, (1, 2, 3, 4))
    found = cases(data={"unlabelled": written})
    [validated] = [case.patient for case in found.values() if case.part == "validation"]
    unlabelled = {name for name, case in found.items() if case.part == "unlabelled"}
    assert unlabelled == {f"patient{number}_b" for number in (1, 2, 3, 4)} - {f"{validated}_b"}
    with pytest.raises(ConfigError, match=r"data\.unlabelled: .* has no scan"):
        cases(data={"unlabelled": "labels"})


def test_nnunets_folds_are_found_through_its_variable(subjects, monkeypatch):
    Path("elsewhere/data").mkdir(parents=True)
    fold = {"train": names_by_part("train", "val"), "val": names_by_part("test")}
    Path("elsewhere/data/splits_final.json").write_text(json.dumps([fold]))
    monkeypatch.setenv("nnUNet_preprocessed", "elsewhere")
    assert names_in("validation") == {"s0005", "s0006"}


def test_scans_of_one_patient_stay_on_one_side_unasked():
    write_layout(["patient1/patient1_frame#"], "patient1/patient1_frame#_gt", (1, 2))
    write_layout(["patient2/patient2_frame#"], "patient2/patient2_frame#_gt", (3, 4))
    assert not alarms(preflight())
    assert len(names_in("validation")) == 2
    assert len({name[:8] for name in names_in("validation")}) == 1
    assert len(names_in("validation", data={"group": ".+"})) == 1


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
