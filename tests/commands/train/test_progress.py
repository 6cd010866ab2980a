"""The progress bar counts validation and scoring, and a smoke test spends little on them."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import segpilot
from builders import read_json, write_config, write_dataset
from segpilot.commands.train import loggers
from segpilot.training import workload


class Timekeeper(segpilot.Callback):
    """A clock on which a step takes one second, and a validation case ten."""

    seconds = 0

    def on_step(self, trainer):
        self.seconds += 1

    def on_validation_case(self, trainer, index):
        self.seconds += 10 * (index > 0)

    def on_validation(self, trainer, result):
        self.seconds += 10


def test_the_bar_leaves_room_for_the_validations_and_the_scores(without_logs, monkeypatch):
    write_dataset("data", validation=2)
    clock, shares, tasks = Timekeeper(), {}, []

    def progress(task, share, detail):
        shares[clock.seconds] = share
        tasks.append(task)

    monkeypatch.setattr(loggers, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    bar = loggers.ProgressBar(progress)
    segpilot.train(write_config(train={"steps": 20, "val_every": 5}), callbacks=[clock, bar])
    total = 20 + 4 * 20 + 20  # the steps, four validations, and the final prediction
    after_the_first_validation = {seconds: share for seconds, share in shares.items() if seconds > 25}
    assert len(after_the_first_validation) > 15
    for seconds, share in after_the_first_validation.items():
        assert share == pytest.approx(seconds / total, abs=0.1), seconds
    assert set(tasks[:-2]) == {"Training"} and set(tasks[-2:]) == {"Training is done, scoring"}


def scored(run="run"):
    return [case["name"] for case in read_json(f"{run}/metrics.json")["cases"]]


@pytest.fixture
def large_scans(monkeypatch):
    monkeypatch.setattr(workload, "FEW_VOXELS", 0)
    write_dataset("data", cases=6, validation=3)


@pytest.mark.parametrize(("steps", "limit", "count"), [(1, 100, 1), (4, 100, 3), (1, 1, 3)])
def test_only_a_smoke_test_validates_and_scores_one_case(steps, limit, count, large_scans, monkeypatch, caplog):
    class Counting(segpilot.Callback):
        def on_validation_case(self, trainer, index):
            self.count = index + 1

    monkeypatch.setattr(workload, "SMOKE_TEST_STEPS", limit)
    counter = Counting()
    segpilot.train(write_config(train={"steps": steps}), callbacks=[counter])
    assert counter.count == len(scored()) == len(list(Path("run/validation").glob("*.nii.gz"))) == count
    assert ("one of its 3 validation cases" in caplog.text) == ("too short to tell" in caplog.text) == (count == 1)


def test_resuming_a_smoke_test_scores_all_cases_and_so_does_cross_validation(large_scans, without_logs):
    config = write_config(train={"steps": 1}, data={"folds": 2})
    for fold in 0, 1:
        segpilot.train(config, [f"data.fold={fold}"])
        assert len(scored(f"run/fold_{fold}")) == 1
    segpilot.train(config, ["data.fold=0"], resume=True)
    assert len(scored("run/fold_0")) == 3
    assert len(segpilot.cross_validate(config).scores.cases) == 6


def test_one_cases_score_never_passes_for_the_runs(large_scans, cli):
    warning = "smoke test skips case4 and case5"
    assert warning in " ".join(cli("train", "--config", write_config(train={"steps": 1})).split())
    assert read_json("run/metrics.json")["unscored"] == ["case4", "case5"]
    assert warning in Path("run/report.html").read_text(encoding="utf-8")
    assert "mean Dice" not in Path("run/model_card.md").read_text(encoding="utf-8")
    shutil.copytree("run", "smoke")

    assert not segpilot.train("config.yaml", resume=True).scores.unscored
    assert "mean Dice on 3 validation cases" in Path("run/model_card.md").read_text(encoding="utf-8")
    assert [text.split(":")[0] for text in segpilot.compare("run", "smoke").warnings if warning in text] == ["smoke"]
