"""The table of cases beside a config: corrections hold, new cases are taken in, and old ones keep their parts."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from builders import preflight, rewrite, write_config
from datasets_builders import cases, layout_alarms, names_in, noted_files, only_alarm, write_layout
from segpilot.config import load_config
from segpilot.datasets.discovery.datalists import read_datalist
from segpilot.datasets.discovery.layouts import read_dataset
from segpilot.datasets.splits import split

TABLE = Path("config.cases.csv")


def save_table(**changes):
    """As `train` does once the preflight has passed."""
    read_dataset(load_config(write_config(**changes))).table_update.save()
    return rows()


def rows(table=TABLE):
    lines = table.read_text(encoding="utf-8-sig").splitlines()
    return {row["case"]: row for row in csv.DictReader(lines, delimiter=";" if ";" in lines[0] else ",")}


def correct(delete=(), **cells):
    """Save the table as a European spreadsheet does, with other cells for some cases."""
    changed = [row | cells.get(name, {}) for name, row in rows().items() if name not in delete]
    with TABLE.open("w", newline="", encoding="cp1252") as file:
        writer = csv.DictWriter(file, list({title: None for row in changed for title in row}), delimiter=";")
        writer.writeheader()
        writer.writerows(changed)


@pytest.fixture
def ten():
    write_layout(["images/c#"], "labels/c#", range(10))
    return save_table()


def test_init_writes_the_table_and_shows_its_first_rows_and_counts(cli):
    write_layout(["images/P#"], "labels/P#", range(5))
    write_layout(["images/P#_later"], "labels/P#_later", range(5))
    for file in Path("data/images").glob("*_later*"):
        rewrite(file, lambda image: image + 1)
    text = " ".join(cli("init", "data", "--out", "configs/mine.yaml", "--modality", "CT").split())
    assert "images/P0_later.nii.gz" in text
    assert "10 cases of 5 patients: train has 8 cases of 4 patients and val has 2 cases of 1 patient" in text
    assert load_config("configs/mine.yaml").data.cases == "configs/mine.cases.csv"
    table = rows(Path("configs/mine.cases.csv"))
    assert (table["P3"]["patient"], table["P3"]["fold"]) == ("p3", table["P3_later"]["fold"])


def test_the_table_is_a_datalist_that_gives_the_same_split(ten):
    assert cases(data={"datalist": str(TABLE.absolute()), "cases": "other.csv"}) == cases()


def test_added_cases_are_taken_in_and_every_old_case_keeps_its_fold(ten):
    before = ten
    for numbers in range(10, 13), range(13, 20):
        write_layout(["images/b#"], "labels/b#", numbers)
        [note] = [finding for finding in preflight().findings if finding.code == "cases-added"]
        assert len(note.files) == len(numbers)
        after = save_table()
        assert before.items() < after.items()
        before = after
    assert sorted(row["fold"] for row in after.values()) == sorted("01234" * 4)


def test_a_run_from_earlier_weights_validates_on_the_old_validation_cases_and_on_new_ones(ten):
    seen, validated = names_in("training"), names_in("validation")
    write_layout(["images/c#"], "labels/c#", [10, 11])
    config = load_config(write_config())
    now = {case.name for case in split(read_dataset(config), config.data, seen) if case.part == "validation"}
    assert validated <= now and not now & seen


def test_corrections_and_deleted_rows_outlast_an_update(ten):
    write_layout(["other/c#"], None, [30])
    validated = names_in("validation") - {"c2", "c3", "c9"}
    correct(
        delete=["c9"],
        c1={"split": "val", "patient": "Müller", "age": "61"},
        c2={"split": "test", "annotated": "1"},
        c3={"image": "other/c30.nii.gz", "case": "renamed"},
    )
    edited = TABLE.read_bytes()
    for number in 10, 11:
        write_layout(["images/c#"], "labels/c#", [number])
        found = cases()
        assert names_in("validation") - {"renamed"} == {"c1", *validated}
        assert not {"c2", "c3", "c9"} & found.keys() and f"c{number}" in found
        assert (found["c1"].patient, found["renamed"].images) == ("müller", (Path("data/other/c30.nii.gz"),))
        assert (save_table()["c1"]["age"], rows()["c2"]["annotated"]) == ("61", "1")
    assert "labels/c9.nii.gz" in noted_files(preflight())
    assert Path(f"{TABLE}.bak").read_bytes() == edited


def test_the_column_split_shows_fold_0_until_the_user_changes_it(ten):
    first, second = sorted(name for name in ten if ten[name]["split"] == "val")
    assert names_in("validation") == {first, second} == {name for name in ten if ten[name]["fold"] == "0"}
    correct(**{first: {"split": "train"}})
    assert names_in("validation") == {second}
    correct(**{first: {"split": "test"}})
    assert names_in("validation") == {second} and first not in cases()
    assert len(names_in("validation", data={"fold": 1})) == 2


def test_a_corrected_patient_brings_the_cases_into_one_fold(ten):
    first, second = (next(name for name in ten if ten[name]["fold"] == fold) for fold in "01")
    correct(**{first: {"patient": "x"}, second: {"patient": "X"}})
    assert cases()[first].fold == cases()[second].fold
    assert not layout_alarms()


def test_the_users_folds_hold_and_a_patient_across_them_is_an_error(ten):
    correct(**{name: {"fold": str(index % 2)} for index, name in enumerate(ten)})
    assert names_in("validation") == {"c0", "c2", "c4", "c6", "c8"}
    save_table()
    write_layout(["images/c#"], "labels/c#", [10])
    assert save_table()["c10"]["fold"] == "0"
    correct(c0={"patient": "x"}, c1={"patient": "x"})
    assert only_alarm("split-leak").severity == "error"


def test_uncorrected_cells_follow_the_data_sets_own_lists_and_the_config(ten):
    correct(c1={"patient": "x"})
    Path("data/split.json").write_text(json.dumps({"train": [*ten][:-1], "val": ["c9"]}))
    shutil.move("data/images/c5.nii.gz", "gone.nii.gz")
    assert names_in("validation") == {"c9"} and "c5" not in cases() and cases()["c1"].patient == "x"
    assert len(names_in("validation", data={"fold": 0, "folds": 3})) == 3


def test_an_excluded_case_keeps_its_row(ten):
    assert "c4" not in cases(data={"exclude": ["c4"]})
    assert save_table(data={"exclude": ["c4"]}) == ten


def test_a_case_that_was_gone_for_a_while_comes_back_to_its_fold(ten):
    correct(c4={"age": "61"})
    shutil.move("data/images/c4.nii.gz", "gone.nii.gz")
    write_layout(["images/c#"], "labels/c#", [10, 11])
    assert "c4" not in cases()
    save_table()
    shutil.move("gone.nii.gz", "data/images/c4.nii.gz")
    assert (cases()["c4"].fold, cases()["c4"].cells["age"]) == (int(ten["c4"]["fold"]), "61")


@pytest.mark.parametrize("split_cell", ["train", "test"])
def test_a_new_scan_follows_its_patient_whom_the_user_has_renamed(ten, split_cell):
    name = next(name for name in ten if ten[name]["fold"] == "3")
    correct(**{name: {"patient": "Müller", "split": split_cell}})
    write_layout(["images/c#_later"], "labels/c#_later", [int(name[1:])])
    for _ in range(2):
        table = save_table()
        assert [table[f"{name}_later"][title] for title in ("split", "fold")] == [split_cell, table[name]["fold"]]


def test_old_cases_keep_their_folds_when_added_ones_change_the_guess_of_the_patients():
    for site in "abcd":
        write_layout([f"images/{site}_{site}#"], f"labels/{site}_{site}#", range(3))
    before = {name: row["fold"] for name, row in save_table().items()}
    write_layout(["images/e_e#"], "labels/e_e#", range(3))
    assert before.items() < {name: row["fold"] for name, row in save_table().items()}.items()
    assert rows()["a_a1"]["patient"] == "a"


def test_sorting_the_rows_or_deleting_the_column_of_folds_changes_no_case(ten):
    before = list(cases().items())
    titles = [title for title in ten["c0"] if title != "fold"]
    lines = [titles, *([row[title] for title in titles] for row in reversed(ten.values()))]
    TABLE.write_text("\n".join(map(",".join, lines)))
    assert list(cases().items()) == before


def test_lost_leading_zeros_rename_no_case_and_a_column_called_id_is_the_users():
    write_layout(["images/00#"], "labels/00#", range(5))
    before = save_table()
    correct(**{name: {"case": name[-1], "ID": f"x{name[-1]}"} for name in before})
    write_layout(["images/00#"], "labels/00#", [5])
    after = save_table()
    assert all(after[name] == row | {"ID": f"x{name[-1]}"} for name, row in before.items())


def test_corrections_follow_scans_that_were_moved(ten):
    correct(c2={"split": "test"})
    shutil.move("data/images", "data/scans")
    assert cases().keys() == ten.keys() - {"c2"}


def test_a_backup_replaces_no_file(ten):
    Path(f"{TABLE}.bak").write_text("mine")
    correct(c1={"age": "61"})
    edited = TABLE.read_bytes()
    write_layout(["images/c#"], "labels/c#", [10])
    save_table()
    assert (Path(f"{TABLE}.bak").read_text(), Path(f"{TABLE}.bak1").read_bytes()) == ("mine", edited)


def test_channels_can_be_put_in_another_order():
    write_layout(["c#_p", "c#_q"], "c#_seg")
    data = {"modality": ["venous", "arterial"]}
    table = save_table(data=data)
    correct(**{name: {"image1": row["image2"], "image2": row["image1"]} for name, row in table.items()})
    assert read_dataset(load_config(write_config(data=data))).channels == ["q", "p"]
    assert not layout_alarms(data=data)


def test_a_table_without_its_hidden_copy_is_the_whole_truth(ten):
    Path(f".{TABLE}").unlink()
    correct(delete=["c9"])
    assert only_alarm("file-unpaired").files == ["images/c9.nii.gz", "labels/c9.nii.gz"]
    assert read_dataset(load_config(write_config())).table_update is None


def test_the_table_of_another_data_set_is_neither_used_nor_replaced(ten):
    shutil.rmtree("data")
    write_layout(["s#/ct"], "s#/mask")
    assert len(cases()) == 4
    assert read_dataset(load_config(write_config())).table_update is None
    assert load_config(write_config("lent.yaml"), ["data.root=elsewhere"]).data.cases is None


def test_names_stay_text_in_a_spreadsheet_and_come_back_unchanged():
    names = ["007", "=1+1", "#5", "1e5", "-x", "2020-01-31", "患者, 1"]
    for number, name in enumerate(names):
        write_layout([f"images/{name.replace('#', 'n')}"], f"labels/{name.replace('#', 'n')}", [number])
    for folder in "images", "labels":
        Path(f"data/{folder}/n5.nii.gz").rename(f"data/{folder}/#5.nii.gz")
    assert save_table().keys() == {*(f"'{name}" for name in names[:-1]), names[-1]}
    assert {case.name for case in read_datalist(TABLE, Path("data"), ()).cases} == set(names)


@pytest.mark.parametrize("labels", ["s#/masks/%", "labels/s#_%"])
def test_structures_come_back_from_the_table(labels):
    write_layout(["s#/ct" if "masks" in labels else "images/s#"], labels)
    found = cases()
    save_table()
    assert {case.name: case.structures for case in read_datalist(TABLE, Path("data"), ()).cases} == {
        name: case.structures for name, case in found.items()
    }


@pytest.mark.parametrize("cell", ["l", "1,5", "2?", "test"])
def test_a_fold_that_is_no_number_is_refused_with_its_case(ten, cell):
    correct(c3={"split": "train", "fold": cell})
    assert f"it is '{cell}' for c3" in only_alarm("file-unreadable").message


@pytest.mark.parametrize("cell", ["", "-1", "NA", "train"])
def test_a_case_without_a_fold_always_trains(ten, cell):
    correct(c3={"split": "train", "fold": cell})
    assert all("c3" in names_in("training", data={"fold": fold}) for fold in range(5))


def test_settings_of_one_run_leave_the_tables_folds_alone(ten):
    last_fold = [name for name in ten if ten[name]["fold"] == "4"]
    for number, (data, count) in enumerate([({"folds": 3}, 3), ({"folds": 7}, 7), ({"exclude": last_fold}, 5)], 10):
        write_layout(["images/c#"], "labels/c#", [number])
        assert {case.fold for case in cases(data=data).values()} == set(range(count))
        assert any("draws its own" in finding.summary for finding in preflight(data=data).findings)
        table = save_table(data=data)
        assert ten.items() < table.items() and table[f"c{number}"]["fold"] in "01234"
    assert {name: str(case.fold) for name, case in cases().items()} == {name: table[name]["fold"] for name in table}
    assert not any("draws its own" in finding.summary for finding in preflight().findings)


def test_an_emptied_column_gets_new_folds_that_are_not_taken_for_the_users(ten):
    correct(**{name: {"fold": ""} for name in ten})
    assert {row["fold"] for row in save_table(data={"folds": 3}).values()} == set("012")
    assert read_dataset(load_config(write_config(data={"folds": 3}))).folds_are_drawn


def test_a_table_of_few_patients_gains_folds_as_patients_are_added():
    for numbers in range(3), range(3, 8):
        write_layout(["images/c#"], "labels/c#", numbers)
        table = save_table()
    assert {row["fold"] for row in table.values()} == set("01234")


@pytest.mark.parametrize("title", ["ADC", "T2", "image CT"])
def test_a_column_named_like_a_sequence_is_the_users(ten, title):
    correct(**{name: {title: f"0.{name[1]}5"} for name in ten})
    assert cases(data={"columns": [title]})["c3"].columns == {title: 0.35}
    write_layout(["images/c#"], "labels/c#", [10])
    assert save_table()["c3"][title] == "0.35"
    assert {len(case.images) for case in read_datalist(TABLE, Path("data"), [title.split()[-1]]).cases} == {1}


def test_a_datalists_columns_of_channels_are_not_repeated():
    write_layout(["c#_t1", "c#_adc"], "c#_seg", range(2))
    lines = [f"c{n}_t1.nii.gz,c{n}_adc.nii.gz,c{n}_seg.nii.gz,0.{n}" for n in range(2)]
    Path("data/list.csv").write_text("\n".join(["T1,ADC,label,SUV", *lines]))
    row = save_table(data={"modality": ["T1", "ADC"]})["c1"]
    assert (row["image2"], row["SUV"]) == ("c1_adc.nii.gz", "0.1") and "ADC" not in row
