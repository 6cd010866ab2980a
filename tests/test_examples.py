import csv
import runpy
import sys

import pytest

from builders import REPOSITORY, read_json, rewrite, with_voxel


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *words])
        runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_train_and_predict(trained, run_example):
    text = run_example("train_and_predict.py", "config.yaml", "data/imagesTr", "data/labelsTr")
    assert f"validation cases: {read_json('run/metrics.json')['mean_dice']:.3f}" in text
    assert "all cases, those that trained included: 0.9" in text.replace("1.000", "0.999")
    assert len(list(trained.glob("masks/*.nii.gz"))) == 4


def test_own_parts_train_and_the_logger_writes_its_file(config, cli, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    smaller = ["num_classes=3", "data.root=data", "patch_size=16", "train.steps=20", "run_dir=run"]
    cli("train", "--config", REPOSITORY / "examples/own_parts.yaml", *(f"--set={setting}" for setting in smaller))
    assert read_json("run/metrics.json")["classes"][0]["volume_error_ml"] >= 0
    with open("run/log.csv", newline="") as file:
        rates = [float(value) for _, tag, value in csv.reader(file) if tag == "train/learning rate"]
    assert rates[0] > 100 * rates[1] > 0


def test_check_labels_in_a_plain_pipeline(config, run_example):
    rewrite("data/labelsTr/case1.nii.gz", with_voxel(255))
    text = run_example("check_labels_in_monai.py", "3", "data/labelsTr/case0.nii.gz", "data/labelsTr/case1.nii.gz")
    sound, stray = text.split("\n", 1)
    assert "case0.nii.gz is sound: 3 channels" in sound
    assert "case1.nii.gz" in stray and "255" in stray
