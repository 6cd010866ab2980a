"""Training on regions, and on partial labels, beside plain training at equal steps. See docs/benchmarks.md."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

import segpilot
from segpilot.config.loading import make_config
from segpilot.datasets.cases import Case
from segpilot.preflight import check

RECIPE = {
    "num_classes": 3,
    "preprocess": {"spacing": [1, 1, 1]},
    "patch_size": [32, 48, 32],
    "augment": [{"name": "RandFlipd", "spatial_axis": 0, "prob": 0.5}],
    "model": {"name": "dynunet", "filters": [8, 16, 32, 64], "res_block": True},
    "loss": {"name": "DiceCELoss", "include_background": False},
    "optimizer": {"name": "AdamW", "lr": 5e-3, "weight_decay": 1e-2},
    "inference": {"overlap": 0.25},
    "precision": "fp32",
}
SCHEDULE = {
    "val_every": 10**6,
    "batch_size": 2,
    "schedule": "cosine",
    "warmup": 0.03,
    "clip_grad_norm": 2,
    "short_axis_first": True,
}
VARIANTS = ["plain", "regions", "partial", "partial-undeclared"]


def write_partial_copy(cases: list[Case], folder: Path) -> dict[str, list[int]]:
    """Every other training case loses class 1, and the rest class 2. Returns what each still annotates."""
    datalist: dict[str, list[dict[str, str]]] = {"training": [], "validation": []}
    annotated = {}
    (folder / "labels").mkdir(parents=True)
    for case in cases:
        label = nib.load(case.label_files[0])
        values = np.asanyarray(label.dataobj).astype(np.uint8)
        if case.part == "training":  # the validation labels stay whole, so that all variants are scored alike
            kept = 1 + len(annotated) % 2
            values[values != kept] = 0
            annotated[case.name] = [kept]
        path = folder / "labels" / f"{case.name}.nii.gz"
        nib.save(nib.Nifti1Image(values, label.affine), path)
        datalist[case.part].append({"image": str(case.images[0].resolve()), "label": str(path)})
    (folder / "dataset.json").write_text(json.dumps(datalist))
    return annotated


def settings_of(variant: str, root: Path, scratch: Path) -> dict[str, Any]:
    settings = RECIPE | {"data": {"root": str(root), "modality": "MR", "fold": 0}}
    if variant == "regions":
        return settings | {"train_on": "regions", "regions": {"whole": [1, 2], "anterior": [1]}}
    if variant.startswith("partial"):
        cases = [scanned.case for scanned in check(make_config(settings, variant)).survey.scanned]
        annotated = write_partial_copy(cases, scratch / "data")
        settings["data"] = {"root": str(scratch / "data"), "modality": "MR"}
        if variant == "partial":
            settings["labels"] = {"annotated": annotated}
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="Decathlon's Task04_Hippocampus")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()

    print("| variant | mean Dice | anterior | posterior |\n|---|---|---|---|")
    for variant in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            settings = settings_of(variant, arguments.root, Path(scratch))
            settings["train"] = SCHEDULE | {"steps": arguments.steps}
            settings["run_dir"] = str(Path(scratch, "run"))
            scores = segpilot.train(make_config(settings, variant)).scores
        anterior, posterior = (structure.dice for structure in scores.classes)
        print(f"| {variant} | {scores.mean_dice:.4f} | {anterior:.4f} | {posterior:.4f} |", flush=True)


if __name__ == "__main__":
    main()
