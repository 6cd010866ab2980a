"""A stored run keeps its split, its cases' names and its channel order. The layouts here are those of release 0.1."""

from pathlib import Path

import numpy as np

from builders import write_config
from datasets_builders import cases, file_names, layout_alarms, only_alarm, write_layout, write_masks
from segpilot.config import load_config
from segpilot.config.schema import Labels
from segpilot.datasets.stored import StoredLayout
from segpilot.preflight import check


def check_stored(stored, **changes):
    return check(load_config(write_config(**changes)), stored=stored)


def test_channels_keep_the_order_of_the_alphabet():
    write_layout(["b#-t1n", "b#-t1c"], "b#-seg")
    stored = StoredLayout(["b1", "b10", "b11"], ["b2"], ["t1c", "t1n"])
    report = check_stored(stored, data={"modality": ["T1", "T1ce"]})
    assert not layout_alarms(report)
    assert report.survey.dataset.channels == ["t1c", "t1n"]
    assert file_names(report.survey.scanned[0].case) == ["b1-t1c", "b1-t1n"]


def test_the_split_and_its_order_outrank_a_table():
    write_layout(["images/c#"], "labels/c#")
    Path("data/meta.csv").write_text("id,split,patient\nc1,val,p\nc2,train,p\nc10,test,q\nc11,train,r")
    stored = StoredLayout(["c11", "c10", "c1"], ["c2"])
    report = check_stored(stored)
    assert report.ok
    assert [(case.name, case.part[:3]) for case, _ in report.survey.scanned] == [
        ("c11", "tra"),
        ("c10", "tra"),
        ("c1", "tra"),
        ("c2", "val"),
    ]
    assert {finding.code: finding.files for finding in layout_alarms(report)} == {
        "split-leak": [],
        "split-table": ["images/c10.nii.gz"],
    }


def test_masks_that_were_taken_for_structures_stay_so():
    write_layout(["c#"], None)
    for first, second in (("final", "original"), ("rater1", "rater2")):
        write_masks(f"labels/{first}/c#", lambda label: label > 0)
        write_masks(f"labels/{second}/c#", lambda label: np.roll(label > 0, 1, axis=0))
        stored = StoredLayout(["c1", "c10", "c11"], ["c2"], [""], Labels(structures=[first, second]))
        report = check_stored(stored)
        assert report.ok
        assert report.config.labels.structures == [first, second]
        Path("data/labels").rename(first)


def test_names_hold_when_a_folder_that_was_hidden_has_namesakes():
    write_layout(["siteA/images/c#"], "siteA/labels/c#", (1, 2))
    write_layout(["siteB/images/c#"], "siteB/labels/c#", (1, 2))
    Path("data/siteB/train.log").touch()
    stored = StoredLayout(["c1"], ["c2"], [""])
    assert cases(stored)["c2"].label == Path("data/siteA/labels/c2.nii.gz")
    assert len(only_alarm("file-unpaired", report=check_stored(stored)).files) == 4


def test_new_and_missing_cases_are_warned_of():
    write_layout(["images/c#"], "labels/c#")
    report = check_stored(StoredLayout(["c1", "c10", "c99"], ["c2"]))
    missing, new = layout_alarms(report)
    assert "c99" in missing.message
    assert new.files == ["images/c11.nii.gz", "labels/c11.nii.gz"]
