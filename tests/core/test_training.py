import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.networks.nets import UNETR
from monai.transforms import AsDiscrete
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import segpilot
from builders import (
    REPOSITORY,
    TINY_NETWORKS,
    TINY_UNETR,
    make_case,
    read_json,
    rewrite,
    with_voxel,
    write_config,
    write_dataset,
)
from segpilot.config import load_config
from segpilot.core.losses import SegmentationLoss
from segpilot.runtime.checkpoints import read_checkpoint

TINY = [f"--set=model.{key}={value}" for key, value in TINY_UNETR.items()]


def last(run="run"):
    return torch.load(f"{run}/last.pt", weights_only=True)


@pytest.mark.parametrize("classes", [2, 3, 14, *(pytest.param(many, marks=pytest.mark.slow) for many in (118, 300))])
def test_num_classes_alone_reaches_the_network_both_post_transforms_and_the_loss(
    classes, cli, monkeypatch, without_logs
):
    seen, discretise, forward = set(), AsDiscrete.__call__, SegmentationLoss.forward

    def spy_on_post(self, array):
        result = discretise(self, array)
        seen.add(("prediction" if array.dtype == torch.long else "label", len(result)))
        return result

    def spy_on_loss(self, logits, *others):
        seen.update([("loss", self.num_classes), ("network", logits.shape[1])])
        return forward(self, logits, *others)

    monkeypatch.setattr(AsDiscrete, "__call__", spy_on_post)
    monkeypatch.setattr(SegmentationLoss, "forward", spy_on_loss)
    write_dataset("data", cases=2, classes=classes)
    cli("train", "--config", write_config(model=TINY_UNETR), "--set", f"num_classes={classes}")
    assert seen == {(receiver, classes) for receiver in ("network", "loss", "prediction", "label")}
    assert [entry["id"] for entry in read_json("run/metrics.json")["classes"]] == list(range(1, classes))
    sizes = {key: value for key, value in TINY_UNETR.items() if key != "name"}
    UNETR(1, classes, 16, **sizes).load_state_dict(last()["state_dict"], strict=True)


def test_the_reference_recipe_moves_to_a_binary_task(cli, without_logs):
    write_dataset("spleens", classes=2, labels={"0": "background", "1": "spleen"})
    moved = "--set=num_classes=2", "--set=data.root=spleens"
    smaller = *TINY, "--set=patch_size=32", "--set=train.steps=2"
    cli("train", "--config", REPOSITORY / "configs/btcv.yaml", *moved, *smaller)
    assert [entry["name"] for entry in read_json("runs/btcv/metrics.json")["classes"]] == ["spleen"]


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("configs/*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_every_config_takes_a_step(path, cli):
    config = load_config(path)
    write_dataset("data", cases=2, classes=config.num_classes)
    smaller = {
        "unetr": TINY,
        "swinunetr": ["--set=model.feature_size=12"],
        "dynunet": ["--set=model.filters=[4,4,4,4]", "--set=model.kernel_size=[3,3,3,3]"],
    }
    sizes = ["--set=patch_size=[32, 32, 64]", "--set=inference.window_size=null", "--set=train.batch_size=1"]
    sizes += ["--set=preprocess.spacing=[1.5, 1.5, 2]", *smaller[config.model.name]]
    text = cli("train", "--config", path, "--dry-run", "--set=data.root=data", "--set=data.group=null", *sizes)
    assert f"out_channels={config.num_classes}" in text and f"to_onehot={config.num_classes}" in text
    assert "One validation window" in text
    assert not Path("runs").exists()


def test_a_run_learns_and_leaves_its_folder(trained):
    metrics, launch = read_json(trained / "metrics.json"), read_json(trained / "launches/from_step_0.json")
    assert metrics["mean_dice"] > 0.9
    assert read_json(trained / "split.json")["validation"] == [case["name"] for case in metrics["cases"]] == ["case3"]
    assert (launch["versions"]["torch"], launch["seed"], len(launch["data_xxh3"])) == (torch.__version__, 0, 8)
    assert load_config(trained / "config.yaml").plain() == read_checkpoint(trained).settings
    assert torch.load(trained / "best.pt", weights_only=True)["format"] == 1
    assert "liver" in (trained / "train.log").read_text() and "Training loss" in (trained / "report.html").read_text()
    tags = EventAccumulator(str(trained / "tensorboard")).Reload().Tags()
    assert {"train/loss", "dice/liver"} <= set(tags["scalars"]) and "overlay/axial" in tags["images"]


def test_a_run_is_never_overwritten_by_accident(trained, cli):
    before = (trained / "last.pt").read_bytes()
    assert "--resume" in cli("train", "--config", "config.yaml", status=2)
    assert "holds other files" in cli("train", "--config", "config.yaml", "--set=run_dir=data", status=2)
    assert (trained / "last.pt").read_bytes() == before


def test_more_steps_continue_a_finished_run(trained, cli):
    cli("train", "--config", "config.yaml", "--resume", "--set=train.steps=63", "--set=optimizer.lr=0.001")
    assert last()["step"] == 63
    assert last()["training"]["optimizer"]["param_groups"][0]["lr"] == 0.001


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("preprocess.window=[-200, 300]", "preprocess.window"),
        ("model.res_block=true", "model.res_block"),
        ("labels.map={1: 2, 2: 1}", "labels.map.1"),
        ("data.fold=2", "has been trained on"),
    ],
)
def test_a_change_that_voids_the_checkpoint_is_refused_by_key(change, key, trained, cli):
    if "fold" in change:
        Path("run").rename("moved")
        Path("run").mkdir()
        Path("moved").rename("run/fold_2")
    assert key in cli("train", "--config", "config.yaml", "--resume", "--set", change, status=2)


def test_under_max_minutes_the_time_used_is_restored(config, cli, without_logs):
    timed = write_config(train={"steps": None, "max_minutes": 0.01, "schedule": "cosine"})
    cli("train", "--config", timed, "--resume")
    finished = last()
    assert finished["training"]["seconds"] >= 0.6
    cli("train", "--config", timed, "--resume")
    assert last()["step"] == finished["step"]


def test_early_stopping_and_a_stuck_class(config, cli):
    settings = {"train": {"steps": 50, "val_every": 1, "patience": 3}, "model": {"name": "own_parts.Oracle"}}
    text = cli("train", "--config", write_config(**settings, labels={"map": {1: 2, 2: 1}}, optimizer={"lr": 0}))
    assert "Stopping early" in text and "Dice has been 0 for class 1 and class 2" in text
    assert (last()["step"], torch.load("run/best.pt")["step"]) == (4, 1)


@pytest.mark.slow
def test_one_bad_step_is_skipped_but_a_loss_that_stays_bad_stops_the_run(config, cli, without_logs):
    def train(run, bad_until, status):
        loss = {"name": "own_parts.Loss", "nan_from": 6, "nan_to": bad_until}
        config = write_config(loss=loss, run_dir=run, train={"steps": 30, "val_every": 4})
        return cli("train", "--config", config, status=status)

    assert "Step 6 was skipped" in train("once", 7, 0)
    assert "not been finite since step 6, on case" in train("always", 99, 1)
    assert all(tensor.isfinite().all() for run in ("once", "always") for tensor in last(run)["state_dict"].values())


@pytest.mark.parametrize(
    ("model", "status", "said"), [("Greedy", 1, "Out of memory on cpu, with"), ("FixedHead", 2, "but num_classes is 3")]
)
def test_a_network_that_fails_is_explained(model, status, said, config, cli):
    assert said in cli("train", "--config", write_config(model={"name": f"own_parts.{model}"}), status=status)


@pytest.mark.slow
def test_scribbles_train(config, cli, without_logs):
    for number in range(3):
        drawn = np.random.default_rng(number).random(make_case(0)[1].shape) < 0.03
        rewrite(f"data/labelsTr/case{number}.nii.gz", lambda label, drawn=drawn: np.where(drawn, label, 255))
    cli("train", "--config", write_config(labels={"ignore": 255}, train={"steps": 80}))
    assert read_json("run/metrics.json")["mean_dice"] > 0.8


@pytest.mark.parametrize("network", TINY_NETWORKS)
@pytest.mark.slow
def test_every_network_resumes_bit_for_bit_and_exports(network, config, cli, without_logs):
    # Where a CPU has to emulate bf16, SwinUNETR's large patch takes minutes.
    write_config(**TINY_NETWORKS[network], precision="auto" if network == "swinunetr" else "bf16")
    settings = "--config", config, "--set=train.ema=0.9", "--set=train.clip_grad_norm=1"
    settings += ("--set=loss=DiceCELoss",)  # the default loss changes with the run's length
    cli("train", *settings, "--set=train.steps=3", "--set=run_dir=alone")
    cli("train", *settings, "--set=train.steps=1")
    cli("train", *settings, "--set=train.steps=3", "--resume")
    torch.testing.assert_close(last()["state_dict"], last("alone")["state_dict"], atol=0, rtol=0)
    assert any(not last()["state_dict"][key].equal(raw) for key, raw in last()["training"]["network"].items())
    assert "within" in cli("export", "--run", "run", "--out", "out/model.onnx", "--trust-imports")
    written = sorted(path.name for path in Path("out").iterdir())
    assert written == ["model.onnx", "model.onnx.json", "model.onnx.model_card.md"]
    assert read_json("out/model.onnx.json")["preprocess"]["spacing"] == [1.5, 1.5, 2.0]


@pytest.mark.slow
def test_fine_tuning_starts_from_the_runs_rows_of_the_same_name(trained, cli, without_logs):
    swapped = {"class_names": ["background", "spleen", "liver"], "labels": {"map": {1: 2, 2: 1}}}
    write_config(**swapped, train={"steps": 1}, optimizer={"lr": 1e-6})
    cli("train", "--config", "config.yaml", "--set=run_dir=scratch")
    cli("train", "--config", "config.yaml", "--set=run_dir=tuned", "--set=train.weights=run")
    assert read_json("scratch/metrics.json")["mean_dice"] < 0.9 < read_json("tuned/metrics.json")["mean_dice"]


def test_keeping_the_cache_on_the_device_changes_no_result(config, cli, without_logs):
    cli("train", "--config", config)
    cli("train", "--config", config, "--set=train.cache_on_device=true", "--set=run_dir=held", "--debug")
    torch.testing.assert_close(last()["state_dict"], last("held")["state_dict"], atol=0, rtol=0)


@pytest.mark.slow
def test_a_compiled_run_saves_plain_weights(config, cli, monkeypatch, without_logs):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):  # the default one needs a C++ compiler
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda network: compile_(network, backend=backend))
    cli("train", "--config", config)
    cli("train", "--config", config, "--set=train.compile=true", "--set=run_dir=compiled")
    assert graphs
    torch.testing.assert_close(last()["state_dict"], last("compiled")["state_dict"])


def test_a_class_that_is_never_found_is_named_with_its_likely_cause(config, cli):
    for number in range(4):  # nothing in the scans shows these two voxels
        rewrite(f"data/imagesTr/case{number}.nii.gz", lambda image: np.minimum(image, 60))
        rewrite(f"data/labelsTr/case{number}.nii.gz", lambda label: np.minimum(label, 1))
        rewrite(f"data/labelsTr/case{number}.nii.gz", with_voxel(2, (17, 15, slice(13, 15))))
    settings = {"model": {"name": "own_parts.Oracle"}, "optimizer": {"lr": 0}, "class_names": ["air", "liver", "node"]}
    text = cli("train", "--config", write_config(**settings))
    assert text.count("never finds") == 1 and "num_classes=3 goes to own_parts.Oracle(out_channels=3)" in text
    (entry,) = read_json("run/metrics.json")["never_found"]
    assert entry["name"] == "node" and "is small" in entry["cause"] and "train.balance_classes" in entry["cause"]
    assert "never finds node" in Path("run/report.html").read_text()
    assert "never finds node" in cli("train", "--config", "config.yaml", "--set=data.fold=all", "--set=run_dir=all")


def test_a_small_class_that_is_predicted_everywhere_is_not_blamed_for_its_size(config, without_logs):
    for number in range(4):  # the model takes the whole of the former class 2 for these two voxels
        rewrite(f"data/labelsTr/case{number}.nii.gz", lambda label: label * (label == 1))
        rewrite(f"data/labelsTr/case{number}.nii.gz", with_voxel(2, (17, 15, slice(13, 15))))
    [entry] = segpilot.train(write_config(model={"name": "own_parts.Oracle"}, optimizer={"lr": 0})).scores.never_found
    assert "far too many voxels" in entry.cause and "small" not in entry.cause


def test_a_class_that_only_validation_misses_is_not_called_never_found(config, without_logs):
    rewrite("data/labelsTr/case3.nii.gz", lambda label: label[::-1, ::-1] * (label[::-1, ::-1] == 1))
    scores = segpilot.train(write_config(model={"name": "own_parts.Oracle"}, optimizer={"lr": 0})).scores
    assert scores.classes[1].dice == 0 and not scores.never_found


@pytest.mark.parametrize(("schedule", "is_told"), [("poly", True), ("constant", False)])
def test_extending_a_run_says_when_that_raises_its_learning_rate(schedule, is_told, config, without_logs, caplog):
    segpilot.train(write_config(train={"schedule": schedule}))
    segpilot.train(config, ["train.steps=6"], resume=True)
    assert ("raises the learning rate from 0.0057 to 0.012" in caplog.text) == is_told


def test_a_resumed_run_keeps_its_loss_unless_the_config_names_another(config, without_logs):
    segpilot.train(config, ["loss={name: DiceLoss, squared_pred: true}"])
    assert segpilot.train(config, ["train.steps=3"], resume=True).config.loss.arguments == {"squared_pred": True}
    assert segpilot.train(config, ["train.steps=4", "loss=FocalLoss"], resume=True).config.loss.name == "FocalLoss"


@pytest.mark.parametrize("file", ["metrics.json", "launches/from_step_0.json"])
def test_no_command_replaces_a_file_of_another_run(file, trained, cli):
    other = shutil.copytree(trained, "other")
    before = Path(other, file).read_bytes()
    for command in ("evaluate", "--run", trained), ("preflight", "--config", "config.yaml"):
        assert "a file of the run" in cli(*command, "--json", Path(other, file), status=2)
    assert Path(other, file).read_bytes() == before
