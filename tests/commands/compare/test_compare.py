"""The command `compare`."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import segpilot
from builders import read_json, write_config
from evaluation_builders import line, old_run, save_pairs, scores_of, write_run
from segpilot.commands.compare.config_differences import ConfigDifference
from segpilot.files import write_json

DICE = {f"case{number}": (0.3 + number / 20, 0.5) for number in range(10)}


def test_a_small_steady_gain_has_a_narrow_interval_although_the_cases_vary_widely(cli):
    gains = np.linspace(0.01, 0.03, len(DICE))
    better = {case: (liver + gain, spleen) for (case, (liver, spleen)), gain in zip(DICE.items(), gains, strict=True)}
    write_run("first", scores_of(DICE))
    write_run("second", scores_of(dict(reversed(better.items()))), optimizer={"lr": 0.5})
    text = cli("compare", "first", "second", "--json", "c.json", "--html", "c.html")

    comparison = read_json("c.json")
    liver = comparison["classes"][0]["metrics"]["dice"][1]
    assert liver["difference"] == pytest.approx(0.02)
    assert 0.01 < liver["interval"]["low"] < 0.02 < liver["interval"]["high"] < 0.03
    assert comparison["mean_dice"][1]["difference"] == pytest.approx(0.01)
    assert comparison["config"] == [{"key": "optimizer.lr", "values": [0.02, 0.5]}]
    assert comparison["warnings"] == []
    page = Path("c.html").read_text(encoding="utf-8")
    assert all("optimizer.lr" in shown and "+0.020" in shown for shown in (text, page))
    assert "<strong>" not in page and "only one run each of first and second" in page


def with_gain(gain):
    return scores_of({case: (liver + gain, spleen + gain) for case, (liver, spleen) in DICE.items()})


def test_seeds_make_one_row_and_the_best_setting_comes_first(cli):
    runs = [write_run("runs/plain", with_gain(0))]
    for seed, gain in enumerate([0.1, 0.12, 0.17]):
        chosen = {"choose_postprocessing": True, "keep_pieces": {"1": seed + 1}}
        runs.append(write_run(f"runs/fast_seed{seed}", with_gain(gain), seed=seed, inference=chosen))
    text = cli("compare", *runs, "--csv", "c.csv", "--latex", "c.tex", "--html", "c.html", "--json", "c.json")

    fast, plain = csv.DictReader(Path("c.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (fast["setting"], fast["seeds"], plain["setting"], plain["mean Dice SD"]) == ("fast", "3", "plain", "")
    assert float(fast["spleen Dice"]) == pytest.approx(0.63)
    assert float(fast["mean Dice SD"]) == pytest.approx(np.std([0.1, 0.12, 0.17], ddof=1))
    assert read_json("c.json")["settings"][0]["means"]["dice"]["difference"] == pytest.approx(0.13)
    page = Path("c.html").read_text(encoding="utf-8")
    assert all("0.630 ± 0.036" in shown and "+0.130" in shown for shown in (text, page))
    assert "image/svg+xml" in page and "image/png" not in page
    rows = [row for row in Path("c.tex").read_text(encoding="utf-8").splitlines() if " & " in row]
    assert rows[1].startswith("fast & 3 & ") and rows[1].endswith(r"\textbf{0.630 $\pm$ 0.036} \\")
    assert len({row.count(" & ") for row in rows}) == 1
    assert "0.630 ± 0.036" in cli("compare", *runs[1:], "--html", "c.html")


@pytest.mark.parametrize(
    ("first", "second", "is_clear"),
    [
        ([0, 0.072], [0, 0.17], False),
        ([0], [0.01, 0.09, 0.17], False),
        ([0, 0.01, 0.02], [0.09, 0.1, 0.13, 0.1], True),
        ([0], [0.1, 0.11, 0.12], True),
    ],
)
def test_a_difference_within_the_spread_of_the_seeds_is_not_clear(first, second, is_clear):
    """Every case gains the same, so the cases add nothing, and the interval is that of a t-test on the seeds."""
    runs = [write_run(f"a{seed}", with_gain(gain), seed=seed) for seed, gain in enumerate(first)]
    runs += [write_run(f"b{seed}", with_gain(gain), seed=seed, optimizer={"lr": 1}) for seed, gain in enumerate(second)]
    runs.append(runs.pop(len(first) - 1) if len(first) > 1 else runs.pop())  # a setting's runs needn't be adjacent
    comparison = segpilot.compare(runs)
    result = comparison.others[0].mean_dice
    expected = stats.ttest_ind(second, first, equal_var=len(first) == 1).confidence_interval()
    assert (result.interval.low, result.interval.high) == pytest.approx(tuple(expected))
    assert result.is_clear == is_clear
    assert [run.mean for run in comparison.mean_dice] == pytest.approx(
        [segpilot.evaluate(run=run).mean_dice for run in runs]
    )


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["a/unets/0", "a/unets/1", "a/other"], ["unets", "other"]),
        (["unets", "unets_s1", "other"], ["unets", "other"]),
        (["monday", "tuesday", "other"], ["monday, tuesday", "other"]),
        (["exp1", "exp2", "exp"], ["exp1, exp2", "exp"]),
    ],
)
def test_a_setting_is_named_after_its_runs(folders, names):
    first, second, third = folders
    write_run(first, with_gain(0.1), seed=1)
    write_run(second, with_gain(0.1), seed=2)
    write_run(third, with_gain(0), seed=3, optimizer={"lr": 0.5})
    assert [setting.name for setting in segpilot.compare(folders).settings] == names


def test_runs_with_one_seed_are_no_repeats_and_three_cases_give_no_interval(cli):
    for run, gain in ("before", 0), ("after", 0.171):
        write_run(run, scores_of(dict.fromkeys("abc", (gain, gain))))
    text = cli("compare", "before", "after")
    assert "+0.171" in text and "+0.171 to" not in text and "±" not in text and "from 3 patients" in text
    assert "given twice" in cli("compare", "before", "after", "./before", status=2)


def test_gains_and_losses_that_cancel_are_not_clear():
    write_run("first", scores_of(DICE))
    write_run("second", scores_of(dict(zip(DICE, reversed(DICE.values()), strict=True))))
    result = segpilot.compare("first", "second").mean_dice[1]
    assert result.interval.low < 0 < result.interval.high and not result.is_clear


def test_a_patient_that_either_run_knows_is_resampled_whole():
    patients = {case: f"p{min(index // 2, 3)}" for index, case in enumerate(DICE)}
    write_run("first", scores_of(dict.fromkeys(DICE, (0.0, 0.0))))
    write_run("second", scores_of(DICE, patients))
    comparison = segpilot.compare(["first", "second"])
    interval = comparison.classes[0].metrics["dice"][1].interval
    assert (
        interval
        == scores_of(DICE, patients).classes[0].intervals["dice"]
        != scores_of(DICE).classes[0].intervals["dice"]
    )
    assert "the 4 patients" in comparison.method


def test_runs_are_compared_on_the_cases_that_all_share(cli):
    write_run("first", scores_of({"a": (0.5, 0.5), "b": (0.7, 0.7), "c": (0.0, 0.0)}))
    write_run("second", scores_of({"a": (0.6, 0.6), "b": (0.8, 0.8), "c": (0.0, 0.0)}))
    write_run("third", scores_of({"a": (0.2, 0.2), "b": (0.4, 0.4), "d": (1.0, 1.0)}))
    comparison = segpilot.compare("first", "second", "third")
    assert [result.mean for result in comparison.mean_dice] == pytest.approx([0.6, 0.7, 0.3])
    assert comparison.mean_dice[2].difference == pytest.approx(-0.3)
    assert comparison.unshared_cases == [["c"], ["c"], ["d"]]
    assert "do not share all their validation cases" in cli("compare", "first", "third")
    write_run("fourth", scores_of({"e": (1, 1)}))
    assert "do not share any validation case" in cli("compare", "first", "fourth", status=1)


def test_cross_validated_runs_are_pooled():
    for run, gain in ("first", 0), ("second", 0.1):
        for fold, case in enumerate("ab"):
            scores = scores_of({case: (fold / 2 + gain, 0.5)})
            write_run(f"{run}/fold_{fold}", scores, data={"fold": fold}, train={"steps": 5 + fold * bool(gain)})
    comparison = segpilot.compare("first", "second")
    assert [result.mean for result in comparison.classes[0].metrics["dice"]] == pytest.approx([0.25, 0.35])
    assert [(entry.key, entry.values) for entry in comparison.config] == [
        ("train.steps", [5, {"fold_0": 5, "fold_1": 6}])
    ]
    Path("second/fold_1/metrics.json").unlink()
    with pytest.raises(segpilot.SegpilotError, match="fold_1 is not the folder of a finished run"):
        segpilot.compare("first", "second")


def test_classes_are_matched_by_name():
    write_run("first", scores_of({"a": (0.9, 0.5)}))
    write_run("second", scores_of({"a": (0.7, 0.1)}, names=("spleen", "kidney")))
    comparison = segpilot.compare("first", "second", html="c.html")
    assert [structure.name for structure in comparison.classes] == ["spleen"]
    assert comparison.mean_dice[1].difference == pytest.approx(0.2)
    assert "second has spleen and kidney" in comparison.warnings[0]
    write_run("third", scores_of({"a": (0.7, 0.1)}, names=("x", "y")))
    with pytest.raises(segpilot.SegpilotError, match="share no class"):
        segpilot.compare("first", "third")


def test_surface_dice_of_another_kind_or_tolerance_is_not_compared():
    scores = scores_of({"case3": (0.5, 0.5)})
    write_run("new", scores)
    write_run("narrow", replace(scores, tolerance_mm=1.0))
    for other, cause in (old_run(), "some of the runs lack"), ("narrow", "evaluation.tolerance_mm"):
        comparison = segpilot.compare("new", other)
        assert "surface_dice" not in comparison.classes[0].metrics
        assert cause in comparison.warnings[0]


def test_a_structure_that_only_one_run_invents_counts_against_it():
    save_pairs(a=(line(1, 2), line(1, 2)), b=(line(1, 0), line(1, 0)))
    segpilot.evaluate("pred", "truth", num_classes=3, json="first.json")
    save_pairs(b=(line(1, 2), line(1, 0)))
    segpilot.evaluate("pred", "truth", num_classes=3, json="second.json")
    segpilot.evaluate("pred", "truth", config=write_config(labels={"annotated": {"b": [1]}}), json="partial.json")
    comparison = segpilot.compare("first.json", "second.json")
    assert (comparison.classes[1].metrics["dice"][1].difference, comparison.config) == (-0.5, None)
    assert segpilot.compare("second.json", "partial.json").mean_dice[1].difference == 0


def test_other_true_masks_under_one_name_are_pointed_out():
    save_pairs(a=(line(1, 1), line(1, 1)), b=(line(1, 1), line(1, 1)))
    segpilot.evaluate("pred", "truth", num_classes=2, json="first.json")
    save_pairs(b=(line(1, 1), line(1, 0)))
    segpilot.evaluate("pred", "truth", num_classes=2, json="second.json")
    assert "different true masks of b:" in segpilot.compare("first.json", "second.json").warnings[0]


def test_mistakes_get_a_message_and_cost_no_file(cli):
    write_run("first", scores_of(DICE))
    write_run("second/fold_0", scores_of(DICE))
    assert "at least two runs" in cli("compare", "first", status=2)
    for file in "first/metrics.json", "second/fold_0/metrics.json":
        assert "is never written to" in cli("compare", "first", "second", "--json", file, status=2)
    Path("first/config.yaml").write_text("")
    assert "first/config.yaml" in cli("compare", "first", "second", status=2)


def test_lists_of_transforms_are_shown_by_name_unless_only_their_arguments_differ():
    flip, affine = {"name": "RandFlip", "prob": 0.5}, {"name": "RandAffine", "prob": 0.3}
    assert ConfigDifference("augment", [[flip, affine], [affine], []]).texts == [
        "RandFlip, RandAffine",
        "RandAffine",
        "[]",
    ]
    first, second = ConfigDifference("augment", [[flip], [flip | {"prob": 1}]]).texts
    assert '"prob": 0.5' in first and '"prob": 1' in second


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ({"source_xxh3": "1" * 32}, {"source_xxh3": "1" * 32, "git_commit": "b" * 40}, None),
        ({"source_xxh3": "1" * 32}, {"source_xxh3": "2" * 32}, "(git commit aaaaaaaa, source digest 22222222, monai"),
        ({}, {"git_commit": "a" * 40 + "-dirty"}, "second (git commit aaaaaaaa with edits, monai 1.6.2)"),
        ({"git_commit": None}, {"git_commit": None, "versions": {"monai": "1.7"}}, "second (monai 1.7)"),
    ],
)
def test_runs_of_different_code_are_named_and_are_no_seeds_of_one_setting(first, second, said):
    for seed, (run, launch) in enumerate({"first": first, "second": second}.items()):
        write_run(run, with_gain(seed / 10), seed=seed)
        usual = {"git_commit": "a" * 40, "versions": {"monai": "1.6.2"}}
        write_json(Path(run, "launches/from_step_0.json"), usual | launch)
    comparison = segpilot.compare("first", "second")
    assert len(comparison.settings) == (2 if said else 1)
    assert [said in warning for warning in comparison.warnings] == [True] * bool(said)


@pytest.mark.parametrize(("names", "label", "settings"), [("ba", "1", 1), ("abc", "1", 2), ("ab", "corrected", 2)])
def test_runs_that_trained_on_other_cases_or_labels_are_no_seeds_of_one_setting(names, label, settings):
    for seed, (own_names, own_label) in enumerate([("ab", "1"), (names, label)]):
        split = {"training": list(own_names), "training_labels": [[name, own_label] for name in own_names]}
        write_json(write_run(f"round{seed}", with_gain(0), seed=seed) / "split.json", split)
    comparison = segpilot.compare("round0", "round1")
    assert len(comparison.settings) == settings
    assert ("training cases" in [row[0] for row in comparison.config_rows]) == (settings == 2)
