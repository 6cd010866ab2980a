"""Every command's arguments and help."""

import argparse
import math
from pathlib import Path


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def _report(text: str) -> Path:
    if text.lower().endswith((".nii", ".gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".dcm", ".pt", ".yaml")):
        raise argparse.ArgumentTypeError(f"{text} is named like an input, and is never written to")
    return Path(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "segpilot",
        description="3D medical segmentation on MONAI, from one YAML file.",
        epilog="Start with `segpilot demo`, and then `segpilot init` on your own scans.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, does: str, *examples: str, settable: bool = True) -> argparse.ArgumentParser:
        epilog = "example:\n" + "\n".join(f"  segpilot {name} {example}" for example in examples)
        added = commands.add_parser(
            name, help=does, description=does, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if settable:
            added.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a config key")
        return added

    add = command("demo", "take a synthetic data set through every command", "--out runs/demo").add_argument
    add("--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: %(default)s")

    does, example = ("look at a data set and write a config for it", "data/mine --out configs/mine.yaml --modality CT")
    add = command("init", does, example, settable=False).add_argument
    add("folder", metavar="DIR", help="the data set")
    add("--out", type=Path, required=True, metavar="C", help="the config to write")
    add("--model", choices=["unetr", "swinunetr", "dynunet", "segresnet", "mednext"], type=str.lower, default="unetr")
    add("--modality", nargs="+", action="extend", metavar="M", help="CT, MR ...; one for each channel")
    add("--images", nargs="+", action="extend", metavar="P", help="patterns such as '{case}/t1.nii.gz', one a channel")
    add("--labels", metavar="P", help="the labels' pattern, such as '{case}/seg.nii.gz'")
    add("--minutes", type=_positive, metavar="T", help="size the run to this time on this machine")
    add("--memory", type=_positive, default=10, metavar="GB", help="of the GPU (default: %(default)s)")

    examples = "--config configs/mine.yaml --html preflight.html", "data/mine --num-classes 3"
    add = command("preflight", "say what is wrong with a data set, and the cure", *examples).add_argument
    add("folder", nargs="?", metavar="DIR", help="check this folder, without a config")
    add("--config", type=Path, metavar="C", help="default: configs/btcv.yaml")
    add("--num-classes", type=int, metavar="N", help="with DIR; background counts")
    add("--json", type=_report, metavar="F", help="write the report for programs")
    add("--html", type=_report, metavar="F", help="write the report with pictures")
    add("--write-fix", type=Path, metavar="F", help="write a config with the likeliest cures")
    add("--strict", action="store_true", help="fail on warnings too")

    does, example = ("check, train, and score the validation cases", "--config configs/btcv.yaml --set train.steps=100")
    add = command("train", does, example).add_argument
    add("--config", type=Path, required=True, metavar="C")
    add("--resume", action="store_true", help="go on from last.pt, or start if there is none")
    add("--dry-run", action="store_true", help="show the derived values and try one step; writes no run")
    add("--debug", action="store_true", help="make CUDA synchronous, and check every batch's labels")

    predict = command("predict", "write a mask for each scan", "--run runs/mine --out masks scans/")
    add = predict.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="files, folders, or a datalist with a test section")
    add("--run", action="append", required=True, help="a run's folder or a checkpoint; several are averaged")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--overwrite", action="store_true", help="replace masks that exist")
    add("--format", choices=["nifti", "nrrd", "dicom-seg", "rtstruct"], type=str.lower, default="nifti")
    add("--probabilities", action="store_true", help="also write DIR/probabilities/CASE.nii.gz")

    examples = "--pred masks --truth labels --run runs/mine", "--run runs/mine/fold_0 --run runs/mine/fold_1"
    add = command("evaluate", "score masks, or pool the scores of folds", *examples).add_argument
    add("--pred", type=Path, metavar="DIR", help="the predicted masks")
    add("--truth", type=Path, metavar="DIR", help="the true masks")
    add("--images", type=Path, metavar="DIR", help="the scans, to draw on in the HTML page")
    add("--config", type=Path, metavar="C", help="gives the classes and the label map")
    add("--run", type=Path, action="append", default=[], help="gives them too; without --pred, a fold to pool")
    add("--num-classes", type=int, metavar="N", help="background counts")
    for kind in ("json", "csv", "html"):
        add(f"--{kind}", type=_report, metavar="F", help=f"write the scores as {kind.upper()}")
    add("--trust-imports", action="store_true", help="let the run import the metrics that it names")

    add = command("compare", "put runs side by side", "runs/unetr runs/dynunet", settable=False).add_argument
    add("runs", nargs="+", type=Path, metavar="RUN")
    add("--json", type=_report, metavar="F", help="write the comparison for programs")
    add("--html", type=_report, metavar="F", help="write the comparison as a page")

    add = command("audit", "rank the labels that a trained model doubts", "--run runs/mine").add_argument
    add("--run", nargs="+", action="extend", type=Path, required=True, help="a run's folder, or one for each fold")
    add("--json", type=_report, metavar="F", help="write the ranking for programs")
    add("--html", type=_report, metavar="F", help="write the ranking with pictures")
    add("--trust-imports", action="store_true", help="let the checkpoint import the code that it names")

    export = command("export", "write the network as ONNX", "--run runs/mine --out mine.onnx")
    export.add_argument("--run", required=True, help="a run's folder or a checkpoint")
    export.add_argument("--out", type=Path, required=True, help="an .onnx file, or the bundle's folder")
    export.add_argument("--format", choices=["onnx", "bundle"], type=str.lower, default="onnx")
    for add in predict.add_argument, export.add_argument:
        add("--config", type=Path, metavar="C", help="describes a checkpoint that segpilot didn't write")
        add("--trust-imports", action="store_true", help="let the checkpoint import the code that it names")

    add = command("download", "fetch a Medical Segmentation Decathlon task", "hippocampus", settable=False).add_argument
    add("task", metavar="TASK", help="such as hippocampus, 4 or Task04_Hippocampus")
    add("--out", type=Path, default=Path("data"), metavar="DIR", help="default: %(default)s")
    return parser
