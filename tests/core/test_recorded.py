"""Seeded runs give the weights and masks in recorded.json, so a change to the core can't alter results unnoticed.

After a change that is meant to alter them, such as to the default loss or a shipped config, run `make record`.
With RECORDED=exact, the bytes must be the same too. That holds only on the kind of CPU that recorded them.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash

import segpilot
from builders import REPOSITORY, TINY_UNETR, read_json, rewrite, voxels, write_config, write_dataset
from processes import start_two_ranks, status
from segpilot.config import load_config

RECORD = Path(__file__).with_name("recorded.json")
# Adam would turn the rounding of a gradient near 0 into a whole step, and CPUs round differently.
STEADY = ["optimizer.name=AdamW", "optimizer.eps=0.01", "optimizer.lr=0.01", "train.steps=3", "train.max_minutes=null"]
SMALL = {
    "unetr": [f"model.{key}={value}" for key, value in TINY_UNETR.items()],
    "swinunetr": ["model.feature_size=12", "model.depths=[1, 1, 1, 1]", "model.window_size=2"],
    "dynunet": ["model.filters=[4, 4, 4, 4]", "model.kernel_size=[3, 3, 3, 3]", "model.strides=[1, 2, 2, 2]"],
}
WITH_DROPOUT_AND_BATCH_NORM = {"model": {"name": "own_parts.Network"}}
RECIPES = {
    "classes": {},
    "regions": {"train_on": "regions", "regions": {"whole": [1, 2], "second": [2]}},
    "partial labels": {"labels": {"annotated": {"case0": [1], "case1": [1, 2]}}},
    "ignored voxels": {"labels": {"ignore": 255}},
    "average": WITH_DROPOUT_AND_BATCH_NORM | {"train": {"ema": 0.9}},
    "accumulation": WITH_DROPOUT_AND_BATCH_NORM | {"train": {"accumulate": 2, "clip_grad_norm": 0.5}},
}
CONFIGS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem not in ("btcv", "acdc")))
    for path in sorted(REPOSITORY.glob("configs/*.yaml"))
]


@pytest.fixture(autouse=True)
def smooth_leaky_relu(monkeypatch):
    """At the kink a CPU's rounding picks the slope, and one such voxel outweighs all other rounding."""

    def smooth(values, negative_slope=0.01, inplace=False):
        return negative_slope * values + (1 - negative_slope) * torch.nn.functional.gelu(values)

    monkeypatch.setattr(torch.nn.functional, "leaky_relu", smooth)


def assert_as_recorded(name):
    state = torch.load("run/last.pt")["state_dict"]
    weights = torch.cat([tensor.flatten().double() for tensor in state.values() if tensor.is_floating_point()]).numpy()
    (mask,) = map(voxels, Path("run/validation").glob("*.nii.gz"))
    directions = np.random.default_rng(0).choice([-1, 1], (4, len(weights)))
    found = {
        "projections": (directions @ weights).round(6).tolist(),
        "class_voxels": np.bincount(mask.ravel(), minlength=3).tolist(),
        "bytes": xxhash.xxh3_64_hexdigest(weights.tobytes() + mask.tobytes()),
    }
    recorded = read_json(RECORD) if RECORD.exists() else {}
    if os.environ.get("RECORDED") == "anew":
        lines = [
            f" {json.dumps(key)}: {json.dumps(value)}" for key, value in sorted((recorded | {name: found}).items())
        ]
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return
    assert name in recorded, "it isn't recorded yet: run `make record`"
    assert found["projections"] == pytest.approx(recorded[name]["projections"], abs=2e-3)
    assert found["class_voxels"] == pytest.approx(recorded[name]["class_voxels"], abs=0.01 * mask.size)
    assert found["bytes"] == recorded[name]["bytes"] or os.environ.get("RECORDED") != "exact"


@pytest.mark.parametrize("path", CONFIGS)
def test_a_shipped_config(path, without_logs):
    shipped = load_config(path)
    network = shipped.model.name
    write_dataset("data", cases=3, classes=shipped.num_classes)
    if shipped.data.modality != ["CT"]:
        for scan in Path("data/imagesTr").iterdir():
            rewrite(scan, lambda image: (image + 200).clip(0))
    here = ["data.root=data", "data.group=null", "run_dir=run", "device=cpu", "precision=fp32"]
    here.append("inference.choose_postprocessing=false")
    sizes = ["preprocess.spacing=[1.5, 1.5, 2]", "inference.window_size=null", "train.batch_size=1"]
    sizes.append("patch_size=[32, 32, 64]" if network == "swinunetr" else "patch_size=[32, 32, 16]")
    segpilot.train(path, [*here, *sizes, *SMALL[network], *STEADY])
    assert_as_recorded(path.name)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe(recipe, config, without_logs):
    if recipe == "partial labels":
        rewrite("data/labelsTr/case0.nii.gz", lambda label: label * (label == 1))
    if recipe == "ignored voxels":
        rewrite("data/labelsTr/case0.nii.gz", lambda label: np.where(np.arange(16) % 3, label, 255).astype(np.uint8))
    segpilot.train(write_config(**RECIPES[recipe]), STEADY)
    assert_as_recorded(recipe)


@pytest.mark.slow
def test_two_ranks(config):
    write_config(**WITH_DROPOUT_AND_BATCH_NORM, train={"accumulate": 2, "ema": 0.9})
    assert [status(rank) for rank in start_two_ranks(*(f"--set={setting}" for setting in STEADY))] == [0, 0]
    assert_as_recorded("two ranks")
