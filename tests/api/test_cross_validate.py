from pathlib import Path

import pytest

import segpilot
from builders import read_json, write_config


def test_only_the_missing_folds_are_trained_and_every_case_is_scored_once(config, cli):
    write_config(data={"folds": 2})
    segpilot.train(config, ["data.fold=1"])
    finished = Path("run/fold_1/last.pt").stat().st_mtime_ns
    assert "on 4 cases" in cli("cross-validate", "--config", config)
    assert Path("run/fold_1/last.pt").stat().st_mtime_ns == finished

    pooled = read_json("run/cross-validation.json")
    assert [case["name"] for case in pooled["cases"]] == ["case0", "case1", "case2", "case3"]
    result = segpilot.cross_validate(config)
    assert result.folds == [Path("run/fold_0"), Path("run/fold_1")]
    assert result.scores.mean_dice == pooled["mean_dice"]
    with pytest.raises(segpilot.SegpilotError, match=r"optimizer\.lr: was 0\.02, and is now 0\.5"):
        segpilot.cross_validate(config, ["optimizer.lr=0.5"])


def test_a_leak_in_any_fold_stops_it_before_the_first_trains(config, cli):
    write_config(data={"folds": 4})
    for folder in "imagesTr", "labelsTr":
        Path(f"data/{folder}/case3.nii.gz").write_bytes(Path(f"data/{folder}/case2.nii.gz").read_bytes())
    assert "split-leak" in cli("cross-validate", "--config", config, status=1)
    assert not Path("run").exists()
