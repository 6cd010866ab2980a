"""Whether correcting the least confident drafts gives a better model than correcting random ones.

    python benchmarks/rounds.py data/Task04_Hippocampus --work work/hippocampus --steps 400
    python benchmarks/rounds.py data/acdc --work work/acdc --steps 800 --patient 'patient[0-9]+'

It follows docs/rounds.md for one round, and the true labels stand in for the corrections. Each seed draws other first
cases and another pool, and all seeds share the held-out cases. The data set is in the Decathlon's layout. After an
interruption, the same command carries on.
"""

import argparse
import re
import shutil
from collections import defaultdict
from pathlib import Path

import nibabel
import numpy as np
from scipy import stats

import segpilot
from audit_confidence import mean_dice

HELD_OUT = 20
POOL = 50
PER_ROUND = 5


def draw_scans(data: Path, patient: str, seed: int) -> tuple[list[str], list[str], list[str]]:
    """The file names of the held-out scans, the first labelled ones and the pool. No two are of one patient."""
    by_patient = defaultdict(list)
    for file in sorted((data / "imagesTr").glob("[!.]*.nii.gz")):
        by_patient[re.findall(patient, file.name)[0]].append(file.name)
    random = np.random.default_rng(0)
    names = [files[random.integers(len(files))] for files in by_patient.values()]
    names = np.random.default_rng(0).permutation(names).tolist()
    others = np.random.default_rng(seed).permutation(names[HELD_OUT:]).tolist()
    return names[:HELD_OUT], others[:PER_ROUND], others[PER_ROUND : PER_ROUND + POOL]


def copy(names: list[str], source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copyfile(source / name, target / name)


def voxels(path: Path) -> np.ndarray:
    return np.asarray(nibabel.load(path).dataobj)


def study(arguments: argparse.Namespace, seed: int) -> dict[str, float]:
    """One seed's figures: the confidence's rank correlation with the drafts' Dice, and each model's held-out Dice."""
    images, labels = arguments.data / "imagesTr", arguments.data / "labelsTr"
    work = arguments.work / f"seed{seed}"
    root, config = work / "data", work / "config.yaml"
    held_out, first, pool = draw_scans(arguments.data, arguments.patient, seed)
    copy(first + pool, images, root / "images")
    copy(first, labels, root / "labels")
    copy(held_out, images, root / "val/images")
    copy(held_out, labels, root / "val/labels")
    if not config.exists():
        segpilot.plan(root, config, modality=arguments.modality, minutes=arguments.minutes)

    def train(name: str) -> float:
        """Each name has drafts and a table of cases of its own, so the two orders don't see each other's labels."""
        overrides = [f"run_dir={work / name}", f"data.drafts=drafts/{name}", f"data.cases={work / name}.csv"]
        schedule = [f"train.steps={arguments.steps}", f"train.val_every={arguments.steps}", "train.max_minutes=null"]
        run = segpilot.train(config, [*overrides, *schedule, f"seed={seed}"], resume=True)
        return run.scores.mean_dice

    figures = {"first": train("first")}
    drafts = segpilot.predict(work / "first", root / "images", root / "drafts/first")
    confidence = {mask.name: drafts.summaries[case].confidence or 0 for case, mask in drafts.masks.items()}
    dice = [mean_dice(voxels(drafts.folder / name), voxels(labels / name)) for name in confidence]
    figures["correlation"] = stats.spearmanr(list(confidence.values()), dice).statistic

    orders = {"confidence": sorted(pool, key=confidence.__getitem__), "random": pool}
    for name, order in orders.items():
        shutil.copytree(drafts.folder, root / "drafts" / name, dirs_exist_ok=True)
        copy(order[:PER_ROUND], labels, root / "drafts" / name)
        figures[name] = train(name)
    return figures | {"gain": figures["confidence"] - figures["random"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True, help="of each training")
    parser.add_argument("--minutes", type=float, default=2, help="what init sizes the network for")
    parser.add_argument("--modality", default="MRI")
    parser.add_argument("--patient", default=".+", help="a regular expression that finds the patient in a file's name")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()

    results = []
    for seed in arguments.seeds:
        results.append(study(arguments, seed))
        print(f"seed {seed}:", ", ".join(f"{name} {value:.3f}" for name, value in results[-1].items()), flush=True)
    print("mean:", ", ".join(f"{name} {np.mean([each[name] for each in results]):.3f}" for name in results[0]))


if __name__ == "__main__":
    main()
