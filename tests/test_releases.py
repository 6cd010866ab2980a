"""What each release stored still opens. The fixtures were trained on `write_dataset("data")`; never regenerate one.

Each fixture is a run's folder. From 0.4 on, its folder study/ holds the files that a user keeps beside the run.
"""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import segpilot
from builders import REPOSITORY, make_case, read_json, save, voxels, write_config, write_dataset
from segpilot.commands.train.api import as_config
from segpilot.config import load_config
from segpilot.config.changes import as_begun
from segpilot.datasets.stored import read_cases
from segpilot.evaluation.runs import read_scores
from segpilot.formats.checkpoint import read_record
from segpilot.migrations import OLD_DEFAULTS
from segpilot.preflight import check
from segpilot.runtime.checkpoints import read_checkpoint

FIXTURES = REPOSITORY / "tests/fixtures"
RELEASES = sorted(folder.name for folder in FIXTURES.iterdir())


def copy_run(release):
    write_dataset("data")
    return Path(shutil.copytree(FIXTURES / release, "run", ignore=shutil.ignore_patterns("study")))


@pytest.fixture(params=RELEASES)
def run(request):
    return copy_run(request.param)


@pytest.fixture(params=[release for release in RELEASES if (FIXTURES / release / "study").exists()])
def study(request, monkeypatch):
    """data/, run/, and the files of the release's study/, in the working directory."""
    copy_run(request.param)
    shutil.copytree(FIXTURES / request.param / "study", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "my_parts", raising=False)
    yield
    sys.modules.pop("my_parts", None)  # other tests have a module of this name too


def rows_of(table):
    return {row["case"]: row for row in csv.DictReader(Path(table).read_text(encoding="utf-8-sig").splitlines())}


def test_it_predicts_the_mask_that_it_stored(run):
    result = segpilot.Predictor.load(run).predict("data/imagesTr/case3.nii.gz")
    assert np.array_equal(result.labels, voxels(run / "validation/case3.nii.gz"))


def test_it_resumes_with_its_split(run):
    step = read_checkpoint(run / "last.pt").content["step"]
    split = read_json(run / "split.json")
    stored_dice = read_json(run / "metrics.json")["mean_dice"]
    resumed = segpilot.train(run / "config.yaml", [f"train.steps={step + 2}"], resume=True)
    assert read_checkpoint(run / "last.pt").content["step"] == step + 2
    assert read_json(run / "split.json")["validation"] == split["validation"]
    assert resumed.scores.mean_dice == pytest.approx(stored_dice, abs=0.1)


def test_its_scores_open_and_equal_those_of_its_masks(run):
    stored_dice = read_json(run / "metrics.json")["mean_dice"]
    assert segpilot.evaluate(run=run).mean_dice == pytest.approx(stored_dice)
    assert segpilot.evaluate(run / "validation", "data/labelsTr", run=run).mean_dice == pytest.approx(stored_dice)


def test_the_preflights_json_keeps_its_keys(run):
    report = check(load_config(run / "config.yaml"))
    assert report.ok
    assert report.as_json().keys() >= read_json(run / "preflight.json").keys()


def test_it_knows_the_scans_that_it_trained_on(run):
    scanned = check(load_config(run / "config.yaml")).survey.scanned
    for checkpoint in run, shutil.copy(run / "last.pt", "passed_on.pt"):
        record = read_record(checkpoint)
        seen = [case.name for case, facts in scanned if record.has_trained_on([facts.digests[str(case.images[0])]])]
        assert seen == ["case0", "case1", "case2"]


def test_it_resumes_as_it_began_from_a_config_that_leaves_much_to_the_defaults(run):
    before = read_record(run).config()
    short = before.model_dump(mode="json", exclude={"loss", "labels"})
    short["preprocess"] = {"window": short["preprocess"]["window"]}
    short["train"]["steps"] += 1
    Path("short.yaml").write_text(json.dumps(short))
    after = segpilot.train("short.yaml", resume=True).config
    assert (after.loss, after.labels, after.preprocess) == (before.loss, before.labels, before.preprocess)


@pytest.mark.slow
def test_further_folds_beside_it_train_as_it_did(run):
    before = load_config(run / "config.yaml")
    shutil.copytree(run, "folds/fold_9", ignore=shutil.ignore_patterns("cases.*"))
    Path("folds/fold_9/split.json").write_text('{"training": ["case0"], "validation": []}')  # none validates twice
    short = before.model_dump(mode="json", exclude={"loss", "labels", "preprocess"})
    Path("short.yaml").write_text(json.dumps(short | {"preprocess": {"window": [-175, 250]}}))
    segpilot.cross_validate("short.yaml", ["run_dir=folds", "data.folds=2", "train.steps=1"])
    after = load_config("folds/fold_1/config.yaml")
    assert (after.loss, after.labels, after.preprocess) == (before.loss, before.labels, before.preprocess)


@pytest.mark.parametrize("release", RELEASES)
def test_its_config_file_and_its_checkpoint_get_the_defaults_of_their_time(release):
    folder = FIXTURES / release
    for config in load_config(folder / "config.yaml"), read_record(folder).config(["preprocess.before=[]"]):
        for (section, key), old in OLD_DEFAULTS.items():
            assert (getattr(getattr(config, section), key) == old) == (release in ("0.1", "0.2"))


def test_a_new_config_is_not_taken_for_an_old_one_whichever_keys_it_sets():
    keys = {
        "fused_attention": True,
        "cache_on_device": False,
        "save_every_minutes": 1,
        "accumulate": 2,
        "compile": False,
    }
    config = load_config(write_config(train=keys, labels={"ignore": 9}, loss={"weight": [1, 1, 2]}))
    assert (config.preprocess.suv, config.labels.overlap, config.loss.name) == (True, "inner", "BalancedDiceCELoss")


def test_a_key_that_is_named_on_resuming_holds_even_at_todays_default():
    before = load_config(FIXTURES / "0.2/config.yaml")
    named = as_config(load_config(write_config(loss="BalancedDiceCELoss", labels={"overlap": "inner"})), [])
    unnamed = as_config(load_config(write_config()), [])
    assert [as_begun(config, before).loss.name for config in (named, unnamed)] == ["BalancedDiceCELoss", "DiceCELoss"]
    assert [as_begun(config, before).labels.overlap for config in (named, unnamed)] == ["inner", "later"]


def test_a_config_from_init_trains_on_its_corrected_table_and_on_the_corrected_draft(study, without_logs):
    segpilot.train("mine.yaml", ["train.steps=1", "run_dir=new"])
    rows = rows_of("new/cases.csv")
    assert [(rows[case]["patient"], rows[case]["site"]) for case in ("case0", "case1")] == [
        ("twice", "a"),
        ("twice", "b"),
    ]
    split = read_json("new/split.json")
    assert (split["training"], split["validation"]) == (["case0", "case1", "case2", "new1"], ["case3"])


def test_its_table_of_cases_takes_in_a_new_scan_and_keeps_the_corrections(study, without_logs):
    before = rows_of("mine.cases.csv")
    write_dataset("data", cases=5, validation=2)
    segpilot.train("mine.yaml", ["train.steps=1", "run_dir=new"])
    after = rows_of("mine.cases.csv")
    assert list(after) == [*before, "case4", "new1"]
    for column in "patient", "site", "split":
        assert [after[case][column] for case in before] == [row[column] for row in before.values()]


def test_predicting_into_its_masks_carries_on_and_keeps_the_corrected_one(study):
    stored = {mask: mask.read_bytes() for mask in Path("masks").glob("*.nii.gz")}
    save("scans/new2.nii.gz", make_case(12)[0])
    done = segpilot.predict("run", "scans", "masks")
    assert (sorted(done.skipped), done.corrected, done.failed) == (["new0", "new1"], ["new1"], {})
    assert all(mask.read_bytes() == content for mask, content in stored.items())
    corrected = {case: row["corrected"] for case, row in rows_of("masks/predictions.csv").items()}
    assert corrected == {"new0": "no", "new1": "yes", "new2": "no"}


def test_its_scores_by_subgroup_open_and_they_and_their_figure_may_be_written_again(study, cli):
    stored = read_json("by_site.json")
    assert read_scores(Path("by_site.json")).mean_dice == stored["mean_dice"]
    options = "--pred run/validation --truth mine.cases.csv --run run --by site --set data.root=data"
    cli("evaluate", *options.split(), "--json", "by_site.json", "--figures", "figures")
    again = read_json("by_site.json")
    assert again.keys() >= stored.keys() and len(again["groups"]) == len(stored["groups"])


def test_its_model_card_is_written_again_with_the_versions_that_trained_it(study, without_logs):
    version = read_json("run/launches/from_step_0.json")["versions"]["segpilot"]
    segpilot.train("run/config.yaml", ["train.steps=101"], resume=True)
    card = Path("run/model_card.md").read_text(encoding="utf-8")
    assert "101 steps" in card and f"segpilot {version}" in card


def test_an_interrupted_run_goes_on_with_its_own_parts(study, without_logs):
    class Looking(segpilot.Callback):
        def on_start(self, trainer):
            self.tensors = {"loss.criterion.temperature": trainer.loss.criterion.temperature.item()}
            self.tensors["offset"] = trainer.offset.item()
            self.offset_steps = trainer.offset_optimizer.state[trainer.offset]["step"].item()

    stored = torch.load("own_run/last.pt", weights_only=True)
    seen = Looking()
    segpilot.train("own_run/config.yaml", resume=True, callbacks=[seen])
    assert seen.tensors == {name: tensor.item() for name, tensor in stored["training"]["other_tensors"].items()}
    assert seen.offset_steps == stored["step"]
    assert (voxels("own_run/validation/case3.nii.gz") == 2).all()  # its predictor fills the mask


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_datalist_with_lettered_folds_stops_a_new_run_but_not_a_stored_one(release):
    run = copy_run(release)
    datalist = read_json("data/dataset.json")
    datalist["training"][0]["fold"] = "A"
    Path("data/dataset.json").write_text(json.dumps(datalist))
    config = load_config(run / "config.yaml")
    errors = [finding.message for finding in check(config).findings if finding.severity == "error"]
    assert len(errors) == 1 and "'A' for case0" in errors[0]
    assert check(config, stored=read_cases(run, "data")).ok
