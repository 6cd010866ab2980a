"""Scoring at another centre: its own numbering, its subgroups, and the statistics and figures for the paper."""

import re
import shlex
import statistics
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import segpilot
from builders import AFFINE, read_json, save, voxels, write_config, write_dataset
from evaluation_builders import line, save_pairs, scores_of, write_run
from segpilot.commands.evaluate.figures import _draw_plane
from segpilot.evaluation.agreement import Agreement, intraclass_correlation
from segpilot.evaluation.runs import read_scores

EVALUATE = "evaluate", "--pred", "pred", "--truth", "truth"


def test_the_limits_of_agreement_are_those_of_bland_and_altman():
    """Their peak flows (Lancet 1986, table 1) differ by -2.1, with a standard deviation of 38.8."""
    wright = [494, 395, 516, 434, 476, 557, 413, 442, 650, 433, 417, 656, 267, 478, 178, 423, 427]
    mini = [512, 430, 520, 428, 500, 600, 364, 380, 658, 445, 432, 626, 260, 477, 259, 350, 451]
    agreement = Agreement.of(list(zip(mini, wright, strict=True)))
    assert agreement.bias == pytest.approx(-2.1, abs=0.05)
    limits = agreement.lower_limit, agreement.upper_limit
    assert limits == pytest.approx((-2.1 - 1.96 * 38.8, -2.1 + 1.96 * 38.8), abs=0.15)


def test_the_icc_is_that_of_shrout_and_fleiss():
    """Their example of four judges (Psychological Bulletin 1979) has an ICC(2,1) of 0.29."""
    ratings = np.array([[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]])
    assert intraclass_correlation(ratings) == pytest.approx(0.29, abs=0.005)
    assert intraclass_correlation(np.full((3, 2), 0.1)) is None


def test_spread_volumes_and_a_structure_without_overlap():
    truth = line(1, 1, 0, 0)
    save_pairs(a=(truth, truth), b=(line(1, 1, 1, 0), truth), c=(line(0, 0, 1, 1), truth), d=(0 * truth, 0 * truth))
    segpilot.evaluate("pred", "truth", num_classes=2, json="s.json")
    [structure] = read_json("s.json")["classes"]
    assert structure["missed"] == 1
    spread = {"median": 0.8, "q1": 0.4, "q3": 0.9, "sd": statistics.stdev([1, 0.8, 0])}
    assert structure["spreads"]["dice"] == pytest.approx(spread)
    assert structure["volume_agreement"]["bias"] == pytest.approx(0.018 / 3)


@pytest.mark.parametrize("values", [(3, 2, 1), (2, 3, 1), (2, 1, 4)])
def test_exchanged_classes_are_named_with_the_option_that_undoes_it(cli, values):
    save_pairs(a=(line(1, 2, 3, 0), line(*values, 0)), b=(line(0, 1, 2, 3), line(0, *values)))
    command = *EVALUATE, "--num-classes", 4, "--set", "labels.map={4: 3}"
    option = shlex.split(re.search(r'--truth-map ".*"', cli(*command))[0])
    text = cli(*command, *option, "--html", "s.html")
    assert "Mean Dice 1.000" in text and "exchanged" not in text
    page = Path("s.html").read_text(encoding="utf-8")
    assert "--set labels.map={4: 3} --truth-map" in page and "pred, against the true masks in truth" in page


def test_an_exchange_at_one_centre_is_found_but_one_confused_case_and_merged_classes_are_none():
    right, swapped = line(1, 2, 0), line(2, 1, 0)
    save_pairs(**dict.fromkeys("abc", (right, right)), d=(right, swapped), e=(line(2, 2, 0), right))
    save_pairs(f=(line(0, 0, 1), right), g=(line(0, 0, 2), right))
    assert segpilot.evaluate("pred", "truth", num_classes=3).exchange is None
    save_pairs(h=(right, swapped))
    assert segpilot.evaluate("pred", "truth", num_classes=3).exchange.cases == ["d", "h"]


def test_the_truth_map_outranks_the_config_and_is_checked(cli):
    save_pairs(a=(line(1, 5, 0), line(5, 7, 9)))
    config = write_config(labels={"map": {"4..6": 2}})
    assert "--truth-map" in cli(*EVALUATE, "--config", config, status=1)
    assert segpilot.evaluate("pred", "truth", config=config, truth_map={5: 1, 7: 2, 9: "ignore"}).mean_dice == 1
    for mistake in "1=3", "{1:3}", "{1: 2, 1: 1}", "{1: 9}", "{liver: 1}", "{1: 2":
        assert "--truth-map" in cli(*EVALUATE, "--config", config, "--truth-map", mistake, status=2)


def test_a_true_mask_on_another_grid_gets_its_cure(cli):
    mask, affine = line(1, 1, 0), AFFINE.copy()
    save_pairs(a=(mask, mask))
    affine[:3, 3] -= affine[:3, :3].sum(axis=1)
    save("truth/a_seg.nii.gz", np.pad(mask, 1), affine)
    option = shlex.split(re.search(r'--set ".*"', cli(*EVALUATE, "--num-classes", 2, status=1))[0])
    assert "Mean Dice 1.000" in cli(*EVALUATE, "--num-classes", 2, *option)


def write_table(rows, header="case,image,label,Site,split,annotated", separator=",", encoding="utf-8"):
    Path("cases.csv").write_text("\r\n".join([header, *rows]).replace(",", separator), encoding=encoding)


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_each_subgroup_of_a_table_is_scored_with_its_interval(cli, separator, encoding):
    rows = ["old,scans/old.nii.gz,truth/old.nii.gz,Köln,train,"]
    for number in range(7):
        save_pairs(**{f"c{number}": (line(*[1] * (number + 1), *[0] * (6 - number)), line(*[1] * 7))})
        site = "Köln" if number < 4 else "<b>" * (number < 6)
        rows.append(f"c{number},scans/c{number}.nii.gz,truth/c{number}_seg.nii.gz,{site},test,")
    write_table(rows, separator=separator, encoding=encoding)
    command = "evaluate", "--pred", "pred", "--truth", "cases.csv", "--num-classes", 2
    assert "Köln" in cli(*command, "--by", "site", "--json", "s.json", "--html", "s.html")

    groups = read_json("s.json")["groups"]
    assert {site: len(group["cases"]) for site, group in groups.items()} == {"Köln": 4, "<b>": 2, "(empty)": 1}
    alone = scores_of({f"c{size}": [2 * size / (size + 7)] for size in range(1, 5)}, names="a").as_json()
    assert groups["Köln"]["mean_dice_interval"] == pytest.approx(alone["mean_dice_interval"])
    assert groups["<b>"]["mean_dice_interval"] is None
    assert "<th>&lt;b&gt;</th>" in Path("s.html").read_text(encoding="utf-8")
    assert read_scores(Path("s.json")).groups["Köln"].mean_dice == pytest.approx(alone["mean_dice"])

    assert "no column centre" in cli(*command, "--by", "centre", status=2)
    assert "a table of cases" in cli(*EVALUATE, "--num-classes", 2, "--by", "site", status=2)
    assert "no such table" in cli(*command, "--truth", "other.csv", status=2)
    Path("pred/c2.nii.gz").unlink()
    assert "no prediction for truth/c2_seg" in cli(*command, status=1)


def test_a_table_gives_the_annotated_classes_and_a_mask_may_be_named_after_its_scan():
    save_pairs(scan1=(line(1, 2), line(1, 0)), B=(line(1, 2), line(1, 2)))
    write_table(["A,scans/scan1.nii.gz,truth/scan1_seg.nii.gz,,,1", "B,scans/scan2.nii.gz,truth/B_seg.nii.gz,,,"])
    scores = segpilot.evaluate("pred", "cases.csv", num_classes=3)
    assert (scores.mean_dice, [structure.cases for structure in scores.classes]) == (1, [2, 1])


def test_figures_show_the_best_median_and_worst_case_and_replace_only_their_like(cli):
    truth = line(1, 1, 1)
    save_pairs(a=(line(1, 1, 0), truth), b=(truth, truth), c=(line(0, 0, 0), truth))
    command = *EVALUATE, "--num-classes", 2, "--set", r"class_names=[background, '$\x/../$']", "--figures", "paper"
    assert "b as the best case, a as the median case and c as the worst case" in cli(*command)
    names = {"best", "median", "worst", "dice", "bland_altman_plot_of_x_"}
    assert {file.name for file in Path("paper").iterdir()} == {name + end for name in names for end in (".png", ".pdf")}
    Path("paper/bland_altman_plot_of_x_.pdf").write_text("mine")
    assert "x_.pdf is no earlier output" in cli(*command, status=2)


def test_a_comparison_without_masks_gets_only_its_plots(cli):
    runs = [write_run(run, scores_of({"a": (0.5, 0.5)})) for run in "xy"]
    assert "No case is drawn" in cli("compare", *runs, "--figures", "paper")
    assert Path("paper/mean_dice.png").exists() and not Path("paper/best.png").exists()


def test_a_comparison_draws_one_case_under_each_setting(monkeypatch):
    write_dataset("data")
    truth = voxels("data/labelsTr/case3.nii.gz")
    for run, mask, dice in ("x", truth, 1.0), ("y", 0 * truth, 0.0):
        write_run(run, scores_of({"case3": (dice, dice)}), optimizer={"lr": 0.1 + dice})
        save(f"{run}/validation/case3.nii.gz", mask)
    written = {}
    monkeypatch.setattr("segpilot.commands.compare.figures.write_figures", lambda figures, _: written.update(figures))
    segpilot.compare("x", "y", figures="paper")
    outlines = {panel.get_ylabel(): len(panel.collections) for panel in written["worst"].axes if panel.get_ylabel()}
    assert outlines == {"ground truth": 1, "x\nDice 1.000": 1, "y\nDice 0.000": 0}


def test_a_slope_through_thick_slices_is_drawn_without_steps():
    slices, columns = np.indices((6, 40))
    panel = Figure().subplots()
    _draw_plane(panel, np.zeros((6, 40, 3)), (columns < 10 + 4 * slices).astype(int), np.array([8.0, 1.0]), 48)
    x, y = panel.collections[0].get_paths()[0].vertices.T + np.array([[20], [24]])
    on_slope = (x > 5) & (y >= 4) & (y <= 44)
    assert on_slope.sum() > 10
    assert np.abs(x - (10 + (y - 4) / 2))[on_slope].max() < 1  # a step would be 2 mm off


def test_no_postprocessing_is_offered_while_classes_are_exchanged(cli):
    masks = line(1, 1, 2, 2, 3, 3, 3, 0, 3), line(2, 2, 1, 1, 3, 3, 3, 0, 0)
    save_pairs(a=masks, b=masks)
    text = cli(*EVALUATE, "--num-classes", 4)
    assert "exchanged" in text and "largest" not in text
    assert "keep_pieces" in cli(*EVALUATE, "--num-classes", 4, "--truth-map", "{1: 2, 2: 1}")
